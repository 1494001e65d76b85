"""The encoder processes of a server: how many there are, which one takes a stream, and who must wait.

A stream stays in one process, because a codec has state. It reserves the share of a core that it needs to keep up with
its listener. While the reservations on an encoder stay below one core, earliest deadline first misses no deadline.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from omni_serve.errors import OverloadedError, StartupError, UnavailableError
from omni_serve.media.audio.formats import Conversion
from omni_serve.pipeline.encoding.costs import Cost, kind_of
from omni_serve.pipeline.encoding.process import EncoderProcess, EncoderStream
from omni_serve.pipeline.pacing import UTILISATION, Playback
from omni_serve.pipeline.supervisor import BACK_OFF_SECONDS, STABLE_AFTER_SECONDS

log = logging.getLogger(__name__)

MOST_ENCODERS = 16
"""By default. They make more MP3 than one GPU makes audio."""
_LONGEST_HANG_SECONDS = 5.0
"""A slice takes milliseconds, so an encoder needs far less patience than a stage."""
_SHORTEST_QUEUE = 64


def default_size(other_processes: int) -> int:
    """One encoder for each core that affinity and a container's quota leave, after one for each other process."""
    import joblib  # Slow to import, so the caller does this while the model loads.

    return max(1, min(MOST_ENCODERS, joblib.cpu_count() - other_processes))


@dataclass(frozen=True, slots=True, eq=False)
class _Waiter:
    model: str
    conversion: Conversion
    playback: Playback
    cost: Cost
    admitted: asyncio.Future[EncoderStream]


class EncoderPool:
    def __init__(self, max_queue: int | None, hang_seconds: float) -> None:
        """Without `max_queue`, as many streams may wait as are being encoded, and at least 64."""
        self.size = 0
        self.encoders: list[EncoderProcess] = []
        self.restarts = 0
        self.refusals = 0
        self._max_queue = max_queue
        self._hang_seconds = min(hang_seconds, _LONGEST_HANG_SECONDS)
        self._costs: dict[Hashable, Cost] = {}
        self._queues: defaultdict[str, deque[_Waiter]] = defaultdict(deque)  # By model.
        self._streams_by_model: Counter[str] = Counter()
        self._tasks: list[asyncio.Task[None]] = []
        self._problem: str | None = None  # Why the latest process ended.
        self._stopped = False

    @property
    def streams(self) -> int:
        return sum(len(encoder.streams) for encoder in self.encoders)

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    @property
    def load(self) -> float:
        """What the streams have reserved, as a share of all that may be reserved. New ones wait from about 1."""
        return sum(encoder.load for encoder in self.encoders) / (UTILISATION * self.size) if self.size else 0.0

    async def start(self, size: int, at_once: int) -> None:
        """Returns when `at_once` encoders are ready. The rest of `size` are started as streams come to share one."""
        self.size = size
        for _ in range(at_once):
            self._add_encoder()
        while not all(encoder.ready for encoder in self.encoders):
            if self._problem:
                raise StartupError(self._problem)
            await asyncio.sleep(0.01)

    async def stop(self) -> None:
        self._stopped = True
        self._fail_waiters("The server is shutting down.")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def open(
        self, conversion: Conversion, playback: Playback, model: str = "", is_admitted: bool = False
    ) -> EncoderStream:
        """Waits until an encoder has room. Each model has a queue, and that with the fewest streams goes first.

        A request that `is_admitted` may hold a stream already, so it does not wait for room: all might, for ever.
        """
        if self._stopped:
            raise UnavailableError("The server is shutting down.")
        kind = kind_of(conversion)
        cost = self._costs.get(kind) or self._costs.setdefault(kind, Cost(conversion.format.channels))
        may_start = is_admitted or not self.waiting
        if may_start and (stream := self._try_open(model, conversion, playback, cost, past_the_limit=is_admitted)):
            return stream
        queue = self._queues[model]
        if len(queue) >= (max(self.streams, _SHORTEST_QUEUE) if self._max_queue is None else self._max_queue):
            self.refusals += 1
            raise OverloadedError(
                "The server's cores cannot encode more audio at once. Try again shortly, or ask for pcm or wav"
                " without `speed` and `sample_rate`."
            )
        waiter = _Waiter(model, conversion, playback, cost, asyncio.get_running_loop().create_future())
        queue.append(waiter)
        try:
            return await waiter.admitted
        except asyncio.CancelledError:
            if waiter in queue:
                queue.remove(waiter)
                self._admit_waiters()
            elif not waiter.admitted.cancelled() and waiter.admitted.exception() is None:
                waiter.admitted.result().close()  # It was admitted just as its caller left.
            raise
        finally:
            del waiter  # An error's traceback holds this frame, which would make a cycle.

    def _try_open(
        self, model: str, conversion: Conversion, playback: Playback, cost: Cost, past_the_limit: bool = False
    ) -> EncoderStream | None:
        responsive = [encoder for encoder in self.encoders if encoder.responsive]
        encoder = min(responsive, key=attrgetter("load"), default=None)
        if encoder is None or encoder.streams:
            if len(self.encoders) < self.size and all(other.ready for other in self.encoders):
                self._add_encoder()
            if encoder is None or (encoder.load + cost.cores > UTILISATION and not past_the_limit):
                return None
        self._streams_by_model[model] += 1
        return encoder.open_stream(conversion, playback, cost, on_close=partial(self._on_close, model))

    def _on_close(self, model: str) -> None:
        self._streams_by_model[model] -= 1
        self._admit_waiters()

    def _admit_waiters(self) -> None:
        while models := [model for model, queue in self._queues.items() if queue]:
            queue = self._queues[min(models, key=self._streams_by_model.__getitem__)]
            waiter = queue[0]
            if not waiter.admitted.cancelled():
                stream = self._try_open(waiter.model, waiter.conversion, waiter.playback, waiter.cost)
                if stream is None:
                    return
                waiter.admitted.set_result(stream)
            queue.popleft()

    def _fail_waiters(self, reason: str) -> None:
        for queue in self._queues.values():
            while queue:
                admitted = queue.popleft().admitted
                if not admitted.cancelled():
                    admitted.set_exception(UnavailableError(reason))

    def _add_encoder(self) -> None:
        encoder = EncoderProcess(self._hang_seconds, self._admit_waiters)
        self.encoders.append(encoder)
        self._tasks.append(asyncio.create_task(self._keep_running(encoder)))

    async def _keep_running(self, encoder: EncoderProcess) -> None:
        """Unlike a stage, an encoder is retried for ever: without it the server can still send PCM."""
        failures = 0
        while True:
            began = time.monotonic()
            self._problem = await encoder.run()
            log.error("%s Replacing it.", self._problem)
            if time.monotonic() - began > STABLE_AFTER_SECONDS:
                failures = 0
            if failures and not any(other.ready for other in self.encoders):
                self._fail_waiters(f"{self._problem} It is being replaced.")
            await asyncio.sleep(BACK_OFF_SECONDS[min(failures, len(BACK_OFF_SECONDS) - 1)])
            failures += 1
            self.restarts += 1
