"""Generates load on a server from one process, and records the timing of each reply."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import aiohttp
import numpy as np

from omni_serve.bench.listener import Listener
from omni_serve.bench.target import SENTENCES, Target
from omni_serve.bench.timeline import read_timeline
from omni_serve.media.audio.formats import COMPRESSED_FORMATS, AudioFormat

WARM_UP_SECONDS = 2.0
"""The load runs for this long before the measurement window opens."""
_READ_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Load:
    """A closed loop of `clients` that each ask again at once, or an open one of Poisson arrivals at `rate`."""

    clients: int = 0
    rate: float = 0.0
    frames: tuple[int, int] | None = None
    """If set, each request's `max_new_tokens` is drawn from this range."""

    @property
    def label(self) -> str:
        return f"{self.clients} at once" if self.clients else f"{self.rate:g} a second"


@dataclass(slots=True)
class RequestRecord:
    """The measurements of one request."""

    due_at: float
    """When it was scheduled to be sent, on the monotonic clock. Latency counts from here, even if it left late."""
    first_byte: float | None = None
    """Seconds until the first byte of the body."""
    first_sound: float | None = None
    """Seconds until the first audible audio could be played."""
    gap: bool = False
    """Whether a player with no buffer would have run out of audio after the first sound."""
    seconds_in_window: float = 0.0
    """Seconds of audio that arrived during the measurement window."""
    failure: str | None = None


@dataclass(slots=True)
class _Arrivals:
    """When each piece of a reply came, and how many bytes there were by then."""

    format: AudioFormat
    times: list[float] = field(default_factory=list)
    byte_counts: list[int] = field(default_factory=list)


def run_share(target: Target, load: Load, window: tuple[float, float], seed: int) -> list[RequestRecord]:
    """Runs this process's share of a load. `window` is when measuring starts and ends, on the monotonic clock."""
    with TemporaryFile() as spool:
        return asyncio.run(_LoadGenerator(target, load, window=window, seed=seed, spool=spool).run())


async def apply_load(
    load: Load, send: Callable[[float], Coroutine[None, None, bool]], until: float, rng: random.Random
) -> None:
    """`send` gets the time at which its request was due, and returns whether that succeeded."""

    async def run_client() -> None:
        while time.monotonic() < until:
            if not await send(time.monotonic()):
                await asyncio.sleep(0.1)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(load.clients):
            tasks.create_task(run_client())
        due_at = time.monotonic()
        while load.rate:
            due_at += rng.expovariate(load.rate)
            if due_at >= until:
                break
            await asyncio.sleep(due_at - time.monotonic())
            tasks.create_task(send(due_at))


def shuffled_sentence(rng: random.Random) -> str:
    """So that no two prompts share a cache entry."""
    words = rng.choice(SENTENCES).lower().rstrip(".").split()
    return " ".join(rng.sample(words, len(words))).capitalize() + "."


class _LoadGenerator:
    """Compressed replies are saved to the file `spool` and decoded afterwards, so as not to delay other requests."""

    def __init__(self, target: Target, load: Load, window: tuple[float, float], seed: int, spool: IO[bytes]) -> None:
        self._target = target
        self._load = load
        self._window_start, self._window_end = window
        self._random = random.Random(seed)
        self._records: list[RequestRecord] = []
        self._spool = spool
        self._spooled: list[tuple[RequestRecord, _Arrivals]] = []

    async def run(self) -> list[RequestRecord]:
        timeout = aiohttp.ClientTimeout(sock_read=_READ_TIMEOUT_SECONDS)
        await asyncio.sleep(self._window_start - WARM_UP_SECONDS - time.monotonic())
        async with self._target.open_session(timeout) as http:
            await apply_load(self._load, partial(self._send_request, http), self._window_end, self._random)
        self._spool.seek(0)
        for record, arrivals in self._spooled:
            self._simulate_playback(record, arrivals, self._spool.read(arrivals.byte_counts[-1]))
        return self._records

    async def _send_request(self, http: aiohttp.ClientSession, due_at: float) -> bool:
        body = self._target.body(shuffled_sentence(self._random))
        if self._load.frames:
            body["max_new_tokens"] = self._random.randint(*self._load.frames)
        record = RequestRecord(due_at)
        self._records.append(record)
        try:
            async with http.post(self._target.speech_url, json=body) as reply:
                if reply.status == 200:
                    await self._read_reply(reply, record)
                else:
                    record.failure = f"HTTP {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            record.failure = type(error).__name__
        return record.failure is None

    async def _read_reply(self, reply: aiohttp.ClientResponse, record: RequestRecord) -> None:
        arrivals = _Arrivals(self._target.format_of_reply(reply.headers))
        audio = bytearray()
        async for data in reply.content.iter_any():
            audio += data
            arrivals.times.append(time.monotonic())
            arrivals.byte_counts.append(len(audio))
        if not audio:
            record.failure = "no sound"
        elif self._target.format.name not in COMPRESSED_FORMATS:
            self._simulate_playback(record, arrivals, bytes(audio))
        else:
            self._spool.write(audio)
            self._spooled.append((record, arrivals))

    def _simulate_playback(self, record: RequestRecord, arrivals: _Arrivals, audio: bytes) -> None:
        """Fills in `record` for a player that plays each piece as soon as it arrives, with no jitter buffer."""
        try:
            timeline = read_timeline(audio, arrivals.format, np.array(arrivals.byte_counts))
        except ValueError:
            record.failure = f"not {self._target.format.name}"
            return
        record.first_byte = arrivals.times[0] - record.due_at
        listener = Listener(record.due_at, np.inf if timeline.first_audible is None else timeline.first_audible)
        for now, playable in zip(arrivals.times, timeline.playable.tolist(), strict=True):
            if self._window_start <= now < self._window_end:
                record.seconds_in_window += playable - listener.seconds
            listener.hear(playable, now)
        record.first_sound = listener.first_sound
        record.gap = listener.has_gap
        if record.first_sound is None:
            record.failure = "no sound"
