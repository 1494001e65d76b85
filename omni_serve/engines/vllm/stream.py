"""One request as the engine, the scheduler and the model runner all see it."""

import hashlib

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from omni_serve.engines.frames import FrameRequest, Text
from omni_serve.pipeline.pacing import Playback


class Stream(Request):
    """To vLLM its tokens are all zero: it counts positions, and the content is in `job` and `codes`."""

    def __init__(self, request_id: str, job: FrameRequest, playback: Playback, block_size: int | None) -> None:
        """`block_size` is None without prefix caching."""
        self.job = job
        self.playback = playback
        self.codes = np.empty((job.max_frames, len(job.sampling)), np.int64)
        self.frames_made = 0
        self.frames_sent = 0
        self.text = job.text
        super().__init__(
            request_id,
            [0] * len(job.prompt.rows),
            SamplingParams(max_tokens=job.max_frames, detokenize=False),
            None,
            block_hashes=block_hashes(request_id, job, block_size) if block_size else None,
        )

    def add_text(self, more: Text) -> None:
        self.text = Text(np.concatenate([self.text.rows, more.rows]), more.length)

    @property
    def most_frames(self) -> int:
        return min(self.text.length.most, self.job.max_frames) if self.text.length else self.job.max_frames

    @property
    def must_wait_for_text(self) -> bool:
        """Whether the frame just made is the last until more text comes. Its listener then gets what there is."""
        return self.text.length is None and len(self.text.rows) < self.frames_made and self.playback.live

    @property
    def starved(self) -> bool:
        """Whether a frame that is made, or under way, has no text yet to be fed back with."""
        if self.text.length is not None:
            return False
        return (
            len(self.text.rows) < self.num_output_tokens + self.num_output_placeholders + self.num_stale_output_tokens
        )


def block_hashes(request_id: str, job: FrameRequest, block_size: int) -> list[bytes]:
    """Names for the prefix cache. Whole prompt blocks are named by content and shared; the rest are private."""
    prompt, digest, hashes = job.prompt, hashlib.sha256(), []
    for start in range(0, len(prompt.rows) + job.max_frames, block_size):
        if start + block_size > len(prompt.rows):
            digest.update(request_id.encode())
        else:
            digest.update(prompt.rows[start : start + block_size].tobytes())
            if prompt.places is not None:
                digest.update(prompt.places[start : start + block_size].tobytes())
            for position in range(start, start + block_size) if prompt.vectors else ():
                if position in prompt.vectors:
                    digest.update(position.to_bytes(4) + prompt.vectors[position].tobytes())
        hashes.append(digest.digest())
    return hashes
