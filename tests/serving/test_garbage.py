import asyncio
import gc
import weakref

import pytest

from omni_serve.serving import garbage


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def collector_restored():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def old_garbage():
    cycle = Cycle()
    gc.collect(1)  # It survives into the oldest generation.
    return weakref.ref(cycle)


def test_a_growing_heap_starts_no_full_collection_and_young_garbage_still_goes():
    async def scenario():
        task = garbage.take_over_collection(lambda: 0)
        old, young = old_garbage(), weakref.ref(Cycle())
        kept = [[] for _ in range(500_000)]
        task.cancel()
        return len(kept), old() is None, young() is None

    assert asyncio.run(scenario()) == (500_000, False, True)


@pytest.mark.parametrize(("open_requests", "is_collected"), [(5, True), (500, False)])
def test_the_objects_of_many_requests_start_no_collection_until_a_lull(monkeypatch, open_requests, is_collected):
    ticks = iter([None])

    async def sleep(seconds):
        if next(ticks, "over"):
            raise asyncio.CancelledError

    async def scenario():
        task = garbage.take_over_collection(lambda: open_requests)
        young = weakref.ref(Cycle())
        kept = [[] for _ in range(100_000)]
        assert young() is not None
        await asyncio.wait([task])
        return len(kept), young() is None

    monkeypatch.setattr(garbage.asyncio, "sleep", sleep)
    assert asyncio.run(scenario()) == (100_000, is_collected)


@pytest.mark.parametrize(("lull_at", "collected_at"), [(0, 300), (420, 420), (10_000, 600)])
def test_a_full_collection_waits_for_a_lull_but_not_for_ever(monkeypatch, lull_at, collected_at):
    now, old = 0, None

    async def sleep(seconds):
        nonlocal now
        if old() is None:
            raise asyncio.CancelledError
        now += seconds

    async def scenario():
        nonlocal old
        task, old = garbage.take_over_collection(lambda: 1000 if now < lull_at else 5), old_garbage()
        await asyncio.wait([task])

    monkeypatch.setattr(garbage.asyncio, "sleep", sleep)
    asyncio.run(scenario())
    assert now == collected_at
