"""POST /v1/audio/speech."""

import time

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from omni_serve.api.errors import invalid_body
from omni_serve.api.metrics import Metrics
from omni_serve.api.reply import AudioReply
from omni_serve.api.service import Service, new_request_id
from omni_serve.audio.encoders import ENCODERS
from omni_serve.errors import InvalidRequestError
from omni_serve.pipeline.messages import Open
from omni_serve.speech import SpeechRequest

MAX_BODY_BYTES = 32 * 2**20
_BODY = {"required": True, "content": {"application/json": {"schema": SpeechRequest.model_json_schema()}}}
_REPLY = {"description": "The audio.", "content": {encoder.media_type: {} for encoder in ENCODERS.values()}}


def speech_routes(service: Service, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    @router.post(
        "/v1/audio/speech", response_class=Response, responses={200: _REPLY}, openapi_extra={"requestBody": _BODY}
    )
    async def create_speech(http: Request) -> Response:
        arrived_at = time.monotonic()
        try:
            request = await _read(http)
            payload = await service.prepare(request)
        except InvalidRequestError:
            metrics.requests.labels("rejected").inc()
            raise
        encoder = ENCODERS[request.response_format](service.adapter.sample_rate)
        return AudioReply(service, metrics, Open(new_request_id(), arrived_at, request.stream), payload, encoder)

    return router


async def _read(http: Request) -> SpeechRequest:
    body = bytearray()
    try:
        async for piece in http.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise InvalidRequestError(None, f"The body is over {MAX_BODY_BYTES >> 20} MiB.", "body_too_large", 413)
        return SpeechRequest.model_validate_json(body)
    except ClientDisconnect:
        raise InvalidRequestError(None, "The body ended early.", "invalid_json") from None
    except ValidationError as error:
        raise invalid_body(error) from None
