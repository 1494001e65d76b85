"""Shares the API process's CPU between new requests and listeners, by the turns of its event loop.

An idle loop turns in microseconds, so nobody waits. A saturated one turns slowly, and then work goes by urgency:
listeners who are running low, then new requests, then listeners with audio in hand.
"""

import asyncio
import heapq
import time
from itertools import count

LISTENER_LEAD = 0.5
"""A listener goes before new requests from this many seconds before its deadline."""


class Turns:
    def __init__(self) -> None:
        self._newcomers = 0
        self._starting = asyncio.Lock()
        self._listeners: list[tuple[float, int, asyncio.Future[None]]] = []  # A heap, by when each is due.
        self._arrivals = count()

    async def wait_to_start(self) -> None:
        """New requests start one at a time, each in a turn of its own."""
        self._newcomers += 1
        try:
            async with self._starting:
                await asyncio.sleep(0)
        finally:
            asyncio.get_running_loop().call_soon(self._forget_newcomer)

    @property
    def has_newcomers(self) -> bool:
        return bool(self._newcomers)

    async def wait_to_send(self, deadline: float) -> None:
        """For a listener that would notice silence at `deadline`, on the monotonic clock."""
        due_at = deadline - LISTENER_LEAD
        if not (self._newcomers or self._listeners) or due_at <= time.monotonic():
            return
        loop = asyncio.get_running_loop()
        if not self._listeners:
            loop.call_soon(self._release_listeners)
        released: asyncio.Future[None] = loop.create_future()
        heapq.heappush(self._listeners, (due_at, next(self._arrivals), released))
        await released

    def _forget_newcomer(self) -> None:
        """A turn late, because the loop accepts one connection a turn, and so more may be waiting unseen."""
        self._newcomers -= 1

    def _release_listeners(self) -> None:
        """Runs in every turn while any wait. It releases all that are due, or one if nothing else needs the turn."""
        now = time.monotonic()
        is_turn_free = not self._newcomers
        while self._listeners and (is_turn_free or self._listeners[0][0] <= now):
            released = heapq.heappop(self._listeners)[2]
            if not released.cancelled():
                released.set_result(None)
                is_turn_free = False
        if self._listeners:
            asyncio.get_running_loop().call_soon(self._release_listeners)
