"""The arguments and results of the Python API's methods for pictures and videos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from omni_serve.errors import InvalidRequestError
from omni_serve.media.images import ImageFormat
from omni_serve.tasks.image.request import ImageEditRequest, ImageRequest
from omni_serve.tasks.video.request import VideoRequest
from omni_serve.validation import refuse_unknown, validate

ImageFile = str | Path | bytes
"""A picture's path, or its file's bytes."""


class _DiffusionFields(TypedDict, total=False):
    model: str
    size: str
    width: int
    height: int
    negative_prompt: str
    num_inference_steps: int
    guidance_scale: float
    true_cfg_scale: float
    seed: int
    extra_params: dict[str, bool]


class ImageFields(_DiffusionFields, total=False):
    """Those of POST /v1/images/generations."""

    n: int
    output_format: ImageFormat
    output_compression: int


class VideoFields(_DiffusionFields, total=False):
    """Those of POST /v1/videos."""

    seconds: float
    num_frames: int
    fps: int
    generate_sound: bool


@dataclass(frozen=True, slots=True)
class Picture:
    data: bytes
    """A whole file, in the `output_format`."""
    width: int
    height: int
    seed: int


@dataclass(frozen=True, slots=True)
class Video:
    data: bytes
    """A whole MP4 file."""
    width: int
    height: int
    seconds: float
    seed: int


def make_image_request(
    prompt: str, images: Sequence[ImageFile], options: Mapping[str, object], mask: ImageFile | None = None
) -> ImageRequest:
    refuse_unknown(options, ImageFields.__optional_keys__)
    if isinstance(images, ImageFile):
        images = [images]
    if mask is not None and not images:
        raise InvalidRequestError("mask", "`mask` is for an edit. Give the picture to edit in `images`.")
    files = [_read(image, "image") for image in images]
    fields = {**options, "prompt": prompt, "image": files, "mask": None if mask is None else _read(mask, "mask")}
    return validate(ImageEditRequest if files else ImageRequest, fields)


def make_video_request(prompt: str, image: ImageFile | None, options: Mapping[str, object]) -> VideoRequest:
    refuse_unknown(options, VideoFields.__optional_keys__)
    first_frame = None if image is None else _read(image, "image")
    return validate(VideoRequest, {**options, "prompt": prompt, "input_reference": first_frame})


def _read(image: ImageFile, param: str) -> bytes:
    try:
        data = image if isinstance(image, bytes) else Path(image).read_bytes()
    except OSError as error:
        raise InvalidRequestError(param, f"Cannot read {error.filename}: {error.strerror}.") from None
    if not data:  # A request takes an empty field as one that was left out.
        raise InvalidRequestError(param, f"`{param}` is an empty file.")
    return data
