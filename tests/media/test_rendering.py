import io
import wave

import av
import numpy as np
import psutil
import pytest

from omni_serve.media.audio.formats import MEDIA_TYPES, AudioFormat, Conversion
from omni_serve.media.audio.rendering import Renderer
from omni_serve.media.audio.silence import SilenceTrimmer
from tests.support import litter
from tests.support.audio import decode, strongest_pitch, tone

SAMPLES = (32767 * tone(2.0, 24_000)).astype(np.int16)


def render(name, rate=24_000, speed=1.0, chunk=1920, samples=SAMPLES):
    renderer = Renderer(Conversion(24_000, AudioFormat(name, rate, samples.ndim), speed))
    pieces = [renderer.render(samples[start : start + chunk]) for start in range(0, len(samples), chunk)]
    return [*pieces, renderer.render(None)], renderer


@pytest.mark.parametrize("rate", [8_000, 16_000, 24_000, 48_000])
@pytest.mark.parametrize("name", MEDIA_TYPES)
def test_every_format_streams_one_whole_container(name, rate):
    pieces, _ = render(name, rate)
    heard, heard_rate = decode(b"".join(pieces), name, rate)
    assert heard_rate == (48_000 if name == "opus" else rate)
    most_padding = {"mp3": 1105 + 1152, "aac": 2048}.get(name, 0) / rate
    assert 0 <= len(heard) / heard_rate - 2.0 <= most_padding
    assert strongest_pitch(heard, heard_rate) == pytest.approx(440, abs=1)
    assert len(decode(b"".join(pieces[:12]), name, rate)[0]) / heard_rate > 0.6  # Of the 0.96 s given by then.


@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "opus", "aac"])
def test_stereo_keeps_its_sides_apart(name):
    stereo = np.column_stack([SAMPLES, (32767 * tone(2.0, 24_000, 660)).astype(np.int16)])
    heard, rate = decode(b"".join(render(name, 48_000, samples=stereo)[0]))
    assert [strongest_pitch(side, rate) for side in heard.T] == pytest.approx([440, 660], abs=1)


@pytest.mark.parametrize("name", ["wav", "flac"])
def test_a_joined_stream_gets_its_exact_length(name):
    pieces, renderer = render(name)
    header = renderer.final_header()
    data = header + b"".join(pieces)[len(header) :]
    with av.open(io.BytesIO(data)) as container:
        assert container.duration == 2_000_000
    assert np.array_equal(decode(data)[0] * 32768, SAMPLES)
    if name == "wav":
        assert wave.open(io.BytesIO(data)).getnframes() == 48_000  # noqa: SIM115


@pytest.mark.parametrize(("rate", "speed"), [(8_000, 1), (44_100, 1), (24_000, 1.7), (16_000, 0.3)])
def test_chunks_leave_no_trace(rate, speed):
    assert b"".join(render("pcm", rate, speed, chunk=777)[0]) == b"".join(render("pcm", rate, speed, chunk=10**6)[0])


@pytest.mark.parametrize("speed", [0.25, 0.5, 1.3, 2.5, 4])
def test_speed_keeps_the_pitch_and_streams(speed):
    pieces, renderer = render("pcm", speed=speed)
    assert renderer.samples_written / 24_000 * speed == pytest.approx(2.0, abs=0.08)
    assert strongest_pitch(np.frombuffer(b"".join(pieces), "<i2"), 24_000) == pytest.approx(440, abs=3)
    assert len(pieces[-1]) < len(b"".join(pieces)) / 5


@pytest.mark.parametrize(
    ("source_rate", "name", "rate", "speed"),
    [
        *((24_000, name, rate, 1) for name in MEDIA_TYPES for rate in (8_000, 16_000, 24_000, 48_000)),
        *((rate, "pcm", rate, speed) for rate in (16_000, 24_000, 44_100) for speed in (0.25, 0.5, 0.9, 1.3, 2, 3, 4)),
        (24_000, "mp3", 44_100, 0.9),
    ],
)
def test_the_stated_delay_covers_what_is_held_back_and_little_more(source_rate, name, rate, speed):
    conversion = Conversion(source_rate, AudioFormat(name, rate), speed)
    renderer, rng = Renderer(conversion), np.random.default_rng(0)
    given, held = 0, []
    for size in [*[1920] * 25, *rng.integers(1, 12_000, 15)]:
        renderer.render(rng.normal(0, 5000, size).astype(np.int16))
        given += size
        held.append(given / source_rate / speed - renderer.samples_written / rate)
    assert max(held) - 1e-9 <= conversion.delay <= 2 * max(held) + 0.05


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("name", MEDIA_TYPES)
def test_a_renderer_starts_no_threads_and_leaves_only_filter_graphs_to_the_collector(name, finished):
    """The encoder process collects those. The rest, which includes the codec, is freed at once."""

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    with litter.watch() as found:
        before, renderer = threads(), Renderer(Conversion(24_000, AudioFormat(name, 16_000), 1.3))
        renderer.render(SAMPLES)
        started = threads() - before
        if finished:
            renderer.render(None)
        del renderer
    assert started == set()
    assert [name for name in found if not name.startswith("av.filter.")] == []


@pytest.mark.parametrize("name", ["pcm", "wav"])
def test_what_the_api_process_renders_leaves_no_cycles(name):
    assert not Conversion(24_000, AudioFormat(name, 24_000)).needs_encoder
    with litter.watch() as found:
        render(name)
    assert found == []


def test_mu_law_decodes_to_within_half_a_step_of_every_sample():
    every = np.arange(-32768, 32768).astype(np.int16)
    data = Renderer(Conversion(8_000, AudioFormat("mulaw", 8_000))).render(every)
    error = np.abs(decode(data, "mulaw", 8_000)[0] * 32768 - every)
    assert (error <= (np.abs(every.astype(int)) + 132) / 32).all()
    assert data[32768] == 0xFF


def test_leading_silence_goes_and_the_lead_in_stays():
    fade_in = np.linspace(0, 200, 1200).astype(np.int16)
    samples = np.concatenate([np.full(9000, 5, np.int16), fade_in, SAMPLES, np.zeros(5000, np.int16)])
    trimmer = SilenceTrimmer(24_000)
    heard = np.concatenate([trimmer.trim(samples[start : start + 1920]) for start in range(0, len(samples), 1920)])
    assert trimmer.dropped == 9000 + np.flatnonzero(fade_in > 80)[0] - 960
    assert np.array_equal(heard, samples[trimmer.dropped :])


def test_silence_without_end_is_passed_on_after_two_seconds():
    trimmer = SilenceTrimmer(24_000)
    assert sum(len(trimmer.trim(np.zeros(2400, np.int16))) for _ in range(50)) == 3 * 24_000
