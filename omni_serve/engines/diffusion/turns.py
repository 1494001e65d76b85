"""Round robin between jobs that cannot share a batch, so that a long job does not hold up those of other shapes."""

from collections.abc import Hashable, Sequence


class Turns:
    """A turn belongs to a `batch_key`. It lasts until that has run for `turn_seconds`, or has no job left."""

    def __init__(self, turn_seconds: float) -> None:
        self._turn_seconds = turn_seconds
        self._queue: list[Hashable] = []
        """The first has the turn."""
        self._seconds_run = 0.0

    def choose(self, keys: Sequence[Hashable]) -> Hashable:
        """Which of the waiting jobs' keys takes the next step. New keys join the back of the queue, in this order."""
        if self._queue and self._queue[0] not in keys:
            self._seconds_run = 0.0
        self._queue = [key for key in dict.fromkeys([*self._queue, *keys]) if key in keys]
        # Alone, a key keeps its used-up turn, so that a newcomer goes next.
        if len(self._queue) > 1 and self._seconds_run >= self._turn_seconds:
            self._queue.append(self._queue.pop(0))
            self._seconds_run = 0.0
        return self._queue[0]

    def record(self, step_seconds: float) -> None:
        self._seconds_run += step_seconds
