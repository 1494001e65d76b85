"""A cache of the first rows of sequences, for `span_attention` and `grouped_conv_mish`.

The sequences start at multiples of `TILE_ROWS`, and each span starts where its sequence does. A sequence whose prefix
is in the cache leaves those rows out, and all its other rows see them.
"""

from dataclasses import dataclass

import torch

TILE_ROWS = 64
"""Sequences that start at multiples of this share no tile, so one that is not finite cannot spoil another."""


@dataclass(frozen=True, slots=True)
class Prefixes:
    cache: torch.Tensor
    """[rows, width]: one layer's keys and then values, or one convolution's inputs."""
    tiles: torch.Tensor
    """[tiles, 3] in int32. For each: the first row of its prefix in the cache, that prefix's length in whole tiles'
    rows, and the row at which to save the tile itself, or -1."""

    def save(self, rows: torch.Tensor) -> None:
        """For the reference implementations. The kernels save as they go."""
        for tile, destination in enumerate(self.tiles[:, 2].tolist()):
            if destination >= 0:
                self.cache[destination : destination + TILE_ROWS] = rows[tile * TILE_ROWS : (tile + 1) * TILE_ROWS]
