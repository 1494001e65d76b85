"""Step-Audio 2's adapter: its voices and defaults, and the first stage's input."""

from pathlib import Path
from typing import Any

import msgspec
from pydantic import BaseModel, ConfigDict

from omni_serve.media.audio.clips import Clip, tone_data_url
from omni_serve.models.chat.adapter import ChatInput
from omni_serve.models.chat.plain_text import as_plain_message
from omni_serve.models.step_audio2.config import VOICE_CLIPS, ModelConfig
from omni_serve.models.step_audio2.fields import SpokenChatInput
from omni_serve.models.step_audio2.prompt import MARKUP_START
from omni_serve.models.token2wav.adapter import ClipVoiceAdapter
from omni_serve.pipeline.config import PipelineConfig
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.validation import validate

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05}
_SYSTEM_PROMPT = "You are a helpful assistant."
_TOKENS_PER_SECOND = 13
"""Of audio in the prompt, rounded up to cover each window's markup."""
_TEXT_ONLY = ("stop", "logprobs", "response_format", "structured_outputs")
"""vLLM would apply these to the text and the codes together."""


class _Controls(BaseModel):
    """`extra_params`. The chat request's own fields set the sampling, of text and codes alike."""

    model_config = ConfigDict(strict=True, extra="forbid")

    raw: bool = False


class StepAudio2Adapter(ClipVoiceAdapter):
    spoken_style = _SYSTEM_PROMPT
    name = "Step-Audio 2"
    voice_aliases = dict.fromkeys(("ash", "ballad", "cedar", "echo", "fable", "onyx", "verse"), "male")

    def __init__(self, config: PipelineConfig) -> None:
        ModelConfig.read(Path(str(config.model)))  # Refuses a config that is not supported before any worker starts.
        super().__init__(config, VOICE_CLIPS, _TOKENS_PER_SECOND)

    def defaults(self, spoken: bool) -> dict[str, Any]:
        return dict(SAMPLING)

    def warm_up_contents(self) -> list[str | list[dict[str, Any]]]:
        return [[{"type": "audio_url", "audio_url": {"url": tone_data_url(1.0)}}]]

    def create_written_input(self, body: dict[str, Any]) -> Payload:
        return ChatInput(self._for_thinker(body, spoken=False, is_raw=False)).pack()

    def create_cloning_input(self, body: dict[str, Any], speech: SpeechOptions, clip: Clip) -> Payload:
        controls = validate(_Controls, speech.extra_params or {}, "extra_params")
        if speech.seed is not None:
            body = body | {"seed": speech.seed % 2**63}
        serialised = self._for_thinker(body, spoken=True, is_raw=controls.raw)
        return self.pack(SpokenChatInput(body=serialised, clip=clip.samples, clip_digest=clip.digest))

    def _for_thinker(self, body: dict[str, Any], *, spoken: bool, is_raw: bool) -> bytes:
        self.refuse_unsupported(body, _TEXT_ONLY if spoken else ())
        messages = [as_plain_message(message, MARKUP_START) for message in body["messages"]]
        if not is_raw and not any(message["role"] in ("system", "developer") for message in messages):
            messages.insert(0, {"role": "system", "content": _SYSTEM_PROMPT})
        return msgspec.json.encode(body | {"messages": messages, "chat_template_kwargs": {"spoken": spoken}})
