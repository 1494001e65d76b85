"""Follows what one listener has been sent, for the scheduler and for the metrics."""

import time
from dataclasses import replace

from omni_serve.pipeline.pacing import Playback
from omni_serve.service.jobs import Job
from omni_serve.service.metrics import Metrics

_NOTICEABLE_WAIT = 0.005


class Audience:
    def __init__(self, job: Job, playback: Playback, metrics: Metrics) -> None:
        self.playback, self._job, self._metrics = playback, job, metrics
        self.excused = False
        """Whether a gap now would be for want of text or of a reader, rather than the server's."""

    def waited_since(self, began: float) -> None:
        if (now := time.monotonic()) - began > _NOTICEABLE_WAIT:
            self.excused, self.playback = True, replace(self.playback, waiting_since=now)

    def hears(self, seconds: float) -> None:
        now, playback = time.monotonic(), self.playback
        if playback.awaits_first_sound:
            self._metrics.first_audio.observe(now - playback.waiting_since)
        elif playback.live and playback.runs_out_at and now > playback.runs_out_at and not self.excused:
            self._metrics.gaps.observe(now - playback.runs_out_at)
        self.playback, self.excused = playback.after_sending(seconds, now), False
        self._job.audio_seconds += seconds
        self._metrics.audio_seconds.inc(seconds)
