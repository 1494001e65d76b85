"""Records how each request ends: in the metrics, in the log, and for the caller who asks later."""

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from omni_serve.errors import GenerationError, InvalidRequestError, OverloadedError, UnavailableError
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.metrics import RequestMetrics
from omni_serve.tasks.recent_store import RecentStore

log = logging.getLogger(__name__)

_CALLER_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class StalledError(Exception):
    """The caller stopped sending its request, or reading its reply."""


class RequestTracker:
    def __init__(self, finished: RecentStore, results: RecentStore) -> None:
        """`results` holds the word times and voice states of the requests that have any, and is for fewer of them."""
        self.num_open = 0
        self._results = results
        self._finished = finished
        self._running: dict[str, RequestContext] = {}

    async def describe(self, request_id: str) -> dict[str, Any] | None:
        if context := self._running.get(request_id):
            return context.describe() | context.describe_results()
        description = await self._finished.get(request_id)
        results = description and await self._results.get(description["id"])
        return description | msgspec.json.decode(results) if results else description

    async def wait_until_all_ended(self) -> None:
        while self._running:
            await asyncio.sleep(0.05)

    @contextmanager
    def track(self, kind: str, metrics: RequestMetrics, caller_id: str | None = None) -> Iterator[RequestContext]:
        caller_id = caller_id if caller_id and _CALLER_ID.fullmatch(caller_id) else None
        context = RequestContext(kind, metrics, caller_id=caller_id)
        names = [context.id, caller_id] if caller_id else [context.id]
        self._running.update(dict.fromkeys(names, context))
        self.num_open += 1
        cause = ""
        try:
            yield context
            context.outcome = "truncated" if context.truncated else "completed"
        except BaseException as error:  # It is only recorded here, and raised on.
            context.outcome, cause = _classify(error)
            raise
        finally:
            self.num_open -= 1
            for name in names:
                if self._running.get(name) is context:
                    del self._running[name]
                self._finished.put(name, context.describe())
            if context.words is not None or context.voice_state:
                self._results.put(context.id, msgspec.json.encode(context.describe_results()))
            _report(context, cause)


def _report(context: RequestContext, cause: str) -> None:
    seconds = time.monotonic() - context.arrived_at
    context.metrics.requests.labels(context.kind, context.outcome).inc()
    if context.outcome in ("completed", "truncated"):
        context.metrics.duration.labels(context.kind).observe(seconds)
    name = f"{context.id} ({context.caller_id})" if context.caller_id else context.id
    model = f" on {context.model_name}" if context.model_name else ""
    audio = f", with {context.audio_seconds:.1f} s of audio" if context.audio_seconds else ""
    log.log(
        logging.WARNING if context.outcome == "failed" else logging.INFO,
        f"{name} {context.kind} {context.outcome} after {seconds:.2f} s{audio}{model}.{cause}",
        extra={
            "request_id": context.id,
            "caller_request_id": context.caller_id,
            "model": context.model_name,
            "outcome": context.outcome,
            "seconds": round(seconds, 3),
            "audio_seconds": round(context.audio_seconds, 3),
        },
    )


def _classify(error: BaseException) -> tuple[str, str]:
    """The outcome, and what the log may say of it. A refusal's message can quote the caller, so it is left out."""
    if isinstance(error, InvalidRequestError):
        return "rejected", f" {error.code}"
    if isinstance(error, OverloadedError):
        return "overloaded", ""
    if isinstance(error, StalledError):
        return "stalled", ""
    if isinstance(error, GenerationError | UnavailableError):
        return "failed", f" {error}"
    return ("failed", f" {type(error).__name__}") if isinstance(error, Exception) else ("cancelled", "")
