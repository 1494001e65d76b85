"""The diffusion transformer of F5-TTS, with which CosyVoice3, GLM-TTS and Qwen2.5-Omni predict a mel's velocity.

A model embeds its own inputs, and conditions the blocks on the time by adaptive layer norm. Activations are
[batch, frames, dim]. The batch's rows lie end to end, and `spans`, [batch, frames, 2] in int32, say which frames each
one sees, as in `span_attention`. So a sequence may take up several rows. On a GPU, all of it fits a CUDA graph.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
import torch.nn.functional as F

from omni_serve.kernels.adaptive_norm import adaptive_norm
from omni_serve.kernels.first_head_rotary import rotate_first_head
from omni_serve.kernels.grouped_conv import grouped_conv_mish
from omni_serve.kernels.prefix import Prefixes
from omni_serve.kernels.span_attention import span_attention
from omni_serve.kernels.support import accelerated
from omni_serve.layers.weights import Weights

_NORM_EPS = 1e-6
_BLOCK_MODULATIONS = 6
"""A shift, a scale and a gate for the attention, and then the same for the feed-forward network."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DitShape:
    dim: int
    depth: int
    heads: int
    dim_head: int
    ff_dim: int
    mel_dim: int


class Dense:
    """An `nn.Linear` with a bias, or several with the same input as one whose outputs lie side by side."""

    def __init__(self, *modules: Weights, outputs: int, inputs: int) -> None:
        self._weight = torch.cat([module.take("weight", outputs, inputs) for module in modules])
        self._bias = torch.cat([module.take("bias", outputs) for module in modules])

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self._weight, self._bias)

    def with_gelu(self, x: torch.Tensor) -> torch.Tensor:
        """Followed by GELU's tanh approximation, which cuBLAS applies as it writes the product."""
        if not accelerated(x):
            return F.gelu(self(x), approximate="tanh")
        y = torch._addmm_activation(self._bias, x.flatten(0, -2), self._weight.T, use_gelu=True)
        return y.unflatten(0, x.shape[:-1])


def embed_times(weights: Weights, dim: int, times: torch.Tensor) -> torch.Tensor:
    """[times, dim] in float32, from the module `time_embed`. A solver's times are fixed, so this runs once, at load."""
    half = 128
    frequencies = torch.exp(torch.arange(half, device=weights.device) * -(math.log(10_000) / (half - 1)))
    angles = 1000 * times.to(weights.device)[:, None] * frequencies
    x = torch.cat([angles.sin(), angles.cos()], 1)
    x = F.linear(
        x, weights.take_float32("time_mlp.0.weight", dim, 2 * half), weights.take_float32("time_mlp.0.bias", dim)
    )
    x = F.silu(x)
    return F.linear(
        x, weights.take_float32("time_mlp.2.weight", dim, dim), weights.take_float32("time_mlp.2.bias", dim)
    )


class Modulation:
    """The linear layers of every adaptive layer norm. They hold two fifths of the DiT's weights.

    They see only the condition, so a model whose condition is the time alone can tabulate their results and drop them.
    """

    def __init__(self, weights: Weights, shape: DitShape, condition_dim: int) -> None:
        self._dim = shape.dim
        norms = [weights / "transformer_blocks" / index / "attn_norm.linear" for index in range(shape.depth)]
        self._blocks = Dense(*norms, outputs=_BLOCK_MODULATIONS * shape.dim, inputs=condition_dim)
        self._norm_out = Dense(weights / "norm_out.linear", outputs=2 * shape.dim, inputs=condition_dim)

    def __call__(self, condition: torch.Tensor) -> torch.Tensor:
        """[batch, condition_dim] to [batch, 6 * depth + 2, dim], for `DitBackbone`. Each scale has 1 added already."""
        condition = F.silu(condition)
        blocks = self._blocks(condition).unflatten(1, (-1, self._dim))
        blocks[:, 1::3] += 1
        scale, shift = self._norm_out(condition)[:, None].chunk(2, dim=2)
        return torch.cat([blocks, shift, scale + 1], 1)


class ConvPositionEmbedding:
    """Grouped convolutions over time, each followed by Mish. The caller adds the result to its input."""

    KERNEL_SIZE = 31
    GROUPS = 16

    def __init__(self, convs: Sequence[Weights], dim: int, *, causal: bool) -> None:
        self._left = self.KERNEL_SIZE - 1 if causal else self.KERNEL_SIZE // 2
        self._convs = []
        for conv in convs:
            weight = conv.take("weight", dim, dim // self.GROUPS, self.KERNEL_SIZE).unflatten(0, (self.GROUPS, -1))
            self._convs.append((weight.permute(0, 3, 2, 1).contiguous(), conv.take("bias", dim)))

    def __call__(self, x: torch.Tensor, spans: torch.Tensor, prefixes: Sequence[Prefixes] = ()) -> torch.Tensor:
        """A frame's span is its sequence, without any padding. `prefixes`, if any, are each convolution's."""
        y = x.flatten(0, 1)
        for (weight, bias), cached in zip_longest(self._convs, prefixes):
            y = grouped_conv_mish(y, weight, bias, spans.flatten(0, 1), self._left, cached)
        return y.view_as(x)


class DitBlock:
    def __init__(self, weights: Weights, shape: DitShape) -> None:
        self._heads = shape.heads
        attn = weights / "attn"
        inner_dim = shape.heads * shape.dim_head
        self._to_qkv = Dense(attn / "to_q", attn / "to_k", attn / "to_v", outputs=inner_dim, inputs=shape.dim)
        self._to_out = Dense(attn / "to_out.0", outputs=shape.dim, inputs=inner_dim)
        self._ff_in = Dense(weights / "ff.ff.0.0", outputs=shape.ff_dim, inputs=shape.dim)
        self._ff_out = Dense(weights / "ff.ff.2", outputs=shape.dim, inputs=shape.ff_dim)

    def attend(
        self, x: torch.Tensor, rotations: torch.Tensor, spans: torch.Tensor, prefixes: Prefixes | None
    ) -> torch.Tensor:
        qkv = self._to_qkv(x.flatten(0, 1)).unflatten(1, (3, self._heads, -1))
        rotate_first_head(qkv, rotations)
        return self._to_out(span_attention(qkv, spans.flatten(0, 1), prefixes)).view_as(x)

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._ff_out(self._ff_in.with_gelu(x))


class DitBackbone:
    """Everything after the input's embedding: `transformer_blocks`, `norm_out` and `proj_out`."""

    def __init__(self, weights: Weights, shape: DitShape, inv_freq: torch.Tensor | None = None) -> None:
        """`inv_freq` is for a checkpoint that need not hold RoPE's frequencies."""
        if inv_freq is None:
            inv_freq = weights.take_float32("rotary_embed.inv_freq", shape.dim_head // 2)
        self._inv_freq = inv_freq
        self._blocks = [DitBlock(weights / "transformer_blocks" / index, shape) for index in range(shape.depth)]
        self._proj_out = Dense(weights / "proj_out", outputs=shape.mel_dim, inputs=shape.dim)

    def __call__(
        self,
        x: torch.Tensor,
        modulation: torch.Tensor,
        positions: torch.Tensor,
        spans: torch.Tensor | Sequence[torch.Tensor],
        prefixes: Sequence[Prefixes] = (),
    ) -> torch.Tensor:
        """The velocity, [batch, frames, mel_dim]. It overwrites `x`.

        `positions`, [batch, frames], count from each sequence's start. `spans` is one tensor for all blocks, or
        one for each. `prefixes` is empty, or has one for each block.
        """
        angles = positions.reshape(-1, 1) * self._inv_freq
        rotations = torch.stack([angles.cos(), angles.sin()], 2)
        block_spans = [spans] * len(self._blocks) if isinstance(spans, torch.Tensor) else spans
        x = x.contiguous()
        update = None
        for number, (block, seen) in enumerate(zip(self._blocks, block_spans, strict=True)):
            index = number * _BLOCK_MODULATIONS
            normed = adaptive_norm(x, update, modulation, index, _NORM_EPS)
            update = block.attend(normed, rotations, seen.contiguous(), prefixes[number] if prefixes else None)
            update = block.feed_forward(adaptive_norm(x, update, modulation, index + 3, _NORM_EPS))
        return self._proj_out(adaptive_norm(x, update, modulation, len(self._blocks) * _BLOCK_MODULATIONS, _NORM_EPS))


def guided_working_bytes(dim: int, ff_dim: int, itemsize: int, batches: Sequence[tuple[int, int]]) -> int:
    """The activations of batches, as (jobs, frames), that run on both sides of a guidance."""
    return sum(2 * jobs * frames for jobs, frames in batches) * (8 * dim + 2 * ff_dim) * itemsize
