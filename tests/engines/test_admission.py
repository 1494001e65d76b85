"""The batch engine as the bottleneck behind a fast talker, against a simulated clock and a simulated GPU."""

import math
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from omni_serve.engines.batch import engine as batch
from omni_serve.engines.batch.admission import FrameAdmission, JobAdmission
from omni_serve.engines.batch.network import Output
from omni_serve.pipeline.config import BatchStage
from omni_serve.pipeline.messages import Chunk, End, Open
from omni_serve.pipeline.pacing import UTILISATION, Playback
from omni_serve.pipeline.payload import Payload

TICK = 0.002
GROWING = (0.42, 1.0, 1.5, 3.0)
"""The seconds of audio in each chunk, as GLM-TTS streams them."""
EVEN = (0.48,) * 12


@dataclass
class Session:
    chunks: list[float] = field(default_factory=list)
    steps_taken: int = 0

    def feed(self, payload):
        self.chunks.append(payload.info["seconds"])

    def close(self):
        pass

    @property
    def pending(self):
        return min(1, len(self.chunks))


class Vocoder:
    """A step takes 2 ms, and `cost` for each second of audio in it."""

    def __init__(self, cost, max_batch=256):
        self.max_batch = max_batch
        self.cost = cost
        self.now = 0.0

    def open(self, slot):
        return Session()

    def launch(self, work):
        seconds, outcomes = self.step([session for session, _ in work])
        done_at = self.now + 0.002 + seconds
        return SimpleNamespace(done=lambda: self.now >= done_at, result=lambda: outcomes)

    def step(self, sessions):
        return self.cost * sum(session.chunks[0] for session in sessions), list(map(self.finish, sessions))

    def finish(self, session):
        seconds = session.chunks.pop(0)
        return Output(Payload(info={"seconds": seconds}), seconds=seconds)


class Flow(Vocoder):
    """A job costs `cost` in all. Only the first 16 of a batch fit in a step."""

    def __init__(self, cost, job_steps=10):
        super().__init__(cost)
        self.job_steps = job_steps

    def step(self, sessions):
        outcomes = [None] * len(sessions)
        for index, session in enumerate(sessions[:16]):
            session.steps_taken += 1
            if session.steps_taken % self.job_steps == 0:
                outcomes[index] = self.finish(session)
        return self.cost / self.job_steps * len(sessions[:16]), outcomes


class FlowOnASlowHost(Flow):
    """GLM-TTS's on an H100, fitted to a measured 16 ms for a tenth of each of 7.4 jobs. Half of that is the host's."""

    def __init__(self, job_steps):
        super().__init__(0.012, job_steps)

    def step(self, sessions):
        seconds, outcomes = super().step(sessions)
        return seconds + 0.003 + 0.0003 * len(sessions[:16]), outcomes


@dataclass
class Listener:
    arrived_at: float
    first_sound: float = math.inf
    heard_until: float = math.inf
    has_gap: bool = False
    finished_at: float = math.inf


def serve(monkeypatch, network, chunks, arrivals, talker_speed):
    """Returns each arrival's listener, once all have been served."""
    listeners = {str(number): Listener(at) for number, at in enumerate(arrivals)}

    def hear(chunk):
        listener = listeners[chunk.request_id]
        if chunk.payload:
            if listener.first_sound == math.inf:
                listener.first_sound, listener.heard_until = network.now - listener.arrived_at, network.now
            listener.has_gap |= network.now > listener.heard_until
            listener.heard_until = max(network.now, listener.heard_until) + chunk.payload.info["seconds"]
        if chunk.end:
            listener.finished_at = network.now

    monkeypatch.setattr(batch, "resolve_name", lambda name: lambda setting: network)
    monkeypatch.setattr(batch, "time", SimpleNamespace(monotonic=lambda: network.now))
    monkeypatch.setattr(batch, "_BUSY_WAIT_SECONDS", -1.0)
    stage = BatchStage(name="a", network="a", input="b", model=".", device="cpu", dtype="float32", max_concurrency=512)
    engine = batch.BatchEngine(stage, "a", hear)
    events = []
    for name, listener in listeners.items():
        events.append((listener.arrived_at, engine.open, Open(name, Playback(listener.arrived_at))))
        for count, seconds in enumerate(chunks, 1):
            chunk = Chunk(name, Payload(info={"seconds": seconds}), End() if count == len(chunks) else None)
            events.append((listener.arrived_at + sum(chunks[:count]) / talker_speed, engine.feed, chunk))
    events.sort(key=lambda event: -event[0])
    while events or engine.stats().running:
        while events and events[-1][0] <= network.now:
            _, deliver, message = events.pop()
            deliver(message)
        while engine.step():
            pass
        network.now += TICK
    return list(listeners.values())


def burst(count):
    """After one request alone, which is all that the stage has measured."""
    return [0.0] + [5.0] * count


def poisson(rate, count):
    chance = random.Random(0)
    return sorted(chance.uniform(0, count / rate) for _ in range(count))


OVERLOADS = {
    "a flow": (lambda: Flow(0.01), GROWING, burst(128), 8),
    "a slow flow": (lambda: Flow(0.08), GROWING, burst(24), 8),
    "a flow in rounds": (lambda: Flow(0.01, job_steps=2), GROWING, burst(128), 8),
    "a flow in rounds behind a slow talker": (lambda: Flow(0.012, job_steps=2), GROWING, poisson(30, 120), 3.125),
    "a flow in even windows": (lambda: Flow(0.04), EVEN, burst(32), 3),
    "a flow behind a slow talker": (lambda: Flow(0.04), EVEN, poisson(8, 48), 1.2),
    "a vocoder": (lambda: Vocoder(0.05), EVEN, burst(64), 3),
    "a vocoder behind a slow talker": (lambda: Vocoder(0.05), EVEN, poisson(10, 64), 1.2),
    "a vocoder with small batches": (lambda: Vocoder(0.01, max_batch=2), EVEN, poisson(80, 240), 1.2),
}


@pytest.mark.parametrize("case", OVERLOADS)
def test_under_overload_newcomers_wait_and_listeners_hear_no_gap(monkeypatch, case):
    make, chunks, arrivals, talker_speed = OVERLOADS[case]
    listeners = serve(monkeypatch, make(), chunks, arrivals, talker_speed)
    assert sum(listener.has_gap for listener in listeners) == 0

    for admission in (FrameAdmission, JobAdmission):
        monkeypatch.setattr(admission, "newcomers", lambda self, listeners: math.inf)
        monkeypatch.setattr(admission, "max_streams", math.inf)
    monkeypatch.setattr(JobAdmission, "lead", 0.0)
    unlimited = serve(monkeypatch, make(), chunks, arrivals, talker_speed)
    assert any(listener.has_gap for listener in unlimited)
    finished_at, at_best = (max(listener.finished_at for listener in run) for run in (listeners, unlimited))
    assert finished_at < at_best / UTILISATION


def test_a_flow_on_a_slow_host_serves_more_in_two_rounds_than_in_ten_steps(monkeypatch):
    def audio_per_second(job_steps):
        listeners = serve(monkeypatch, FlowOnASlowHost(job_steps), GROWING, burst(64), talker_speed=8)[1:]
        assert not any(listener.has_gap for listener in listeners)
        return 64 * sum(GROWING) / max(listener.finished_at - listener.arrived_at for listener in listeners)

    assert audio_per_second(10) == pytest.approx(58, rel=0.1)  # As measured.
    assert audio_per_second(2) > 90


@pytest.mark.parametrize(("network", "step_seconds"), [(Flow(0.005), 0.06), (Vocoder(0.001), 0.012)])
def test_below_capacity_nobody_waits(monkeypatch, network, step_seconds):
    listeners = serve(monkeypatch, network, GROWING, poisson(10, 60), talker_speed=8)
    assert max(listener.first_sound for listener in listeners) < GROWING[0] / 8 + step_seconds
