"""Reduces a caller's video to what a model watches: a few upright frames a second, small enough, and its sound."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, sqrt
from typing import TYPE_CHECKING

import numpy as np

from omni_serve.media.audio.decoding import ClipError, ClipLimits, Floats, MonoDecoder, open_container
from omni_serve.media.images import Pixels

if TYPE_CHECKING:
    import av

MAX_FRAME_PIXELS = 4096 * 2304
MAX_FPS = 250
_MAX_ASPECT_RATIO = 8
_QUALITY = "8"
"""x264's constant rate factor. It loses nothing that can be seen, in a tenth of the bytes of losing nothing."""


@dataclass(frozen=True, slots=True, kw_only=True)
class VideoLimits:
    """How a model watches. Its patches are squares that reach through `frames_per_patch` frames."""

    longest: float
    """In seconds."""
    fps: int
    sample_rate: int
    patch_side: int
    frames_per_patch: int
    patches_per_frame: tuple[int, int]
    """The fewest and the most. Between them, a video gets as many as keep it within `patches_per_video`."""
    patches_per_video: int


@dataclass(frozen=True, slots=True)
class VideoClip:
    data: bytes
    """A QuickTime file of only the frames to watch, and of `sound`."""
    seconds: float
    sound: Floats | None
    """Mono. None if the video has no sound, or only silence."""
    warning: str | None


def reduce_video(data: bytes, limits: VideoLimits) -> VideoClip:
    """Raises ClipError. Its length and its size are checked before any frame is decoded."""
    import av

    try:
        seconds, has_sound = _measure(data, limits.longest)
        sound = None
        warning = None
        if has_sound:
            decoder = MonoDecoder(data, ClipLimits(limits.sample_rate, 0.05, limits.longest + 1))
            samples = np.concatenate(list(decoder))
            sound = samples if samples.any() else None
            warning = decoder.damage.describe() if decoder.damage else None
        groups = ceil(round(seconds * limits.fps / limits.frames_per_patch, 2)) or 1
        fewest, most = limits.patches_per_frame
        patches = max(fewest, min(most, limits.patches_per_video // groups))
        frames = _sample_frames(data, limits, count=groups * limits.frames_per_patch, patches=patches)
        return VideoClip(_write(frames, sound, limits), seconds, sound, warning)
    except (av.FFmpegError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ClipError(f"could not be decoded ({reason}). Send a whole video, such as MP4, MOV or WebM.") from None


def _video_stream(container: "av.container.InputContainer") -> "av.VideoStream":
    import av

    for stream in container.streams.video:
        if not stream.disposition & av.stream.Disposition.attached_pic:  # A song's cover.
            stream.codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # The size may change midway.
            return stream
    raise ClipError("has no pictures. Send it as audio.")


def _measure(data: bytes, longest: float) -> tuple[float, bool]:
    """Its length, and whether it has sound. It reads the packets, because a browser's recording states no length."""
    with open_container(io.BytesIO(data)) as container:
        stream = _video_stream(container)
        width, height = stream.codec_context.width, stream.codec_context.height
        if width * height > MAX_FRAME_PIXELS:
            raise ClipError(f"has frames of {width}x{height}, which is larger than 4K. Scale it down.")
        start, end = np.inf, -np.inf
        for count, packet in enumerate(container.demux(stream)):
            if packet.pts is not None and not packet.is_discard:
                start = min(start, float(packet.pts * packet.time_base))
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if end - start > longest:
                raise ClipError(f"is longer than {longest:g} seconds. Send a shorter part of it.")
            if count > MAX_FPS * longest:
                raise ClipError(f"has over {MAX_FPS * longest:.0f} frames. Send it at a lower frame rate.")
        if end < start:
            raise ClipError("has no frames with times. Send a video such as MP4, MOV or WebM.")
        return end - start, bool(container.streams.audio)


def _sample_frames(data: bytes, limits: VideoLimits, *, count: int, patches: int) -> Iterator[Pixels]:
    """The frame that is on show at each tick. The last one stays on show."""
    with open_container(io.BytesIO(data)) as container:
        stream = _video_stream(container)
        frames = (frame for frame in container.decode(stream) if frame.pts is not None)
        shown = next(frames, None)
        if shown is None:
            raise ClipError("has no frame that can be decoded.")
        start = shown.time
        quarter_turns = round(shown.rotation / 90)  # A phone stores its frames as its sensor lies.
        width, height = _fit(shown.width * float(stream.sample_aspect_ratio or 1), shown.height, patches, limits)
        coming = next(frames, None)
        for tick in range(count):
            while coming is not None and coming.time - start <= tick / limits.fps + 1e-3:
                shown = coming
                coming = next(frames, None)
            pixels = shown.reformat(width, height, "rgb24", interpolation="BICUBIC").to_ndarray()
            yield np.ascontiguousarray(np.rot90(pixels, quarter_turns), np.uint8)


def _fit(width: float, height: float, patches: int, limits: VideoLimits) -> tuple[int, int]:
    """The size in whole patches: its own, unless that has more than `patches`, or fewer than the model's fewest."""
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise ClipError(f"has one side over {_MAX_ASPECT_RATIO} times the other. Crop it.")
    side = limits.patch_side
    fewest, _ = limits.patches_per_frame
    columns, rows = round(width / side), round(height / side)
    if columns * rows > patches:
        columns, rows = int(sqrt(patches * width / height)), int(sqrt(patches * height / width))
    if columns * rows < fewest:
        columns, rows = ceil(sqrt(fewest * width / height)), ceil(sqrt(fewest * height / width))
    return columns * side, rows * side


def _write(frames: Iterator[Pixels], sound: Floats | None, limits: VideoLimits) -> bytes:
    """In RGB, so that no decoder has a matrix of colours to guess."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mov") as container:
        video = container.add_stream("libx264rgb", limits.fps, options={"crf": _QUALITY, "preset": "ultrafast"})
        assert isinstance(video, av.VideoStream)
        video.codec_context.pix_fmt = "rgb24"
        video.codec_context.thread_count = 1  # So that the bytes are the same each time, and caches know them.
        audio = None if sound is None else container.add_stream("pcm_f32le", limits.sample_rate, layout="mono")
        for index, pixels in enumerate(frames):
            if not index:
                video.codec_context.height, video.codec_context.width, _ = pixels.shape
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(video.encode())
        if isinstance(audio, av.AudioStream) and sound is not None:
            frame = av.AudioFrame.from_ndarray(sound[None], format="flt", layout="mono")
            frame.sample_rate = limits.sample_rate
            frame.pts = 0
            container.mux([*audio.encode(frame), *audio.encode()])
    return file.getvalue()
