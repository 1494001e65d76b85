"""Drops the silence that some models open with."""

import numpy as np

from omni_serve.media.audio.encoders import Samples

AUDIBLE = 80
"""The amplitude above which a 16-bit sample counts as sound: -52 dBFS, quieter than a breath or an "f"."""
_LEAD_IN_SECONDS = 0.04
"""How much is kept before the first audible sample, so that a sound that fades in is not cut."""
_MAX_TRIMMED_SECONDS = 2.0
"""Silence beyond this much is passed on, so that a silent reply does not look like a stalled one."""


class SilenceTrimmer:
    """Removes the leading silence of one stream, chunk by chunk."""

    def __init__(self, rate: int) -> None:
        self._lead_in = round(_LEAD_IN_SECONDS * rate)
        self._max_dropped = round(_MAX_TRIMMED_SECONDS * rate)
        self.held: Samples = np.empty(0, np.int16)
        """The latest silent samples, kept back as the lead-in of a sound that may begin in the next chunk."""
        self.dropped = 0
        """How many samples have been removed."""
        self.done = False
        """Whether trimming is over, and chunks pass through unchanged."""

    def trim(self, samples: Samples) -> Samples:
        """The samples to pass on: none until the first sound."""
        if self.done:
            return samples
        if len(self.held):
            samples = np.concatenate([self.held, samples])
        audible = ((samples > AUDIBLE) | (samples < -AUDIBLE)).tobytes().find(1)
        first_audible = len(samples) if audible < 0 else audible
        start = min(max(0, first_audible - self._lead_in), self._max_dropped - self.dropped)
        self.dropped += start
        self.done = audible >= 0 or self.dropped == self._max_dropped
        self.held = samples[:0] if self.done else samples[start:]
        return samples[start:] if self.done else samples[:0]
