"""Draws a frame's acoustic codes from the backbone's hidden state, by flow matching.

The flow runs from Gaussian noise to one number for each acoustic codebook. Its velocity comes from a bidirectional
transformer without positions, over three tokens: the flow's state, the time, and the hidden state.
"""

import math

import torch
import torch.nn.functional as F

from omni_serve.kernels.linear import Linear
from omni_serve.kernels.set_attention import set_attention
from omni_serve.layers.decoder import DecoderLayer
from omni_serve.layers.weights import Weights
from omni_serve.models.voxtral_tts.config import AudioModelArgs
from omni_serve.models.voxtral_tts.weights import LAYER_NAMES

NUM_TOKENS = 3
_TIME_THETA = 10_000


class AcousticTransformer:
    def __init__(self, weights: Weights, config: AudioModelArgs) -> None:
        args = config.acoustic_transformer_args
        self._shape = args.shape(args.n_layers)
        self._layers = [
            DecoderLayer(weights / "layers" / index, self._shape, names=LAYER_NAMES) for index in range(args.n_layers)
        ]
        self._input_projection = Linear(weights.take("input_projection.weight", args.dim, config.n_acoustic_codebook))
        self._llm_projection = Linear(weights.take("llm_projection.weight", args.dim, args.input_dim))
        time_projection = weights.take_float32("time_projection.weight", args.dim, args.dim)
        time_embeddings = _time_embeddings(args.n_decoding_steps, args.dim, weights.device)
        self._time_tokens = weights.cast(F.linear(time_embeddings, time_projection))
        head = weights.take_float32("acoustic_codebook_output.weight", config.n_acoustic_codebook, args.dim)
        norm_weight = weights.take_float32("norm.weight", args.dim)
        self._acoustic_codebook_output = Linear(weights.cast(head * norm_weight), norm_eps=args.norm_eps)

    def __call__(self, hidden: torch.Tensor, noise: torch.Tensor, cfg_alpha: torch.Tensor) -> torch.Tensor:
        """Where the flow from `noise` ends, [batch, codebooks] in float32. `cfg_alpha` is [batch, 1]."""
        # The first half of the batch is conditioned on the hidden state, and the second on zeros.
        condition = self._llm_projection(hidden)
        conditions = torch.stack([condition, torch.zeros_like(condition)])
        state = noise
        for time_token in self._time_tokens:
            state_token = self._input_projection(state.to(hidden.dtype))
            tokens = torch.stack([state_token.expand_as(conditions), time_token.expand_as(conditions), conditions])
            conditional, unconditional = self._velocity(tokens.flatten(1, 2)).float().chunk(2)
            state = state.add(unconditional.lerp(conditional, cfg_alpha), alpha=1 / len(self._time_tokens))
        return state

    def _velocity(self, tokens: torch.Tensor) -> torch.Tensor:
        """[NUM_TOKENS, batch, dim], which it overwrites, to [batch, codebooks]."""
        x = tokens.flatten(0, 1)
        *inner_layers, last_layer = self._layers
        for layer in inner_layers:
            layer.finish(x, self._attention(layer.qkv(x), num_queries=NUM_TOKENS))
        # Only the state's token is read out, so the last layer needs no more of the others than their keys and values.
        last_layer.finish(tokens[0], self._attention(last_layer.qkv(x), num_queries=1))
        return self._acoustic_codebook_output(tokens[0])

    def _attention(self, qkv: torch.Tensor, num_queries: int) -> torch.Tensor:
        """[NUM_TOKENS * batch, width] to [num_queries * batch, heads * head_dim], for the first tokens."""
        heads = self._shape.num_attention_heads
        kv_heads = self._shape.num_key_value_heads
        head_dim = self._shape.head_dim
        q, k, v = qkv.view(NUM_TOKENS, -1, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], 2)
        return set_attention(q[:num_queries], k, v).view(-1, heads * head_dim)


def _time_embeddings(num_steps: int, dim: int, device: torch.device) -> torch.Tensor:
    """[num_steps, dim]: the sinusoidal embedding of the time at which each step starts."""
    times = torch.arange(num_steps, dtype=torch.float32, device=device) / num_steps
    exponents = torch.arange(dim // 2, dtype=torch.float32, device=device) / (dim // 2)
    angles = times[:, None] * torch.exp(-math.log(_TIME_THETA) * exponents)
    return torch.cat([angles.cos(), angles.sin()], 1)
