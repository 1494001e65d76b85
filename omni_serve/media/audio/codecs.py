"""Compressed formats and tempo changes, with PyAV.

Each `CodecEncoder` and `Tempo` holds a PyAV filter graph, which is a reference cycle and cannot be closed. Its buffers
are freed only by the garbage collector, so use these classes in an encoder process, which collects often, and never in
the API process, which defers collections.
"""

import weakref
from fractions import Fraction
from typing import NamedTuple

import av
import av.filter
import numpy as np

from omni_serve.media.audio.encoders import Encoder, Samples
from omni_serve.media.audio.formats import TEMPO_FRAME_SECONDS, AudioFormat, tempo_factors


class _Codec(NamedTuple):
    """A format in FFmpeg's names."""

    encoder: str
    container: str
    container_options: dict[str, str]
    """These make the container write each packet as soon as it has it, with no header that needs the whole file."""


_CODECS = {
    "mp3": _Codec("libmp3lame", "mp3", {"write_xing": "0", "id3v2_version": "0"}),
    "opus": _Codec("libopus", "ogg", {"page_duration": "20000"}),
    "aac": _Codec("aac", "adts", {}),
    "flac": _Codec("flac", "flac", {"metadata_header_padding": "0"}),
}
_CHANNEL_LAYOUTS = {1: "mono", 2: "stereo"}
_FLAC_LENGTH_BYTES = slice(18, 26)
"""The bytes of a FLAC file whose low 36 bits hold its total number of samples (in the STREAMINFO block)."""


def _to_frame(samples: Samples, rate: int, channels: int, position: int) -> av.AudioFrame:
    """`position` is the number of samples that came before these."""
    interleaved = np.ascontiguousarray(samples).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, format="s16", layout=_CHANNEL_LAYOUTS[channels])
    frame.sample_rate = rate
    frame.pts = position
    frame.time_base = Fraction(1, rate)
    return frame


def _bit_rate_per_channel(sample_rate: int) -> int:
    """The bit rate is constant, so that players can work out an MP3's duration from its size."""
    if sample_rate < 16_000:
        return 32_000
    return 64_000 if sample_rate < 32_000 else 128_000


class _UnseekableFile:
    """Collects a container's output. It has no `seek`, so the container writes its streaming layout."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._pieces.append(data)
        return len(data)

    def take(self) -> bytes:
        """Everything written since the last call."""
        data = b"".join(self._pieces)
        self._pieces.clear()
        return data


class CodecEncoder(Encoder):
    """MP3, Opus, AAC or FLAC."""

    def __init__(self, audio_format: AudioFormat) -> None:
        super().__init__(audio_format)
        codec = _CODECS[audio_format.name]
        self._file = _UnseekableFile()
        self._position = 0
        self._first_bytes = b""
        options = codec.container_options | {"flush_packets": "1"}
        self._container = av.open(self._file, "w", format=codec.container, container_options=options)
        # An open container and its streams refer to each other, so an abandoned one would keep its codec's memory.
        weakref.finalize(self, self._container.close)
        layout = _CHANNEL_LAYOUTS[audio_format.channels]
        stream = self._container.add_stream(codec.encoder, rate=audio_format.rate, layout=layout)
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if audio_format.name == "flac":
            stream.codec_context.options = {"frame_size": str(audio_format.rate // 25)}  # 40 ms, for low latency.
        else:
            stream.codec_context.bit_rate = audio_format.channels * _bit_rate_per_channel(audio_format.rate)
        self._container.start_encoding()

    def encode(self, samples: Samples, last: bool) -> bytes:
        if len(samples):
            frame = _to_frame(samples, self.format.rate, self.format.channels, self._position)
            packets = self._stream.encode(frame)
            self.held_samples += len(samples) - sum(packet.duration or 0 for packet in packets)
            self._container.mux(packets)
            self._position += len(samples)
        if last:
            self.held_samples = 0
            self._container.mux(self._stream.encode(None))
            self._container.close()
        data = self._file.take()
        self._first_bytes = self._first_bytes or data[: _FLAC_LENGTH_BYTES.stop]
        return data

    def final_header(self, samples: int) -> bytes:
        if self.format.name != "flac":
            return b""
        with_length = int.from_bytes(self._first_bytes[_FLAC_LENGTH_BYTES]) | samples
        return self._first_bytes[: _FLAC_LENGTH_BYTES.start] + with_length.to_bytes(8)


class Tempo:
    """Changes the speed and keeps the pitch, with FFmpeg's `atempo` filter."""

    def __init__(self, speed: float, rate: int, channels: int) -> None:
        self._rate = rate
        self._channels = channels
        self._position = 0
        graph = av.filter.Graph()
        graph.threads = 1  # By default, each graph starts a thread for every core.
        source = graph.add_abuffer(
            sample_rate=rate, format="s16", layout=_CHANNEL_LAYOUTS[channels], time_base=Fraction(1, rate)
        )
        filters = [graph.add("atempo", str(factor)) for factor in tempo_factors(speed)]
        # `atempo` gives a frame's output only once all of it is ready, so it would hold back the whole of each chunk.
        short_frames = graph.add("asetnsamples", nb_out_samples=str(round(TEMPO_FRAME_SECONDS * rate)), pad="0")
        graph.link_nodes(source, short_frames, *filters, graph.add("abuffersink"))
        graph.configure()
        self._graph = graph

    def convert(self, samples: Samples, last: bool) -> Samples:
        """The output that is ready. The filter buffers some samples until more come, or until `last`."""
        if len(samples):
            self._graph.push(_to_frame(samples, self._rate, self._channels, self._position))
            self._position += len(samples)
        if last:
            self._graph.push(None)
        output = bytearray()
        while True:
            try:
                frame = self._graph.pull()
            except (av.BlockingIOError, av.EOFError):
                return np.frombuffer(output, np.int16).reshape(-1, *samples.shape[1:])
            assert isinstance(frame, av.AudioFrame)
            output += memoryview(frame.planes[0])[: 2 * self._channels * frame.samples]
