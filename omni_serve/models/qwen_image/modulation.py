"""The blocks' AdaLN modulations, computed for several steps at a time.

Their projections are a third of the transformer's weights, and read only the time. So most steps need not read them.
"""

from typing import Any

import torch
from torch import nn

STEPS_AT_ONCE = 10
VECTORS_PER_BLOCK = 12
"""A shift, a scale and a gate, for attention and for the MLP, of the picture and of the text."""


class Modulations:
    def __init__(self, transformer: Any) -> None:
        """Takes the projections out of the blocks, which then expect their results in place of the time."""
        self._time_embedding = transformer.time_text_embed
        self._dtype = transformer.dtype
        self._projections = []
        for block in transformer.transformer_blocks:
            self._projections += [block.img_mod, block.txt_mod]
            block.img_mod, block.txt_mod = (_Precomputed(index, block.dim) for index in range(2))

    def embed_times(self, timesteps: torch.Tensor) -> torch.Tensor:
        times = timesteps.to(self._dtype) / 1000
        return self._time_embedding(times, times)  # The second argument only gives the dtype.

    def __call__(self, timesteps: torch.Tensor) -> torch.Tensor:
        """[timesteps, blocks, VECTORS_PER_BLOCK * width]"""
        embeddings = self.embed_times(timesteps)
        vectors = torch.stack([projection(embeddings) for projection in self._projections], 1)
        return vectors.view(len(timesteps), len(self._projections) // 2, -1)


class _Precomputed(nn.Module):
    def __init__(self, index: int, width: int) -> None:
        super().__init__()
        self._index = index
        self._size = VECTORS_PER_BLOCK // 2 * width

    def forward(self, modulations: torch.Tensor) -> torch.Tensor:
        return modulations.unflatten(1, (2, self._size))[:, self._index]
