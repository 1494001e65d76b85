"""Encodes the videos that models make, as MP4 that every browser and phone plays."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import av
import numpy as np
from numpy.typing import NDArray

from omni_serve.media.images import Pixels

_H264_OPTIONS = {"crf": "18", "preset": "veryfast"}
_THREADS = 4
"""By default x264 takes every core, and the encoders of live speech need theirs."""
_BT709 = 1
"""FFmpeg's number for its matrix, its primaries and its transfer function. A player guesses at an untagged file."""
_LIMITED_RANGE = 1


@dataclass(frozen=True, slots=True)
class Sound:
    samples: NDArray[np.float32]
    """[channels, samples], from -1 to 1."""
    rate: int


def encode_video(frames: Iterable[Pixels], fps: int, sound: Sound | None = None) -> bytes:
    """H.264 and AAC. It holds one frame at a time, whose sides must be even."""
    remaining = iter(frames)
    first = next(remaining)
    # FFmpeg moves the index to the front by opening the file again, so that needs a name.
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        with av.open(file.name, "w", options={"movflags": "+faststart"}) as container:
            video = container.add_stream("libx264", fps, options=_H264_OPTIONS)
            codec = video.codec_context
            codec.height, codec.width, _ = first.shape
            codec.thread_count = _THREADS
            codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
            codec.color_range = _LIMITED_RANGE
            if sound is not None:
                _add_sound(container, sound)
            for pixels in chain([first], remaining):
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                container.mux(video.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
            container.mux(video.encode())
        return file.read()


def _add_sound(container: av.container.OutputContainer, sound: Sound) -> None:
    layout = "stereo" if len(sound.samples) == 2 else "mono"
    stream = container.add_stream("aac", sound.rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples), format="fltp", layout=layout)
    frame.sample_rate = sound.rate
    frame.pts = 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode())
