"""From a model's samples to a reply's bytes: tempo, then rate, then format."""

import asyncio

import numpy as np
import soxr

from omni_serve.audio.encoders import Encoder, MuLawEncoder, Samples, WavEncoder
from omni_serve.audio.formats import AudioFormat

_PLAIN: dict[str, type[Encoder]] = {"pcm": Encoder, "wav": WavEncoder, "mulaw": MuLawEncoder}


class Renderer:
    def __init__(self, source_rate: int, audio_format: AudioFormat, speed: float = 1.0) -> None:
        self.format, self._source_rate, self._speed = audio_format, source_rate, speed
        self.samples = 0
        self._light = audio_format.name in _PLAIN and speed == 1 and source_rate == audio_format.rate
        self._encoder: Encoder | None = None

    @property
    def seconds(self) -> float:
        return self.samples / self.format.rate

    async def push(self, samples: Samples | None) -> bytes:
        """`render`, off the event loop where that is worth it."""
        return self.render(samples) if self._light else await asyncio.to_thread(self.render, samples)

    def render(self, samples: Samples | None) -> bytes:
        """The next bytes, perhaps none. None ends the audio."""
        encoder, last = self._encoder or self._set_up(), samples is None
        if samples is None:
            samples = np.empty((0, 2) if self.format.channels == 2 else 0, np.int16)
        if self._speed != 1:
            samples = self._tempo.convert(samples, last)
        if self._source_rate != self.format.rate:
            # In floats, because soxr dithers integers, differently each time.
            wave = self._resampler.resample_chunk(samples.astype(np.float32), last)
            samples = wave.round().clip(-32768, 32767).astype(np.int16)
        self.samples += len(samples)
        return encoder.encode(samples, last) if len(samples) or last else b""

    def final_header(self) -> bytes:
        return self._encoder.final_header(self.samples) if self._encoder else b""

    def seal(self, audio: bytearray) -> None:
        """Write the final header into a whole stream that is held in memory."""
        header = self.final_header()
        audio[: len(header)] = header

    def _set_up(self) -> Encoder:
        name, channels = self.format.name, self.format.channels
        if self._source_rate != self.format.rate:
            self._resampler = soxr.ResampleStream(self._source_rate, self.format.rate, channels, "float32")
        if self._speed != 1 or name not in _PLAIN:
            from omni_serve.audio import codecs
        if self._speed != 1:
            self._tempo = codecs.Tempo(self._speed, self._source_rate, channels)
        self._encoder = (_PLAIN.get(name) or codecs.CodecEncoder)(self.format)
        return self._encoder
