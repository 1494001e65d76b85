"""What each Qwen3-TTS checkpoint can do, and how a request is validated and turned into a session."""

from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cachetools import LRUCache
from msgspec.structs import replace
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from omni_serve.checkpoints import read_json
from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.clips import ClipLimits, tone_data_url
from omni_serve.models.qwen.config import GenerationConfig
from omni_serve.models.qwen.controls import Controls
from omni_serve.models.qwen3_tts.config import CodecConfig, ModelConfig
from omni_serve.models.qwen3_tts.fields import CACHED_CLIPS, ClipKey, EncodedClip, TalkerInput
from omni_serve.models.qwen3_tts.prompt import prompt_length
from omni_serve.models.qwen3_tts.session import Qwen3TtsSession
from omni_serve.models.qwen3_tts.tokenizer import TextTokenizer
from omni_serve.models.segments import talker_context
from omni_serve.pipeline.config import PipelineConfig
from omni_serve.tasks.languages import match_language
from omni_serve.tasks.speech.adapter import SpeechAdapter, SpeechCapabilities, SpeechSession, VoicePrompt
from omni_serve.tasks.speech.request import SpeechOptions, SpeechRequest, draw_seed, is_built_in
from omni_serve.validation import validate

MIN_CLIP_SECONDS = 1.0
MAX_CLIP_SECONDS = 30.0
_CLIP_PADDING_SECONDS = 0.5
"""Silence to append to a reference clip. Without it, the new speech would begin with the clip's last sound."""

_DEFAULT_VOICE = "vivian"
_VOICE_ALIASES = {
    **dict.fromkeys(("alloy", "coral", "nova"), "vivian"),
    **dict.fromkeys(("marin", "sage", "shimmer"), "serena"),
    **dict.fromkeys(("ash", "cedar", "onyx", "verse"), "ryan"),
    **dict.fromkeys(("ballad", "echo", "fable"), "aiden"),
}
_COMMON_FIELDS = (
    "language", "task_type", "non_streaming_mode", "max_new_tokens", "initial_codec_chunk_frames", "seed",
    "extra_params", "voice_state",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class _Task:
    """One kind of checkpoint, as the API's `task_type` names it."""

    name: str
    fields: tuple[str, ...]
    """The request fields that it honours besides the common ones."""
    description: str
    """Completes an error message about a request that it cannot serve."""


_TASKS = {
    "custom_voice": _Task(
        "CustomVoice",
        ("instructions",),
        "this CustomVoice model speaks in preset voices. Cloning needs a Base model, and instructions a 1.7B one.",
    ),
    "voice_design": _Task(
        "VoiceDesign",
        ("instructions",),
        "this VoiceDesign model makes a voice from `instructions`. Cloning needs a Base model.",
    ),
    "base": _Task(
        "Base",
        ("ref_audio", "ref_text", "x_vector_only_mode", "speaker_embedding"),
        "this Base model clones the voice in `ref_audio`. Instructions need a CustomVoice or VoiceDesign model.",
    ),
}


class _Anchor(BaseModel):
    """A `voice_state` that a caller sends back."""

    model_config = ConfigDict(strict=True)

    text: Annotated[str, Field(min_length=1, max_length=4096)]
    codes: Annotated[list[list[Annotated[int, Field(ge=0)]]], Field(min_length=1, max_length=2048)]


class Qwen3TtsAdapter(SpeechAdapter):
    def __init__(self, pipeline: PipelineConfig) -> None:
        folder = Path(str(pipeline.model))
        self._config = ModelConfig.read(folder)
        self._codec = CodecConfig.read(folder)
        self._defaults = read_json(folder / "generation_config.json", GenerationConfig)
        self._tokenizer = TextTokenizer(folder, self._config)
        self._task = _TASKS[self._config.tts_model_type]
        self._clones = self._config.tts_model_type == "base"
        fields = {*_COMMON_FIELDS, *self._task.fields}
        if (self._config.tts_model_type, self._config.tts_model_size) == ("custom_voice", "0b6"):
            fields.remove("instructions")  # The 0.6B model was not trained to follow instructions.
        talker = self._config.talker_config
        self._speakers = {name.lower(): id_ for name, id_ in talker.spk_id.items()}
        self._dialects = {name.lower(): dialect for name, dialect in talker.spk_is_dialect.items()}
        self._languages = {name: id_ for name, id_ in talker.codec_language_id.items() if "dialect" not in name}
        self._default_controls = self._controls({})
        self._max_context = talker_context(pipeline)
        self._encoded_clips: LRUCache[ClipKey, EncodedClip] = LRUCache(CACHED_CLIPS)
        clip_limits = ClipLimits(self._codec.input_sample_rate, MIN_CLIP_SECONDS, MAX_CLIP_SECONDS)
        self.capabilities = SpeechCapabilities(
            sample_rate=self._codec.output_sample_rate,
            summary=self._task.description,
            fields=frozenset(fields),
            extra_params=frozenset(Controls.model_fields),
            frame_seconds=self._codec.frame_seconds,
            voices=tuple(sorted(self._speakers)) if self._config.tts_model_type == "custom_voice" else (),
            languages=tuple(name.title() for name in sorted(self._languages)),
            clips=clip_limits if self._clones else None,
            designs_voices=self._config.tts_model_type == "voice_design",
            follows_tokens=True,
            normalization="markdown",
        )

    def create_session(self, options: SpeechOptions, voice_prompt: VoicePrompt | None) -> SpeechSession:
        if options.task_type and options.task_type.lower() != self._task.name.lower():
            raise InvalidRequestError("task_type", f"`task_type` must be {self._task.name}: {self._task.description}")
        controls, sampling = self._controls(options.extra_params) if options.extra_params else self._default_controls
        speaker = self._choose_speaker(options)
        voice_prompt = voice_prompt or VoicePrompt()
        instruction = " ".join(filter(None, [voice_prompt.description, options.instructions]))
        template = TalkerInput(
            instruction_ids=np.array(self._tokenizer.encode_instruction(instruction), np.int64),
            role_ids=np.zeros(3, np.int64),  # A placeholder of the right length. Each segment has the real ids.
            text_ids=np.zeros(0, np.int64),
            language_id=self._language_id(options.language, speaker),
            speaker_id=self._speakers[speaker] if speaker else None,
            text_up_front=not self._clones if options.non_streaming_mode is None else options.non_streaming_mode,
            length=[0, 0],
            max_frames=0,
            seed=draw_seed() if options.seed is None else options.seed,
            sampling=sampling,
            repetition_penalty=controls.repetition_penalty or self._defaults.repetition_penalty,
        )
        reference_frames = 0
        if self._clones:
            template = self._with_cloned_voice(template, voice_prompt, raw=controls.raw)
            if template.clip is not None and template.in_context:
                reference_frames = ceil((len(template.clip) + template.clip_padding) / self._codec.decode_upsample_rate)
        session = Qwen3TtsSession(
            tokenizer=self._tokenizer,
            template=template,
            free_positions=self._max_context - prompt_length(template, self._config) - reference_frames,
            reference_frames=reference_frames,
            raw_max_frames=self._defaults.max_new_tokens if controls.raw else None,
            encoded_clips=self._encoded_clips,
        )
        if options.voice_state and (controls.raw or template.in_context):
            raise InvalidRequestError(
                "voice_state", "`voice_state` cannot go with `raw`, or a clip with its transcript."
            )
        if anchor := self._checked_anchor(options.voice_state) if options.voice_state else voice_prompt.voice_state:
            session.set_anchor(anchor)
        return session

    def _controls(self, extra_params: dict[str, Any]) -> tuple[Controls, NDArray[np.float32]]:
        """With their table of sampling settings."""
        controls = validate(Controls, extra_params, "extra_params")
        return controls, controls.sampling(self._defaults, self._config.talker_config.num_code_groups)

    def _checked_anchor(self, voice_state: dict[str, Any]) -> dict[str, Any]:
        """A code outside the codebooks would stop the GPU's worker, for every caller."""
        anchor = validate(_Anchor, voice_state, "voice_state")
        talker = self._config.talker_config
        size = talker.code_predictor_config.vocab_size
        if any(len(frame) != talker.num_code_groups or max(frame) >= size for frame in anchor.codes):
            raise InvalidRequestError("voice_state", "`voice_state` was not made by this model.")
        return anchor.model_dump()

    def warm_up_request(self) -> SpeechRequest:
        if self._clones:
            return SpeechRequest(input="Hi", max_new_tokens=3, ref_text="A", ref_audio=tone_data_url(MIN_CLIP_SECONDS))
        return SpeechRequest(input="Hi", max_new_tokens=3)

    def _choose_speaker(self, options: SpeechOptions) -> str | None:
        if self._clones and not is_built_in(options.voice):
            raise InvalidRequestError(
                "voice", f"There is no stored `voice` '{options.voice}'. Create it, or send `ref_audio`."
            )
        chosen = options.choose_voice(self._speakers, _VOICE_ALIASES)
        if self._config.tts_model_type != "custom_voice":
            return None
        return chosen or (_DEFAULT_VOICE if _DEFAULT_VOICE in self._speakers else next(iter(self._speakers), None))

    def _language_id(self, language: str | None, speaker: str | None) -> int | None:
        name = (match_language(language, self.capabilities.languages) or "auto").lower()
        dialect = self._dialects.get(speaker or "")
        if isinstance(dialect, str) and name in ("auto", "chinese"):
            return self._config.talker_config.codec_language_id[dialect]
        return self._languages.get(name)

    def _with_cloned_voice(self, template: TalkerInput, voice_prompt: VoicePrompt, raw: bool) -> TalkerInput:
        if voice_prompt.embedding is not None:
            given = len(voice_prompt.embedding)
            width = self._config.talker_config.hidden_size
            if given != width:
                message = f"`speaker_embedding` has {given} numbers, and this model's have {width}."
                raise InvalidRequestError("speaker_embedding", message)
            return replace(template, x_vector=voice_prompt.embedding)
        if voice_prompt.clip is None:
            message = f"`ref_audio` or a stored `voice` is required: {self._task.description}"
            raise InvalidRequestError("ref_audio", message, "missing_required_parameter")
        template = replace(template, clip=voice_prompt.clip.samples, clip_digest=voice_prompt.clip.digest)
        if voice_prompt.transcript is None:
            return template
        _, ids = self._tokenizer.encode_text(voice_prompt.transcript if raw else voice_prompt.transcript.strip())
        padding = 0 if raw else round(_CLIP_PADDING_SECONDS * self._codec.input_sample_rate)
        return replace(template, text_ids=np.array(ids), in_context=True, clip_padding=padding)
