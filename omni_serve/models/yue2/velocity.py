"""The flow-matching network: each of the composer's layers has a twin that reads its keys and values."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.layers.decoder import DecoderLayer, LayerNames, biased_linear
from omni_serve.layers.weights import Weights
from omni_serve.models.yue2.config import ModelConfig

_TWIN = LayerNames("nar_input_layernorm", "nar_self_attn", "nar_pre_mlp_layernorm", "nar_mlp")
_TIME_FEATURES = 256


class Velocity:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self._config, width, layers = config, config.hidden_size, weights / "model.layers"
        self._embeddings = weights.take("model.embed_tokens.weight", config.vocab_size, width)
        indices = range(config.num_hidden_layers)
        self._readers = [DecoderLayer(layers / index, config, head_norms=True) for index in indices]
        self._twins = [DecoderLayer(layers / index, config, head_norms=True, names=_TWIN) for index in indices]
        self._norm = weights.take("model.norm.weight", width)
        self._places = weights.take("latent_pos_embed.pe", config.max_latent_frames, width)
        self._input = biased_linear(weights / "vae2llm", width, config.latent_dim)
        self._output = biased_linear(weights / "llm2vae", config.latent_dim, width)
        self._time_in = biased_linear(weights / "time_embedder.mlp.0", width, _TIME_FEATURES)
        self._time_out = biased_linear(weights / "time_embedder.mlp.2", width, width)
        half = _TIME_FEATURES // 2
        self._frequencies = 10_000 ** -(torch.arange(half, device=weights.device) / half)

    def condition(self, ids: NDArray[np.int64], frames: int) -> torch.Tensor:
        """The keys and values of `ids`, with room after them for a chunk's: [layers, 2, kv heads, rows, head_dim].

        They are computed here rather than taken from the composer's cache, which lacks the last tokens.
        """
        config, x = self._config, self._embeddings[torch.from_numpy(ids).to(self._embeddings.device)]
        memory = x.new_empty(len(self._readers), 2, config.num_key_value_heads, len(ids) + frames + 2, config.head_dim)
        positions, sharing = torch.arange(len(ids), device=x.device), config.num_attention_heads // memory.shape[2]
        for layer, cache in zip(self._readers, memory, strict=True):
            q, k, v = map(self._by_head, layer.project(x, positions))
            cache[0, :, : len(ids)], cache[1, :, : len(ids)] = k, v
            k, v = (part.repeat_interleave(sharing, 0) for part in (k, v))
            attended = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)
            layer.finish(x, attended[0].transpose(0, 1).flatten(1))
        return memory

    def __call__(self, latents: torch.Tensor, time: float, memory: torch.Tensor) -> torch.Tensor:
        """[frames, latent_dim] in float32, in and out."""
        config, shift, dtype = self._config, self._config.timestep_shift, memory.dtype
        angles = shift * time / (1 + (shift - 1) * time) * self._frequencies
        clock = self._time_out(F.silu(self._time_in(torch.cat([angles.cos(), angles.sin()])[None].to(dtype))))
        rows = torch.arange(len(latents) + 2, device=latents.device)
        x = self._input(F.pad(latents, (0, 0, 1, 1)).to(dtype)) + clock
        x += self._places[rows.clamp(max=config.max_latent_frames - 1)]
        start = memory.shape[3] - len(x)
        positions = start + rows
        for layer, cache in zip(self._twins, memory, strict=True):
            q, k, v = map(self._by_head, layer.project(x, positions))
            cache[0, :, start:], cache[1, :, start:] = k, v
            # With no mask, the heads that share keys are just more queries.
            attended = F.scaled_dot_product_attention(q.reshape(1, len(k), -1, config.head_dim), cache[:1], cache[1:])
            layer.finish(x, attended.reshape(q.shape).transpose(0, 1).flatten(1))
        return self._output(F.rms_norm(x, x.shape[1:], self._norm, config.rms_norm_eps))[1:-1].float()

    def _by_head(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(1, (-1, self._config.head_dim)).transpose(0, 1)
