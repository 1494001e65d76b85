import asyncio

import numpy as np
import pytest

from omni_serve.chat.adapter import LISTENING_RATE, Hints, Segment
from omni_serve.service.jobs import Job
from omni_serve.service.transcriber import Transcription


class LoopsWhenLong:
    window_seconds = 30.0

    def __init__(self, longest):
        self.longest = longest

    def check(self, hints):
        pass

    async def transcribe(self, window, hints, ask):
        seconds = len(window) / LISTENING_RATE
        return [Segment(0, seconds, "words", [], None, truncated=seconds > self.longest)]


@pytest.mark.parametrize(("longest", "truncated"), [(10, False), (0, True)])
def test_a_window_that_loops_is_heard_again_in_parts_or_reported(longest, truncated):
    job, wave = Job("transcription"), np.random.default_rng(0).uniform(-1, 1, 70 * LISTENING_RATE).astype(np.float32)

    async def hear():
        return [
            segment async for segment in Transcription(LoopsWhenLong(longest), None, job).segments(wave, Hints("en"))
        ]

    segments = asyncio.run(hear())
    assert [0, *(segment.end for segment in segments)] == [*(segment.start for segment in segments), 70]
    assert {job.truncated, *(segment.truncated for segment in segments)} == {truncated}
