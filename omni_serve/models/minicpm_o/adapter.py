"""MiniCPM-o's adapter: its defaults, and the first stage's input, in which the thinker hears the voice to speak in."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pybase64
from pydantic import BaseModel, ConfigDict, Field

from omni_serve.checkpoints import read_json
from omni_serve.errors import InvalidRequestError, StartupError
from omni_serve.media.audio.clips import Clip, tone_data_url
from omni_serve.media.audio.wav import wav_header
from omni_serve.media.images import encode_image
from omni_serve.models.chat.adapter import ChatInput, speech_seed
from omni_serve.models.chat.plain_text import as_plain_message
from omni_serve.models.minicpm_o.config import AUDIO_ROWS_PER_SECOND, VOICE_CLIPS, ModelConfig
from omni_serve.models.minicpm_o.fields import SpokenChatInput
from omni_serve.models.token2wav.adapter import ClipVoiceAdapter
from omni_serve.models.token2wav.config import SAMPLE_RATE
from omni_serve.pipeline.config import PipelineConfig
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.validation import validate

_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 100, "repetition_penalty": 1.02}
_BEFORE_VOICE = "Clone the voice in the provided audio prompt."
_AFTER_VOICE = "As an assistant, you will speak using this voice style."
"""With the clip between them, these are the system prompt that OpenBMB prescribes."""
_TEXT_ONLY = ("stop",)
"""The talker may have read a word before it can be matched."""
_MAX_CODES = 4096
_GREEDY_BELOW = 1e-5


class _Controls(BaseModel):
    """`extra_params`, which set the talker's sampling."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0, le=100)] = 0.8
    top_k: Annotated[int, Field(ge=1, le=128)] = 25
    top_p: Annotated[float, Field(ge=1e-6, le=1)] = 0.85
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] = 1.05
    raw: bool = False


class MiniCpmAdapter(ClipVoiceAdapter):
    name = "MiniCPM-o"
    sees = True
    max_aspect_ratio = 20
    """The resampler keeps a table of positions for the widest and the tallest slice that it has seen."""
    spoken_style = ""
    """OpenBMB's system prompt is the voice's, which every spoken reply gets."""
    speech_fields = ClipVoiceAdapter.speech_fields | {"max_new_tokens"}

    def __init__(self, config: PipelineConfig) -> None:
        folder = Path(str(config.model))
        ModelConfig.read(folder)  # Refuses a config that is not supported before any worker starts.
        super().__init__(config, VOICE_CLIPS, AUDIO_ROWS_PER_SECOND)
        added = read_json(folder / "tokenizer_config.json", dict[str, Any]).get("added_tokens_decoder")
        if not added:
            raise StartupError(f"{folder / 'tokenizer_config.json'} lacks added_tokens_decoder.")
        tails = (re.escape(token["content"].removeprefix("<")) for token in added.values())
        self._markup_start = re.compile(f"<(?={'|'.join(tails)})")

    def defaults(self, spoken: bool) -> dict[str, Any]:
        return dict(_SAMPLING)

    def warm_up_contents(self) -> list[str | list[dict[str, Any]]]:
        grey = pybase64.b64encode_as_string(encode_image(np.full((64, 64, 3), 128, np.uint8), "png", 100))
        urls = {"audio_url": tone_data_url(1.0), "image_url": f"data:image/png;base64,{grey}"}
        return [[{"type": kind, kind: {"url": url}} for kind, url in urls.items()]]

    def create_written_input(self, body: dict[str, Any]) -> Payload:
        self.refuse_unsupported(body, ())
        return ChatInput(_for_thinker(body, self._plain_messages(body), spoken=False)).pack()

    def create_cloning_input(self, body: dict[str, Any], speech: SpeechOptions, clip: Clip) -> Payload:
        controls = validate(_Controls, speech.extra_params or {}, "extra_params")
        self.refuse_unsupported(body, _TEXT_ONLY)
        messages = self._plain_messages(body)
        if not controls.raw:
            has_system = messages and messages[0]["role"] in ("system", "developer")
            own = messages.pop(0)["content"] if has_system else []
            content = _voice_prompt(clip) + ([_text(own)] if isinstance(own, str) else own)
            messages.insert(0, {"role": "system", "content": content})
        spoken = SpokenChatInput(
            body=_for_thinker(body, messages, spoken=True),
            clip=clip.samples,
            clip_digest=clip.digest,
            seed=speech_seed(body, speech),
            max_frames=min(speech.max_new_tokens or _MAX_CODES, _MAX_CODES),
            temperature=0.0 if controls.temperature < _GREEDY_BELOW else controls.temperature,
            top_k=controls.top_k,
            top_p=controls.top_p,
            repetition_penalty=controls.repetition_penalty,
        )
        return self.pack(spoken)

    def _plain_messages(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        return [as_plain_message(message, self._markup_start, "\n") for message in body["messages"]]


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _voice_prompt(clip: Clip) -> list[dict[str, Any]]:
    pcm = (clip.samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes()
    audio = {"data": pybase64.b64encode_as_string(wav_header(SAMPLE_RATE, len(pcm)) + pcm), "format": "wav"}
    return [_text(_BEFORE_VOICE), {"type": "input_audio", "input_audio": audio}, _text(_AFTER_VOICE)]


def _for_thinker(body: dict[str, Any], messages: list[dict[str, Any]], *, spoken: bool) -> bytes:
    given = body.get("chat_template_kwargs")
    if isinstance(given, dict) and given.get("enable_thinking"):
        message = "MiniCPM-o is served without thinking, so `chat_template_kwargs` cannot set `enable_thinking`."
        raise InvalidRequestError("chat_template_kwargs", message, "unsupported_parameter")
    return msgspec.json.encode(body | {"messages": messages, "chat_template_kwargs": {"spoken": spoken}})
