"""What a Piper voice can do."""

from pathlib import Path

import msgspec

from omni_serve.checkpoints import read_json
from omni_serve.errors import InvalidRequestError
from omni_serve.models.piper import voice_file
from omni_serve.pipeline.config import PipelineConfig
from omni_serve.pipeline.payload import Fields, Payload
from omni_serve.speech import SpeechRequest


class Script(Fields, frozen=True):
    text: str
    speaker: int | None


class _Audio(msgspec.Struct):
    sample_rate: int


class _Language(msgspec.Struct):
    name_english: str = "auto"


class _VoiceConfig(msgspec.Struct):
    audio: _Audio
    language: _Language = msgspec.field(default_factory=_Language)
    dataset: str = "default"
    speaker_id_map: dict[str, int] = {}


class PiperAdapter:
    def __init__(self, config: PipelineConfig) -> None:
        voice = read_json(Path(f"{voice_file(Path(str(config.model)))}.json"), _VoiceConfig)
        self.sample_rate = voice.audio.sample_rate
        self._language = voice.language.name_english
        self._speakers: dict[str, int | None] = {name.lower(): id_ for name, id_ in voice.speaker_id_map.items()}
        self._speakers = self._speakers or {voice.dataset.lower(): None}

    def prepare(self, request: SpeechRequest) -> Payload:
        request.refuse_fields_outside({"language"}, "a Piper voice reads the text as it is, and takes no controls.")
        if request.language and request.language.lower() not in ("auto", self._language.lower()):
            raise InvalidRequestError("language", f"The `language` of this voice is {self._language}.")
        voice = request.choose_voice(self._speakers, {})
        return Script(request.input, self._speakers[voice] if voice else None).pack()

    def warm_up_request(self) -> SpeechRequest:
        return SpeechRequest(input="Ready.")
