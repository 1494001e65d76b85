"""One request on its way through a chain of stages, as the API process sees it."""

import logging
from collections.abc import AsyncIterator, Callable

from omni_serve.errors import GenerationError, InvalidRequestError
from omni_serve.pipeline.channel import Channel
from omni_serve.pipeline.messages import (
    Aside,
    Cancel,
    Chunk,
    End,
    Failed,
    Message,
    Rejected,
    ReplyChunk,
    Skipped,
    StageOutput,
)
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload

log = logging.getLogger(__name__)


class Generation:
    """Iterate for the output that is for the caller. Always close it: before its end, that cancels it."""

    def __init__(
        self, request_id: str, chain: str, send: Callable[[Message], None], forget: Callable[[], None]
    ) -> None:
        self.request_id = request_id
        self.chain = chain
        self.end: End | None = None
        """Set once the last stage has finished, which may be before its output has been read."""
        self.on_aside: Callable[[Payload], None] | None = None
        self.on_output: Callable[[Payload], None] | None = None
        """If set at the start, it gets all output but the last chunk as that arrives, so no task has to wake."""
        self._closed = False
        self._send = send
        self._forget = forget
        self._inbox: Channel[Chunk | Failed] = Channel()

    def feed(self, payload: Payload | None, *, last: bool) -> None:
        if not self._closed:
            self._send(Chunk(self.request_id, payload, End() if last else None))

    def skip(self, seconds: float) -> None:
        if not self._closed:
            self._send(Skipped(self.request_id, seconds))

    def receive(self, message: StageOutput) -> None:
        if isinstance(message, Aside):
            if self.on_aside is not None:
                self.on_aside(message.payload)
            return
        if isinstance(message, ReplyChunk):
            message = Chunk(self.request_id, message.payload)
        if isinstance(message, Failed) or message.end is not None:
            self._inbox.put(message)
            self.end = None if isinstance(message, Failed) else message.end
            self.close()
        elif self.on_output is None:
            self._inbox.put(message)
        elif message.payload is not None:
            try:
                self.on_output(message.payload)
            except Exception:  # The request boundary: other requests' messages came in the same batch.
                log.exception("The output of %s could not be read", self.request_id)
                self.receive(Failed(self.request_id, "The model's output could not be read. The log has the details."))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.on_output = None  # It may refer to this generation.
            self._forget()
            self._send(Cancel(self.request_id))  # Also after the end: an earlier stage may still await input.

    async def __aiter__(self) -> AsyncIterator[Payload]:
        while True:
            message = await self._inbox.get()
            if isinstance(message, Rejected):
                raise InvalidRequestError(message.param, message.reason, message.code)
            if isinstance(message, Failed):
                raise GenerationError(message.reason)
            if message.payload is not None:
                yield message.payload
            if message.end is not None:
                return


Generate = Callable[[str, Playback], Generation]
"""Opens a generation, with this id, on one chain of stages."""
