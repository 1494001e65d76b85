"""The order in which an encoder works, on a clock that stands still."""

import gc
from itertools import pairwise

import av.filter
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.media.audio.formats import AudioFormat, Conversion
from omni_serve.media.audio.rendering import Renderer
from omni_serve.pipeline.encoding.costs import FIRST_GUESS, Cost
from omni_serve.pipeline.encoding.messages import (
    CloseStream,
    Encode,
    EncodeFailed,
    MessageReader,
    OpenStream,
    Request,
    serialise,
)
from omni_serve.pipeline.encoding.worker import FILES_PER_COLLECTION, EncoderWorker
from omni_serve.pipeline.pacing import Playback

NOW = 100.0
MULAW = Conversion(24_000, AudioFormat("mulaw", 24_000))  # It holds nothing back.
NOISE = np.random.default_rng(0).normal(0, 5000, 10 * 24_000).astype(np.int16)


class Bench:
    def __init__(self):
        self.answers = []
        self.worker = EncoderWorker(self.answers.append, lambda: NOW)

    def open(self, stream_id, in_hand=0.0, live=True, conversion=MULAW):
        self.worker.receive(OpenStream(stream_id, conversion, Playback(NOW, live)))
        if in_hand:
            self.give(stream_id, in_hand)
        self.run()

    def give(self, stream_id, seconds):
        self.worker.receive(Encode(stream_id, NOISE[: round(24_000 * seconds)].tobytes(), False))

    def run(self):
        self.answers.clear()
        while self.worker.busy:
            self.worker.step()
        return self.answers

    def order(self):
        return [answer.stream_id for answer in self.run()]


def test_the_earliest_deadline_goes_first_and_newcomers_wait_only_for_hungry_listeners():
    bench = Bench()
    bench.open("background", live=False)
    bench.open("newcomer")
    in_hand = {"hungry": 0.2, "starving": 0.1, "fed": 1.0, "far ahead": 9.0}
    for name, seconds in in_hand.items():
        bench.open(name, seconds)
    for name in ["background", "newcomer", *in_hand]:
        bench.give(name, 0.1)
    assert bench.order() == ["starving", "hungry", "newcomer", "fed", "background", "far ahead"]


def test_a_long_chunk_gives_way_once_its_listener_is_ahead():
    bench = Bench()
    bench.open("long", 0.1)
    bench.open("short", 0.3)
    bench.give("long", 10)
    bench.give("short", 0.1)
    assert bench.order()[:3] == ["long", "short", "long"]
    long = [answer for answer in bench.answers if answer.stream_id == "long"]
    assert [answer.samples / 24_000 for answer in long] == [0.32, 0.96, 3.84, 4.16, 0.72]
    assert [answer.complete for answer in long] == [False] * 4 + [True]


@pytest.mark.parametrize("seconds", [0.16, 0.24, 0.32])
@pytest.mark.parametrize("speed", [0.7, 0.9, 1.1])
def test_a_first_chunk_at_another_speed_is_heard_at_once_in_one_answer(speed, seconds):
    bench = Bench()
    bench.open("stream", seconds, conversion=Conversion(24_000, MULAW.format, speed))
    (answer,) = bench.answers
    assert answer.samples / 24_000 > (seconds - 0.08) / speed


def test_a_sliver_of_first_audio_waits_for_more_or_for_the_end():
    bench = Bench()
    for name in ("more", "end"):
        bench.open(name, 0.02)
        assert [(answer.data, answer.complete) for answer in bench.answers] == [(b"", True)]
    bench.give("more", 0.08)
    bench.worker.receive(Encode("end", b"", True))
    assert {answer.stream_id: answer.samples for answer in bench.run()} == {"more": 2400, "end": 480}


def test_a_closed_stream_is_dropped_and_a_broken_one_fails_alone():
    bench = Bench()
    for name in ("closed", "broken", "sound"):
        bench.open(name)
        bench.give(name, 0.1)
        bench.run()
    bench.give("closed", 10)
    bench.worker.receive(CloseStream("closed"))
    bench.worker.receive(Encode("broken", b"odd", False))
    bench.give("sound", 0.1)
    broken, sound = bench.run()
    assert (type(broken), broken.stream_id, sound.stream_id, sound.samples) == (EncodeFailed, "broken", "sound", 2400)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("name", ["mp3", "aac", "flac", "wav", "mulaw"])
def test_slices_give_the_bytes_of_one_piece_file_after_file(name, channels):
    conversion = Conversion(24_000, AudioFormat(name, 16_000, channels), 1.3)
    samples, renderer = NOISE[:48_000], Renderer(conversion)
    expected = renderer.render(samples.reshape(-1, 2) if channels == 2 else samples) + renderer.render(None)
    bench = Bench()
    bench.open(0, conversion=conversion)
    for _ in range(2):
        bench.worker.receive(Encode(0, samples.tobytes(), True))
        answers = bench.run()
        assert b"".join(answer.data for answer in answers) == expected
        assert sum(answer.samples for answer in answers) == renderer.samples_written
        assert answers[-1].final_header == renderer.final_header()


@pytest.mark.parametrize("ending", ["finished", "abandoned", "followed by another file"])
def test_filter_graphs_do_not_pile_up(ending):
    conversion = Conversion(24_000, AudioFormat("mp3", 24_000), 1.3)  # One graph for the tempo, and one in the codec.
    bench = Bench()
    gc.collect()
    gc.freeze()  # As the encoder process does. `get_objects` then lists only newer objects.
    gc.disable()
    try:
        for file in range(5 * FILES_PER_COLLECTION):
            if file == 0 or ending != "followed by another file":
                bench.open(0, conversion=conversion)
            bench.worker.receive(Encode(0, NOISE[:12_000].tobytes(), ending != "abandoned"))
            bench.run()
            if ending != "followed by another file":
                bench.worker.receive(CloseStream(0))
            graphs = sum(isinstance(thing, av.filter.Graph) for thing in gc.get_objects())
            assert graphs <= 2 * FILES_PER_COLLECTION
    finally:
        gc.enable()
        gc.unfreeze()


@given(st.lists(st.integers(0, 400)))
def test_messages_survive_any_cut(cuts):
    messages = [OpenStream(1, MULAW, Playback(NOW)), Encode(1, bytes(300), False), Encode(1, b"", True), CloseStream(1)]
    data, reader = b"".join(map(serialise, messages)), MessageReader(Request)
    bounds = [0, *sorted(cuts), None]
    assert [m for start, stop in pairwise(bounds) for m in reader.feed(data[start:stop])] == messages


def test_a_cost_starts_high_and_follows_the_recent_measurements():
    cost = Cost(channels=2)
    assert cost.cores == 2 * FIRST_GUESS
    for cores in (0.005, 0.02):
        for _ in range(2000):
            cost.observe(0.5, 0.5 * cores)
        assert cost.cores == pytest.approx(cores, rel=0.01)
