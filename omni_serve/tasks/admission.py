"""Which requests a model starts: the bound on its queue, the wait for it to load, pausing and draining."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from omni_serve.errors import OverloadedError, UnavailableError
from omni_serve.tasks.turns import Turns


class Admission:
    def __init__(self, load_model: Callable[[], Awaitable[None]]) -> None:
        """`load_model` is awaited by requests that come while `loaded` is false."""
        self.slots = 1
        """How many requests the stages run at once."""
        self.limit = 1
        self.refusal: str | None = "The model is still loading."
        """If set, new requests get this as a 503."""
        self.loaded = False
        self.paused = False
        self.in_flight = 0
        """Requests that hold a slot, whether they are running or still waiting to start."""
        self.last_used = time.monotonic()
        self.turns = Turns()
        self._load_model = load_model
        self._pending_unloads = 0
        self._running: set[asyncio.Timeout] = set()  # A timeout is asyncio's way to interrupt another task's block.
        self._changed = asyncio.Event()

    def check(self) -> None:
        """Raises what `slot` would, so that a request can be refused before any work is done for it."""
        if self.refusal:
            raise UnavailableError(self.refusal)
        if self.in_flight >= self.limit:
            raise OverloadedError(f"The model is at its limit of {self.limit} requests at once. Try again shortly.")

    @asynccontextmanager
    async def slot(self, returning: bool = False) -> AsyncIterator[None]:
        """Held while a request needs the model's stages. The model stays loaded until it is left.

        A request that is `returning`, after it gave up its slot to wait for its caller, is not held to the limit.
        """
        if not returning:
            self.check()
        self.in_flight += 1
        interruption = asyncio.timeout(None)
        try:
            await self.turns.wait_to_start()
            await self._wait_for_the_model()
            async with interruption:
                self._running.add(interruption)
                yield
        except TimeoutError:
            if not interruption.expired():
                raise
            raise UnavailableError(self.refusal or "The operator paused the server and aborted its requests.") from None
        finally:
            self.in_flight -= 1
            self.last_used = time.monotonic()
            self._running.discard(interruption)
            if not self._running:
                self._notify()

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        """Entered once the running requests have finished. New ones wait until it is left."""
        self._pending_unloads += 1
        try:
            while self._running:
                await self._changed.wait()
            yield
        finally:
            self._pending_unloads -= 1
            self._notify()

    async def wait_until_reopened(self) -> None:
        """Until nobody is inside `closed`, or waiting to enter it."""
        while self._pending_unloads:
            await self._changed.wait()

    async def pause(self, abort: bool) -> None:
        """Returns once nothing is running. New requests wait for `resume`."""
        self.paused = True
        if abort:
            self.abort()
        while self._running and self.paused:
            await self._changed.wait()

    def resume(self) -> None:
        self.paused = False
        self._notify()

    def refuse(self, reason: str) -> None:
        """Requests that have not started fail, now and from now on."""
        self.refusal = reason
        self._notify()

    def abort(self) -> None:
        for interruption in self._running:
            if not interruption.expired():
                interruption.reschedule(0)

    async def _wait_for_the_model(self) -> None:
        while not self.refusal:
            if self.paused or self._pending_unloads:
                await self._changed.wait()
            elif not self.loaded:
                await self._load_model()
            else:
                return
        raise UnavailableError(self.refusal)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
