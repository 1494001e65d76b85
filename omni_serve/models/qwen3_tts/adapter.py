"""What each Qwen3-TTS checkpoint can do, and the checks and tokenisation that turn a request into a Script."""

import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from omni_serve.audio.clips import ClipError, ClipReader, tone_data_url
from omni_serve.checkpoints import read_json
from omni_serve.errors import InvalidRequestError, StartupError
from omni_serve.models.qwen3_tts.config import CodecConfig, GenerationConfig, ModelConfig
from omni_serve.models.qwen3_tts.controls import Controls
from omni_serve.models.qwen3_tts.fields import Script
from omni_serve.models.qwen3_tts.prompt import lay_out
from omni_serve.models.qwen3_tts.tokenizer import TextTokenizer
from omni_serve.pipeline.config import PipelineConfig, VllmStage
from omni_serve.pipeline.payload import Payload
from omni_serve.speech import SpeechRequest

SHORTEST_CLIP, LONGEST_CLIP = 1.0, 30.0
# The end token sometimes never comes. No speech is this slow: about a second for each token of text.
_BUDGET_FRAMES, _BUDGET_FRAMES_PER_TOKEN = 192, 12

_DEFAULT_VOICE = "vivian"
_VOICE_ALIASES = {
    **dict.fromkeys(("alloy", "coral", "nova"), "vivian"),
    **dict.fromkeys(("marin", "sage", "shimmer"), "serena"),
    **dict.fromkeys(("ash", "cedar", "onyx", "verse"), "ryan"),
    **dict.fromkeys(("ballad", "echo", "fable"), "aiden"),
}
_COMMON_FIELDS = ("language", "task_type", "non_streaming_mode", "max_new_tokens", "seed", "extra_params")


@dataclass(frozen=True, slots=True)
class _Task:
    name: str
    fields: tuple[str, ...]
    description: str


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
        ("ref_audio", "ref_text", "x_vector_only_mode"),
        "this Base model clones the voice in `ref_audio`. Instructions need a CustomVoice or VoiceDesign model.",
    ),
}


class Qwen3TtsAdapter:
    def __init__(self, pipeline: PipelineConfig) -> None:
        folder = Path(str(pipeline.model))
        self._config, self._codec = ModelConfig.read(folder), CodecConfig.read(folder)
        self._defaults = read_json(folder / "generation_config.json", GenerationConfig)
        self._tokenizer = TextTokenizer(folder, self._config)
        self.sample_rate: int = self._codec.output_sample_rate
        self._clips = ClipReader(self._codec.input_sample_rate, SHORTEST_CLIP, LONGEST_CLIP)
        self._task, self._clones = _TASKS[self._config.tts_model_type], self._config.tts_model_type == "base"
        self._fields = {*_COMMON_FIELDS, *self._task.fields}
        if (self._config.tts_model_type, self._config.tts_model_size) == ("custom_voice", "0b6"):
            self._fields.remove("instructions")  # It was not trained on them.
        talker = self._config.talker_config
        self._speakers = {name.lower(): id_ for name, id_ in talker.spk_id.items()}
        self._dialects = {name.lower(): dialect for name, dialect in talker.spk_is_dialect.items()}
        self._languages = {name: id_ for name, id_ in talker.codec_language_id.items() if "dialect" not in name}
        contexts = [stage.max_context for stage in pipeline.stages if isinstance(stage, VllmStage)]
        if not contexts:
            raise StartupError("Qwen3-TTS needs a vllm stage for its talker.")
        self._context = min(contexts)

    def prepare(self, request: SpeechRequest) -> Payload:
        request.refuse_fields_outside(self._fields, self._task.description)
        if request.task_type and request.task_type.lower() != self._task.name.lower():
            raise InvalidRequestError("task_type", f"`task_type` must be {self._task.name}: {self._task.description}")
        controls, speaker = Controls.parse(request.extra_params), self._speaker(request)
        role_ids, text_ids = self._tokenizer.spoken(request.input if controls.raw else request.input.strip())
        up_front = request.non_streaming_mode
        script = Script(
            instruction_ids=np.array(self._tokenizer.instruction(request.instructions), np.int64),
            role_ids=np.array(role_ids),
            text_ids=np.array(text_ids),
            language_id=self._language_id(request.language, speaker),
            speaker_id=self._speakers[speaker] if speaker else None,
            text_up_front=not self._clones if up_front is None else up_front,
            max_frames=self._defaults.max_new_tokens,
            seed=secrets.randbits(64) if request.seed is None else request.seed,
            sampling=controls.sampling(self._defaults, self._config.talker_config.num_code_groups),
            repetition_penalty=controls.repetition_penalty or self._defaults.repetition_penalty,
        )
        if self._clones:
            script = self._with_reference(script, request, controls.raw)
        budget = script.max_frames if controls.raw else max(_BUDGET_FRAMES, _BUDGET_FRAMES_PER_TOKEN * len(text_ids))
        return replace(script, max_frames=self._max_frames(script, request, budget, len(text_ids))).pack()

    def warm_up_request(self) -> SpeechRequest:
        if self._clones:
            return SpeechRequest(input="Hi", max_new_tokens=3, ref_text="A", ref_audio=tone_data_url(SHORTEST_CLIP))
        return SpeechRequest(input="Hi", max_new_tokens=3)

    def _speaker(self, request: SpeechRequest) -> str | None:
        chosen = request.choose_voice(self._speakers, _VOICE_ALIASES)
        if self._config.tts_model_type != "custom_voice":
            return None
        return chosen or (_DEFAULT_VOICE if _DEFAULT_VOICE in self._speakers else next(iter(self._speakers), None))

    def _language_id(self, language: str | None, speaker: str | None) -> int | None:
        name = (language or "auto").lower()
        if name != "auto" and name not in self._languages:
            known = ", ".join(known.title() for known in ["auto", *sorted(self._languages)])
            raise InvalidRequestError("language", f"'{language}' is not a `language` of this model. Use {known}.")
        dialect = self._dialects.get(speaker or "")
        if isinstance(dialect, str) and name in ("auto", "chinese"):
            return self._config.talker_config.codec_language_id[dialect]
        return self._languages.get(name)

    def _with_reference(self, script: Script, request: SpeechRequest, raw: bool) -> Script:
        if request.ref_audio is None:
            raise InvalidRequestError("ref_audio", f"`ref_audio` is required: {self._task.description}")
        transcript = request.ref_text or ""
        if not request.x_vector_only_mode:
            if not transcript.strip():
                advice = "Send the words spoken in `ref_audio`, or set `x_vector_only_mode` to clone without them."
                raise InvalidRequestError("ref_text", f"`ref_text` is required. {advice}")
            _, transcript_ids = self._tokenizer.spoken(transcript if raw else transcript.strip())
            script = replace(script, text_ids=np.concatenate([transcript_ids, script.text_ids]), in_context=True)
        try:
            clip = self._clips.read(request.ref_audio)
        except ClipError as error:
            raise InvalidRequestError("ref_audio", f"`ref_audio` {error}") from None
        return replace(script, clip=clip.samples, clip_digest=clip.digest)

    def _max_frames(self, script: Script, request: SpeechRequest, budget: int, text_tokens: int) -> int:
        if script.clip is not None and script.in_context:
            frames = -(-len(script.clip) // self._codec.decode_upsample_rate)
            script = replace(script, reference_codes=np.zeros((frames, len(script.sampling)), np.int64))
        prompt = len(lay_out(script, self._config).ids)
        room, asked = self._context - prompt, request.max_new_tokens
        sizes = f"The prompt takes {prompt} of the context's {self._context} positions"
        # Speech takes more frames than its text has tokens.
        if room < (1 if asked else text_tokens):
            message = f"`input` is too long. {sizes}, which leaves too few for its audio. Send it in parts."
            raise InvalidRequestError("input", message, "context_length_exceeded")
        if asked and asked > room:
            message = f"`max_new_tokens` is too large. {sizes}, which leaves {room} frames."
            raise InvalidRequestError("max_new_tokens", message, "context_length_exceeded")
        return asked or min(budget, room)
