import io
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from omni_serve.media.audio.decoding import ClipError
from omni_serve.media.video_clips import VideoLimits, reduce_video
from omni_serve.media.videos import Sound, encode_video
from tests.oracle.cases import Clip

LIMITS = VideoLimits(
    longest=4,
    fps=2,
    sample_rate=16_000,
    patch_side=32,
    frames_per_patch=2,
    patches_per_frame=(2, 8),
    patches_per_video=16,
)


def grey(level, width=128, height=64):
    return np.full((height, width, 3), level, np.uint8)


def watched(data, limits=LIMITS):
    with av.open(io.BytesIO(reduce_video(data, limits).data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)


def write(frames, container_format, codec, times_ms=None, prepare=None, **options):
    file = io.BytesIO()
    with av.open(file, "w", format=container_format, options=options) as container:
        stream = container.add_stream(codec, 10)
        stream.codec_context.height, stream.codec_context.width, _ = frames[0].shape
        stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for pixels, ms in zip(frames, times_ms or range(0, 100 * len(frames), 100), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = ms, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def test_it_keeps_the_frame_on_show_at_each_tick_and_the_sound():
    tone = np.sin(np.arange(24_000, dtype=np.float32) / 9)[None] / 2
    mp4 = encode_video([grey(15 * n) for n in range(15)], 10, Sound(tone, 16_000))
    np.testing.assert_allclose(watched(mp4).mean((1, 2, 3)), [0, 75, 150, 210], atol=2)
    clip = reduce_video(mp4, LIMITS)
    assert clip.seconds == pytest.approx(1.5)
    assert np.abs(clip.sound[2000:22_000] - tone[0, 2000:22_000]).mean() < 0.01
    assert reduce_video(mp4, LIMITS).data == clip.data
    assert reduce_video(encode_video([grey(0)] * 5, 10, Sound(0 * tone, 16_000)), LIMITS).sound is None


def test_a_browsers_recording_has_no_length_and_no_steady_rate():
    webm = write([grey(40), grey(120), grey(200)], "webm", "libvpx", [0, 130, 1400], live="1")
    np.testing.assert_allclose(watched(webm).mean((1, 2, 3)), [40, 120, 120, 200], atol=3)


def test_a_phones_video_is_turned_upright():
    stored = grey(0)
    stored[:, :64] = 255
    frames = watched(write([stored] * 5, "mp4", "libx264", prepare=lambda stream: stream.set_display_rotation(-90)))
    assert frames.shape == (2, 128, 64, 3)
    assert (frames[0, :56].min() > 250, frames[0, 72:].max() < 5) == (True, True)  # A turn clockwise takes left to top.


def test_a_longer_video_gets_smaller_frames():
    sizes = [watched(encode_video([grey(0, 256, 128)] * seconds, 1)).shape[:3] for seconds in (1, 4)]
    assert sizes == [(2, 64, 128), (8, 32, 64)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: encode_video([grey(0)] * 5, 1), "longer than 4 seconds"),
        (lambda: encode_video([grey(0, 4200, 2304)], 1), "4200x2304"),
        (lambda: encode_video([grey(0, 640, 64)], 1), "Crop it"),
        (lambda: Clip(1, 16_000).wav(), "has no pictures"),
        (lambda: b"text", "could not be decoded"),
    ],
)
def test_what_cannot_be_watched_is_named(make, message):
    with pytest.raises(ClipError, match=message):
        reduce_video(make(), LIMITS)


def test_too_many_frames_are_refused():
    with pytest.raises(ClipError, match="over 25 frames"):
        reduce_video(encode_video([grey(0)] * 40, 1000), replace(LIMITS, longest=0.1))
