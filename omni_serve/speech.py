"""A speech request, and what a model's adapter does with one."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Protocol

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator

from omni_serve.errors import InvalidRequestError
from omni_serve.pipeline.payload import Payload

OPENAI_VOICES = (
    "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse",
)  # fmt: skip
DEFAULT_VOICE = "default"
Text = Annotated[str, Field(max_length=4096)]

# Fields that other servers define and this one does not offer, each with the values that ask for nothing.
_NOT_OFFERED: Mapping[str, tuple[object, ...]] = {
    "speed": (1,),
    "stream_format": ("audio",),
    "sample_rate": (24_000,),
    "word_timestamps": (False,),
    "speaker_embedding": (),
    "references": (),
    "initial_codec_chunk_frames": (),
    "ref_audio_2": (),
    "ambient_sound": (),
    "duration_seconds": (),
}
_MODEL_FIELDS = (
    "instructions", "language", "task_type", "ref_audio", "ref_text", "x_vector_only_mode",
    "non_streaming_mode", "max_new_tokens", "seed", "extra_params",
)  # fmt: skip


class SpeechRequest(BaseModel):
    """The body of POST /v1/audio/speech. Unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True)

    input: Text
    model: str | None = None
    voice: Annotated[str, Field(max_length=256, validation_alias=AliasChoices("voice", "speaker"))] = DEFAULT_VOICE
    response_format: Literal["mp3", "wav", "pcm"] = "mp3"
    stream: bool = True
    instructions: Text | None = None
    language: Annotated[str, Field(max_length=64)] | None = None
    task_type: Annotated[str, Field(max_length=64)] | None = None
    ref_audio: str | None = None
    ref_text: Text | None = None
    x_vector_only_mode: bool | None = None
    non_streaming_mode: bool | None = None
    max_new_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    extra_params: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_absent_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        given = {
            key: value
            for key, value in body.items()
            if value is not None and (value not in ("", {}) or key in ("input", "voice", "speaker"))
        }
        for key, harmless in _NOT_OFFERED.items():
            if key in given and given[key] not in harmless:
                advice = f"Leave it out or send {harmless[0]!r}." if harmless else "Leave it out."
                raise InvalidRequestError(key, f"This server cannot honour that `{key}`. {advice}", "unsupported_value")
        return given

    @field_validator("voice", mode="before")
    @classmethod
    def _unwrap_voice_object(cls, voice: Any) -> Any:
        return voice.get("id") if isinstance(voice, dict) else voice

    @field_validator("input", "voice")
    @classmethod
    def _refuse_blank(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("it must not be blank")
        return text

    def refuse_fields_outside(self, honoured: Collection[str], about_model: str) -> None:
        """A field that a model would have to ignore is an error. False asks for nothing."""
        for name in _MODEL_FIELDS:
            value = getattr(self, name)
            if value is not None and value is not False and name not in honoured:
                raise InvalidRequestError(name, f"`{name}` is not supported: {about_model}", "unsupported_parameter")

    def choose_voice(self, voices: Collection[str], aliases: Mapping[str, str]) -> str | None:
        """One of the model's lower-case `voices`, or None for its default, which unmapped OpenAI names get too."""
        name = self.voice.strip().lower()
        for candidate in (name, aliases.get(name)):
            if candidate in voices:
                return candidate
        if name == DEFAULT_VOICE or name in OPENAI_VOICES:
            return None
        known = ", ".join([DEFAULT_VOICE, *sorted(voices)])
        raise InvalidRequestError("voice", f"There is no voice '{self.voice}'. Use {known} or one of OpenAI's names.")


class Adapter(Protocol):
    """One model's face to the API, built from the stage config. It imports neither torch nor vLLM."""

    sample_rate: int

    def prepare(self, request: SpeechRequest) -> Payload:
        """Validate a request and make the first stage's input. Called from several threads."""

    def warm_up_request(self) -> SpeechRequest:
        """A short request that runs every stage."""
