"""Steps the jobs of a `Denoiser` in batches that they join and leave between steps.

It is a network of the batch engine whose item is one step of one job. So the earliest deadline goes first, unless
the denoiser's shapes take turns, and a cancelled request takes no further step.
"""

import logging
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from omni_serve.engines.batch.network import Outcome, Output, Running
from omni_serve.engines.diffusion.network import Denoiser, InputStream, Job
from omni_serve.engines.diffusion.turns import Turns
from omni_serve.engines.graphs import nvtx_range, side_stream
from omni_serve.pipeline.messages import Progress
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Session:
    stream: InputStream
    job: Job | None = None

    def feed(self, payload: Payload) -> None:
        self.stream.feed(payload)

    def close(self) -> None:
        self.stream.close()

    @property
    def pending(self) -> int:
        return int(self.job is not None or self.stream.has_job)


class DiffusionNetwork:
    """The class that a stage config names, with `engine: batch`. A subclass passes `load`, and has a `footprint`."""

    def __init__(self, setting: StageContext, load: Callable[[], Denoiser[Any, Any]]) -> None:
        self.max_batch = min(setting.max_batch, setting.max_concurrency)
        self._on_gpu = setting.device == "cuda"
        self._thread = ThreadPoolExecutor(1)
        self._cuda_stream = side_stream(setting.device)
        with self._cuda_stream():
            self.denoiser = load()
        self.job_steps = self.denoiser.job_steps
        self._turns = Turns(self.denoiser.turn_seconds) if self.denoiser.turn_seconds else None

    def open(self, slot: int) -> _Session:
        return _Session(self.denoiser.open_stream(slot))

    def launch(self, work: Sequence[tuple[_Session, int]]) -> Running:
        return self._thread.submit(self._step, [session for session, _ in work])

    def _step(self, sessions: list[_Session]) -> list[Outcome]:
        """`sessions` has the most urgent first. One that does not fit this batch has the outcome None."""
        outcomes: dict[_Session, Outcome] = {}
        with torch.no_grad(), self._cuda_stream(), nvtx_range("diffusion step"):
            jobs = self._fill_batch(self._in_turn(self._prepared(sessions, outcomes)))
            began = time.monotonic()
            for session, prediction in zip(jobs, self._predict(list(jobs.values())), strict=True):
                is_error = isinstance(prediction, Exception)
                outcomes[session] = prediction if is_error else self._advance(session, jobs[session], prediction)
            if self._on_gpu:  # Otherwise steps would queue on the GPU, ahead of any request that is more urgent.
                torch.cuda.current_stream().synchronize()
        if self._turns:
            self._turns.record(time.monotonic() - began)
        return [outcomes.get(session) for session in sessions]

    def _prepared(self, sessions: list[_Session], outcomes: dict[_Session, Outcome]) -> Iterator[tuple[_Session, Job]]:
        """Prepares each job only once it is asked for. Failures go into `outcomes`."""
        for session in sessions:
            try:
                session.job = job = session.job or self.denoiser.prepare(session.stream)
            except Exception as error:  # The batch engine logs it, and fails only this request.
                outcomes[session] = error
            else:
                yield session, job

    def _in_turn(self, waiting: Iterable[tuple[_Session, Job]]) -> Iterable[tuple[_Session, Job]]:
        """Where shapes take turns, only the jobs whose turn it is. That prepares every job, to learn its shape."""
        if self._turns is None or not (waiting := list(waiting)):
            return waiting
        key = self._turns.choose([job.batch_key for _, job in waiting])
        return [(session, job) for session, job in waiting if job.batch_key == key]

    def _fill_batch(self, waiting: Iterable[tuple[_Session, Job]]) -> dict[_Session, Job]:
        """The most urgent job, and those after it that can share its batch."""
        jobs: dict[_Session, Job] = {}
        first: Job | None = None
        room = self.denoiser.max_batch_tokens
        for session, job in waiting:
            first = first or job
            if job.batch_key != first.batch_key:
                continue
            if job is not first and job.num_tokens > room:
                break  # Smaller jobs do not overtake it, and those behind it need not be prepared yet.
            jobs[session] = job
            room -= job.num_tokens
        return jobs

    def _predict(self, jobs: list[Job]) -> Sequence[Any]:
        """A batch that fails, as by running out of memory, is run again job by job. A job's error is its result."""
        if not jobs:
            return []
        try:
            return self.denoiser.predict(jobs)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the activations, whose memory the next job needs.
            if len(jobs) == 1:
                return [error]
            log.warning("A batch of %d jobs failed, so each is run again alone: %s", len(jobs), repr(error))
        return [self._predict([job])[0] for job in jobs]

    def _advance(self, session: _Session, job: Job, prediction: Any) -> Outcome:
        output: Output | None
        try:
            self.denoiser.advance(job, prediction)
            job.step += 1
            if job.step >= job.num_steps:
                session.job = None
                output = self.denoiser.decode(session.stream, job)
            else:
                preview = self.denoiser.preview(job)
                output = None if preview is None else Output(preview)
        except Exception as error:
            return error
        if job.progress_label is None:
            return output
        progress = Progress(activity=job.progress_label, done=job.step, total=job.num_steps)
        return replace(output or Output(None), aside=progress.pack())
