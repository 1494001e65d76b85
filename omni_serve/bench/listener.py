"""Finds a reply's first sound and its gaps, for a listener with no jitter buffer."""

from dataclasses import dataclass


@dataclass(slots=True)
class Listener:
    """Plays each piece of a reply as soon as it arrives."""

    asked_at: float
    """On the monotonic clock."""
    first_audible: float = 0.0
    """How many seconds of silence the reply opens with, where that is known."""
    least_seconds: float = 0.08
    """The first sound counts only once more than this much audio has arrived, so a tiny first chunk gains nothing."""
    first_sound: float | None = None
    """In seconds after `asked_at`."""
    has_gap: bool = False
    """Whether the audio ran out after the first sound."""
    seconds: float = 0.0
    """Of the audio that has arrived."""
    runs_out_at: float = 0.0
    """When that audio will have been played."""

    def hear(self, total_seconds: float, now: float) -> None:
        """A piece has arrived. `total_seconds` counts all the audio so far."""
        if total_seconds == self.seconds:  # A header, or part of a packet.
            return
        if self.first_sound is not None:
            self.has_gap |= now > self.runs_out_at
        elif total_seconds > max(self.first_audible, self.least_seconds):
            self.first_sound = now - self.asked_at
        self.runs_out_at = max(now, self.runs_out_at) + total_seconds - self.seconds
        self.seconds = total_seconds
