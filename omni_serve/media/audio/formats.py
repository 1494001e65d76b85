"""The formats that a reply can have."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from omni_serve.errors import InvalidRequestError

FormatName = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "mulaw", "alaw"]
SPEECH_RATE = 24_000
"""The default sample rate of a spoken reply, which is OpenAI's."""
COMPRESSED_FORMATS = ("mp3", "opus", "aac", "flac")
G711_FORMATS = ("mulaw", "alaw")
TELEPHONE_RATE = 8_000
"""The default sample rate of those."""
TEMPO_FRAME_SECONDS = 0.01
"""How much audio the tempo filter is given at a time."""
_MPEG_RATES = (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_SUPPORTED_RATES = {"mp3": _MPEG_RATES, "aac": _MPEG_RATES, "opus": (8_000, 12_000, 16_000, 24_000, 48_000)}
MEDIA_TYPES: dict[FormatName, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "mulaw": "audio/pcmu",
    "alaw": "audio/pcma",
}


def default_rate(name: FormatName, preferred: int) -> int:
    """The sample rate for a request that gives none. A codec that lacks the `preferred` one uses its highest."""
    if name in G711_FORMATS:
        return TELEPHONE_RATE
    rates = _SUPPORTED_RATES.get(name, (preferred,))
    return preferred if preferred in rates else max(rates)


def tempo_factors(speed: float) -> list[float]:
    """FFmpeg's `atempo` refuses a factor below 0.5 and skips samples above 2, so a larger change takes two filters."""
    return [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2


def _tempo_delay(speed: float, rate: int) -> float:
    """In seconds of output. A filter holds up to one and a half of its windows, and two frames."""
    window = 2 ** math.ceil(math.log2(rate // 24)) / rate
    delay = 0.0
    for factor in tempo_factors(speed):
        delay = (delay + 1.5 * window + 2 * TEMPO_FRAME_SECONDS) / factor
    return delay


@dataclass(frozen=True, slots=True)
class AudioFormat:
    name: FormatName
    rate: int
    channels: int = 1

    def __post_init__(self) -> None:
        if self.name in _SUPPORTED_RATES and self.rate not in _SUPPORTED_RATES[self.name]:
            rates = ", ".join(map(str, _SUPPORTED_RATES[self.name]))
            raise InvalidRequestError("sample_rate", f"For {self.name}, `sample_rate` must be one of {rates}.")

    @property
    def media_type(self) -> str:
        return MEDIA_TYPES[self.name]


@dataclass(frozen=True, slots=True)
class Conversion:
    """How a model's samples become a reply: a change of speed, resampling, a change of loudness, and encoding."""

    source_rate: int
    format: AudioFormat
    speed: float = 1.0
    loudness: float | None = None
    """In LUFS."""

    @property
    def needs_encoder(self) -> bool:
        """Whether this takes an encoder process. PCM or WAV at the model's rate and speed is only a copy."""
        is_changed = self.format.rate != self.source_rate or self.speed != 1 or self.loudness is not None
        return is_changed or self.format.name not in ("pcm", "wav")

    @property
    def delay(self) -> float:
        """An upper estimate of the seconds of output that the tempo filter, the resampler and the codec buffer."""
        rate = self.format.rate
        mp3_frame = 576 if rate < 32_000 else 1152
        codec_samples = {"mp3": 4 * mp3_frame, "aac": 2 * 1024, "opus": 0.05 * rate, "flac": 0.04 * rate}
        delay = codec_samples.get(self.format.name, 0) / rate
        if rate != self.source_rate:  # soxr buffers about 800 samples at the lower of the two rates.
            delay += 0.01 + 800 / min(rate, self.source_rate)
        if self.speed != 1:
            delay += _tempo_delay(self.speed, self.source_rate)
        return delay + (0.0 if self.loudness is None else 0.01)


def format_of(path: Path) -> FormatName:
    """The format that a file name's extension stands for."""
    suffixes: dict[str, FormatName] = {".ogg": "opus", ".ulaw": "mulaw"}
    suffixes.update((f".{name}", name) for name in MEDIA_TYPES)
    if path.suffix.lower() not in suffixes:
        raise InvalidRequestError("response_format", f"'{path}' names no format. End it in {', '.join(suffixes)}.")
    return suffixes[path.suffix.lower()]
