"""POST /v1/images/generations and /v1/images/edits."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from omni_serve.entrypoints.http.exchange import Exchange, ExchangeResponse
from omni_serve.entrypoints.http.forms import read_image_form
from omni_serve.entrypoints.http.json_pieces import LargeBytes
from omni_serve.entrypoints.http.openapi import body_of
from omni_serve.entrypoints.http.options import HttpOptions
from omni_serve.serving.manager import ModelManager
from omni_serve.tasks.events import ImageDone, ImageUsage
from omni_serve.tasks.image.handler import ImageEvent
from omni_serve.tasks.image.request import ImageEditRequest, ImageRequest
from omni_serve.validation import validate


def image_routes(manager: ModelManager, options: HttpOptions) -> APIRouter:
    router = APIRouter()

    async def draw(is_edit: bool, exchange: Exchange) -> None:
        request = validate(ImageEditRequest if is_edit else ImageRequest, await read_image_form(exchange))
        handler = manager.image_handler(exchange.context, request)
        exchange.error_event = "error"
        async with aclosing(handler.draw(exchange.context, request)) as events:
            if request.stream:
                await _send_events(exchange, request, events, "image_edit" if is_edit else "image_generation")
                return
            images = [event async for event in events if isinstance(event, ImageDone)]
        await exchange.large_json(_whole_reply(request, sorted(images, key=lambda image: image.index)))

    @router.post("/v1/images/generations", openapi_extra=body_of(ImageRequest))
    async def create_image() -> Response:
        return ExchangeResponse(manager, options, partial(draw, False), kind="image", task="image")

    @router.post("/v1/images/edits", openapi_extra=body_of(ImageEditRequest, "multipart/form-data"))
    async def edit_image() -> Response:
        return ExchangeResponse(manager, options, partial(draw, True), kind="image", task="image_edit")

    return router


async def _send_events(exchange: Exchange, request: ImageRequest, events: AsyncIterator[ImageEvent], kind: str) -> None:
    previews: Counter[int] = Counter()
    async for event in events:
        fields: dict[str, Any]
        if isinstance(event, ImageDone):
            fields = {"type": f"{kind}.completed", "usage": event.usage.to_json(), "seed": event.seed}
        else:
            fields = {"type": f"{kind}.partial_image", "partial_image_index": previews[event.index]}
            previews[event.index] += 1
        fields |= {"b64_json": event.data, "index": event.index, "created_at": int(time.time()), "quality": "auto"}
        await exchange.event(fields | _description(request, event))
    await exchange.write(b"", last=True)


def _whole_reply(request: ImageRequest, images: list[ImageDone]) -> dict[str, Any]:
    """Nothing is stored, so a `url` is a data URL."""
    if request.response_format == "url":
        prefix = f"data:image/{request.output_format};base64,"
        data = [{"url": LargeBytes(image.data, prefix), "seed": image.seed} for image in images]
    else:
        data = [{"b64_json": LargeBytes(image.data), "seed": image.seed} for image in images]
    first = images[0].usage
    usage = ImageUsage(first.text_tokens, first.source_tokens, sum(image.usage.output_tokens for image in images))
    return {"created": int(time.time()), "data": data, "usage": usage.to_json()} | _description(request, images[0])


def _description(request: ImageRequest, image: ImageEvent) -> dict[str, str]:
    size = f"{image.width}x{image.height}"
    return {"size": size, "output_format": request.output_format, "background": "opaque"}
