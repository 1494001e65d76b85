"""The FastAPI application, with the routes that describe the server."""

from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from omni_serve.api.errors import handle_error
from omni_serve.api.metrics import Metrics
from omni_serve.api.service import OPENAI_MODELS, Service
from omni_serve.api.speech import speech_routes
from omni_serve.errors import InvalidRequestError, UnavailableError


def create_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts; /openapi.json stays.
    app = FastAPI(title="omni-serve", docs_url=None, redoc_url=None)
    metrics = Metrics(service.pipeline.stats)
    app.include_router(speech_routes(service, metrics))
    for kind in (InvalidRequestError, UnavailableError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": service.created, "owned_by": "omni-serve"}

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(name) for name in dict.fromkeys([service.name, *OPENAI_MODELS])]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return describe(name)

    @app.get("/health")
    async def health() -> dict[str, str]:
        if service.pipeline.failure:
            raise UnavailableError(service.pipeline.failure)
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        service.check_ready()
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
