"""Reads request bodies, each within a deadline, and all within one budget of memory and one of disk."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import IO, Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Receive, Scope

from omni_serve.entrypoints.http.options import MOST_BODY_BYTES, HttpOptions
from omni_serve.errors import InvalidRequestError, OverloadedError
from omni_serve.tasks.request_tracker import StalledError
from omni_serve.tasks.temporary_files import reporting_a_full_disk
from omni_serve.tasks.uploads import Uploads

BUDGET_BYTES = 512 * 2**20
UPLOADS_ON_DISK = 8
"""The budget of disk holds this many uploads of the largest size."""
FREE_BYTES = 256 * 2**10
"""A body up to this size is outside the budget, so that uploads can never shut out ordinary requests."""
_PROGRESS_BYTES = 64 * 2**10
"""An upload counts as idle until it has sent this much more."""


class HungUpError(BaseException):
    """The caller closed the connection. Like a cancellation, that is no failure, so it is not an Exception."""


class BodyBudget:
    """When it is exceeded, the upload that has held most for longest without progress is evicted."""

    def __init__(self, limit: int = BUDGET_BYTES) -> None:
        self.limit = limit
        self.used = 0
        self.leases: set[Lease] = set()

    def evict_excess(self) -> None:
        now = time.monotonic()
        while self.used > self.limit:
            evictable = [lease for lease in self.leases if lease.on_eviction is not None]
            victim = max(evictable, key=lambda lease: lease.size * (now - lease.progressed_at))
            on_eviction = victim.on_eviction
            victim.release()
            assert on_eviction is not None
            on_eviction()


class Lease:
    """One caller's share of the budget."""

    def __init__(self, budget: BodyBudget) -> None:
        self.size = 0
        self.progressed_at = 0.0
        self.on_eviction: Callable[[], None] | None = None
        """Must be set while the size grows. Without it the lease is kept, as when its request is being served."""
        self.budget = budget

    def resize(self, size: int) -> None:
        size = size if size > FREE_BYTES else 0
        if size == self.size:
            return
        if size // _PROGRESS_BYTES != self.size // _PROGRESS_BYTES:
            self.progressed_at = time.monotonic()
        self.budget.used += size - self.size
        self.size = size
        if size:
            self.budget.leases.add(self)
            self.budget.evict_excess()
        else:
            self.budget.leases.discard(self)

    def release(self) -> None:
        self.on_eviction = None
        self.resize(0)


def new_lease(scope: Scope, on_disk: bool = False) -> Lease:
    state = scope["app"].state
    return Lease(state.disk_budget if on_disk else state.body_budget)


async def read_body(headers: Headers, receive: Receive, options: HttpOptions, lease: Lease) -> bytes:
    """The caller releases `lease` when it no longer holds the body."""
    body = bytearray()

    async def keep(piece: bytes) -> None:
        body.extend(piece)

    await _receive_body(headers, receive, options, lease, keep, MOST_BODY_BYTES)
    return bytes(body)


async def read_arrived_body(receive: Receive) -> bytes:
    """For one that uvicorn holds whole, and that is outside the budget. It needs no deadline and no lease."""
    message = await receive()
    if message["type"] != "http.request":
        raise HungUpError
    return bytes(message["body"])


async def spool_body(headers: Headers, receive: Receive, options: HttpOptions, lease: Lease, file: IO[bytes]) -> None:
    """Like `read_body`, for an upload. `file` holds its first FREE_BYTES in memory, and then goes to disk."""

    async def keep(piece: bytes) -> None:
        if file.tell() + len(piece) <= FREE_BYTES:
            file.write(piece)
        else:
            await asyncio.to_thread(file.write, piece)

    with reporting_a_full_disk():
        await _receive_body(headers, receive, options, lease, keep, options.max_upload_bytes, "--max-upload-mib")
        file.seek(0)


async def _receive_body(
    headers: Headers,
    receive: Receive,
    options: HttpOptions,
    lease: Lease,
    keep: Callable[[bytes], Awaitable[None]],
    max_bytes: int,
    flag: str | None = None,
) -> None:
    """`flag` is the one that sets `max_bytes`, if any does."""
    _check_size(int(headers.get("content-length") or 0), max_bytes, flag)
    size = 0
    loop = asyncio.get_running_loop()
    deadline = loop.time() + options.body_seconds
    try:
        async with asyncio.timeout(None) as timeout:
            lease.on_eviction = lambda: None if timeout.expired() else timeout.reschedule(0)
            while lease.on_eviction is not None:
                timeout.reschedule(min(deadline, loop.time() + options.stall_seconds))
                message = await receive()
                if message["type"] != "http.request":
                    raise HungUpError
                piece = message.get("body", b"")
                if size // MOST_BODY_BYTES < (size + len(piece)) // MOST_BODY_BYTES:
                    deadline = loop.time() + options.body_seconds
                size += len(piece)
                _check_size(size, max_bytes, flag)
                await keep(piece)
                if lease.on_eviction is not None:
                    lease.resize(size)
                if not message.get("more_body") and lease.on_eviction is not None:
                    return
    except TimeoutError:
        if lease.on_eviction is not None:
            if timeout.when() != deadline:
                raise StalledError from None
            problem = f"The body did not arrive within {options.body_seconds:g} s."
            raise InvalidRequestError(None, problem, "timeout", 408) from None
    finally:
        lease.on_eviction = None
    limit = lease.budget.limit >> 20
    raise OverloadedError(f"The server holds its limit of {limit} MiB of uploads. Try again shortly.")


async def read_json_body(request: Request, options: HttpOptions, uploads: Uploads) -> dict[str, Any]:
    """For a route that makes no model work, and so has no Exchange. An empty body is an empty object."""
    lease = new_lease(request.scope)
    try:
        body = await read_body(request.headers, request.receive, options, lease)
        return await uploads.parse_json(body.strip() or b"{}")
    except (HungUpError, StalledError):
        raise InvalidRequestError(None, "The body did not arrive.", "timeout", 408) from None
    finally:
        lease.release()


def _check_size(size: int, max_bytes: int, flag: str | None) -> None:
    if size > max_bytes:
        advice = f" Compress the recording, or raise {flag}." if flag else ""
        raise InvalidRequestError(None, f"The body is over {max_bytes >> 20} MiB.{advice}", "body_too_large", 413)
