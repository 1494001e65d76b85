"""Keeps Python's garbage collections away from listeners.

One walks every request in the process, which takes about 0.2 s for a thousand and is heard as a gap. A collection of
young objects walks nearly as many, because requests are young. Python would run several a second under load, though
requests are written to leave next to nothing for it to free.
"""

import asyncio
import gc
from collections.abc import Callable

_EVERY_SECONDS = 300
_FEW_REQUESTS = 32
_YOUNG_OBJECTS_IN_A_LULL = 5000
_MOST_YOUNG_OBJECTS = 200_000
"""Young objects are collected at this count however busy the server is. A thousand open requests stay below it."""
_NEVER = 2**31 - 1


def take_over_collection(open_requests: Callable[[], int]) -> asyncio.Task[None]:
    """For a process of our own that has finished loading."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_MOST_YOUNG_OBJECTS, gc.get_threshold()[1], _NEVER)
    return asyncio.create_task(_collect_in_lulls(open_requests))


async def _collect_in_lulls(open_requests: Callable[[], int]) -> None:
    """A full collection that is due waits for a lull, for at most another `_EVERY_SECONDS`."""
    seconds = 0  # Since the last full collection.
    while True:
        await asyncio.sleep(1)
        seconds += 1
        is_lull = open_requests() <= _FEW_REQUESTS
        if seconds >= (_EVERY_SECONDS if is_lull else 2 * _EVERY_SECONDS):
            gc.collect()
            seconds = 0
        elif is_lull and gc.get_count()[0] > _YOUNG_OBJECTS_IN_A_LULL:
            gc.collect(1)
