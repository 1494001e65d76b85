import asyncio
import difflib
import os
import time
from contextlib import aclosing

import numpy as np
import psutil
import pytest

from omni_serve.errors import GenerationError, InvalidRequestError
from omni_serve.pipeline.process_pool import MAX_PROCESSES, ProcessPool
from omni_serve.validation import parse_object
from tests.support import litter


def with_pool(work, **options):
    async def run():
        pool = ProcessPool(**options)
        try:
            return await work(pool)
        finally:
            pool.stop()

    return asyncio.run(run())


def test_results_and_errors_come_back_from_one_process_that_then_ends():
    async def work(pool):
        first = await pool.run(os.getpid)
        assert np.array_equal(await pool.run(np.arange, 3_000_000), np.arange(3_000_000))
        with litter.watch() as found:
            try:
                await pool.run(parse_object, b"[]")
            except InvalidRequestError as error:
                refusal = error.status, error.code, str(error)
        assert (refusal, found) == ((400, "invalid_json", "The body must be a JSON object."), [])
        assert await pool.run(os.getpid) == first != os.getpid()
        return first

    assert not psutil.pid_exists(with_pool(work))


def test_cancelling_ends_the_work_and_frees_its_place():
    async def work(pool):
        pid = await pool.run(os.getpid)
        sleepers = [asyncio.create_task(pool.run(time.sleep, 1000)) for _ in range(MAX_PROCESSES)]
        waiting = asyncio.create_task(pool.run(abs, -1))
        await asyncio.sleep(0.2)
        assert not waiting.done()
        sleepers[0].cancel()
        assert await waiting == 1
        while psutil.pid_exists(pid):
            await asyncio.sleep(0.01)
        assert not any(sleeper.done() for sleeper in sleepers[1:])

    with_pool(lambda pool: asyncio.wait_for(work(pool), 60))


def python_that_runs(command, folder, monkeypatch):
    script = folder / "python"
    script.write_text(f"#!/bin/sh\n{command}\n")
    script.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(script))


def test_a_call_takes_a_process_that_comes_free_over_one_that_is_starting(tmp_path, monkeypatch):
    async def work(pool):
        pid = await pool.run(os.getpid)
        python_that_runs("exec sleep 1000", tmp_path, monkeypatch)
        assert await asyncio.gather(*(pool.run(os.getpid) for _ in range(8))) == [pid] * 8

    with_pool(lambda pool: asyncio.wait_for(work(pool), 60))


def test_starts_run_side_by_side_and_those_that_hang_are_replaced(tmp_path, monkeypatch):
    async def work(pool):
        before = set(psutil.Process().children())
        with monkeypatch.context() as patches:
            python_that_runs("exec sleep 1000", tmp_path, patches)
            patches.setattr("omni_serve.pipeline.process_pool._MAX_START_SECONDS", 0)
            calls = asyncio.gather(*(pool.run(abs, -number) for number in range(2 * MAX_PROCESSES)))
            await asyncio.sleep(0)
        assert await calls == list(range(2 * MAX_PROCESSES))
        while len(set(psutil.Process().children()) - before) != MAX_PROCESSES:
            await asyncio.sleep(0.01)

    with_pool(lambda pool: asyncio.wait_for(work(pool), 60))


def test_a_process_that_fails_to_start_fails_its_call(tmp_path, monkeypatch):
    python_that_runs("exit 5", tmp_path, monkeypatch)
    with pytest.raises(GenerationError, match="exited with status 5"):
        with_pool(lambda pool: asyncio.wait_for(pool.run(abs, -1), 60))


def test_a_call_that_crashes_or_takes_too_long_fails_alone():
    async def work(pool):
        with pytest.raises(GenerationError, match="exited with status 3"):
            await pool.run(os._exit, 3)
        with pytest.raises(InvalidRequestError, match="took over 1 s"):
            await pool.run(time.sleep, 1000)
        assert await pool.run(abs, -1) == 1

    with_pool(work, max_seconds=1)


def test_a_stream_gives_its_values_and_closing_it_early_ends_its_process():
    async def work(pool):
        pid = await pool.run(os.getpid)
        assert [line async for line in pool.stream(difflib.ndiff, ["a", "b"], ["b"])] == ["- a", "  b"]
        assert await pool.run(os.getpid) == pid
        async with aclosing(pool.stream(difflib.ndiff, ["a"] * 100_000, [])) as lines:
            assert [await anext(lines), await anext(lines)] == ["- a"] * 2
        while psutil.pid_exists(pid):
            await asyncio.sleep(0.01)
        assert await pool.run(abs, -1) == 1

    with_pool(lambda pool: asyncio.wait_for(work(pool), 60))
