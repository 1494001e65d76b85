"""uvicorn's HTTP and WebSocket protocols, with limits on what one socket can cost before any route sees it."""

import asyncio
import json
import sys
import time
from collections import deque
from http import HTTPStatus
from typing import Any, Literal, NoReturn

from httptools import HttpParserUpgrade
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from omni_serve.entrypoints.errors import describe_error
from omni_serve.entrypoints.http.bodies import FREE_BYTES, BodyBudget, Lease
from omni_serve.entrypoints.http.options import MOST_BODY_BYTES, HttpOptions
from omni_serve.errors import InvalidRequestError, OverloadedError

MAX_HEAD_BYTES = 64 * 2**10
"""The request line and the headers together."""
MAX_BODY_CHUNKS = 100_000
"""Not counting those of a KiB or more, in which a large upload comes."""
MAX_PIPELINED = 64
"""Requests sent on one connection ahead of their replies."""
_LINGER_SECONDS = 1.0
"""How long a refused connection stays open. Closing before its request arrives would reset it, and lose the reply."""
_SLICE_BYTES = 2**12
_TURN_SECONDS = 0.002
"""How long one WebSocket's frames are parsed before the event loop gets a turn."""

_Awaited = Literal["head", "body"]


def _serialise(error: Exception) -> bytes:
    status, description = describe_error(error)
    body = json.dumps({"error": description})
    retry = "retry-after: 1\r\n" if status == 429 else ""
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{retry}connection: close\r\n"
    return f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


def http_protocol(options: HttpOptions) -> type[asyncio.Protocol]:
    too_many = _serialise(OverloadedError(f"The server is at its limit of {options.max_connections} connections."))
    message = f"The URL and the headers are over {MAX_HEAD_BYTES >> 10} KiB."
    head_too_large = _serialise(InvalidRequestError(None, message, "headers_too_large", 431))
    message = f"The body comes in over {MAX_BODY_CHUNKS:,} chunks. Send larger ones."
    too_many_chunks = _serialise(InvalidRequestError(None, message, "body_too_large", 413))

    class LimitedHttpProtocol(HttpToolsProtocol):
        _refused = False
        _awaited: _Awaited | None = "head"
        """The part of a request that has yet to arrive. None between requests."""
        _head_bytes = 0
        _chunks = 0
        _body_bytes = 0
        _deadline: asyncio.TimerHandle | None = None
        _offer_end: int | None = None
        """Where the parser stopped in the last data, if that was at an offer of a protocol that we do not speak."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self.app_state = {**self.app_state, "drop_connection": transport.abort, "flow_control": self.flow}
            if len(self.connections) > options.max_connections:
                self.connections.discard(self)
                self._refuse(too_many)
            else:
                self._set_deadline(options.stall_seconds)

        def data_received(self, data: bytes) -> None:
            if self._refused:
                return
            super().data_received(data)
            while self._offer_end is not None:
                data = self._head_without_upgrade() + data[self._offer_end :]
                self._offer_end = None
                super().data_received(data)
            if self._awaited == "head" and not self._refused:
                self._head_bytes += len(data)
                if self._head_bytes > MAX_HEAD_BYTES:
                    self._refuse(head_too_large)
            # Set only here, so that a request that comes in one piece needs no timer.
            if self._awaited and self._deadline is None:
                # A route that reads the body answers 408 first. This is for a body that nobody reads.
                seconds = options.stall_seconds if self._awaited == "head" else options.body_seconds + _LINGER_SECONDS
                self._set_deadline(seconds)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._awaited = "head"
            self._head_bytes = 0
            self._chunks = 0
            self._body_bytes = 0
            if len(self.pipeline) >= MAX_PIPELINED:
                self._stop_parsing(b"")

        def on_headers_complete(self) -> None:
            if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > MAX_HEAD_BYTES:
                self._stop_parsing(head_too_large)
            self._await("body")
            if not self._offers_other_protocol():
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._chunks += len(body) < 2**10
            before = self._body_bytes
            self._body_bytes += len(body)
            if before // MOST_BODY_BYTES < self._body_bytes // MOST_BODY_BYTES and before < options.max_upload_bytes:
                self._set_deadline(None)  # `data_received` sets the next.
            if self._chunks > MAX_BODY_CHUNKS:
                self._stop_parsing(b"" if self.cycle.response_started else too_many_chunks)
            super().on_body(body)

        def on_message_complete(self) -> None:
            if self._offers_other_protocol():
                return
            self._await(None)
            self.scope["state"]["small_body_arrived"] = self._body_bytes <= FREE_BYTES
            super().on_message_complete()

        def send_400_response(self, msg: str) -> None:
            if not self._refused:
                super().send_400_response(msg)

        def handle_websocket_upgrade(self) -> None:
            self._await(None)
            super().handle_websocket_upgrade()
            del self.parser  # It refers back to us, and `connection_lost` will go to the WebSocket's protocol.

        def connection_lost(self, exc: Exception | None) -> None:
            self._set_deadline(None)
            super().connection_lost(exc)

        def _offers_other_protocol(self) -> bool:
            """Such as HTTP/2, from Java's HttpClient. The parser then skips the body, so it is parsed again."""
            return self.parser.should_upgrade() and self._get_upgrade() not in (None, b"websocket")

        def _unsupported_upgrade_warning(self) -> None:
            """uvicorn calls it while it handles the parser's exception."""
            stop = sys.exception()
            if isinstance(stop, HttpParserUpgrade) and self._offers_other_protocol():
                self._offer_end = stop.args[0]
            else:
                super()._unsupported_upgrade_warning()

        def _head_without_upgrade(self) -> bytes:
            line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            return b"\r\n".join([line, *headers, b"", b""])

        def _await(self, part: _Awaited | None) -> None:
            self._awaited = part
            self._set_deadline(None)

        def _refuse(self, reply: bytes) -> None:
            self._refused = True
            self.transport.write(reply)
            self._set_deadline(_LINGER_SECONDS)

        def _stop_parsing(self, reply: bytes) -> NoReturn:
            """From one of the parser's callbacks. The parser gives up at an error, and uvicorn sends a 400."""
            self._refuse(reply)
            raise ValueError("the request is over a limit")

        def _set_deadline(self, seconds: float | None) -> None:
            if self._deadline is not None:
                self._deadline.cancel()
            self._deadline = None if seconds is None else self.loop.call_later(seconds, self.transport.abort)

    return LimitedHttpProtocol


def websocket_protocol(budget: BodyBudget) -> type[asyncio.Protocol]:
    class LimitedWebSocketProtocol(WebSocketsSansIOProtocol):
        """Counts messages that are still arriving against the budget, and parses a flood of frames in turns."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._unparsed: deque[bytes] = deque()
            self._held_bytes = 0  # Received since the route last took all the messages.
            self._lease = Lease(budget)
            self._lease.on_eviction = transport.abort

        def data_received(self, data: bytes) -> None:
            behind = bool(self._unparsed)
            self._unparsed.extend(data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES))
            self._hold(self._held_bytes + len(data))
            if behind:
                self.transport.pause_reading()
            else:
                self._parse()

        async def receive(self) -> Any:
            message = await super().receive()
            if self.queue.empty():
                self._hold(_SLICE_BYTES * len(self._unparsed))
            return message

        def connection_lost(self, exc: Exception | None) -> None:
            self._lease.release()
            self._unparsed.clear()
            super().connection_lost(exc)

        def _hold(self, size: int) -> None:
            self._held_bytes = size
            if self._lease.on_eviction is not None:
                self._lease.resize(size + self.transport.get_write_buffer_size())  # Pongs that it never reads.

        def _parse(self, resuming: bool = False) -> None:
            turn_ends = time.monotonic() + _TURN_SECONDS
            while self._unparsed and not self.transport.is_closing():
                if time.monotonic() > turn_ends:
                    self.transport.pause_reading()
                    self.loop.call_soon(self._parse, True)
                    return
                super().data_received(self._unparsed.popleft())
            if resuming and not self.read_paused and not self.transport.is_closing():
                self.transport.resume_reading()

    return LimitedWebSocketProtocol
