"""The body of POST /v1/videos."""

from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, field_validator, model_validator
from pydantic_core import from_json

from omni_serve.errors import InvalidRequestError
from omni_serve.tasks.image.request import FIRST_FRAME_FIELDS, SOURCE_FIELDS, DiffusionRequest, unwrap_image_url


class VideoRequest(DiffusionRequest):
    model_dependent: ClassVar = (*DiffusionRequest.model_dependent, "fps")
    not_offered: ClassVar = (
        *DiffusionRequest.not_offered,
        "mask",
        "aspect_ratio",
        "video_reference",
        "audio_reference",
    )
    misplaced: ClassVar = dict.fromkeys(SOURCE_FIELDS, "Send a video's first frame as `input_reference`.")

    seconds: Annotated[float, Field(gt=0, le=3600)] | None = None
    num_frames: Annotated[int, Field(ge=1, le=100_000)] | None = None
    fps: Annotated[int, Field(ge=1, le=60)] | None = None
    generate_sound: bool | None = None
    input_reference: Annotated[str | bytes | None, Field(validation_alias=AliasChoices(*FIRST_FRAME_FIELDS))] = None
    """The first frame: a file, or a URL."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_several(cls, body: Any) -> Any:
        if isinstance(body, dict) and body.get("n") not in (None, 1, "1"):
            raise InvalidRequestError("n", "`n` must be 1: a request makes one video.", "unsupported_parameter")
        return body

    @field_validator("input_reference", mode="before")
    @classmethod
    def _unwrap_url(cls, reference: Any) -> Any:
        """In a form, vLLM-Omni's clients send the object as JSON."""
        if isinstance(reference, str) and reference.startswith("{"):
            reference = from_json(reference)
        if isinstance(reference, list) and len(reference) == 1:
            (reference,) = reference
        return unwrap_image_url(reference)
