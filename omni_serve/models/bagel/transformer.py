"""Bagel's mixture of transformers: two experts, each a whole Qwen2, whose tokens meet only in attention.

The generation expert takes a VAE's latents. The understanding expert takes everything else: text, SigLIP's features,
and the two markers around every picture.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import get_timestep_embedding

from omni_serve.kernels.compiling import compiled_together
from omni_serve.layers.decoder import TRANSFORMERS_NAMES, DecoderLayer, LayerNames, biased_linear
from omni_serve.layers.weights import Weights
from omni_serve.models.bagel.config import MAX_SIDE, PATCH_PIXELS, LlmConfig, Markers
from omni_serve.models.bagel.patches import add_positions
from omni_serve.models.bagel.vae import PATCH_SIZE
from omni_serve.models.image.attention import without_cudnn_attention

_GENERATION_NAMES = LayerNames(
    attention_norm="input_layernorm_moe_gen",
    mlp_norm="post_attention_layernorm_moe_gen",
    mlp="mlp_moe_gen",
    qkv_proj=("q_proj_moe_gen", "k_proj_moe_gen", "v_proj_moe_gen"),
    o_proj="o_proj_moe_gen",
    q_norm="q_norm_moe_gen",
    k_norm="k_norm_moe_gen",
)
_TIME_FEATURES = 256
_MAX_FUSED_ROWS = 256
"""Beyond this many, `Linear` runs the same kernels whatever their number."""


@dataclass(frozen=True, slots=True)
class Context:
    """What the model has read so far."""

    cache: torch.Tensor
    """[layers, tokens, 2 * kv_heads * head_dim]: each token's keys, and then its values."""
    position: int
    """RoPE's for the next token. All of a picture's tokens share one."""

    @property
    def num_tokens(self) -> int:
        return self.cache.shape[1]

    def sharing_memory_with(self, longer: "Context") -> "Context":
        """This context, as a view of one that continues it."""
        return Context(longer.cache[:, : self.num_tokens], self.position)


@dataclass(frozen=True, slots=True)
class _Span:
    """A text or a picture, which attends to itself and to a context."""

    context: Context
    inputs: tuple[torch.Tensor, ...]
    """The understanding expert's embeddings, and then any for the generation expert."""
    is_text: bool = False
    """Text is causal. Within a picture every token sees every other, so their order does not matter."""

    @property
    def lengths(self) -> list[int]:
        return [len(rows) for rows in self.inputs]

    def positions(self, expert: int) -> torch.Tensor:
        rows = self.inputs[expert]
        if self.is_text:
            return torch.arange(self.context.position, self.context.position + len(rows), device=rows.device)
        return torch.full((len(rows),), self.context.position, device=rows.device)


class MixtureOfTransformers:
    def __init__(self, weights: Weights, config: LlmConfig, markers: Markers) -> None:
        self._config = config
        self._markers = markers
        width = config.hidden_size
        model = weights / "language_model.model"
        self._embed_tokens = model.take("embed_tokens.weight", config.vocab_size, width)
        self._image_markers = self._embed_tokens[[markers.image_start, markers.image_end]]
        self._layers = [
            [
                DecoderLayer(model / "layers" / index, config, names=names)
                for names in (TRANSFORMERS_NAMES, _GENERATION_NAMES)
            ]
            for index in range(config.num_hidden_layers)
        ]
        self._norm = model.take("norm_moe_gen.weight", width)
        model.skip("norm.weight", width)  # Only writing text needs this and the head.
        weights.skip("language_model.lm_head.weight", config.vocab_size, width)
        self._time_in = biased_linear(weights / "time_embedder.mlp.0", width, _TIME_FEATURES)
        self._time_out = biased_linear(weights / "time_embedder.mlp.2", width, width)
        self._vae2llm = biased_linear(weights / "vae2llm", width, PATCH_SIZE)
        self._llm2vae = biased_linear(weights / "llm2vae", PATCH_SIZE, width)
        # The table's size is a setting of training that no config holds reliably.
        table = "latent_pos_embed.pos_embed"
        side = isqrt(weights.shapes.get(table, (0,))[0])
        self._latent_positions = weights.take(table, side**2, width).view(side, side, width)
        self.max_side = min(side * PATCH_PIXELS, MAX_SIDE)
        """In pixels."""
        cache_width = 2 * config.num_key_value_heads * config.head_dim
        self.empty_context = Context(self._norm.new_empty(config.num_hidden_layers, 0, cache_width), position=0)

    def compile_kernels(self) -> None:
        """Triton's kernels vary with the number of rows. Compiling them now keeps a new length from stalling."""
        layer = self._layers[0][0]
        with compiled_together():
            for rows in range(1, _MAX_FUSED_ROWS + 2):
                x = self._norm.new_zeros(rows, self._config.hidden_size)
                queries, _, _ = layer.project(x, torch.arange(rows, device=x.device))
                layer.finish(x, queries.contiguous())
                self.embed_times(torch.zeros(rows))

    def embed_times(self, times: torch.Tensor) -> torch.Tensor:
        """A time is 1 for noise and 0 for a clean picture."""
        features = get_timestep_embedding(times, _TIME_FEATURES, flip_sin_to_cos=True, downscale_freq_shift=0)
        return self._time_out(F.silu(self._time_in(features.to(self._norm))))

    def embed_latents(self, patches: torch.Tensor, time_embedding: torch.Tensor) -> torch.Tensor:
        """[rows, columns, PATCH_SIZE] to [tokens, hidden_size]."""
        x = self._vae2llm(patches.flatten(0, 1).to(self._norm.dtype)) + time_embedding
        return add_positions(x.unflatten(0, patches.shape[:2]), self._latent_positions).flatten(0, 1)

    def read_text(self, context: Context, ids: Sequence[int]) -> Context:
        embeddings = self._embed_tokens[[self._markers.text_start, *ids, self._markers.text_end]]
        return self._read(_Span(context, (embeddings,), is_text=True))

    def read_features(self, context: Context, features: torch.Tensor) -> Context:
        return self._read(_Span(context, (torch.cat([self._image_markers, features]),)))

    def read_latents(self, context: Context, patches: torch.Tensor) -> Context:
        """A clean picture's."""
        embeddings = self.embed_latents(patches, self.embed_times(torch.zeros(1)))
        return self._read(_Span(context, (self._image_markers, embeddings)))

    def velocities(self, pictures: Sequence[tuple[Context, torch.Tensor]]) -> Sequence[torch.Tensor]:
        """For each context and the embedded latents that follow it: [tokens, PATCH_SIZE] in float32."""
        _, hidden = self._forward([_Span(context, (self._image_markers, latents)) for context, latents in pictures])
        hidden = F.rms_norm(hidden, hidden.shape[1:], self._norm, self._config.rms_norm_eps)
        return self._llm2vae(hidden).float().split([len(latents) for _, latents in pictures])

    def _read(self, span: _Span) -> Context:
        length = sum(span.lengths)
        layers, tokens, width = span.context.cache.shape
        cache = span.context.cache.new_empty(layers, tokens + length, width)
        self._forward([span], cache)
        return Context(cache, span.context.position + (length if span.is_text else 1))

    def _forward(self, spans: Sequence[_Span], new_cache: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Each expert's last hidden states. It runs over all spans at once, end to end, so their sizes may differ.

        With a single span, `new_cache` receives the keys and values of its context and of itself.
        """
        experts = range(len(spans[0].inputs))
        hidden = [torch.cat([span.inputs[expert] for span in spans]) for expert in experts]
        positions = [torch.cat([span.positions(expert) for span in spans]) for expert in experts]
        lengths = [[span.lengths[expert] for span in spans] for expert in experts]
        query_width = self._config.num_attention_heads * self._config.head_dim
        for index, layers in enumerate(self._layers):
            projected = []
            for expert in experts:
                qkv = layers[expert].qkv(hidden[expert])
                layers[expert].rotary(qkv, positions[expert])
                projected.append(qkv.split(lengths[expert]))
            attended = []
            for span, *parts in zip(spans, *projected, strict=True):
                queries = torch.cat([part[:, :query_width] for part in parts])
                cache = torch.cat([span.context.cache[index], *(part[:, query_width:] for part in parts)])
                if new_cache is not None:
                    new_cache[index] = cache
                attended.append(self._attend(queries, cache, causal=span.is_text).split(span.lengths))
            for expert in experts:
                layers[expert].finish(hidden[expert], torch.cat([parts[expert] for parts in attended]))
        return hidden

    def _attend(self, queries: torch.Tensor, cache: torch.Tensor, causal: bool) -> torch.Tensor:
        """The queries are those of the cache's last tokens."""
        q, k, v = (
            rows.unflatten(1, (-1, self._config.head_dim)).transpose(0, 1)[None]
            for rows in (queries, *cache.chunk(2, dim=1))
        )
        mask = None
        if causal:
            mask = queries.new_ones(len(queries), len(cache), dtype=torch.bool).tril(len(cache) - len(queries))
        if q.is_cuda and (causal or q.dtype == torch.float32):
            # FlashAttention takes neither, and with grouped heads the fallback would store all the scores.
            k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], dim=1) for heads in (k, v))
        with without_cudnn_attention():
            attended = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=k.shape[1] != q.shape[1])
        return attended[0].transpose(0, 1).flatten(1)
