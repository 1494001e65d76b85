"""What the image handler expects of a model that draws, and the payloads between them."""

from abc import ABC
from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt
from typing import ClassVar, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from omni_serve.errors import InvalidRequestError
from omni_serve.media.images import Pixels
from omni_serve.pipeline.payload import PayloadSchema
from omni_serve.tasks.image.request import MAX_ASPECT_RATIO, MAX_SIDE, DiffusionRequest


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageCapabilities:
    summary: str
    """Completes "That is not supported: ...", saying what the model does instead."""
    fields: frozenset[str]
    """The optional request fields that it honours."""
    size_multiple: int
    """Each side of a `size` must divide by this."""
    max_pixels: int
    """The largest `size` that its memory is planned for."""
    max_side: int = MAX_SIDE
    min_steps: int = 1
    max_sources: int = 0
    """How many pictures an edit may have."""
    needs_source: bool = False
    """Whether it only edits, and makes no picture from a prompt alone."""

    def check(self, request: DiffusionRequest) -> None:
        for name in request.model_dependent:
            if getattr(request, name) not in (None, "") and name not in self.fields:
                raise InvalidRequestError(name, f"`{name}` is not supported: {self.summary}", "unsupported_parameter")
        if (request.num_inference_steps or self.min_steps) < self.min_steps:
            message = f"With this model, `num_inference_steps` is {self.min_steps} or more."
            raise InvalidRequestError("num_inference_steps", message)
        if request.dimensions:
            self._check_size(*request.dimensions)

    def _check_size(self, width: int, height: int) -> None:
        if max(width, height) > self.max_side:
            rule = f"each side of `size` is at most {self.max_side}"
        elif width * height > self.max_pixels:
            rule = f"`size` may have {self.max_pixels:,} pixels"
        elif width % self.size_multiple or height % self.size_multiple:
            rule = f"each side of `size` must divide by {self.size_multiple}"
        else:
            return
        raise InvalidRequestError("size", f"With this model, {rule}. Try {self._fitting_size(width, height)}.")

    def _fitting_size(self, width: int, height: int) -> str:
        """A size that it makes, of about that shape and no larger."""
        short, long = sorted((width, height))
        new_long = min(long, self.max_side, isqrt(self.max_pixels * long // short))
        new_short = short * new_long // long // self.size_multiple * self.size_multiple
        new_long = min(new_long // self.size_multiple * self.size_multiple, MAX_ASPECT_RATIO * new_short)
        return f"{new_long}x{new_short}" if width > height else f"{new_short}x{new_long}"


class ImageInput(PayloadSchema, frozen=True, kw_only=True):
    """One picture to make. A setting that is None has the default of the model's own pipeline."""

    prompt: str
    seed: int
    width: int | None = None
    height: int | None = None
    negative_prompt: str | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None
    num_previews: int = 0
    raw: bool = False
    """Whether every step must run, even where the stage has a step cache."""
    source_bytes: NDArray[np.uint8] | None = None
    """The pixels of an edit's pictures, end to end."""
    source_shapes: list[list[int]] = []
    mask: NDArray[np.uint8] | None = None
    """[height, width] of the first source: 255 where it is to change, and 0 where it is to stay."""

    def with_sources(self, sources: Sequence[Pixels]) -> Self:
        source_bytes = np.concatenate([pixels.ravel() for pixels in sources])
        return replace(self, source_bytes=source_bytes, source_shapes=[list(pixels.shape) for pixels in sources])

    @property
    def sources(self) -> list[Pixels]:
        if self.source_bytes is None:
            return []
        parts = np.split(self.source_bytes, np.cumsum(np.prod(self.source_shapes, axis=1))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.source_shapes, strict=True)]


class Picture(PayloadSchema, frozen=True, kw_only=True):
    """What the last stage emits: any previews, and then the result."""

    pixels: Pixels
    is_preview: bool = False
    text_tokens: int = 0
    source_tokens: int = 0
    output_tokens: int = 0


class ImageAdapter(ABC):
    """Built as `Adapter(stage_config)`. Its first stage gets an `ImageInput`."""

    capabilities: ImageCapabilities
    may_edit: ClassVar[bool] = True
    """False if no checkpoint of its family edits. `omni-serve models` reads it, without a checkpoint."""
