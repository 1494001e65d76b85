"""The DiT, which predicts the velocity of one chunk of a mel spectrogram. Nothing here reads a tensor on the host.

Each step of the solver attends to the keys that earlier chunks left at that same step. So a stream has a cache for
every step, block and side of the guidance. All of them lie in fixed buffers, which lets a step be one CUDA graph.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from omni_serve.kernels.adaptive_norm import adaptive_norm
from omni_serve.kernels.chunk_attention import CachePlaces, chunk_attention
from omni_serve.kernels.conv_windows import conv_windows
from omni_serve.layers.dit import Dense
from omni_serve.layers.flow_matching import EulerSchedule, guided
from omni_serve.layers.weights import Weights
from omni_serve.models.token2wav.config import MEL_BINS, DecoderConfig, DitConfig

CACHE_ROWS = 960
"""Enough for the longest clip, the history, a chunk and `SPARE_ROW`."""
SPARE_ROW = CACHE_ROWS - 1
"""Where the frames that pad a chunk leave their keys."""
NUM_CONDITIONS = 3
"""The conformer's output, the speaker and the reference mel, each as wide as a mel."""
_CONV_HISTORY = 2
_NORM_EPS = 1e-6
_BLOCK_MODULATIONS = 9
"""A shift, a scale and a gate for each of the attention, the convolutions and the feed-forward network."""


def cache_elements(config: DitConfig) -> int:
    """Of one stream at one step."""
    attention = CACHE_ROWS * 2 * config.num_heads * config.head_dim
    return 2 * config.depth * (attention + 2 * 2 * _CONV_HISTORY * config.hidden_size)


def _tabulate_modulations(weights: Weights, config: DitConfig, times: torch.Tensor) -> torch.Tensor:
    """[steps, 9 * depth + 2, dim] in float32, from the solver's fixed times. Each scale has 1 added already."""
    weights = replace(weights, dtype=torch.float32)
    dim = config.hidden_size
    half = 128
    frequencies = torch.exp(-math.log(10_000) * torch.arange(half, device=weights.device) / half)
    angles = 1000 * times.to(weights.device)[:, None] * frequencies
    x = Dense(weights / "t_embedder.mlp.0", outputs=dim, inputs=2 * half)(torch.cat([angles.cos(), angles.sin()], 1))
    x = F.silu(Dense(weights / "t_embedder.mlp.2", outputs=dim, inputs=dim)(F.silu(x)))
    sizes = {f"blocks.{index}": _BLOCK_MODULATIONS for index in range(config.depth)} | {"final_layer": 2}
    parts = [
        Dense(weights / name / "adaLN_modulation.1", outputs=size * dim, inputs=dim)(x) for name, size in sizes.items()
    ]
    for part in parts[:-1]:  # The checkpoint has the convolutions' last, though they run second.
        part[:, 3 * dim :] = part[:, 3 * dim :].roll(3 * dim, 1)
    table = torch.cat(parts, 1).unflatten(1, (-1, dim))
    table[:, 1::3] += 1
    return table


def _load_conv(weights: Weights, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and the bias of a product with `conv_windows`."""
    return weights.take("weight", dim, dim, _CONV_HISTORY + 1).mT.flatten(1), weights.take("bias", dim)


class _Block:
    """Activations are [jobs, 2, frames, dim], with the conditional side of the guidance first."""

    def __init__(self, weights: Weights, config: DitConfig) -> None:
        dim = config.hidden_size
        inner_dim = config.num_heads * config.head_dim
        ff_dim = int(dim * config.mlp_ratio)
        attn = weights / "attn"
        self._heads = config.num_heads
        self._qkv = Dense(attn / "to_q", attn / "to_k", attn / "to_v", outputs=inner_dim, inputs=dim)
        names = ("q_norm.weight", "q_norm.bias", "k_norm.weight", "k_norm.bias")
        self._qk_norms = torch.stack([attn.take(name, config.head_dim) for name in names])
        self._proj = Dense(attn / "proj", outputs=dim, inputs=inner_dim)
        self._conv1 = _load_conv(weights / "conv.block.1", dim)
        self._conv_norm = torch.stack([weights.take(f"conv.block.3.{name}", dim) for name in ("weight", "bias")])
        self._conv2 = _load_conv(weights / "conv.block.6", dim)
        self._fc1 = Dense(weights / "mlp.fc1", outputs=ff_dim, inputs=dim)
        self._fc2 = Dense(weights / "mlp.fc2", outputs=dim, inputs=ff_dim)

    def attend(self, x: torch.Tensor, cache: torch.Tensor, places: CachePlaces) -> torch.Tensor:
        qkv = self._qkv(x).unflatten(3, (3, self._heads, -1))
        return self._proj(chunk_attention(qkv, self._qk_norms, cache, places))

    def convolve(
        self, x: torch.Tensor, history: torch.Tensor, next_history: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        """This fills `next_history`."""
        x = F.linear(conv_windows(None, x, history[:, 0], next_history[:, 0], lengths), *self._conv1)
        return F.linear(conv_windows(self._conv_norm, x, history[:, 1], next_history[:, 1], lengths), *self._conv2)

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._fc2(self._fc1.with_gelu(x))


class Velocity:
    def __init__(self, weights: Weights, decoder: DecoderConfig, schedule: EulerSchedule, slots: int) -> None:
        config = decoder.estimator
        dim = config.hidden_size
        self._guidance = decoder.inference_cfg_rate
        self._num_steps = len(schedule.step_sizes)
        self._modulations = weights.cast(_tabulate_modulations(weights, config, schedule.times))
        self._in_proj = Dense(weights / "in_proj", outputs=dim, inputs=(1 + NUM_CONDITIONS) * MEL_BINS)
        self._blocks = [_Block(weights / "blocks" / index, config) for index in range(config.depth)]
        self._linear = Dense(weights / "final_layer.linear", outputs=MEL_BINS, inputs=dim)

        self.spare_entry = slots * self._num_steps
        """Entry `slot * steps + step` is a stream's at one step. This last one is for the jobs that pad a batch."""
        zeros = self._modulations.new_zeros
        self._caches = zeros(self.spare_entry + 1, config.depth, CACHE_ROWS, 2, 2, config.num_heads, config.head_dim)
        # Chunks read and write the two copies in turn, so that a step can be run again.
        self._histories = zeros(self.spare_entry + 1, 2, config.depth, 2, 2, _CONV_HISTORY, dim)

    def state(self, slot: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of all that a stream keeps."""
        entries = slice(slot * self._num_steps, (slot + 1) * self._num_steps)
        return self._caches[entries], self._histories[entries]

    def __call__(
        self,
        mel: torch.Tensor,
        conditions: torch.Tensor,
        rows: torch.Tensor,
        is_visible: torch.Tensor,
        entries: torch.Tensor,
        parity: torch.Tensor,
    ) -> torch.Tensor:
        """The guided velocity of `mel`, [jobs, frames, mel bins].

        `rows`, [jobs, frames], is where each frame's keys go in the cache. `is_visible`, [jobs, CACHE_ROWS], marks
        those that the chunk attends to. `parity` is that of the chunk's index in its stream.
        """
        mel = mel.to(conditions.dtype)
        sides = [torch.cat([mel, conditions], 2), F.pad(mel, (0, conditions.shape[2]))]
        x = self._in_proj(torch.stack(sides, 1))
        places = CachePlaces(entries, rows, is_visible)
        lengths = (rows != SPARE_ROW).sum(1)
        histories = self._histories[entries, parity]
        next_histories = torch.empty_like(histories)
        modulation = self._modulations[entries % self._num_steps]

        def add_and_norm(update: torch.Tensor | None, index: int) -> torch.Tensor:
            update = None if update is None else update.flatten(1, 2)
            return adaptive_norm(x.flatten(1, 2), update, modulation, index, _NORM_EPS).view_as(x)

        update = None
        for number, block in enumerate(self._blocks):
            index = number * _BLOCK_MODULATIONS
            update = block.attend(add_and_norm(update, index), self._caches[:, number], places)
            normed = add_and_norm(update, index + 3)
            update = block.convolve(normed, histories[:, number], next_histories[:, number], lengths)
            update = block.feed_forward(add_and_norm(update, index + 6))
        self._histories[entries, 1 - parity] = next_histories
        velocity = self._linear(add_and_norm(update, len(self._blocks) * _BLOCK_MODULATIONS))
        return guided(velocity[:, 0], velocity[:, 1], self._guidance)
