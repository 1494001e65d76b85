"""One request on its way through a chain of stages, as the API process sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable

from omni_serve.errors import GenerationError
from omni_serve.pipeline.messages import Aside, Cancel, Chunk, End, Failed, Message, Skipped
from omni_serve.pipeline.payload import Payload


class Generation:
    """Iterate for the last stage's output. Close it whatever happens: before its end, that cancels it."""

    def __init__(
        self, request_id: str, chain: str, send: Callable[[Message], None], forget: Callable[[], None]
    ) -> None:
        self.request_id, self.chain = request_id, chain
        self.end: End | None = None
        """Set once the last stage has finished, which may be before its output has been read."""
        self.on_aside: Callable[[Payload], None] | None = None
        """Without it, asides are iterated over with the output."""
        self._closed = False
        self._send, self._forget = send, forget
        self._inbox: asyncio.Queue[Chunk | Failed] = asyncio.Queue()

    def feed(self, payload: Payload | None, *, last: bool) -> None:
        if not self._closed:
            self._send(Chunk(self.request_id, payload, End() if last else None))

    def skip(self, seconds: float) -> None:
        if not self._closed:
            self._send(Skipped(self.request_id, seconds))

    def receive(self, message: Chunk | Aside | Failed) -> None:
        if isinstance(message, Aside):
            if self.on_aside is None:
                self._inbox.put_nowait(Chunk(self.request_id, message.payload))
            else:
                self.on_aside(message.payload)
            return
        self._inbox.put_nowait(message)
        if isinstance(message, Failed) or message.end is not None:
            self.end = None if isinstance(message, Failed) else message.end
            self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._forget()
            self._send(Cancel(self.request_id))  # Also after the end: an earlier stage may still await input.

    async def __aiter__(self) -> AsyncIterator[Payload]:
        while True:
            message = await self._inbox.get()
            if isinstance(message, Failed):
                raise GenerationError(message.reason)
            if message.payload is not None:
                yield message.payload
            if message.end is not None:
                return
