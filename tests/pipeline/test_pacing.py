"""The policy against a simulated clock and a GPU whose step takes a fixed time plus a little for each stream."""

import random
from dataclasses import dataclass

import pytest

from omni_serve.pipeline.pacing import FIRST_CHUNK, LARGEST_CHUNK, Capacity, Playback, admit, by_urgency

FRAME, MAX_BATCH, SLOTS = 0.08, 16, 512
STEP, STEP_PER_STREAM = 0.008, 0.0002
CAPACITY = MAX_BATCH * FRAME / (STEP + MAX_BATCH * STEP_PER_STREAM)  # 114 audio seconds a second
MEAN_FRAMES = 250


@dataclass(eq=False)
class Stream:
    playback: Playback
    frames_left: int = 0
    held: int = 0
    first_sound: float | None = None
    heard_until: float | None = None  # The listener's own account, apart from the policy's.
    gaps: int = 0
    finished_at: float | None = None

    def __post_init__(self):
        self.arrived_at = self.playback.waiting_since

    def hear(self, now):
        seconds, self.held = self.held * FRAME, 0
        if self.heard_until is None:
            self.first_sound, self.heard_until = now - self.arrived_at, now
        self.gaps += now > self.heard_until
        self.heard_until = max(now, self.heard_until) + seconds
        self.playback = self.playback.after_sending(seconds, now)


def arrivals(load, seconds=30, seed=0):
    chance, now, streams = random.Random(seed), 0.0, []
    while now < seconds:
        now += chance.expovariate(load * CAPACITY / (MEAN_FRAMES * FRAME))
        streams.append(Stream(Playback(now), chance.randint(20, 2 * MEAN_FRAMES - 20)))
    return streams


def by_deadline(waiting, running, capacity, now):
    listeners = sum(stream.playback.live for stream in running)
    admitted = admit(waiting, SLOTS - len(running), listeners, capacity)
    return admitted, by_urgency(running + admitted, now)[:MAX_BATCH]


def first_come_first_served(waiting, running, capacity, now):
    """As vLLM does: a prompt runs at once and gives the first chunk, then the oldest streams fill each step."""
    everyone = running + waiting
    return list(waiting), sorted(everyone, key=lambda stream: stream.first_sound is not None)[:MAX_BATCH]


def first_come_in_a_queue(waiting, running, capacity, now):
    """The other way to serve in order: nobody starts until a place in the batch is free."""
    admitted = waiting[: MAX_BATCH - len(running)]
    return admitted, running + admitted


def simulate(streams, policy):
    future, waiting, running = sorted(streams, key=lambda stream: -stream.arrived_at), [], []
    now, capacity = 0.0, Capacity()
    while future or waiting or running:
        if not waiting and not running:
            now = max(now, future[-1].arrived_at)
        while future and future[-1].arrived_at <= now:
            waiting.append(future.pop())
        admitted, batch = policy(waiting, running, capacity, now)
        waiting, running = [stream for stream in waiting if stream not in admitted], running + admitted
        seconds = STEP + STEP_PER_STREAM * len(batch)
        now, capacity = now + seconds, capacity.after_step(len(batch) * FRAME, seconds)
        for stream in batch:
            stream.held, stream.frames_left = stream.held + 1, stream.frames_left - 1
            if not stream.frames_left or stream.playback.wants_chunk(stream.held * FRAME, now):
                stream.hear(now)
            if not stream.frames_left:
                stream.finished_at = now
                running.remove(stream)
    return streams


def with_gaps(streams):
    return sum(stream.gaps > 0 for stream in streams if stream.playback.live)


def slowest_start(streams):
    return max(stream.first_sound for stream in streams if stream.playback.live)


@pytest.mark.parametrize("load", [0.8, 0.9, 1.0])
def test_deadlines_are_gap_free_and_prompt_where_first_come_first_served_is_not(load):
    ours = simulate(arrivals(load), by_deadline)
    assert with_gaps(ours) == 0
    assert slowest_start(ours) < 0.1
    assert with_gaps(simulate(arrivals(load), first_come_first_served)) > len(ours) / 10
    assert slowest_start(simulate(arrivals(load), first_come_in_a_queue)) > 0.5


def test_at_three_times_the_capacity_newcomers_wait_and_listeners_hear_no_gap():
    streams = simulate(arrivals(3.0, seconds=15), by_deadline)
    assert with_gaps(streams) == 0
    assert slowest_start(streams) > 5


def test_a_burst_at_an_idle_server_hears_no_gap():
    assert with_gaps(simulate([Stream(Playback(0.0), 100) for _ in range(300)], by_deadline)) == 0


def test_background_work_yields_to_listeners_and_does_not_starve():
    background = [Stream(Playback(5.0, live=False), 100) for _ in range(20)]
    streams = simulate(arrivals(1.2) + background, by_deadline)
    assert with_gaps(streams) == 0
    assert max(stream.finished_at for stream in background) < 30


def test_a_stream_about_to_run_dry_goes_before_a_new_request():
    dry, new = Stream(Playback(0.0, runs_out_at=1.005)), Stream(Playback(1.0))
    ahead = Stream(Playback(0.0, runs_out_at=9.0))
    assert by_urgency([ahead, new, dry], now=1.0) == [dry, new, ahead]


def test_audio_that_the_encoder_holds_back_brings_the_deadline_forward():
    plain, encoded = (Playback(0.0, encoder_delay=delay).after_sending(1.0, 0.0) for delay in (0.0, 0.25))
    assert (plain.deadline(0.0), encoded.deadline(0.0)) == pytest.approx((0.9, 0.65))
    assert encoded.after_skipping(0.5).deadline(0.0) == pytest.approx(0.15)


def test_a_first_chunk_covers_the_encoder_only_on_a_busy_server():
    playback = Playback(0.0, encoder_delay=0.08)
    assert [playback.wants_chunk(0.16, now) for now in (0.02, 0.05)] == [True, False]
    assert playback.wants_chunk(0.24, 0.05)


@pytest.mark.parametrize(("speed", "frames"), [(0.25, 2), (0.9, 3), (2, 7)])
def test_a_first_chunk_plays_as_long_at_any_speed_and_is_never_a_single_frame(speed, frames):
    playback = Playback(0.0, speed=speed, encoder_delay=0.09)
    assert [playback.wants_chunk(held * FRAME, 0.05) for held in (frames - 1, frames)] == [False, True]


def test_chunks_grow_with_the_buffer():
    playback, now, held, chunks = Playback(0.0), 0.0, 0, []
    for _ in range(100):
        now, held = now + 0.005, held + 1
        if playback.wants_chunk(held * FRAME, now):
            playback, held, chunks = playback.after_sending(held * FRAME, now), 0, [*chunks, held * FRAME]
    assert (chunks[0], chunks[-1]) == (FIRST_CHUNK, LARGEST_CHUNK)
    assert chunks[1:] == sorted(chunks[1:])
