"""CUDA graphs for a DiT whose jobs differ in length. They lie end to end in tiles, so one pass takes all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omni_serve.engines.graphs import CudaGraphRunner
from omni_serve.kernels.prefix import TILE_ROWS

BATCH_FRAMES = 6144
"""The most frames in one pass, over all its jobs. No job may be longer."""
GUIDED_BATCH_TOKENS = 2 * BATCH_FRAMES
"""The `max_batch_tokens` for jobs that run on both sides of a guidance."""
USUAL_JOB_FRAMES = 1536
"""The length of job that the memory plan counts for each stream."""
ROUND_STEPS = 5
"""The solver's steps in one step of the engine. They follow each other on the GPU, without waiting for the host."""
GRAPH_TILES = (*range(2, 12), *range(12, 32, 2), *range(32, 64, 4), *range(64, BATCH_FRAMES // TILE_ROWS + 1, 8))

Argument = torch.Tensor | NDArray[Any]


def padded_length(length: int) -> int:
    return length + -length % TILE_ROWS


def tiled(rows: torch.Tensor) -> torch.Tensor:
    """A `padded_length` of rows as [tiles, TILE_ROWS, ...]."""
    return rows.unflatten(0, (-1, TILE_ROWS))


def frame_layout(visible_frames: NDArray[np.int64]) -> NDArray[np.int32]:
    """[tiles, TILE_ROWS, 3], for a job whose frame i attends to its first `visible_frames[i]` frames.

    A frame has the offsets from itself to the job's start, to the end of what it sees, and to the job's end.
    """
    length = len(visible_frames)
    bounds = np.full((padded_length(length), 3), [0, length, length], np.int32)
    bounds[:length, 1] = visible_frames
    return (bounds - np.arange(len(bounds), dtype=np.int32)[:, None]).reshape(-1, TILE_ROWS, 3)


class PackedGraphs:
    def __init__(self, function: Callable[..., torch.Tensor], padding: Sequence[torch.Tensor]) -> None:
        """The arguments and the result of `function` have a row for each tile. `padding` is one harmless tile's."""
        self._run = CudaGraphRunner(function, padding, BATCH_FRAMES // TILE_ROWS, sizes=GRAPH_TILES)

    def __call__(self, jobs: Sequence[Sequence[Argument]], times: int = 1) -> list[torch.Tensor]:
        """[padded frames, ...] for each job's arguments, from the last of that many passes.

        A `frame_layout` must be given as an array, because only arrays are padded anew for each pass.
        """
        result = self._run(*map(_concatenate, zip(*jobs, strict=True)), times=times).flatten(0, 1).clone()
        return list(result.split([len(arguments[0]) * TILE_ROWS for arguments in jobs]))


def _concatenate(parts: Sequence[Any]) -> Argument:
    if len(parts) == 1:
        only: Argument = parts[0]
        return only
    return torch.cat(list(parts)) if isinstance(parts[0], torch.Tensor) else np.concatenate(parts)
