"""One HTTP request that makes the model work, from its body to its last byte.

The status line waits for the first output, so an early failure gets a true status. A later one sends an error
event if it can and breaks the connection: it never looks like a finished reply. Hanging up cancels the work.
"""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from urllib.parse import quote

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from omni_serve.entrypoints.errors import EXPECTED, describe_error
from omni_serve.entrypoints.http.bodies import (
    FREE_BYTES,
    HungUpError,
    Lease,
    new_lease,
    read_arrived_body,
    read_body,
    spool_body,
)
from omni_serve.entrypoints.http.errors import error_response
from omni_serve.entrypoints.http.json_pieces import encode_in_pieces
from omni_serve.entrypoints.http.options import HttpOptions
from omni_serve.serving.handlers import Task
from omni_serve.serving.manager import ModelManager
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.request_tracker import StalledError
from omni_serve.tasks.uploads import Uploads

EVENT_STREAM = "text/event-stream"
_PIECE_BYTES = 2**17
_READING_SECONDS = 0.5
"""The wait between an error event and the reset, at which a browser's `fetch` discards the events it has not read."""


class StallTimer:
    """A caller may read as slowly as it plays. It has stalled if it reads nothing for `seconds` beyond that."""

    def __init__(self, seconds: float, flow_control: Any = None) -> None:
        """`flow_control` is uvicorn's. While that has not paused writing, a send cannot block and needs no timer."""
        self._seconds = seconds
        self._heard_until = 0.0
        self._flow_control = flow_control

    async def wait(self, sending: Awaitable[None], audio_seconds: float = 0.0) -> None:
        now = time.monotonic()
        ahead = max(0.0, self._heard_until - now)
        if self._flow_control is not None and not self._flow_control.write_paused:
            await sending
        else:
            try:
                async with asyncio.timeout(ahead + self._seconds):
                    await sending
            except TimeoutError:
                raise StalledError from None
        self._heard_until = now + ahead + audio_seconds


class Exchange:
    def __init__(
        self,
        *,
        context: RequestContext,
        headers: Headers,
        body: bytes | IO[bytes],
        lease: Lease,
        uploads: Uploads,
        send: Send,
        stall_timer: StallTimer,
    ) -> None:
        self.context = context
        self.headers = headers
        self.reply_headers = {"x-request-id": context.caller_id or context.id}
        self.error_event: str | None = None
        """The `type` of the event that reports a late failure."""
        self.started = False
        self.lease = lease
        """The memory reserved for the body. A route may release it early, once it keeps nothing from the body."""
        self._body = body
        self._uploads = uploads
        self._send = send
        self._stall_timer = stall_timer

    def take_body(self) -> IO[bytes]:
        """Returns the body and forgets it, so that a long reply does not keep a large request in memory."""
        body = self._body
        self._body = b""
        return io.BytesIO(body) if isinstance(body, bytes) else body

    async def read_json(self) -> dict[str, Any]:
        return await self._uploads.parse_json(self.take_body().read())

    async def write(self, data: bytes, audio_seconds: float = 0.0, last: bool = False) -> None:
        if not self.started:
            self.started = True
            self.lease.release()
            if self.context.model_name:
                self.reply_headers["x-model"] = quote(self.context.model_name)
            if self.context.ignored_fields:
                self.reply_headers["x-ignored-fields"] = ", ".join(self.context.ignored_fields)
            if self.context.warnings:
                self.reply_headers["x-warning"] = self.context.warnings[0]
            headers = [(name.encode(), value.encode()) for name, value in self.reply_headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            more = not last or start + _PIECE_BYTES < len(data)
            message: Message = {"type": "http.response.body", "body": piece, "more_body": more}
            await self._stall_timer.wait(self._send(message), audio_seconds * len(piece) / (len(data) or 1))

    async def event(self, event: Mapping[str, Any], audio_seconds: float = 0.0) -> None:
        """Bytes in `event` are sent as base64."""
        await self.serialised_event(msgspec.json.encode(event), event.get("type"), audio_seconds)

    async def serialised_event(self, json: bytes, name: str | None = None, audio_seconds: float = 0.0) -> None:
        self.reply_headers |= {"content-type": EVENT_STREAM, "cache-control": "no-cache", "x-accel-buffering": "no"}
        head = f"event: {name}\n".encode() if name else b""
        await self.write(head + b"data: " + json + b"\n\n", audio_seconds)

    async def whole(self, data: bytes, media_type: str) -> None:
        self.reply_headers |= {"content-type": media_type, "content-length": str(len(data))}
        await self.write(data, last=True)

    async def json(self, content: object) -> None:
        await self.whole(msgspec.json.encode(content), "application/json")

    async def large_json(self, content: object) -> None:
        """For content with `LargeBytes` in it, which may be hundreds of megabytes."""
        length, pieces = encode_in_pieces(content)
        self.reply_headers |= {"content-type": "application/json", "content-length": str(length)}
        for piece in pieces:
            await self.write(piece)
            await asyncio.sleep(0)  # A write to a fast reader never waits.
        await self.write(b"", last=True)


class ExchangeResponse(Response):
    """What a route returns, to have `respond` run on an Exchange inside the request's context."""

    def __init__(
        self,
        manager: ModelManager,
        options: HttpOptions,
        respond: Callable[[Exchange], Awaitable[None]],
        *,
        kind: str,
        task: Task,
        takes_upload: bool = False,
    ) -> None:
        """With `takes_upload`, a form may be larger than other bodies, and is kept on disk."""
        self._takes_upload = takes_upload
        self._manager = manager
        self._options = options
        self._respond = respond
        self._kind = kind
        self._task = task
        self.background = None
        self.raw_headers = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        state = scope.get("state", {})
        stall_timer = StallTimer(self._options.stall_seconds, state.get("flow_control"))
        is_upload = self._takes_upload and is_form(headers)
        lease = new_lease(scope, on_disk=is_upload)
        exchange = None
        try:
            with (
                self._manager.open_request(self._kind, self._task, headers.get("x-request-id")) as context,
                SpooledTemporaryFile(FREE_BYTES) if is_upload else nullcontext() as spool,
            ):
                body: bytes | IO[bytes]
                if spool is not None:
                    await spool_body(headers, receive, self._options, lease, spool)
                    body = spool
                elif state.get("small_body_arrived"):
                    body = await read_arrived_body(receive)
                else:
                    body = await read_body(headers, receive, self._options, lease)
                exchange = Exchange(
                    context=context,
                    headers=headers,
                    body=body,
                    lease=lease,
                    uploads=self._manager.uploads,
                    send=send,
                    stall_timer=stall_timer,
                )
                del body  # The exchange forgets it once it has been read.
                self._manager.check_accepting(self._task)
                await _until_hang_up(self._respond(exchange), receive)
        except HungUpError:
            return
        except StalledError:
            await _drop(scope, receive)
        except EXPECTED as error:
            if exchange is None or not exchange.started:
                response = error_response(error)
                response.headers["x-request-id"] = context.caller_id or context.id
                await response(scope, receive, send)
                return
            if exchange.reply_headers.get("content-type") == EVENT_STREAM:
                kind = {"type": exchange.error_event} if exchange.error_event else {}
                with suppress(StalledError):
                    await exchange.event(kind | {"error": describe_error(error)[1]})
                await asyncio.sleep(_READING_SECONDS)
            await _drop(scope, receive)
        finally:
            lease.release()


def is_form(headers: Headers) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


async def _until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    """Awaits `work` in this task. If the caller disconnects first, cancels it and raises HungUpError."""

    async def listen() -> None:
        await receive()  # The body has been read, so only a disconnect can follow.
        if listening:
            interruption.reschedule(0)

    listening = True
    try:
        async with asyncio.timeout(None) as interruption:
            listener = asyncio.create_task(listen())
            try:
                await work
            finally:
                listening = False
                listener.cancel()
    except TimeoutError:
        if not interruption.expired():
            raise
        raise HungUpError from None


async def _drop(scope: Scope, receive: Receive) -> None:
    """Resets the connection, so that the caller cannot take a partial reply for a whole one."""
    drop = scope.get("state", {}).get("drop_connection")
    if drop is None:  # Another ASGI server: it breaks the connection when the application raises.
        raise ConnectionAbortedError
    await asyncio.sleep(0)  # What has been written leaves first.
    drop()
    while (await receive())["type"] != "http.disconnect":
        pass
