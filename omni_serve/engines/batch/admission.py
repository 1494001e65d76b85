"""How many new listeners a batch stage may start, so that those it has started hear no gap.

A talker admits by its own capacity, and runs ahead of real time. So where a later stage is the bottleneck, newcomers
must wait at that stage, before their first sound. Their input piles up meanwhile, which makes their later work cheaper.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from omni_serve.pipeline.pacing import UTILISATION, Capacity, Playback

_LEAD_STEPS = 5
_STRAINED_FULL_SHARE = 0.5
_STRAINED_STEP_SECONDS = 0.05
_SMOOTHING = 0.1
_JOB_SHARE_OF_CHUNK = 0.48
"""An urgent job may take this share of the time for which the shortest chunk plays, its wait included."""
_WAITING_STEPS = 2
"""It waits for the step that is running, which takes longer than most if it starts or ends jobs."""


class Listener(Protocol):
    @property
    def playback(self) -> Playback: ...

    @property
    def chunk_seconds(self) -> float:
        """The audio in the latest chunk that the stage made for it, or 0."""


class Admission(Protocol):
    @property
    def lead(self) -> float:
        """A newcomer goes only before listeners with more than this many seconds buffered."""

    @property
    def max_streams(self) -> float:
        """The most in a batch that someone is listening to."""

    def newcomers(self, listeners: Iterable[Listener]) -> float:
        """How many may be worked on beside these."""

    def record(self, seconds: float, chunks: Sequence[tuple[float, bool]], *, was_full: bool) -> None:
        """A step took this long. It made chunks: the audio in each, and whether that was its stream's last."""


class FrameAdmission:
    """For a network whose cost goes by the audio that it makes, such as a vocoder."""

    max_streams = math.inf

    def __init__(self) -> None:
        self._capacity = Capacity()
        self._full_share = 0.0  # Of the recent steps.

    @property
    def lead(self) -> float:
        return _LEAD_STEPS * self._capacity.step_seconds

    def newcomers(self, listeners: Iterable[Listener]) -> float:
        capacity = int(self._capacity.listeners)
        if not capacity:  # It makes no audio, or is too slow even for one listener.
            return math.inf
        if self._full_share < _STRAINED_FULL_SHARE and self._capacity.step_seconds < _STRAINED_STEP_SECONDS:
            return capacity  # Small, quick batches understate the limit, so this only keeps a burst out of one step.
        return capacity - sum(listener.playback.demand for listener in listeners)

    def record(self, seconds: float, chunks: Sequence[tuple[float, bool]], *, was_full: bool) -> None:
        self._capacity = self._capacity.after_step(sum(audio for audio, _ in chunks), seconds)
        self._full_share += _SMOOTHING * (was_full - self._full_share)


class JobAdmission:
    """For a network that takes many steps over each chunk, at a cost that hardly depends on its length, such as a flow.

    A listener needs a job each time a chunk has played, so it takes the most while its chunks are short. Earliest
    deadline first supplies everyone as long as those shares add up to less than the whole.
    """

    def __init__(self, job_steps: int) -> None:
        self._batch_share = _JOB_SHARE_OF_CHUNK * job_steps / (job_steps + _WAITING_STEPS)
        self._seconds_since_chunk = 0.0
        # Moving sums, whose ratio is the stage's time for one job.
        self._busy_seconds = 0.0
        self._jobs = 0.0
        self._shortest_chunk = math.inf

    @property
    def lead(self) -> float:
        return self._shortest_chunk if self._has_listeners_to_protect else 0.0

    @property
    def max_streams(self) -> float:
        """All jobs of a batch take as long as the whole batch. Two at least, or batching would never be measured."""
        if not self._has_listeners_to_protect:
            return math.inf
        return max(2, int(self._batch_share * self._shortest_chunk / self._job_seconds))

    def newcomers(self, listeners: Iterable[Listener]) -> float:
        if not self._has_listeners_to_protect:
            return math.inf
        jobs_per_second = sum(
            listener.playback.demand / max(listener.chunk_seconds, self._shortest_chunk) for listener in listeners
        )
        if not jobs_per_second:
            return max(1, int(UTILISATION / self._job_seconds * self._shortest_chunk))
        return int((UTILISATION / self._job_seconds - jobs_per_second) * self._shortest_chunk)

    def record(self, seconds: float, chunks: Sequence[tuple[float, bool]], *, was_full: bool) -> None:
        self._seconds_since_chunk += seconds
        if not chunks:
            return
        self._busy_seconds += self._seconds_since_chunk - _SMOOTHING * self._busy_seconds
        self._jobs += len(chunks) - _SMOOTHING * self._jobs
        self._seconds_since_chunk = 0.0
        self._shortest_chunk = min([self._shortest_chunk, *(audio for audio, is_last in chunks if not is_last)])

    @property
    def _job_seconds(self) -> float:
        return self._busy_seconds / self._jobs

    @property
    def _has_listeners_to_protect(self) -> bool:
        """Not so if it has made no audio in chunks, or if it is too slow even for one listener."""
        return self._shortest_chunk < math.inf and 0 < self._job_seconds < self._shortest_chunk
