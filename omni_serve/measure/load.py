"""Puts one load on a server from one process, and notes what each listener heard."""

import asyncio
import random
import time
from dataclasses import dataclass

import aiohttp
import numpy as np

from omni_serve.audio.silence import AUDIBLE
from omni_serve.measure.target import PCM_RATE, SENTENCES, Target

WARM_UP_SECONDS = 2.0
_BYTES_PER_SECOND = 2 * PCM_RATE
_FIRST_FRAME_BYTES = round(0.08 * _BYTES_PER_SECOND)
_PATIENCE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Load:
    """A closed loop of `clients` that each ask again at once, or an open one of Poisson arrivals at `rate`."""

    clients: int = 0
    rate: float = 0.0
    frames: tuple[int, int] | None = None


@dataclass(slots=True)
class Heard:
    """One request. Times are seconds after it was due."""

    due_at: float
    first_byte: float | None = None
    first_sound: float | None = None
    gap: bool = False
    seconds_in_window: float = 0.0
    failure: str | None = None


def run_share(target: Target, load: Load, window: tuple[float, float], seed: int) -> list[Heard]:
    return asyncio.run(_Share(target, load, window, seed).run())


class _Share:
    def __init__(self, target: Target, load: Load, window: tuple[float, float], seed: int) -> None:
        self._target, self._load, (self._opens, self._closes) = target, load, window
        self._chance = random.Random(seed)
        self._heard: list[Heard] = []

    async def run(self) -> list[Heard]:
        timeout, connector = aiohttp.ClientTimeout(sock_read=_PATIENCE_SECONDS), aiohttp.TCPConnector(limit=0)
        await asyncio.sleep(self._opens - WARM_UP_SECONDS - time.monotonic())
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._target.headers) as http,
            asyncio.TaskGroup() as tasks,
        ):
            for _ in range(self._load.clients):
                tasks.create_task(self._keep_asking(http))
            due_at = time.monotonic()
            while self._load.rate and (due_at := due_at + self._chance.expovariate(self._load.rate)) < self._closes:
                await asyncio.sleep(due_at - time.monotonic())
                tasks.create_task(self._ask(http, due_at))
        return self._heard

    async def _keep_asking(self, http: aiohttp.ClientSession) -> None:
        while time.monotonic() < self._closes:
            if (await self._ask(http, time.monotonic())).failure:
                await asyncio.sleep(0.1)

    async def _ask(self, http: aiohttp.ClientSession, due_at: float) -> Heard:
        # The words are shuffled, so that no two prompts share a cache entry.
        words = self._chance.choice(SENTENCES).lower().rstrip(".").split()
        body = self._target.body(" ".join(self._chance.sample(words, len(words))).capitalize() + ".")
        if self._load.frames:
            body["max_new_tokens"] = self._chance.randint(*self._load.frames)
        self._heard.append(heard := Heard(due_at))
        try:
            async with http.post(self._target.speech_url, json=body) as reply:
                if reply.status == 200:
                    await self._listen(reply, heard)
                else:
                    heard.failure = f"HTTP {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            heard.failure = type(error).__name__
        return heard

    async def _listen(self, reply: aiohttp.ClientResponse, heard: Heard) -> None:
        received, runs_out_at, audible = 0, 0.0, False
        async for data in reply.content.iter_any():
            now, seconds = time.monotonic(), len(data) / _BYTES_PER_SECOND
            if heard.first_sound is None:
                heard.first_byte = heard.first_byte or now - heard.due_at
                samples = np.frombuffer(data, "<i2", (len(data) - received % 2) // 2, received % 2)
                audible |= bool(((samples > AUDIBLE) | (samples < -AUDIBLE)).any())
                received += len(data)
                if audible and received > _FIRST_FRAME_BYTES:
                    heard.first_sound = now - heard.due_at
            else:
                heard.gap |= now > runs_out_at
            runs_out_at = max(now, runs_out_at) + seconds
            heard.seconds_in_window += seconds * (self._opens <= now < self._closes)
        if heard.first_sound is None:
            heard.failure = "no sound"
