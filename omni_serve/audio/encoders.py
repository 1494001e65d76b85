"""Streaming encoders: one container for a whole reply, in as many pieces as it arrives in."""

import numpy as np
import soxr
from numpy.typing import NDArray

from omni_serve.audio.wav import HEADER_BYTES, wav_header

OUTPUT_RATE = 24_000
Samples = NDArray[np.int16]


class Encoder:
    """Raw little-endian PCM, and the base of the other formats."""

    media_type = "audio/pcm"
    heavy = False
    """Whether encoding is worth moving off the event loop."""

    def __init__(self, source_rate: int) -> None:
        self._resampler = None
        if source_rate != OUTPUT_RATE:
            self._resampler = soxr.ResampleStream(source_rate, OUTPUT_RATE, 1, "int16")

    def encode(self, samples: Samples, last: bool = False) -> bytes:
        return self._encode(self._resampler.resample_chunk(samples, last) if self._resampler else samples, last)

    def finish(self) -> bytes:
        return self.encode(np.empty(0, np.int16), last=True)

    def whole(self, stream: bytes) -> bytes:
        """The joined stream as a file, with the sizes that a stream cannot know."""
        return stream

    def _encode(self, samples: Samples, last: bool) -> bytes:
        return samples.astype("<i2", copy=False).tobytes()


class WavEncoder(Encoder):
    media_type = "audio/wav"

    def __init__(self, source_rate: int) -> None:
        super().__init__(source_rate)
        self._header = wav_header(OUTPUT_RATE)

    def whole(self, stream: bytes) -> bytes:
        return wav_header(OUTPUT_RATE, len(stream) - HEADER_BYTES) + stream[HEADER_BYTES:]

    def _encode(self, samples: Samples, last: bool) -> bytes:
        header, self._header = self._header, b""
        return header + super()._encode(samples, last)


class Mp3Encoder(Encoder):
    media_type = "audio/mpeg"
    heavy = True

    def __init__(self, source_rate: int) -> None:
        import av  # Here, so that PCM and WAV work without it.

        super().__init__(source_rate)
        self._frame = av.AudioFrame.from_ndarray
        # MP3 frames need no container. A constant bit rate lets players work out the length.
        self._codec = av.CodecContext.create("libmp3lame", "w")
        self._codec.sample_rate, self._codec.bit_rate = OUTPUT_RATE, 96_000
        self._codec.layout, self._codec.format = "mono", "s16p"

    def _encode(self, samples: Samples, last: bool) -> bytes:
        packets = []
        if len(samples):
            frame = self._frame(samples[None], format="s16p", layout="mono")
            frame.sample_rate = OUTPUT_RATE
            packets += self._codec.encode(frame)
        if last:
            packets += self._codec.encode(None)
        return b"".join(map(bytes, packets))


ENCODERS: dict[str, type[Encoder]] = {"pcm": Encoder, "wav": WavEncoder, "mp3": Mp3Encoder}
