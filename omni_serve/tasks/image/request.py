"""The bodies of POST /v1/images/generations and /v1/images/edits, and the fields that they share with videos."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from omni_serve.errors import InvalidRequestError
from omni_serve.media.images import ImageFormat

MAX_IMAGES = 10
MAX_SOURCES = 16
MIN_SIDE = 64
MAX_SIDE = 3840
MAX_ASPECT_RATIO = 3
Prompt = Annotated[str, Field(max_length=32_000)]
Scale = Annotated[float, Field(ge=0, le=100)]

_SIZE = re.compile(r"\s*(\d{1,5})\s*[x\N{MULTIPLICATION SIGN}*]\s*(\d{1,5})\s*", re.ASCII)
SOURCE_FIELDS = ("image", "images", "url")
FIRST_FRAME_FIELDS = ("input_reference", "image_reference")
_HINTS = ("quality", "style", "moderation", "input_fidelity", "complexity")
"""OpenAI's clients send these whatever the model, so they are ignored, and not refused."""


class ImageExtras(BaseModel):
    model_config = ConfigDict(extra="forbid")

    raw: bool = False
    """Turns off the step cache, if the server has one."""


class DiffusionRequest(BaseModel):
    """A form gives every value as a string, so numbers and booleans may be strings. Unknown fields are ignored."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)
    model_dependent: ClassVar[tuple[str, ...]] = (
        "negative_prompt",
        "num_inference_steps",
        "guidance_scale",
        "true_cfg_scale",
    )
    """The fields that only some models honour."""
    not_offered: ClassVar[tuple[str, ...]] = (
        "mask_image", "reference_image", "strength", "lora", "layers", "flow_shift", "system_prompt", "bot_task",
    )  # fmt: skip
    misplaced: ClassVar[dict[str, str]] = {}
    """The fields in which other routes take a picture, each with what to do instead."""

    prompt: Prompt
    model: Annotated[str, Field(max_length=1024)] | None = None
    size: Annotated[str, Field(max_length=32)] = "auto"
    negative_prompt: Prompt | None = None
    num_inference_steps: Annotated[int, Field(ge=1, le=200)] | None = None
    guidance_scale: Scale | None = None
    true_cfg_scale: Scale | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    extra_params: ImageExtras | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {key: value for key, value in body.items() if value is not None}
        for key in cls.not_offered:
            if given.get(key):
                raise InvalidRequestError(key, f"No model here offers `{key}`. Leave it out.", "unsupported_parameter")
        for key, advice in cls.misplaced.items():
            if given.get(key):
                raise InvalidRequestError(key, f"`{key}` is not taken here. {advice}", "unsupported_parameter")
        for spellings in (SOURCE_FIELDS, FIRST_FRAME_FIELDS):
            if len(used := [key for key in spellings if key in given]) > 1 and any(map(given.get, used)):
                raise InvalidRequestError(used[0], f"Give either `{used[0]}` or `{used[1]}`.")
        if "width" not in given and "height" not in given:
            return given
        if "width" not in given or "height" not in given or given.get("size", "auto") != "auto":
            raise InvalidRequestError("size", "Give either `size`, or both `width` and `height`.")
        return given | {"size": f"{given['width']}x{given['height']}"}

    @field_validator("extra_params", mode="before")
    @classmethod
    def _parse_json(cls, extras: Any) -> Any:
        return from_json(extras) if isinstance(extras, str) else extras

    @field_validator("prompt")
    @classmethod
    def _refuse_blank(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("it must not be blank")
        return text

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str) -> str:
        if size.strip().lower() == "auto":
            return "auto"
        if not (match := _SIZE.fullmatch(size.lower())):
            raise ValueError("it must be auto or WIDTHxHEIGHT, such as 1024x768")
        sides = [int(side) for side in match.groups()]
        if min(sides) < MIN_SIDE or max(sides) > min(MAX_SIDE, MAX_ASPECT_RATIO * min(sides)):
            limits = f"from {MIN_SIDE} to {MAX_SIDE}, and at most {MAX_ASPECT_RATIO} times the other"
            raise ValueError(f"each side must be {limits}")
        return f"{sides[0]}x{sides[1]}"

    @property
    def raw(self) -> bool:
        return self.extra_params is not None and self.extra_params.raw

    @property
    def dimensions(self) -> tuple[int, int] | None:
        """The width and the height, or None for the model's own."""
        width, _, height = self.size.partition("x")
        return (int(width), int(height)) if height else None


class ImageRequest(DiffusionRequest):
    misplaced: ClassVar = dict.fromkeys(
        (*SOURCE_FIELDS, "mask", *FIRST_FRAME_FIELDS), "To edit a picture, send it to /v1/images/edits as `image`."
    )

    n: Annotated[int, Field(ge=1, le=MAX_IMAGES)] = 1
    output_format: ImageFormat = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100
    background: Literal["auto", "opaque"] = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False
    partial_images: Annotated[int, Field(ge=0, le=3)] = 0

    @field_validator("output_format", mode="before")
    @classmethod
    def _accept_jpg(cls, name: Any) -> Any:
        return name.lower().replace("jpg", "jpeg") if isinstance(name, str) else name

    @property
    def ignored_fields(self) -> tuple[str, ...]:
        extra = self.model_extra or {}
        return tuple(name for name in _HINTS if extra.get(name, "auto") != "auto")


class ImageEditRequest(ImageRequest):
    model_dependent: ClassVar = (*DiffusionRequest.model_dependent, "mask")
    misplaced: ClassVar = dict.fromkeys(FIRST_FRAME_FIELDS, "Send the pictures to edit as `image`.")

    image: Annotated[
        list[str | bytes],
        Field(min_length=1, max_length=MAX_SOURCES, validation_alias=AliasChoices(*SOURCE_FIELDS)),
    ]
    """The pictures to edit: files, or URLs."""
    mask: str | bytes | None = None
    """As large as the first picture, and transparent where that is to change."""

    @field_validator("mask", mode="before")
    @classmethod
    def _unwrap_url(cls, mask: Any) -> Any:
        return unwrap_image_url(mask) or None

    @field_validator("image", mode="before")
    @classmethod
    def _unwrap_urls(cls, images: Any) -> Any:
        listed = images if isinstance(images, list) else [images]
        return [unwrap_image_url(image) for image in listed]


def unwrap_image_url(image: Any) -> Any:
    """Takes the URL out of `{"image_url": URL}`, or out of chat's `{"image_url": {"url": URL}}`."""
    match image:
        case {"image_url": str(url)} | {"image_url": {"url": str(url)}}:
            return url
        case dict():
            raise ValueError('it must be {"image_url": URL}; there are no stored files for a `file_id` to name')
        case str() | bytes() | None:
            return image
    raise ValueError('it must be one file, a URL or {"image_url": URL}')
