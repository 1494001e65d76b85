"""The FastAPI application."""

from collections.abc import Awaitable

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from omni_serve.entrypoints.errors import EXPECTED
from omni_serve.entrypoints.http.access import DOCS_FILES, AccessControl
from omni_serve.entrypoints.http.batch import batch_routes
from omni_serve.entrypoints.http.bodies import UPLOADS_ON_DISK, BodyBudget
from omni_serve.entrypoints.http.chat import chat_routes
from omni_serve.entrypoints.http.errors import handle_error
from omni_serve.entrypoints.http.images import image_routes
from omni_serve.entrypoints.http.live import live_routes
from omni_serve.entrypoints.http.models import model_routes
from omni_serve.entrypoints.http.openapi import describe_api_key
from omni_serve.entrypoints.http.operations import Scrape, operation_routes
from omni_serve.entrypoints.http.options import HttpOptions
from omni_serve.entrypoints.http.page import add_playground
from omni_serve.entrypoints.http.realtime import realtime_routes
from omni_serve.entrypoints.http.requests import request_routes
from omni_serve.entrypoints.http.sleep import sleep_routes
from omni_serve.entrypoints.http.speech import SPEECH_PATH, speech_response, speech_routes
from omni_serve.entrypoints.http.transcriptions import transcription_routes
from omni_serve.entrypoints.http.videos import video_routes
from omni_serve.entrypoints.http.voices import voice_routes
from omni_serve.serving.manager import ModelManager


class _Shortcut:
    """Hands a POST to `path` straight to its route's `response`, which must need none of FastAPI's services.

    That saves the router and the dependency solver, and eight frames that every chunk of the reply would pass through.
    It is the innermost middleware, so access is checked first.
    """

    def __init__(self, app: ASGIApp, path: str, response: ASGIApp) -> None:
        self._app = app
        self._path = path
        self._response = response

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        is_match = scope.get("method") == "POST" and scope["path"] == self._path
        return (self._response if is_match else self._app)(scope, receive, send)


def create_app(manager: ModelManager, options: HttpOptions, all_replicas: Scrape | None = None) -> FastAPI:
    app = FastAPIOffline(
        title="omni-serve",
        redoc_url=None,
        static_url=DOCS_FILES,
        swagger_ui_parameters={"validatorUrl": None},  # Else the page sends the schema's address to another host.
    )
    app.state.body_budget = BodyBudget()
    app.state.disk_budget = BodyBudget(UPLOADS_ON_DISK * options.max_upload_bytes)
    for routes in (speech_routes, batch_routes, live_routes, voice_routes, chat_routes, transcription_routes):
        app.include_router(routes(manager, options))
    app.include_router(image_routes(manager, options))
    app.include_router(video_routes(manager, options, is_replica=all_replicas is not None))
    app.include_router(realtime_routes(manager, options))
    app.include_router(request_routes(manager))
    app.include_router(model_routes(manager))
    app.include_router(sleep_routes(manager, options, is_replica=all_replicas is not None))
    app.include_router(operation_routes(manager, all_replicas))
    add_playground(app)
    for kind in (*EXPECTED, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)
    if options.api_key:
        describe_api_key(app)
    app.add_middleware(_Shortcut, SPEECH_PATH, speech_response(manager, options))
    app.add_middleware(AccessControl, options=options)
    if options.allowed_origins:
        app.add_middleware(CORSMiddleware, options.allowed_origins, ["*"], ["*"], expose_headers=["*"])
    return app
