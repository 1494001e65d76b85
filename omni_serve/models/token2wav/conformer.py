"""The upsampling conformer, which turns a chunk of codes into the flow's condition, two frames for each.

A frame attends to its whole chunk, to the reference clip and to the last `HISTORY_FRAMES` before its chunk.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from omni_serve.layers.dit import Dense
from omni_serve.layers.weights import Weights
from omni_serve.models.token2wav.blocks import LayerNorm, UnpaddedConv
from omni_serve.models.token2wav.config import (
    FRAMES_PER_CODE,
    HISTORY_FRAMES,
    LOOKAHEAD_CODES,
    MEL_BINS,
    EncoderConfig,
    FlowConfig,
)

_NORM_EPS = 1e-12


@dataclass(frozen=True, slots=True)
class LevelState:
    """What a stream keeps at one rate: the codes', or the mel's. It never changes, so streams can share a clip's."""

    conv_history: torch.Tensor
    """The last inputs of the causal convolution before the layers."""
    caches: list[torch.Tensor]
    """For each layer, [2, heads, rows, head_dim]: keys and values."""
    clip_rows: int = 0


ConformerState = tuple[LevelState, LevelState]


class _Layer:
    """Transformer-XL's attention, with relative positions, and a feed-forward network."""

    def __init__(self, weights: Weights, config: EncoderConfig, distances: torch.Tensor) -> None:
        """`distances` is the sinusoid of each distance from a key to its query, from the most negative upwards."""
        dim = config.output_size
        self._heads = config.attention_heads
        attn = weights / "self_attn"
        self._norm_mha = LayerNorm(weights / "norm_mha", dim, _NORM_EPS)
        self._qkv = Dense(attn / "linear_q", attn / "linear_k", attn / "linear_v", outputs=dim, inputs=dim)
        self._out = Dense(attn / "linear_out", outputs=dim, inputs=dim)
        self._bias_u = attn.take("pos_bias_u", self._heads, dim // self._heads)[:, None]
        self._bias_v = attn.take("pos_bias_v", self._heads, dim // self._heads)[:, None]
        projected = F.linear(distances, attn.take_float32("linear_pos.weight", dim, dim)) / math.sqrt(dim / self._heads)
        self._distance_keys = weights.cast(projected.unflatten(1, (self._heads, -1)).permute(1, 2, 0))
        self._norm_ff = LayerNorm(weights / "norm_ff", dim, _NORM_EPS)
        self._w_1 = Dense(weights / "feed_forward.w_1", outputs=config.linear_units, inputs=dim)
        self._w_2 = Dense(weights / "feed_forward.w_2", outputs=dim, inputs=config.linear_units)

    def __call__(
        self, x: torch.Tensor, cache: torch.Tensor, distance_index: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        qkv = self._qkv(self._norm_mha(x)).unflatten(1, (3, self._heads, -1)).permute(1, 2, 0, 3)
        q = qkv[0]
        cache = torch.cat([cache, qkv[1:]], 2)
        k, v = cache
        by_distance = ((q + self._bias_v) @ self._distance_keys).gather(2, distance_index.expand(self._heads, -1, -1))
        # Without a batch dimension, PyTorch would not use a fused kernel.
        attended = F.scaled_dot_product_attention((q + self._bias_u)[None], k[None], v[None], by_distance[None])[0]
        x = x + self._out(attended.transpose(0, 1).flatten(1))
        return x + self._w_2(F.silu(self._w_1(self._norm_ff(x)))), cache


class _Layers:
    def __init__(self, weights: Weights, config: EncoderConfig, depth: int, history: int, max_rows: int) -> None:
        dim = config.output_size
        self._history = history
        self._max_rows = max_rows
        frequencies = torch.exp(torch.arange(0, dim, 2, device=weights.device) * -(math.log(10_000) / dim))
        angles = torch.arange(-max_rows, max_rows, device=weights.device)[:, None] * frequencies
        distances = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        self._layers = [_Layer(weights / index, config, distances) for index in range(depth)]

    def __call__(
        self, x: torch.Tensor, state: LevelState, conv_history: torch.Tensor
    ) -> tuple[torch.Tensor, LevelState]:
        keys = torch.arange(state.caches[0].shape[2] + len(x), device=x.device)
        distance_index = keys[-len(x) :, None] - keys + self._max_rows
        clip_rows = state.clip_rows or len(x)
        caches = []
        for layer, earlier in zip(self._layers, state.caches, strict=True):
            x, cache = layer(x, earlier, distance_index)
            if len(keys) > clip_rows + self._history:
                cache = torch.cat([cache[:, :, :clip_rows], cache[:, :, -self._history :]], 2)
            caches.append(cache)
        return x, LevelState(conv_history, caches, clip_rows)


class _Embed:
    def __init__(self, weights: Weights, dim: int) -> None:
        self._linear = Dense(weights / "out.0", outputs=dim, inputs=dim)
        self._norm = LayerNorm(weights / "out.1", dim)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._norm(self._linear(x)) * math.sqrt(x.shape[1])


class Conformer:
    def __init__(self, weights: Weights, flow: FlowConfig, max_frames: int) -> None:
        """`max_frames` is the most that a frame attends to."""
        config = flow.encoder
        dim = config.output_size
        encoder = weights / "encoder"
        self._input_embedding = weights.take("input_embedding.weight", flow.vocab_size, dim)
        self._embed = _Embed(encoder / "embed", dim)
        self._lookahead_conv = UnpaddedConv(encoder / "pre_lookahead_layer.conv1", dim, LOOKAHEAD_CODES + 1)
        self._causal_conv = UnpaddedConv(encoder / "pre_lookahead_layer.conv2", dim, 3)
        history_codes = HISTORY_FRAMES // FRAMES_PER_CODE
        max_codes = max_frames // FRAMES_PER_CODE
        self._encoders = _Layers(encoder / "encoders", config, config.num_blocks, history_codes, max_codes)
        self._up_conv = UnpaddedConv(encoder / "up_layer.conv", dim, 2 * FRAMES_PER_CODE + 1)
        self._up_embed = _Embed(encoder / "up_embed", dim)
        self._up_encoders = _Layers(encoder / "up_encoders", config, config.num_up_blocks, HISTORY_FRAMES, max_frames)
        self._after_norm = LayerNorm(encoder / "after_norm", dim)
        self._encoder_proj = Dense(weights / "encoder_proj", outputs=MEL_BINS, inputs=dim)

        zeros = self._input_embedding.new_zeros
        no_cache = zeros(2, config.attention_heads, 0, dim // config.attention_heads)
        self.initial_state: ConformerState = (
            LevelState(zeros(2, dim), [no_cache] * config.num_blocks),
            LevelState(zeros(2 * FRAMES_PER_CODE, dim), [no_cache] * config.num_up_blocks),
        )

    def __call__(
        self, codes: torch.Tensor, state: ConformerState, *, is_last: bool
    ) -> tuple[torch.Tensor, ConformerState]:
        """[frames, mel bins], and the next state. Unless the chunk is the last, its look-ahead ends `codes`.

        The first chunk of a stream is its reference clip.
        """
        by_code, by_frame = state
        x = self._embed(self._input_embedding[codes])
        if is_last:
            x = F.pad(x, (0, 0, 0, LOOKAHEAD_CODES))
        ahead = torch.cat([by_code.conv_history, F.leaky_relu(self._lookahead_conv(x))])
        x = x[:-LOOKAHEAD_CODES] + self._causal_conv(ahead)
        x, by_code = self._encoders(x, by_code, ahead[-len(by_code.conv_history) :])

        repeated = torch.cat([by_frame.conv_history, x.repeat_interleave(FRAMES_PER_CODE, dim=0)])
        x = self._up_embed(self._up_conv(repeated))
        x, by_frame = self._up_encoders(x, by_frame, repeated[-len(by_frame.conv_history) :])
        return self._encoder_proj(self._after_norm(x)), (by_code, by_frame)
