"""The formats that a reply can have."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from omni_serve.errors import InvalidRequestError

FormatName = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "mulaw"]
SPEECH_RATE = 24_000
_MPEG_RATES = (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_RATES = {"mp3": _MPEG_RATES, "aac": _MPEG_RATES, "opus": (8_000, 12_000, 16_000, 24_000, 48_000)}
MEDIA_TYPES: dict[FormatName, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "mulaw": "audio/pcmu",
}


@dataclass(frozen=True, slots=True)
class AudioFormat:
    name: FormatName
    rate: int
    channels: int = 1

    def __post_init__(self) -> None:
        if self.name in _RATES and self.rate not in _RATES[self.name]:
            rates = ", ".join(map(str, _RATES[self.name]))
            raise InvalidRequestError("sample_rate", f"For {self.name}, `sample_rate` must be one of {rates}.")

    @property
    def media_type(self) -> str:
        return MEDIA_TYPES[self.name]


def format_of(path: Path) -> FormatName:
    suffixes: dict[str, FormatName] = {".ogg": "opus", ".ulaw": "mulaw"}
    suffixes.update((f".{name}", name) for name in MEDIA_TYPES)
    if path.suffix.lower() not in suffixes:
        raise InvalidRequestError("response_format", f"'{path}' names no format. End it in {', '.join(suffixes)}.")
    return suffixes[path.suffix.lower()]
