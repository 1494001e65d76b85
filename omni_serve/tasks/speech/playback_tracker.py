"""Follows one listener's buffer, for the scheduler and for the metrics."""

import time
from dataclasses import replace

from omni_serve.pipeline.pacing import Playback
from omni_serve.tasks.context import RequestContext

_NOTICEABLE_WAIT = 0.005


class PlaybackTracker:
    def __init__(self, context: RequestContext, playback: Playback, shares_turns: bool = False) -> None:
        """With `shares_turns`, a listener who has audio in hand lets new requests go first on a saturated server."""
        self._turns = context.admission.turns if shares_turns and playback.live and context.admission else None
        self.playback = playback
        """As the stages see it: all that they have generated counts as sent."""
        self.held_up_by_caller = False
        """Whether a gap now would be for want of text or of a reader, rather than the server's fault."""
        self._heard = Playback(playback.waiting_since, playback.live)  # What has really left the encoder.
        self._delivered_at = 0.0
        self._context = context
        self._metrics = context.metrics

    def waited_for_input(self, since: float) -> None:
        if (now := time.monotonic()) - since > _NOTICEABLE_WAIT:
            self.held_up_by_caller = True
            self.playback = replace(self.playback, waiting_since=now)
            self._heard = replace(self._heard, waiting_since=now)

    def taken_by_reader(self) -> None:
        """The reader has finished with what was `delivered` last."""
        self.held_up_by_caller |= time.monotonic() - self._delivered_at > _NOTICEABLE_WAIT

    @property
    def must_share_turns(self) -> bool:
        """Whether new requests are waiting for this process, so that a listener should send only what it needs."""
        return self._turns is not None and self._turns.has_newcomers

    async def wait_for_turn(self) -> None:
        if self._turns is not None and self._heard.runs_out_at is not None:
            await self._turns.wait_to_send(self._heard.deadline(time.monotonic()))

    def generated(self, seconds: float) -> None:
        self.playback = self.playback.after_sending(seconds, time.monotonic())
        self._context.audio_seconds += seconds
        self._metrics.audio_seconds.inc(seconds)

    def delivered(self, seconds: float) -> None:
        """Encoded audio that plays this long is going to the listener."""
        now = time.monotonic()
        self._delivered_at = now
        if not seconds:
            return
        heard = self._heard
        if heard.awaits_first_sound:
            self._metrics.first_audio.observe(now - heard.waiting_since)
        elif heard.live and heard.runs_out_at and now > heard.runs_out_at and not self.held_up_by_caller:
            self._metrics.gaps.observe(now - heard.runs_out_at)
        self._heard = heard.after_sending(seconds, now)
        self.held_up_by_caller = False
