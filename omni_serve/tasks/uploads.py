"""Decodes the JSON and the media that callers send, outside the API process and within a budget."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.clips import Clip, decode_clip, read_reference_clip
from omni_serve.media.audio.decoding import ClipError, ClipLimits, ClipTooLongError, Damage
from omni_serve.media.audio.headerless import with_header
from omni_serve.media.images import (
    ImageError,
    Pixels,
    convert_to_jpeg,
    decode_image,
    decode_mask,
    image_size,
    is_heic,
)
from omni_serve.media.video_clips import VideoClip, VideoLimits, reduce_video
from omni_serve.pipeline.process_pool import MAX_PROCESSES, ProcessPool
from omni_serve.tasks.budget import Budget
from omni_serve.tasks.media_urls import read_media
from omni_serve.tasks.settings import Settings
from omni_serve.validation import parse_object

Wave = NDArray[np.float32]
T = TypeVar("T")

SHORT_SECONDS = 60.0
"""A recording up to this long never waits for longer ones."""
MAX_HELD_SECONDS = 4 * 3600.0
"""How much of a chat's longer clips is held decoded at once: 900 MB at 16 kHz. Others wait, still compressed."""
MAX_SPOOLED_SECONDS = 32 * 3600.0
"""Likewise for the recordings to transcribe, which are decoded to disk: 3.7 GB."""
MAX_IMAGE_PIXELS = 64_000_000
_INLINE_JSON_BYTES = 2**21
"""Up to this size, JSON is parsed on the event loop, in a few milliseconds."""


class Uploads:
    """All the models of a server share one. In each method, `param` is the request field to name in an error."""

    def __init__(self, settings: Settings) -> None:
        self.processes = ProcessPool()
        self._settings = settings
        self.long_decodes = asyncio.Semaphore(MAX_PROCESSES // 2)  # The other processes stay free for short ones.
        self.on_disk = Budget(MAX_SPOOLED_SECONDS)
        self._in_memory = Budget(MAX_HELD_SECONDS)

    async def parse_json(self, data: bytes) -> dict[str, Any]:
        return parse_object(data) if len(data) <= _INLINE_JSON_BYTES else await self.processes.run(parse_object, data)

    async def read_audio(self, url: str, param: str) -> bytes:
        media = await read_media(url, param, self._settings)
        return with_header(media.data, param, media.media_type, media.name)

    async def read_image(self, image: str | bytes, param: str, max_aspect_ratio: float) -> tuple[bytes, int]:
        """From a URL or a file's bytes to a file that plain Pillow reads, and its number of pixels."""
        data, size = await self._checked_image(image, param)
        if max(size) > max_aspect_ratio * min(size):
            raise InvalidRequestError(
                param, f"`{param}` has one side over {max_aspect_ratio} times the other. Crop it."
            )
        return (await self._run_decoder(convert_to_jpeg, data, param) if is_heic(data) else data), math.prod(size)

    async def decode_image(self, image: str | bytes, param: str) -> Pixels:
        data, _ = await self._checked_image(image, param)
        return await self._run_decoder(decode_image, data, param)

    async def decode_mask(self, image: str | bytes, param: str) -> NDArray[np.uint8]:
        data, _ = await self._checked_image(image, param)
        return await self._run_decoder(decode_mask, data, param)

    async def _checked_image(self, image: str | bytes, param: str) -> tuple[bytes, tuple[int, int]]:
        data = image if isinstance(image, bytes) else (await read_media(image, param, self._settings)).data
        size = await self.processes.run(image_size, data)
        if size is None:
            raise InvalidRequestError(param, f"`{param}` is not an image. Send PNG, JPEG, WebP or GIF.")
        if math.prod(size) > MAX_IMAGE_PIXELS:
            raise InvalidRequestError(param, f"`{param}` has over {MAX_IMAGE_PIXELS:,} pixels. Scale it down.")
        return data, size

    async def _run_decoder(self, decode: Callable[[bytes], T], data: bytes, param: str) -> T:
        try:
            return await self.processes.run(decode, data)
        except ImageError as error:
            raise InvalidRequestError(param, f"`{param}` {error}") from None

    async def read_video(self, url: str, param: str, limits: VideoLimits) -> VideoClip:
        media = await read_media(url, param, self._settings)
        with naming(param):
            async with self.long_decodes:
                return await self.processes.run(reduce_video, media.data, limits)

    async def reference_clip(self, data: bytes, param: str, limits: ClipLimits) -> Clip:
        with naming(param):
            return await self.processes.run(read_reference_clip, data, limits)

    @asynccontextmanager
    async def recording(self, data: bytes, param: str, limits: ClipLimits) -> AsyncIterator[tuple[Wave, Damage | None]]:
        """Mono samples, in memory. A long recording counts against the budget until the context is left."""
        with self._in_memory.share() as share:
            with naming(param):
                decoded = await self._decode_if_short(data, limits)
                if decoded is None:
                    await share.grow_to(limits.longest)
                    async with self.long_decodes:
                        decoded = await self.processes.run(decode_clip, data, limits)
                    share.shrink_to(len(decoded[0]) / limits.sample_rate)
            yield decoded

    async def _decode_if_short(self, data: bytes, limits: ClipLimits) -> tuple[Wave, Damage | None] | None:
        """A file's header may be wrong about its length, so only decoding it tells."""
        try:
            return await self.processes.run(
                decode_clip, data, replace(limits, longest=min(limits.longest, SHORT_SECONDS))
            )
        except ClipTooLongError:
            return None


@contextmanager
def naming(param: str) -> Iterator[None]:
    """Turns a ClipError into a refusal of the request field `param`."""
    try:
        yield
    except ClipError as error:
        raise InvalidRequestError(param, f"`{param}` {error}") from None
