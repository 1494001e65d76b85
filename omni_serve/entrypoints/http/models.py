"""The routes that say what is served."""

from typing import Any

from fastapi import APIRouter

from omni_serve.serving.handlers import Handlers
from omni_serve.serving.manager import ModelManager
from omni_serve.tasks.image.adapter import ImageCapabilities
from omni_serve.tasks.speech.audio_output import conversion_for
from omni_serve.tasks.speech.request import SpeechOptions


def model_routes(manager: ModelManager) -> APIRouter:
    router = APIRouter()

    has_aligner = any(model.handlers.transcription for model in manager.models)

    def describe(name: str) -> dict[str, Any]:
        model = manager.router.find(name)
        return {
            "id": name,
            "object": "model",
            "created": manager.created,
            "owned_by": "omni-serve",
            "root": model.name,  # As in vLLM: the model that an alias stands for.
            "state": model.state,
            "error": model.fault,
            "capabilities": _capabilities(model.handlers, has_aligner),
        }

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(name) for name in manager.router.listed]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        return describe(name)

    @router.get("/v1/audio/models")
    async def list_audio_models() -> dict[str, Any]:
        """In the shape that Open WebUI reads for its menu of speech models."""
        speaking = [model for model in manager.models if model.handlers.speech] or manager.models
        return {"models": [{"id": model.name, "name": model.name} for model in speaking]}

    return router


def _capabilities(handlers: Handlers, has_aligner: bool) -> dict[str, Any]:
    described: dict[str, Any] = {"speech": None, "chat": None, "transcription": handlers.serves("transcription")}
    if handlers.speech:
        capabilities = handlers.speech.capabilities
        described["speech"] = {
            "kind": capabilities.kind,
            "fields": sorted(capabilities.fields),
            "extra_params": sorted(capabilities.extra_params),
            "languages": capabilities.languages,
            **_describe_voices(handlers),
            "frame_seconds": capabilities.frame_seconds,
            "sample_rate": conversion_for(capabilities, SpeechOptions()).format.rate,
            "channels": capabilities.channels,
            "word_timestamps": capabilities.times_words or (capabilities.kind == "speech" and has_aligner),
            "follows_tokens": capabilities.follows_tokens,
            "streams": capabilities.kind == "speech" or capabilities.streams_songs,
            "follows_scores": capabilities.follows_scores,
        }
    if handlers.chat:
        described["chat"] = {
            "hears": handlers.chat.adapter.hears or handlers.serves("transcription"),
            "sees": handlers.chat.adapter.sees,
            "video_seconds": handlers.chat.adapter.video.longest if handlers.chat.adapter.video else None,
            "speaks": handlers.chat.voice is not None,
            **_describe_voices(handlers),
        }
    if handlers.transcription:
        described["transcription_languages"] = handlers.transcription.languages
        described["translation"] = handlers.transcription.translates
    if handlers.image:
        described["image"] = _describe_drawing(handlers.image.capabilities) | {"generates": handlers.serves("image")}
    if handlers.video:
        video = handlers.video.capabilities
        seconds = [video.frame_counts[0] / video.fps, video.frame_counts[-1] / video.fps]
        described["video"] = _describe_drawing(video) | {"seconds": seconds, "has_sound": video.has_sound}
    return described


def _describe_voices(handlers: Handlers) -> dict[str, Any]:
    """The kinds of stored voice that the model takes, and how long a clip may be."""
    clips = handlers.voice.clips if handlers.voice else None
    return {
        "voice_types": handlers.voices.types if handlers.voices else (),
        "clip_seconds": [clips.shortest, clips.longest] if clips else None,
    }


def _describe_drawing(capabilities: ImageCapabilities) -> dict[str, Any]:
    return {
        "max_sources": capabilities.max_sources,
        "fields": sorted(capabilities.fields),
        "size_multiple": capabilities.size_multiple,
        "max_pixels": capabilities.max_pixels,
        "max_side": capabilities.max_side,
    }
