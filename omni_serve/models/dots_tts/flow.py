"""The flow-matching head: a DiT that turns noise into the next patch of normalised latents.

Its sequence has five rows for each patch: the language model's hidden state, and then the four latents. Finished
patches are causal. The solver's time modulates every row, so each step and each guidance branch has its own keys.
"""

import math

import torch
import torch.nn.functional as F

from omni_serve.engines.ar.paged_state import BlockTable
from omni_serve.kernels.adaptive_norm import adaptive_norm
from omni_serve.kernels.linear import Linear
from omni_serve.kernels.rotary import Rotary
from omni_serve.layers.decoder import biased_linear
from omni_serve.layers.dit import Dense
from omni_serve.layers.flow_matching import EulerSchedule, guided
from omni_serve.layers.weights import Weights
from omni_serve.models.dots_tts.config import PATCH_SIZE, DitConfig, ModelConfig
from omni_serve.models.dots_tts.patch_cache import AttentionBatch, PatchCache
from omni_serve.models.dots_tts.transformer import RMS_NORM_EPS, take_qkv

ROWS_PER_PATCH = 1 + PATCH_SIZE
_LAYER_NORM_EPS = 1e-5
_BLOCK_MODULATIONS = 6
_TIME_FREQUENCIES = 128


def num_branches(config: ModelConfig) -> int:
    """The conditional one, and with guidance also one that has neither the hidden states nor the speaker."""
    return 2 if config.is_guided else 1


def num_modulations(config: DitConfig) -> int:
    return _BLOCK_MODULATIONS * config.num_layers + 2


def _float32_linear(weights: Weights, outputs: int, inputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    return weights.take_float32("weight", outputs, inputs), weights.take_float32("bias", outputs)


def _embed_times(weights: Weights, width: int, times: torch.Tensor) -> torch.Tensor:
    exponents = torch.arange(_TIME_FREQUENCIES, dtype=torch.float32, device=weights.device) / _TIME_FREQUENCIES
    angles = times.to(weights.device)[:, None] * torch.exp(-math.log(10_000) * exponents)
    x = torch.cat([angles.cos(), angles.sin()], 1)
    x = F.silu(F.linear(x, *_float32_linear(weights / "mlp.0", width, 2 * _TIME_FREQUENCIES)))
    return F.linear(x, *_float32_linear(weights / "mlp.2", width, width))


class _Modulations:
    """The shifts, scales and gates of every adaptive layer norm. They depend only on the time and the speaker."""

    def __init__(self, weights: Weights, config: ModelConfig, schedule: EulerSchedule, num_slots: int) -> None:
        dit = weights / "velocity_field_predictor"
        width = config.DiT.hidden_size
        self._branches = num_branches(config)
        self._times = _embed_times(dit / "time_embedder", width, schedule.times)
        if config.meanflow.enabled and config.meanflow.use_duration_embedding:
            durations = schedule.times.new_tensor(schedule.step_sizes)
            self._times += _embed_times(dit / "duration_embedder", width, durations)
        self._xvec_proj = _float32_linear(weights / "xvec_proj.0", width, config.campplus_embedding_size)
        self._xvec_norm = [weights.take_float32(f"xvec_proj.1.{name}", width) for name in ("weight", "bias")]
        blocks = [dit / "blocks" / index / "adaLN_modulation.1" for index in range(config.DiT.num_layers)]
        self._blocks = Dense(*blocks, outputs=_BLOCK_MODULATIONS * width, inputs=width)
        self._output = Dense(dit / "output_layer.adaLN_modulation.1", outputs=2 * width, inputs=width)
        shape = (config.num_steps * self._branches, num_slots + 1, num_modulations(config.DiT), width)
        self.table = torch.zeros(shape, dtype=weights.dtype, device=weights.device)
        """[steps * branches, slots + 1, modulations, width]. Each scale has 1 added already."""

    def set_speaker(self, slot: int, embedding: torch.Tensor | None) -> None:
        conditions = self._times[:, None].repeat(1, self._branches, 1)
        if embedding is not None:
            speaker = F.linear(embedding, *self._xvec_proj)
            conditions[:, 0] += F.layer_norm(speaker, speaker.shape, self._xvec_norm[0], self._xvec_norm[1])
        x = F.silu(conditions).flatten(0, 1).to(self.table.dtype)
        modulations = torch.cat([self._blocks(x), self._output(x)], 1).unflatten(1, self.table.shape[2:])
        modulations[:, 1::3] += 1
        self.table[:, slot] = modulations


class _Block:
    def __init__(self, weights: Weights, config: DitConfig) -> None:
        width = config.hidden_size
        attn = weights / "attn"
        self._qkv = Linear(weights.cast(take_qkv(attn, width)))
        norms = [attn.take(f"{name}_norm.weight", config.head_dim).expand(config.num_heads, -1) for name in "qk"]
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=weights.device) / config.head_dim
        frequencies = 1 / config.rotary_theta**exponents
        self._rotary = Rotary(config.num_heads, config.num_heads, frequencies, torch.cat(norms), RMS_NORM_EPS)
        self._o_proj = biased_linear(attn / "o_proj", width, width)
        self._fc1 = biased_linear(weights / "ffn.fc1", config.ffn_hidden_size, width)
        self._fc2 = biased_linear(weights / "ffn.fc2", width, config.ffn_hidden_size)

    def attend(self, normed: torch.Tensor, cache: PatchCache, layer: int, batch: AttentionBatch) -> torch.Tensor:
        """`normed` and the result are [sequences, rows, width]."""
        qkv = self._qkv(normed.flatten(0, 1))
        return self._o_proj(cache.attend(layer, qkv, self._rotary, batch)).view_as(normed)

    def feed_forward(self, normed: torch.Tensor) -> torch.Tensor:
        return self._fc2(F.gelu(self._fc1(normed.flatten(0, 1)), approximate="tanh")).view_as(normed)


class FlowHead:
    """`slots` and `indices` say which patch of which sequence each row of a batch is."""

    def __init__(self, weights: Weights, config: ModelConfig, llm_width: int, block_table: BlockTable) -> None:
        dit = weights / "velocity_field_predictor"
        width = config.DiT.hidden_size
        self._dtype = weights.dtype
        self._branches = num_branches(config)
        self._schedule = EulerSchedule.uniform(config.num_steps)
        self._modulations = _Modulations(weights, config, self._schedule, num_slots=len(block_table.blocks) - 1)
        self._hidden_proj = Dense(weights / "hidden_proj", outputs=width, inputs=llm_width)
        self._latent_proj = Dense(weights / "latent_proj", outputs=width, inputs=config.latent_dim)
        self._coordinate_proj = Dense(weights / "coordinate_proj", outputs=width, inputs=config.latent_dim)
        self._input_layer = Dense(dit / "input_layer", outputs=width, inputs=width)
        self._blocks = [_Block(dit / "blocks" / index, config.DiT) for index in range(config.DiT.num_layers)]
        self._output_layer = Dense(dit / "output_layer.linear", outputs=config.latent_dim, inputs=width)
        copies = config.num_steps * self._branches
        self._cache = PatchCache(weights, config.DiT, block_table, rows_per_patch=ROWS_PER_PATCH, copies=copies)

    def set_speaker(self, slot: int, embedding: torch.Tensor | None) -> None:
        self._modulations.set_speaker(slot, embedding)

    def prefill(self, hidden: torch.Tensor, patches: torch.Tensor, slots: torch.Tensor, indices: torch.Tensor) -> None:
        """Caches finished patches. The solver's steps do not depend on each other here, so they run as one batch."""
        (batch,) = self._cache.plan(slots, indices)
        x = self._input_layer(self._embed_finished(hidden, patches)).repeat(len(self._schedule.step_sizes), 1, 1)
        self._run_blocks(x, self._modulations.table[:, slots].flatten(0, 1), batch)

    def generate(
        self,
        *,
        hidden: torch.Tensor,
        noise: torch.Tensor,
        previous_hidden: torch.Tensor,
        previous_patches: torch.Tensor,
        guidance_scale: torch.Tensor,
        slots: torch.Tensor,
        indices: torch.Tensor,
    ) -> torch.Tensor:
        """[sequences, PATCH_SIZE, latent_dim] in float32.

        Each step also caches the patch before, which was finished only after its own last step. That saves a second
        reading of the weights and the cache. For a sequence's first patch, nothing attends to those rows.
        """
        step_sizes = self._schedule.step_sizes
        batches = self._cache.plan(slots, indices, passes=len(step_sizes), is_draft=True)
        modulations = self._modulations.table[:, slots].flatten(0, 1).chunk(len(step_sizes))
        context = torch.cat([self._embed_finished(previous_hidden, previous_patches), self._embed_hidden(hidden)], 1)
        patches = noise
        for step_size, step_modulations, batch in zip(step_sizes, modulations, batches, strict=True):
            draft = self._coordinate_proj(patches.to(self._dtype)).repeat(self._branches, 1, 1)
            x = self._input_layer(torch.cat([context, draft], 1))
            velocity = self._output_layer(self._run_blocks(x, step_modulations, batch)[:, -PATCH_SIZE:])
            if self._branches == 2:
                conditional, unconditional = velocity.chunk(2)
                velocity = guided(conditional, unconditional, guidance_scale[:, None, None])
            patches = patches.add(velocity, alpha=step_size)
        return patches

    def _embed_hidden(self, hidden: torch.Tensor) -> torch.Tensor:
        """[branches * sequences, 1, width]. The unconditional branch has zeros for hidden states."""
        return self._hidden_proj(F.pad(hidden, (0, 0, 0, (self._branches - 1) * len(hidden))))[:, None]

    def _embed_finished(self, hidden: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        latents = self._latent_proj(patches.to(self._dtype)).repeat(self._branches, 1, 1)
        return torch.cat([self._embed_hidden(hidden), latents], 1)

    def _run_blocks(self, x: torch.Tensor, modulations: torch.Tensor, batch: AttentionBatch) -> torch.Tensor:
        """Overwrites `x`, [sequences, rows, width], and returns the result of the output layer's norm."""
        normed = adaptive_norm(x, None, modulations, 0, _LAYER_NORM_EPS)
        for layer, block in enumerate(self._blocks):
            first = _BLOCK_MODULATIONS * layer  # A shift, a scale and a gate for each half of the block.
            attended = block.attend(normed, self._cache, layer, batch)
            normed = adaptive_norm(x, attended, modulations, first + 3, _LAYER_NORM_EPS)
            normed = adaptive_norm(x, block.feed_forward(normed), modulations, first + 6, _LAYER_NORM_EPS)
        return normed
