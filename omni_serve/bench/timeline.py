"""Maps a reply's bytes to playing time, and finds its first audible sample."""

import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omni_serve.media.audio.formats import COMPRESSED_FORMATS, G711_FORMATS, AudioFormat
from omni_serve.media.audio.silence import AUDIBLE

_CONTAINERS = {"mp3": "mp3", "opus": "ogg", "aac": "aac", "flac": "flac"}
_G711_CODES = {"mulaw": (0xFF, 10), "alaw": (0x55, 4)}
"""The bits of a code that are inverted, and the largest magnitude that decodes to no more than `AUDIBLE`."""


@dataclass(frozen=True, slots=True)
class Timeline:
    playable: NDArray[np.float64]
    """For each byte count given to `read_timeline`, the seconds of audio that so many bytes let a player play."""
    first_audible: float | None
    """The time of the first audible sample, in seconds from the start of the audio. None if the audio is silent."""


def read_timeline(reply: bytes, audio_format: AudioFormat, byte_counts: NDArray[np.int64]) -> Timeline:
    """Raises ValueError if the reply is not in that format."""
    if audio_format.name not in COMPRESSED_FORMATS:
        return _read_uncompressed(reply, audio_format, byte_counts)
    return _read_compressed(reply, audio_format, byte_counts)


def _read_uncompressed(reply: bytes, audio_format: AudioFormat, byte_counts: NDArray[np.int64]) -> Timeline:
    if audio_format.name == "wav" and not reply.startswith(b"RIFF"):
        raise ValueError("The reply is not wav: it has no header.")
    start = reply.index(b"data") + 8 if audio_format.name == "wav" else 0
    if audio_format.name in G711_FORMATS:
        sample_bytes = 1
        inverted_bits, loudest_silence = _G711_CODES[audio_format.name]
        audible = (np.frombuffer(reply, np.uint8) ^ inverted_bits) & 0x7F > loudest_silence
    else:
        samples = np.frombuffer(reply, "<i2", count=(len(reply) - start) // 2, offset=start)
        sample_bytes = 2
        audible = (samples > AUDIBLE) | (samples < -AUDIBLE)
    rate = audio_format.rate * audio_format.channels
    playable = np.maximum(byte_counts - start, 0) // sample_bytes / rate
    return Timeline(playable, int(audible.argmax()) / rate if audible.any() else None)


def _read_compressed(reply: bytes, audio_format: AudioFormat, byte_counts: NDArray[np.int64]) -> Timeline:
    """A packet can be played once all its bytes have arrived. In Ogg, the whole page that holds it must have."""
    import av

    starts: list[int] = []  # The byte offset of each packet. The packets of one Ogg page share its offset.
    seconds = [0.0]  # The duration of the first 0, 1, 2, ... packets.
    first_audible = None
    try:
        with av.open(io.BytesIO(reply), "r", _CONTAINERS[audio_format.name]) as container:
            stream = container.streams.audio[0]
            time_base = float(stream.time_base or 0)
            for packet in container.demux(stream):
                if not packet.size:
                    continue
                if first_audible is None and (offset := _first_audible(packet.decode())) is not None:
                    first_audible = seconds[-1] + offset
                starts.append(starts[-1] if packet.pos is None else packet.pos)
                seconds.append(seconds[-1] + (packet.duration or 0) * time_base)
    except (av.FFmpegError, IndexError) as error:
        raise ValueError(f"The reply is not {audio_format.name}: {error}") from None
    if not starts:
        raise ValueError(f"The reply is not {audio_format.name}: it has no packets.")
    boundaries = np.append(np.unique(starts), len(reply))
    ends = boundaries[np.searchsorted(boundaries, starts, "right")]
    complete_packets = np.searchsorted(ends, byte_counts, side="right")
    return Timeline(playable=np.array(seconds)[complete_packets], first_audible=first_audible)


def _first_audible(frames: list) -> float | None:
    """The time of the first audible sample in these PyAV frames, in seconds. None if they are silent."""
    before = 0.0
    for frame in frames:
        wave = frame.to_ndarray().astype(np.float64)
        full_scale = 1.0 if frame.format.name.startswith(("flt", "dbl")) else 2.0 ** (frame.format.bits - 1)
        audible = (np.abs(wave) > AUDIBLE / 32768 * full_scale).any(0)
        length = frame.samples / frame.sample_rate
        if audible.any():
            return before + length * int(audible.argmax()) / len(audible)
        before += length
    return None
