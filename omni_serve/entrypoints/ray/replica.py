"""One replica: the whole server, with its own workers, behind Ray Serve's proxy."""

import asyncio
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_serve.entrypoints.http.app import create_app
from omni_serve.entrypoints.http.options import HttpOptions
from omni_serve.entrypoints.ray.shared_state import REPORT_SECONDS, SharedStore
from omni_serve.logs import set_up_logging
from omni_serve.serving.deployment import Deployment
from omni_serve.serving.garbage import take_over_collection
from omni_serve.serving.manager import ModelManager
from omni_serve.tasks.settings import Settings


class _WithoutRequestId:
    """Ray's proxy gives each request an X-Request-Id, and adds it to the reply. Ours would be a second copy."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
            await send(message)

        await self._app(scope, receive, send_without)


class _WithoutTracebacks:
    """Ray leaves the error of a broken request in a reference cycle. Our frames in it would keep the audio."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except (asyncio.CancelledError, ConnectionAbortedError) as error:
            error.__traceback__ = None
            error.__context__ = None
            raise


class Replica:
    async def __init__(  # type: ignore[misc]  # Ray Serve awaits it.
        self,
        deploy: Callable[[], list[Deployment]],
        settings: Settings,
        options: HttpOptions,
        shared_state: Any,
        json_logs: bool,
    ) -> None:
        set_up_logging(json_logs)
        self._shared_state = shared_state
        self._name = uuid.uuid4().hex
        self._options = options
        self._manager = ModelManager(await asyncio.to_thread(deploy), settings, partial(SharedStore, shared_state))
        await self._manager.start()
        self._tasks = [asyncio.create_task(work) for work in (self._manager.supervise(), self._keep_reporting())]
        self._tasks.append(take_over_collection(lambda: self._manager.requests.num_open))

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = create_app(self._manager, self._options, self._scrape)
        app.add_middleware(_WithoutRequestId)
        app.add_middleware(_WithoutTracebacks)
        return app

    async def check_health(self) -> None:
        """Ray replaces a replica in which no model can serve, after a few of these."""
        self._manager.check_health()

    async def _scrape(self) -> bytes:
        self._report()
        return await self._shared_state.scrape.remote()

    async def _keep_reporting(self) -> None:
        while True:
            self._report()
            await asyncio.sleep(REPORT_SECONDS)

    def _report(self) -> None:
        self._shared_state.report.remote(self._name, list(self._manager.metrics.collect()))
