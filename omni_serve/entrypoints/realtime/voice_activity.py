"""Scores the audio of all the calls for speech, in batches, on one thread that does not hold the interpreter."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from omni_serve.media.audio.silero import CONTEXT_SAMPLES, FRAME_SAMPLES, STATE_SHAPE, Floats, score_next_frames

MAX_FRAMES = 32
"""Of one call in one batch, so that a caller who sends a file at once delays the others by milliseconds."""
_BATCH_INTERVAL = 0.005
"""The least time from one batch's start to the next's. Each batch costs the event loop two changes of thread."""


class VadState:
    """What the model remembers of one call's audio."""

    def __init__(self) -> None:
        self.recurrent = np.zeros(STATE_SHAPE, np.float32)
        self.context = np.zeros(CONTEXT_SAMPLES, np.float32)


@dataclass(frozen=True, slots=True)
class _Job:
    state: VadState
    samples: Floats
    result: asyncio.Future[list[float]]


class VadScorer:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "vad")
        self._waiting: list[_Job] = []
        self._working: asyncio.Task[None] | None = None

    async def score(self, state: VadState, samples: Floats) -> list[float]:
        """The probability of speech in each of the next frames of a call. `samples` holds whole frames."""
        job = _Job(state, samples, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._working = self._working or asyncio.create_task(self._work())
        return await job.result

    async def _work(self) -> None:
        """What arrives during one batch makes the next, so batches grow with the load, and a lone call never waits."""
        while self._waiting:
            began = time.monotonic()
            jobs = self._waiting
            self._waiting = []
            batch = asyncio.get_running_loop().run_in_executor(self._thread, _score_batch, jobs)
            await asyncio.wait([batch])
            for index, job in enumerate(jobs):
                if job.result.cancelled():
                    continue
                if error := batch.exception():
                    job.result.set_exception(error)
                else:
                    job.result.set_result(batch.result()[index])
            await asyncio.sleep(began + _BATCH_INTERVAL - time.monotonic())
        self._working = None


def _score_batch(jobs: Sequence[_Job]) -> list[list[float]]:
    streams = [np.concatenate([job.state.context, job.samples]) for job in jobs]
    states = np.stack([job.state.recurrent for job in jobs])
    scores: list[list[float]] = [[] for _ in jobs]
    for start in range(0, max(len(job.samples) for job in jobs), FRAME_SAMPLES):
        rows = [row for row, job in enumerate(jobs) if start < len(job.samples)]
        frames = np.stack([streams[row][start : start + CONTEXT_SAMPLES + FRAME_SAMPLES] for row in rows])
        probabilities, states[rows] = score_next_frames(frames, states[rows])
        for row, probability in zip(rows, probabilities.tolist(), strict=True):
            scores[row].append(probability)
    for job, stream, state in zip(jobs, streams, states, strict=True):
        job.state.context = stream[-CONTEXT_SAMPLES:]
        job.state.recurrent = state
    return scores
