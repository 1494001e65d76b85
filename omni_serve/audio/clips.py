"""Reference clips: from a data URL to mono samples at the model's rate."""

import base64
import binascii
import hashlib
import io
import threading
import wave
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import soxr
from numpy.typing import NDArray

from omni_serve.audio.wav import wav_header

_CACHED_CLIPS = 32
_RATES = range(4_000, 384_001)
# Playlists and the like make FFmpeg open other files and URLs, so only plain audio containers are read.
_CONTAINERS = "wav,w64,aiff,caf,mp3,aac,flac,ogg,mov,matroska,amr"


class ClipError(ValueError):
    """Completes a sentence that begins with the field's name."""


@dataclass(frozen=True, slots=True)
class Clip:
    samples: NDArray[np.float32]
    digest: bytes


class ClipReader:
    """Remembers recent clips, because a caller sends the same one with every sentence."""

    def __init__(self, sample_rate: int, shortest: float, longest: float) -> None:
        self._rate, self._shortest, self._longest = sample_rate, shortest, longest
        self._recent: OrderedDict[bytes, Clip] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, url: str) -> Clip:
        digest = hashlib.sha256(url.encode()).digest()
        clip = self._recent.get(digest) or Clip(self._decode(_unwrap(url)), digest)
        with self._lock:
            self._recent[digest] = clip
            self._recent.move_to_end(digest)
            if len(self._recent) > _CACHED_CLIPS:
                self._recent.popitem(last=False)
        return clip

    def _decode(self, data: bytes) -> NDArray[np.float32]:
        samples, rate = _read_plain_wav(data) or _read_any(data, self._longest)
        if rate not in _RATES:
            raise ClipError(f"has a sample rate of {rate} Hz, which is outside {_RATES[0]} to {_RATES[-1]}.")
        if len(samples) > self._longest * rate:
            raise ClipError(f"is longer than {self._longest:g} seconds. Send a shorter part of it.")
        if len(samples) < self._shortest * rate:
            raise ClipError(f"lasts {len(samples) / rate:.2f} seconds, and must last at least {self._shortest:g}.")
        if not np.isfinite(samples).all():
            raise ClipError("holds samples that are not numbers.")
        if not samples.any():
            raise ClipError("is silent.")
        if rate == self._rate:
            return samples
        # The length is rounded up, as librosa does in the official implementation.
        resampled, length = soxr.resample(samples, rate, self._rate), -(-len(samples) * self._rate // rate)
        return np.pad(resampled[:length], (0, max(0, length - len(resampled))))


def tone_data_url(seconds: float, rate: int = 24_000) -> str:
    samples = (8000 * np.sin(np.arange(round(seconds * rate)) * 0.05)).astype("<i2").tobytes()
    return "data:audio/wav;base64," + base64.b64encode(wav_header(rate, len(samples)) + samples).decode()


def _unwrap(url: str) -> bytes:
    header, comma, content = url.partition(",")
    if not (comma and header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ClipError("must be a data URL, such as data:audio/wav;base64,UklGR... Links and paths are not read.")
    try:
        return base64.b64decode("".join(content.split()), validate=True)
    except (binascii.Error, ValueError):
        raise ClipError("is not valid base64.") from None


def _read_plain_wav(data: bytes) -> tuple[NDArray[np.float32], int] | None:
    """16-bit WAV, the usual case, needs no PyAV."""
    try:
        with wave.open(io.BytesIO(data)) as file:
            if file.getsampwidth() != 2:
                return None
            channels, rate, frames = file.getnchannels(), file.getframerate(), file.readframes(len(data))
    except (wave.Error, EOFError, RuntimeError):
        return None
    samples = np.frombuffer(frames, "<i2", len(frames) // (2 * channels) * channels).reshape(-1, channels)
    return (samples.astype(np.float32) / np.float32(32768)).mean(1), rate


def _read_any(data: bytes, longest: float) -> tuple[NDArray[np.float32], int]:
    import av

    pieces, rate, length = [], 0, 0
    try:
        with av.open(io.BytesIO(data), "r", options={"format_whitelist": _CONTAINERS}) as container:
            to_float = av.AudioResampler("flt")
            for frame in container.decode(audio=0):
                for converted in to_float.resample(frame):
                    pieces.append(converted.to_ndarray().reshape(converted.samples, -1).mean(1))
                rate, length = frame.sample_rate, length + frame.samples
                if length > longest * rate:  # A small file can hold hours.
                    break
    except (av.FFmpegError, IndexError, ValueError):
        pieces = []
    if not pieces:
        raise ClipError("could not be decoded. Send WAV, MP3, FLAC, Ogg, M4A or WebM audio.")
    return np.concatenate(pieces), rate
