"""The diffusion engine, with a denoiser that counts."""

import gc
import logging
import threading
import weakref
from dataclasses import dataclass

import pytest

from omni_serve.engines.batch.engine import BatchEngine
from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.engines.diffusion.network import Denoiser, Job, PayloadQueue
from omni_serve.engines.diffusion.turns import Turns
from omni_serve.pipeline.config import BatchStage
from omni_serve.pipeline.messages import Aside, Chunk, End, Open, Progress
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload
from tests.support.server import eventually

pytestmark = pytest.mark.engine


@dataclass(kw_only=True, eq=False)
class Sum(Job):
    name: str
    total: int = 0


class Adder(Denoiser):
    """Adds up its step numbers. A job fails in the method that it is named after."""

    max_batch_tokens = 10

    def __init__(self):
        self.batches = []

    def open_stream(self, slot):
        return PayloadQueue()

    def prepare(self, stream):
        job = Sum(**stream.payloads.popleft().info)
        assert job.name != "prepare"
        return job

    def predict(self, jobs):
        self.batches.append("".join(job.name[0] for job in jobs))
        assert all(job.name != "predict" for job in jobs)
        return [job.step + 1 for job in jobs]

    def advance(self, job, prediction):
        job.total += prediction

    def decode(self, stream, job):
        assert job.name != "decode"
        return Output(Payload(info={"total": job.total}), tokens=job.num_steps)


class Network(DiffusionNetwork):
    def __init__(self, setting):
        super().__init__(setting, lambda: ADDER)
        ADDER.heartbeat = setting.heartbeat


ADDER = Adder()


class Harness:
    def __init__(self):
        ADDER.batches.clear()
        self.sent = []
        self.opened = 0
        stage = BatchStage(
            name="sum", network="a.b", input="request", model=".", device="cpu", dtype="float32", max_concurrency=8
        )
        self.engine = BatchEngine(stage, f"{__name__}:Network", self.sent.append)

    def add(self, name, steps, tokens=1, **fields):
        self.opened += 1
        self.engine.open(Open(name, Playback(waiting_since=self.opened, live=False)))
        self.engine.feed(
            Chunk(name, Payload(info={"name": name, "num_steps": steps, "num_tokens": tokens} | fields), End())
        )

    def step(self):
        worked = self.engine.step()
        while self.engine.busy:
            self.engine.step()
        return worked

    def finish(self):
        while self.step():
            pass
        return {chunk.request_id: chunk.payload.info["total"] for chunk in self.sent if isinstance(chunk, Chunk)}


def test_jobs_join_and_leave_between_steps_and_a_cancelled_one_takes_no_more():
    harness = Harness()
    harness.add("a", 4)
    harness.add("c", 9)
    harness.step()
    harness.add("b", 2)
    harness.step()
    harness.engine.cancel("c")
    assert harness.finish() == {"b": 3, "a": 10}
    assert ADDER.batches == ["ac", "acb", "ab", "a"]
    assert [chunk.end.output_tokens for chunk in harness.sent] == [2, 4]


def test_a_heartbeat_within_a_step_counts_once_as_progress(monkeypatch):
    """A worker reports only the stages whose `step` says that they worked, and the watchdog kills a silent one."""
    may_end = threading.Event()
    monkeypatch.setattr(ADDER, "predict", lambda jobs: [may_end.wait(60)])
    harness = Harness()
    harness.add("a", 1)
    assert [harness.engine.step(), harness.engine.step()] == [True, False]
    ADDER.heartbeat()
    assert [harness.engine.step(), harness.engine.step()] == [True, False]
    may_end.set()
    harness.step()
    assert harness.finish() == {"a": 1}


def test_a_batch_keeps_to_one_key_and_its_token_budget_and_a_large_job_is_not_overtaken():
    harness = Harness()
    harness.add("a", 1, tokens=4)
    harness.add("k", 1, batch_key="other")
    harness.add("b", 1, tokens=4)
    harness.add("l", 2, tokens=50)
    harness.add("s", 1)
    assert len(harness.finish()) == 5
    assert ADDER.batches == ["ab", "k", "l", "l", "s"]


def test_shapes_take_turns_even_behind_a_full_batch(monkeypatch):
    monkeypatch.setattr(ADDER, "turn_seconds", 1e-9)
    harness = Harness()
    harness.add("a", 3, tokens=10)
    harness.add("b", 1, tokens=10)
    harness.step()
    harness.add("k", 2, batch_key="other")
    harness.add("l", 1, batch_key="other")
    assert harness.finish() == {"l": 1, "k": 3, "a": 6, "b": 1}
    assert ADDER.batches == ["a", "kl", "a", "k", "a", "b"]


def run_turns(step_seconds, arrivals):
    """The key of each step. `arrivals` has the keys that are waiting at each."""
    turns, order = Turns(turn_seconds=1.0), ""
    for keys in arrivals:
        order += (key := turns.choose(list(keys)))
        turns.record(step_seconds.get(key, 0.25))
    return order


def test_a_turn_is_counted_in_seconds_and_has_at_least_one_step():
    assert run_turns({"a": 3.0, "b": 0.25, "c": 0.5}, ["abc"] * 14) == "abbbbcc" * 2


def test_a_newcomer_waits_only_for_what_is_left_of_a_turn():
    assert run_turns({}, ["a"] * 9 + ["ab"]) == "a" * 9 + "b"
    assert run_turns({}, ["a"] * 2 + ["ab"] * 3) == "aaaab"


def test_an_endless_queue_of_new_shapes_starves_no_old_one():
    assert run_turns({"a": 1.0}, ["abc", "abc", "acd", "ade", "ade", "aef", "afg"]) == "abcadea"


@pytest.mark.parametrize("turn_seconds", [None, 1.0])
@pytest.mark.parametrize("method", ["prepare", "predict", "decode"])
def test_a_job_that_fails_takes_no_other_with_it(method, turn_seconds, monkeypatch):
    monkeypatch.setattr(ADDER, "turn_seconds", turn_seconds)
    harness = Harness()
    harness.add(method, 2)
    harness.add("a", 3)
    assert harness.finish() == {"a": 6}
    assert [message.request_id for message in harness.sent if not isinstance(message, Chunk)] == [method]


def test_a_batch_that_fails_is_logged_though_its_jobs_succeed_alone(monkeypatch, caplog):
    def predict_only_alone(jobs, predict=ADDER.predict):
        if len(jobs) > 1:
            raise MemoryError("no room")
        return predict(jobs)

    monkeypatch.setattr(ADDER, "predict", predict_only_alone)
    harness = Harness()
    harness.add("a", 3)
    harness.add("b", 3)
    assert harness.finish() == {"a": 6, "b": 6}
    assert "A batch of 2 jobs failed, so each is run again alone: MemoryError('no room')" in caplog.messages


@pytest.mark.parametrize("method", ["predict", "advance"])
def test_a_failed_job_is_freed_without_the_garbage_collector(method, monkeypatch):
    held = []

    def run_out_of_memory(*arguments):
        activations = Adder()
        held.extend([weakref.ref(activations), weakref.ref(arguments[0][0] if method == "predict" else arguments[0])])
        raise MemoryError

    monkeypatch.setattr(ADDER, method, run_out_of_memory)
    monkeypatch.setattr(logging.getLogger("omni_serve.engines.failure"), "disabled", True)  # pytest keeps the records.
    harness = Harness()
    harness.add("a", 2)
    gc.disable()
    try:
        assert harness.finish() == {}
        eventually(lambda: [reference() for reference in held] == [None, None], "the job to be freed", 5)
    finally:
        gc.enable()


def test_each_step_is_reported_and_the_last_before_its_result():
    harness = Harness()
    harness.add("a", 3, progress_label="adding")
    harness.finish()
    progress = [Progress.unpack(message.payload) for message in harness.sent if isinstance(message, Aside)]
    assert [(each.activity, each.done, each.total) for each in progress] == [("adding", done, 3) for done in (1, 2, 3)]
    assert [type(message) for message in harness.sent] == [Aside, Aside, Aside, Chunk]
