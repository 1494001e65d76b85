"""The engines' timing, against a clock and a GPU that the tests run."""

from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from omni_serve.engines.ar import engine as ar
from omni_serve.engines.ar.step import StepOutput
from omni_serve.engines.batch import engine as batch
from omni_serve.engines.batch.network import Output
from omni_serve.pipeline.config import BatchStage, VllmStage
from omni_serve.pipeline.messages import Chunk, Open
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload

MS = 0.001
TICK = 0.01 * MS
BUDGETED = {"name": "a", "network": "a", "input": "api", "model": ".", "device": "cpu", "dtype": "float32"}


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now += seconds + TICK

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(batch, "time", clock)
    monkeypatch.setattr(ar, "time", clock)
    return clock


class Talker:
    """An engine that always has a step to take. A launch takes `launch` of the host, and a step `step` of the GPU."""

    def __init__(self, clock, launch, step):
        self.clock = clock
        self.launch = launch
        self.step = step
        self.launches = []
        self.ends = [0.0]
        executor = mock.MagicMock(run=self.execute)
        with mock.patch.object(ar, "FrameExecutor", return_value=executor), mock.patch.object(ar, "Scheduler"):
            self.engine = ar.AutoregressiveEngine(VllmStage(**BUDGETED, max_concurrency=1), "a", print)

    def execute(self, schedule):
        self.launches.append(self.clock.now)
        self.clock.now += self.launch
        self.ends.append(end := max(self.ends[-1], self.clock.now) + self.step)
        frames = SimpleNamespace(done=lambda: self.clock.now >= end, result=lambda: np.zeros((0, 1)))
        return StepOutput(request_ids=[], has_frame=np.zeros(0, bool), frames=frames)

    def run(self, steps):
        """The time from each step's end to the next one's."""
        goal = len(self.launches) + steps
        while len(self.launches) < goal:
            if not self.engine.step():
                self.clock.sleep(0)
        return [later - earlier for earlier, later in pairwise(self.ends[-steps - 1 :])]


@pytest.mark.parametrize("launch", [0.5 * MS, 1.3 * MS, 2.9 * MS])
def test_a_step_is_launched_just_in_time_for_the_gpu(clock, launch):
    talker = Talker(clock, launch, 3 * MS)
    talker.run(10)
    assert talker.run(20) == pytest.approx([3 * MS] * 20, abs=3 * TICK)
    assert talker.ends[-2] - talker.launches[-1] == pytest.approx(launch, abs=3 * TICK)


def test_a_host_slower_than_the_gpu_never_waits(clock):
    talker = Talker(clock, 4 * MS, 3 * MS)
    talker.run(10)
    assert talker.run(20) == pytest.approx([4 * MS] * 20)


def test_steps_that_become_shorter_are_soon_kept_up_with(clock):
    talker = Talker(clock, 1 * MS, 20 * MS)
    talker.run(20)
    talker.step = 3 * MS
    talker.run(4)
    assert talker.run(20) == pytest.approx([3 * MS] * 20, abs=3 * TICK)


def decode(clock, playback, frames, seconds):
    """Take one step on a batch that needs `seconds`. Returns the chunks that it sent."""
    running = SimpleNamespace(done=lambda: clock.now >= seconds, result=lambda: [Output(Payload({}), 0.16)])
    network = mock.Mock(max_batch=256)
    del network.job_steps  # Else it would pass for a flow.
    sent = []
    network.launch.return_value = running
    network.open.return_value.pending = frames
    with mock.patch.object(batch, "resolve_name", return_value=lambda setting: network):
        engine = batch.BatchEngine(BatchStage(**BUDGETED, max_concurrency=1), "a", sent.append)
    engine.open(Open("id", playback))
    engine.feed(Chunk("id", Payload({})))
    assert engine.step()
    return sent


def test_a_first_sound_leaves_in_the_step_that_launched_it(clock):
    assert len(decode(clock, Playback(0.0), 2, 1 * MS)) == 1
    assert clock.now == pytest.approx(1 * MS, abs=2 * TICK)


def test_a_slow_first_sound_holds_the_thread_for_3_ms_at_most(clock):
    assert decode(clock, Playback(0.0), 2, 50 * MS) == []
    assert clock.now == pytest.approx(3 * MS, abs=2 * TICK)


@pytest.mark.parametrize(
    ("playback", "frames"), [(Playback(0.0, runs_out_at=1.0), 2), (Playback(0.0, live=False), 2), (Playback(0.0), 33)]
)
def test_no_other_batch_holds_the_thread(clock, playback, frames):
    assert decode(clock, playback, frames, 1 * MS) == []
    assert clock.now == 0
