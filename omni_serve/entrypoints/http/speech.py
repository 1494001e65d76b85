"""POST /v1/audio/speech, and GET of how a request ended."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from tempfile import SpooledTemporaryFile

import msgspec
from fastapi import APIRouter, Response

from omni_serve.entrypoints.http.exchange import EVENT_STREAM, Exchange, ExchangeResponse
from omni_serve.entrypoints.http.openapi import body_of
from omni_serve.entrypoints.http.options import HttpOptions
from omni_serve.media.audio.formats import MEDIA_TYPES, AudioFormat
from omni_serve.serving.manager import ModelManager
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.events import AudioChunk, AudioStart, SpeechDone, WordTimes
from omni_serve.tasks.speech.handler import SpeechEvent
from omni_serve.tasks.speech.request import SpeechRequest
from omni_serve.validation import validate

SPEECH_PATH = "/v1/audio/speech"
_SPOOL_BYTES = 4 * 2**20
_MAX_HEADER_BYTES = 4096
"""Proxies and clients refuse replies whose headers are much larger."""
_REPLY = {"description": "The audio.", "content": {kind: {} for kind in (*MEDIA_TYPES.values(), EVENT_STREAM)}}


def speech_response(manager: ModelManager, options: HttpOptions) -> ExchangeResponse:
    """It keeps nothing of a request, so one serves them all."""

    async def speak(exchange: Exchange) -> None:
        context = exchange.context
        request = validate(SpeechRequest, await exchange.read_json())
        request = await manager.router.with_voice_alias("speech", request.model, request)
        handler = await manager.speech_handler(context, request)
        streams = handler.streams(request)
        accepts_events = streams and EVENT_STREAM in exchange.headers.get("accept", "")
        as_events = request.stream_format == "sse" or (request.stream_format is None and accepts_events)
        send = _send_events if as_events else _send_bytes if streams else _send_file
        async with aclosing(handler.speak(context, request)) as events:
            start = await anext(events)
            assert isinstance(start, AudioStart)
            del request
            exchange.lease.release()
            exchange.reply_headers["x-sample-rate"] = str(start.format.rate)
            exchange.reply_headers["x-channels"] = str(start.format.channels)
            if context.seed is not None:
                exchange.reply_headers["x-seed"] = str(context.seed)
            await send(exchange, start.format, events)

    return ExchangeResponse(manager, options, speak, kind="speech", task="speech")


def speech_routes(manager: ModelManager, options: HttpOptions) -> APIRouter:
    router = APIRouter()

    @router.post(SPEECH_PATH, response_class=Response, responses={200: _REPLY}, openapi_extra=body_of(SpeechRequest))
    async def create_speech() -> Response:
        # Only a request under a root path comes this way. The rest take the shortcut in app.py.
        return speech_response(manager, options)

    return router


async def _send_bytes(exchange: Exchange, audio_format: AudioFormat, events: AsyncIterator[SpeechEvent]) -> None:
    exchange.reply_headers |= {"content-type": audio_format.media_type, "x-accel-buffering": "no"}
    async for event in events:
        if isinstance(event, AudioChunk):
            await exchange.write(event.data, event.seconds, event.last)


async def _send_events(exchange: Exchange, audio_format: AudioFormat, events: AsyncIterator[SpeechEvent]) -> None:
    exchange.error_event = "speech.audio.error"
    async for event in events:
        if isinstance(event, AudioChunk) and event.data:
            delta = {"type": "speech.audio.delta", "audio": event.data, "response_format": audio_format.name}
            await exchange.event(delta, event.seconds)
        elif isinstance(event, WordTimes):
            await exchange.event({"type": "speech.audio.words", "words": event.words})
        elif isinstance(event, SpeechDone):
            truncated = exchange.context.truncated
            await exchange.event({"type": "speech.audio.done", "usage": event.usage.to_json(), "truncated": truncated})
    await exchange.write(b"", last=True)


async def _send_file(exchange: Exchange, audio_format: AudioFormat, events: AsyncIterator[SpeechEvent]) -> None:
    with SpooledTemporaryFile(_SPOOL_BYTES) as file:  # Hours of audio would not fit in memory.
        async for event in events:
            if isinstance(event, SpeechDone):
                done = event
            elif isinstance(event, AudioChunk) and file.tell() + len(event.data) < _SPOOL_BYTES:
                file.write(event.data)
            elif isinstance(event, AudioChunk):
                await asyncio.to_thread(file.write, event.data)
        size = file.tell()
        file.seek(0)
        file.write(done.final_header)
        file.seek(0)
        tokens = {
            "input": done.usage.input_tokens,
            "output": done.usage.output_tokens,
            "total": done.usage.total_tokens,
            "input-text": done.usage.text_tokens,
            "input-audio": done.usage.reference_tokens,
        }
        exchange.reply_headers |= {
            "content-type": audio_format.media_type,
            "content-length": str(size),
            "x-audio-truncated": str(exchange.context.truncated).lower(),
            **{f"{prefix}-{key}-tokens": str(n) for key, n in tokens.items() for prefix in ("x", "x-vllm-omni")},
        }
        if exchange.context.words is not None:
            exchange.reply_headers |= _word_times_header(exchange.context)
        while data := file.read(_SPOOL_BYTES // 16):
            await exchange.write(data, done.seconds * len(data) / size)
        await exchange.write(b"", last=True)


def _word_times_header(context: RequestContext) -> dict[str, str]:
    words = context.words or []
    # JSON's escapes keep any word within what a header may hold. A word takes far more than one byte.
    value = json.dumps(msgspec.to_builtins(words[:_MAX_HEADER_BYTES]), separators=(",", ":")).replace("\x7f", "\\u007f")
    if len(value) <= _MAX_HEADER_BYTES:
        return {"x-word-timestamps": value}
    return {"x-word-timestamps-omitted": f"{len(words)} words; see /v1/audio/speech/{context.id}"}
