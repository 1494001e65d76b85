"""The blocks' AdaLN modulations, computed ahead for a whole schedule.

Their projections are 13B of the transformer's 33B weights, and read only the time. So they are offloaded, and run once.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from diffusers.models.transformers.transformer_minimax_h3 import MINIMAX_H3_MODALITY_NUM
from torch import nn

_VECTORS_PER_BLOCK = 6
"""A shift, a scale and a gate, for the attention and for the feed-forward layer."""
_TIMES_PER_PASS = 3
"""At most: those of the frames, of the sound and of a first frame."""
_CACHED_TABLES = 2
"""At the published size, a table for 50 steps takes 1 GB of the host's memory."""


def projections_of(transformer: Any) -> list[nn.Module]:
    return [block.adaln_proj for block in transformer.transformer_blocks]


class _Precomputed(nn.Module):
    """Takes the place of a block's projection."""

    vectors: Sequence[torch.Tensor]

    def forward(self, temb: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.vectors


class Modulations:
    def __init__(self, transformer: Any, device: str, dtype: str) -> None:
        """Takes the projections out of the transformer, which then needs `select` before each pass."""
        self._transformer = transformer
        self._device = device
        self._dtype = getattr(torch, dtype)
        self._projections = projections_of(transformer)
        for block in transformer.transformer_blocks:
            block.adaln_proj = _Precomputed()
        self.table = lru_cache(_CACHED_TABLES)(self._compute_table)

    def select(self, table: torch.Tensor, rows: Sequence[int]) -> None:
        """`rows` has the table's row for each of the next pass's times."""
        padded = [*rows, *[0] * (_TIMES_PER_PASS - len(rows))]  # So that the compiled blocks see one shape.
        vectors = table[padded].to(self._device).permute(1, 2, 0, 3, 4).flatten(2, 3)
        for block, own in zip(self._transformer.transformer_blocks, vectors, strict=True):
            block.adaln_proj.vectors = own.unbind()

    def blank_table(self, num_times: int) -> torch.Tensor:
        """[times, blocks, vectors, modalities, width], on the host."""
        shape = num_times, len(self._projections), _VECTORS_PER_BLOCK, MINIMAX_H3_MODALITY_NUM
        return torch.zeros(*shape, self._transformer.config.hidden_size, dtype=self._dtype)

    def _compute_table(self, times: tuple[float, ...]) -> torch.Tensor:
        transformer = self._transformer
        temb = transformer.time_embedder(transformer.time_proj(torch.tensor(times, device=self._device)))
        table = self.blank_table(len(times))
        for index, projection in enumerate(self._projections):
            table[:, index] = torch.stack([vector.unflatten(0, (len(times), -1)) for vector in projection(temb)], 1)
        return table
