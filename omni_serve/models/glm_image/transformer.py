"""Runs the layers of diffusers' GlmImageTransformer2DModel over rows of text and patches that lie end to end.

Text and patches share every weight, and differ only in their modulation. So all but attention sees one list of tokens,
and is compiled once. diffusers' block would be compiled seven times: for its rows, its text and its cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from omni_serve.models.image.attention import fastest_attention
from omni_serve.models.image.gelu import fuse_gelu

_SHIFT, _SCALE, _GATE, _MLP_SHIFT, _MLP_SCALE, _MLP_GATE = range(0, 12, 2)
"""Where the patches' vectors are among a row's modulations. The text's come right after each."""
_VECTORS_PER_ROW = 12

Cache = list[tuple[torch.Tensor, torch.Tensor]]
"""Each block's keys and values, [tokens, heads, head_dim]."""


@dataclass(frozen=True, slots=True)
class Row:
    latents: torch.Tensor
    """[1, channels, height, width]"""
    text: torch.Tensor
    """[tokens, width]"""
    codes: torch.Tensor | None
    """[1, patches], or None to drop them."""
    timestep: torch.Tensor
    size: torch.Tensor
    """[1, 2]: the height and the width, in pixels."""
    rotary: tuple[torch.Tensor, ...]
    """The patches' cosines and sines."""
    sources: Sequence[Cache] = ()


class PackedTransformer:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.halves = [(_BeforeAttention(block), _AfterAttention(block)) for block in model.transformer_blocks]
        for block in model.transformer_blocks:
            fuse_gelu(block.ff)

    def rotary(self, latents: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """They are computed on the host, so a job keeps them."""
        return tuple(table.to(latents.device) for table in self._model.rope(latents))

    def read_source(self, row: Row) -> Cache:
        cache: Cache = []
        self._run_blocks([row], self._embed_conditions([row]), cache)
        return cache

    def velocities(self, rows: Sequence[Row]) -> torch.Tensor:
        """[rows, channels, height, width] in float32, for rows of one size."""
        model = self._model
        conditions = self._embed_conditions(rows)
        with fastest_attention(conditions.device, len(rows[0].rotary[0])):
            tokens = self._run_blocks(rows, conditions)
        patches = torch.stack([own[len(row.text) :] for row, own in zip(rows, tokens, strict=True)])
        side = model.config.patch_size
        grid = model.proj_out(model.norm_out(patches, conditions)).unflatten(1, (rows[0].latents.shape[2] // side, -1))
        return F.pixel_shuffle(grid.permute(0, 3, 1, 2), side).float().contiguous()

    def _embed_conditions(self, rows: Sequence[Row]) -> torch.Tensor:
        sizes = torch.cat([row.size for row in rows])
        timesteps = torch.stack([row.timestep for row in rows])
        return self._model.time_condition_embed(timesteps, sizes, torch.zeros_like(sizes), rows[0].text.dtype)

    def _embed_tokens(self, row: Row) -> torch.Tensor:
        model = self._model
        patches = model.image_projector(row.latents.to(row.text.dtype))[0]
        codes = torch.zeros_like(patches[:1]) if row.codes is None else model.prior_token_embedding(row.codes[0])
        return torch.cat([model.glyph_projector(row.text), patches + model.prior_projector(codes)])

    def _run_blocks(
        self, rows: Sequence[Row], conditions: torch.Tensor, new_cache: Cache | None = None
    ) -> Sequence[torch.Tensor]:
        """Each row's last hidden states. With a single row, `new_cache` receives its keys and values."""
        x = torch.cat([self._embed_tokens(row) for row in rows])
        lengths = [len(row.text) + len(row.rotary[0]) for row in rows]
        # Text is not rotated.
        cos = torch.cat([F.pad(row.rotary[0], (0, 0, len(row.text), 0), value=1) for row in rows])
        sin = torch.cat([F.pad(row.rotary[1], (0, 0, len(row.text), 0)) for row in rows])
        first_vectors = torch.cat(
            [
                _VECTORS_PER_ROW * index + (torch.arange(length, device=x.device) < len(row.text)).long()
                for index, (row, length) in enumerate(zip(rows, lengths, strict=True))
            ]
        )
        for index, (before, after) in enumerate(self.halves):
            # Not a view, whose base PyTorch would look at, and then compile one row apart from more.
            vectors = before.block.norm1.linear(conditions).view(-1, x.shape[1]).clone()
            queries, keys, values = before(x, vectors, first_vectors, cos, sin)
            if new_cache is not None:
                new_cache.append((keys, values))
            parts = zip(rows, queries.split(lengths), keys.split(lengths), values.split(lengths), strict=True)
            attended = [_attend(q, k, v, [source[index] for source in row.sources]) for row, q, k, v in parts]
            x = after(x, vectors, first_vectors, torch.cat(attended))
        return x.split(lengths)


class _BeforeAttention(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(
        self, x: torch.Tensor, vectors: torch.Tensor, first: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """The queries, the keys and the values. `first` has where each token's modulations begin in `vectors`."""
        attention = self.block.attn1
        x = self.block.norm1.norm(x) * (1 + vectors[first + _SCALE]) + vectors[first + _SHIFT]
        queries = attention.norm_q(attention.to_q(x).unflatten(1, (attention.heads, -1)))
        keys = attention.norm_k(attention.to_k(x).unflatten(1, (attention.heads, -1)))
        values = attention.to_v(x).unflatten(1, (attention.heads, -1))
        return _rotate(queries, cos, sin), _rotate(keys, cos, sin), values


class _AfterAttention(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(
        self, x: torch.Tensor, vectors: torch.Tensor, first: torch.Tensor, attended: torch.Tensor
    ) -> torch.Tensor:
        block = self.block
        x = x + block.attn1.to_out[0](attended) * vectors[first + _GATE]
        modulated = block.norm2(x) * (1 + vectors[first + _MLP_SCALE]) + vectors[first + _MLP_SHIFT]
        return x + block.ff(modulated) * vectors[first + _MLP_GATE]


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first_half, second_half = x.chunk(2, 2)
    return (x * cos[:, None] + torch.cat([-second_half, first_half], 2) * sin[:, None]).to(x.dtype)


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, sources: Cache) -> torch.Tensor:
    """For one row, so it needs no mask. The result is [tokens, heads * head_dim]."""
    if sources:
        keys, values = map(torch.cat, zip(*sources, (keys, values), strict=True))
    q, k, v = (one[None].transpose(1, 2) for one in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
