"""Admission to real encoder processes."""

import asyncio
import os
import subprocess
import sys
import time

import pytest

from omni_serve.errors import OverloadedError, StartupError, UnavailableError
from omni_serve.media.audio.formats import AudioFormat, Conversion
from omni_serve.pipeline.encoding.pool import EncoderPool, default_size
from omni_serve.pipeline.pacing import Playback

MP3 = Conversion(24_000, AudioFormat("mp3", 24_000))
UNMEASURED_STREAMS = 26
"""0.8 of a core, at the first guess of 0.03 each."""


def with_pool(test, size=1, at_once=1, max_queue=None):
    async def run():
        pool = EncoderPool(max_queue, hang_seconds=5)
        try:
            await pool.start(size, at_once)
            await asyncio.wait_for(test(pool), 60)
        finally:
            await pool.stop()

    asyncio.run(run())


async def ask(pool, count, model="a"):
    tasks = [asyncio.create_task(pool.open(MP3, Playback(time.monotonic()), model)) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks


def test_streams_spread_then_wait_in_order_then_are_refused():
    async def test(pool):
        admitted, (first, leaver, third, refused) = await ask(pool, 2 * UNMEASURED_STREAMS), await ask(pool, 4)
        assert [len(encoder.streams) for encoder in pool.encoders] == [UNMEASURED_STREAMS] * 2
        assert (pool.waiting, pool.refusals, type(refused.exception())) == (3, 1, OverloadedError)
        assert pool.load == pytest.approx(0.975)
        leaver.cancel()
        admitted[0].result().close()
        await first
        assert (pool.waiting, third.done()) == (1, False)
        admitted[1].result().close()
        third.cancel()  # It has been given a share, and does not know yet.
        await asyncio.wait([third])
        assert (pool.waiting, pool.streams) == (0, 2 * UNMEASURED_STREAMS - 1)

    with_pool(test, size=2, at_once=2, max_queue=3)


def test_one_models_full_queue_neither_refuses_nor_holds_up_anothers_stream():
    async def test(pool):
        flood = await ask(pool, UNMEASURED_STREAMS + 3)
        (other,) = await ask(pool, 1, model="b")
        assert (pool.waiting, pool.refusals) == (3, 1)
        flood[0].result().close()
        await other
        assert pool.waiting == 2

    with_pool(test, max_queue=2)


def test_a_kind_that_proves_cheap_lets_the_queue_in():
    async def test(pool):
        cheap = Conversion(24_000, AudioFormat("mulaw", 24_000))
        first, *others = [asyncio.create_task(pool.open(cheap, Playback(0))) for _ in range(UNMEASURED_STREAMS + 9)]
        stream = await first
        assert pool.waiting == 9
        stream.send(bytes(60 * 48_000), True)
        samples = 0
        while stream.busy:
            samples += (await stream.answer()).samples
        assert samples == 60 * 24_000
        await asyncio.gather(*others)

    with_pool(test)


def test_more_encoders_start_when_streams_share_one():
    async def test(pool):
        await asyncio.gather(*await ask(pool, 1))
        assert len(pool.encoders) == 1
        await asyncio.gather(*await ask(pool, UNMEASURED_STREAMS))
        assert [len(encoder.streams) for encoder in pool.encoders] == [UNMEASURED_STREAMS, 1]

    with_pool(test, size=2)


def test_stopping_fails_those_who_wait():
    async def test(pool):
        *_, waiting = await ask(pool, UNMEASURED_STREAMS + 1)
        await pool.stop()
        with pytest.raises(UnavailableError, match="shutting down"):
            await waiting

    with_pool(test)


def test_an_encoder_that_cannot_start_stops_the_server_from_starting(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(StartupError, match="exited with status 1"):
        with_pool(None)


@pytest.mark.parametrize(("cores", "encoders"), [(1, 1), (4, 2), (16, 14), (128, 16)])
def test_each_spare_core_gets_an_encoder(monkeypatch, cores, encoders):
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    assert default_size(other_processes=2) == encoders


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize("cores", [1, 2])
def test_only_the_cores_that_affinity_allows_are_counted(cores):
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    code = "from omni_serve.pipeline.encoding.pool import default_size; print(default_size(0))"
    assert int(subprocess.check_output(["taskset", "-c", allowed, sys.executable, "-c", code])) == cores
