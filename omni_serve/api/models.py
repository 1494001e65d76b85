"""The routes that say what is served."""

from typing import Any

from fastapi import APIRouter

from omni_serve.service.service import OPENAI_MODELS, Service
from omni_serve.speech.request import SpeechOptions


def model_routes(service: Service) -> APIRouter:
    router, names = APIRouter(), list(dict.fromkeys([service.name, *OPENAI_MODELS]))

    def describe(name: str) -> dict[str, Any]:
        entry = {"id": name, "object": "model", "created": service.created, "owned_by": "omni-serve"}
        return entry | {"capabilities": _capabilities(service)}

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(name) for name in names]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return describe(name)

    @router.get("/v1/audio/models")
    async def list_audio_models() -> dict[str, Any]:
        """In the shape that Open WebUI reads."""
        return {"models": [{"id": service.name, "name": service.name}]}

    return router


def _capabilities(service: Service) -> dict[str, Any]:
    abilities = service.speaker.abilities
    speech = {
        "kind": abilities.kind,
        "fields": sorted(abilities.fields),
        "languages": abilities.languages,
        "voice_types": service.speaker.likenesses.types,
        "sample_rate": service.speaker.renderer(SpeechOptions()).format.rate,
        "channels": abilities.channels,
        "follows_tokens": abilities.follows_tokens,
    }
    return {"speech": speech}
