"""Serves image requests on one model: checks them, reads their pictures, and encodes the results."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import partial

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from omni_serve.errors import InvalidRequestError
from omni_serve.media.images import Pixels, encode_image
from omni_serve.pipeline.generation import Generate
from omni_serve.pipeline.messages import Progress
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.events import ImageDone, ImagePreview, ImageUsage
from omni_serve.tasks.image.adapter import ImageAdapter, ImageInput, Picture
from omni_serve.tasks.image.request import ImageEditRequest, ImageRequest
from omni_serve.tasks.speech.request import draw_seed
from omni_serve.tasks.uploads import Uploads

ImageEvent = ImagePreview | ImageDone

_MAX_SOURCE_ASPECT_RATIO = 8
_PARALLEL_IMAGES = 4
"""Of one request. Its other pictures wait behind later callers, so that a large `n` cannot hold them all up."""


class ImageHandler:
    def __init__(self, adapter: ImageAdapter, generate: Generate, uploads: Uploads) -> None:
        self.capabilities = adapter.capabilities
        self._generate = generate
        self._uploads = uploads

    async def draw(self, context: RequestContext, request: ImageRequest) -> AsyncGenerator[ImageEvent, None]:
        """Each picture as soon as it is done, after its previews. Closing the generator cancels the work."""
        self._check(request)
        context.ignored_fields = request.ignored_fields
        context.seed = draw_seed() if request.seed is None else request.seed
        width, height = request.dimensions or (None, None)
        async with context.slot():  # Before the sources are decoded, so that admission bounds their memory too.
            image_input = ImageInput(
                prompt=request.prompt,
                seed=context.seed,
                width=width,
                height=height,
                negative_prompt=request.negative_prompt,
                num_inference_steps=request.num_inference_steps,
                guidance_scale=request.guidance_scale,
                true_cfg_scale=request.true_cfg_scale,
                raw=request.raw,
                num_previews=request.partial_images if request.stream else 0,
            )
            if isinstance(request, ImageEditRequest):
                image_input = image_input.with_sources([await self._read_source(one) for one in request.image])
                if request.mask:
                    image_input = replace(image_input, mask=await self._read_mask(request.mask, image_input.sources[0]))
            async with aclosing(self._draw_all(context, request, image_input)) as events:
                async for event in events:
                    yield event

    async def warm_up(self, context: RequestContext) -> None:
        image_input = ImageInput(prompt="A red circle.", seed=0, width=256, height=256, num_inference_steps=2)
        if self.capabilities.max_sources:
            image_input = image_input.with_sources([np.zeros((64, 64, 3), np.uint8)])
        async for _ in self._draw_all(context, ImageRequest(prompt=image_input.prompt), image_input):
            pass

    def _check(self, request: ImageRequest) -> None:
        capabilities = self.capabilities
        capabilities.check(request)
        num_sources = len(request.image) if isinstance(request, ImageEditRequest) else 0
        if num_sources > capabilities.max_sources:
            message = f"`image` has {num_sources} pictures, and this model takes {capabilities.max_sources}."
            raise InvalidRequestError("image", message, "unsupported_parameter")

    async def _read_source(self, image: str | bytes) -> Pixels:
        pixels = await self._uploads.decode_image(image, "image")
        sides = pixels.shape[:2]
        if max(sides) > _MAX_SOURCE_ASPECT_RATIO * min(sides):
            message = f"One side of `image` is over {_MAX_SOURCE_ASPECT_RATIO} times the other. Crop it."
            raise InvalidRequestError("image", message)
        return pixels

    async def _read_mask(self, image: str | bytes, source: Pixels) -> NDArray[np.uint8]:
        mask = await self._uploads.decode_mask(image, "mask")
        if mask.shape != source.shape[:2]:
            raise InvalidRequestError("mask", "`mask` must have the width and the height of the first `image`.")
        if mask.max() < 128:
            message = "`mask` has no transparent pixel. Send a PNG whose alpha is 0 where the picture is to change."
            raise InvalidRequestError("mask", message)
        return mask

    async def _draw_all(
        self, context: RequestContext, request: ImageRequest, image_input: ImageInput
    ) -> AsyncGenerator[ImageEvent, None]:
        events: asyncio.Queue[ImageEvent | Exception] = asyncio.Queue()
        turns = asyncio.Semaphore(_PARALLEL_IMAGES)
        steps_done: dict[str, list[int]] = {}  # For each activity, in the order in which they began.

        def note_progress(index: int, aside: Payload) -> None:
            progress = Progress.unpack(aside)
            done = steps_done.setdefault(progress.activity, [0] * request.n)
            done[index] = progress.done
            if progress.activity == next(reversed(steps_done)):  # A picture that lags does not take the report back.
                context.progress = Progress(progress.activity, sum(done), request.n * progress.total)

        async def draw_one(index: int) -> None:
            seed = (image_input.seed + index) % 2**64
            try:
                async with turns:
                    playback = Playback(time.monotonic(), live=False)
                    with closing(self._generate(context.next_generation_id(), playback)) as generation:
                        generation.on_aside = partial(note_progress, index)
                        generation.feed(replace(image_input, seed=seed).pack(), last=True)
                        async for payload in generation:
                            events.put_nowait(await self._encode(request, index, seed, Picture.unpack(payload)))
            except Exception as error:  # It is raised below, in the request's own task.
                events.put_nowait(error)

        tasks = [asyncio.create_task(draw_one(index)) for index in range(request.n)]
        remaining = request.n
        try:
            while remaining:
                event = await events.get()
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, ImageDone):
                    remaining -= 1
                    context.metrics.images.inc()
                yield event
        finally:
            # An error's traceback holds this frame and the queue, so neither may hold an error.
            event = None  # type: ignore[assignment]
            while not events.empty():
                events.get_nowait()
            for task in tasks:
                task.cancel()

    async def _encode(self, request: ImageRequest, index: int, seed: int, picture: Picture) -> ImageEvent:
        height, width, _ = picture.pixels.shape
        data = await self._uploads.processes.run(
            encode_image, picture.pixels, request.output_format, request.output_compression
        )
        if picture.is_preview:
            return ImagePreview(index=index, data=data, width=width, height=height)
        usage = ImageUsage(picture.text_tokens, picture.source_tokens, picture.output_tokens)
        return ImageDone(index=index, data=data, width=width, height=height, seed=seed, usage=usage)
