import io
import random
import tracemalloc

import av
import numpy as np
import pytest

from omni_serve.media.audio import decoding
from omni_serve.media.audio.clips import decode_clip, read_reference_clip
from omni_serve.media.audio.decoding import AudioFile, ClipError, ClipLimits, MonoDecoder
from omni_serve.media.audio.headerless import RawFormat
from omni_serve.media.audio.wav import wav_header
from tests.support.audio import encode, silent_flac, strongest_pitch, tone

RATE = 16_000
LIMITS = ClipLimits(RATE, 0.05, 3600)
TWO_TONES = np.concatenate([tone(4, 48_000, 440), tone(4, 48_000, 880)])


def read(data):
    return decode_clip(data, LIMITS)


def pitch_at(samples, seconds):
    return round(strongest_pitch(samples[round(seconds * RATE) :][: RATE // 10], RATE))


def wav(*channels):
    pcm = (np.stack(channels, 1) * 32768).round().astype("<i2").tobytes()
    return wav_header(RATE, len(pcm), len(channels)) + pcm


def video(container_name, codec, sound_starts_at=None):
    file = io.BytesIO()
    with av.open(file, "w", container_name) as container:
        picture = container.add_stream("mpeg2video", 25)
        picture.codec_context.width = picture.codec_context.height = 64
        sound = None if sound_starts_at is None else container.add_stream(codec, 48_000, layout="mono")
        for _ in range(25):
            container.mux(picture.encode(av.VideoFrame(64, 64, "yuv420p")))
        container.mux(picture.encode(None))
        if sound:
            frame = av.AudioFrame.from_ndarray(TWO_TONES.astype(np.float32)[None], "flt", "mono")
            frame.sample_rate, frame.pts = 48_000, 48_000 * sound_starts_at
            container.mux(sound.encode(frame) + sound.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mpeg", "mp2"), ("mpegts", "aac"), ("avi", "libmp3lame"), ("asf", "mp2"), ("matroska", "flac"), ("mp4", "aac")],
)
def test_a_videos_sound_is_heard(container, codec):
    samples, damage = read(video(container, codec, sound_starts_at=0))
    assert (len(samples) / RATE, damage) == (pytest.approx(8, abs=0.1), None)
    assert (pitch_at(samples, 3.8), pitch_at(samples, 4.1)) == (440, 880)


@pytest.mark.parametrize(
    ("container", "codec"), [("ac3", "ac3"), ("au", "pcm_s16be"), ("wv", "wavpack"), ("tta", "tta")]
)
def test_rarer_audio_formats_are_heard(container, codec):
    samples, damage = read(encode(TWO_TONES, 48_000, container, codec))
    assert (pitch_at(samples, 3.8), pitch_at(samples, 4.1), damage) == (440, 880, None)


def test_sound_that_starts_after_its_picture_keeps_the_videos_times():
    samples, damage = read(video("matroska", "flac", sound_starts_at=3))
    assert (np.flatnonzero(abs(samples) > 0.1)[0] / RATE, damage) == (pytest.approx(3, abs=0.01), None)


def test_a_video_without_sound_says_so():
    with pytest.raises(ClipError, match="no audio track"):
        read(video("mp4", None))


@pytest.mark.parametrize(
    ("container", "codec"),
    [("flac", "flac"), ("wav", "pcm_s16le"), ("wav", "pcm_s24le"), ("matroska", "flac"), ("aiff", "pcm_s16be")],
)
def test_a_file_that_was_cut_short_is_heard_up_to_there_and_says_so(container, codec):
    data = encode(tone(8, 48_000), 48_000, container, codec)
    samples, damage = read(data[: len(data) * 3 // 4])
    assert len(samples) / RATE == pytest.approx(6, abs=0.4)
    assert (damage.first_at, damage.first_at + damage.seconds) == pytest.approx((len(samples) / RATE, 8), abs=0.15)


def test_one_bad_frame_at_the_end_costs_only_that_frame():
    samples, damage = read(encode(TWO_TONES, 48_000, "flac", "flac")[:-100])
    assert 7.85 < len(samples) / RATE == pytest.approx(damage.first_at, abs=0.001)
    assert damage.describe().startswith("is damaged or cut short")


@pytest.mark.parametrize(("container", "codec"), [("flac", "flac"), ("ipod", "aac"), ("mpegts", "mp2")])
def test_times_after_a_damaged_part_stay_true(container, codec):
    data = bytearray(encode(TWO_TONES, 48_000, container, codec))
    length = len(data) // 10
    data[2 * length : 3 * length] = random.Random(0).randbytes(length)
    samples, damage = read(bytes(data))
    assert (pitch_at(samples, 3.85), pitch_at(samples, 4.05)) == (440, 880)
    assert (1.2 < damage.first_at < 2, 0.5 < damage.seconds < 1.3) == (True, True)
    with pytest.raises(ClipError, match="is damaged"):
        read_reference_clip(bytes(data), LIMITS)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac")])
@pytest.mark.parametrize(("rate", "channels"), [(24_000, 1), (44_100, 2)])
def test_files_that_were_joined_are_heard_whole(container, codec, rate, channels):
    first = encode(tone(2, 24_000), 24_000, container, codec)
    samples, damage = read(first + encode(tone(2, rate, 880), rate, container, codec, channels))
    assert (len(samples) / RATE, damage) == (pytest.approx(4, abs=0.2), None)
    assert (pitch_at(samples, 1.8), pitch_at(samples, 3.8)) == (440, 880)


@pytest.mark.parametrize("stated", [None, 0])
def test_a_wav_file_that_was_never_given_its_size_is_not_damaged(stated):
    samples, damage = read(wav_header(RATE, stated) + wav(tone(1.01, RATE))[44:])
    assert (len(samples), damage) == (round(1.01 * RATE), None)


def test_an_inverted_channel_is_turned_back_and_different_channels_are_averaged():
    voice, other = tone(20, RATE), tone(20, RATE, 700)
    for channels, expected in [
        ((voice, -voice), voice),
        ((voice, -0.8 * voice), 0.9 * voice),
        ((0 * voice, voice, -voice), 2 / 3 * voice),
        ((voice, other), (voice + other) / 2),
    ]:
        np.testing.assert_allclose(read(wav(*channels))[0], expected, atol=1e-4)
    np.testing.assert_allclose(read(encode(voice, RATE, "flac", "flac", channels=2))[0], voice, atol=1e-4)


def test_headerless_audio_is_read_from_disk(tmp_path):
    (tmp_path / "call").write_bytes(encode(tone(1.01, 8_000), 8_000, "mulaw", "pcm_mulaw"))
    samples, damage = read(AudioFile(tmp_path / "call", RawFormat("mulaw", 8_000)))
    assert (len(samples), pitch_at(samples, 0.5), damage) == (round(1.01 * RATE), 440, None)


@pytest.mark.parametrize("formats_allowed", [False, True])
@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile clip.aac\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:8\n#EXTINF:8,\nclip.aac\n#EXT-X-ENDLIST\n"),
    ],
)
def test_no_container_opens_another_file(tmp_path, monkeypatch, name, playlist, formats_allowed):
    """Each of the two guards holds alone: the one on formats, and the one on protocols."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.aac").write_bytes(encode(TWO_TONES, 48_000, "adts", "aac"))
    (tmp_path / name).write_text(playlist)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    assert {"concat", "hls", "sdp", "lavfi"}.isdisjoint(decoding._direct_formats().split(","))
    if formats_allowed:
        monkeypatch.setattr(decoding, "_direct_formats", lambda: "concat,hls,aac")
    for source in (playlist.encode(), AudioFile(tmp_path / name)):
        with pytest.raises(ClipError, match="could not be decoded"):
            read(source)


def test_memory_does_not_grow_with_the_length():
    def peak(seconds):
        data = silent_flac(seconds, 44_100, 2)
        tracemalloc.start()
        length = sum(map(len, MonoDecoder(data, LIMITS)))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert length == seconds * RATE
        return size

    assert peak(300) < peak(20) + 2**20
