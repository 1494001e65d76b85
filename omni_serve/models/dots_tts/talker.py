"""The talker: a Qwen2 whose hidden state has a DiT draw each patch, which an encoder turns into its next input.

A frame is a patch of normalised latents, and then 1 if it is the last. A sequence's patches are numbered from the first
of its reference. Patch n is drawn from the hidden state of the position before its own.
"""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.engines.ar.blocks import BLOCK_SIZE
from omni_serve.engines.ar.network import Attend, SamplingBatch, StepInputs
from omni_serve.engines.ar.paged_state import PagedStateNetwork, StepTokens
from omni_serve.engines.ar.request import FrameRequest, Prompt
from omni_serve.engines.graphs import CudaGraphRunner, to_device
from omni_serve.layers.decoder import DecoderLayer, biased_linear
from omni_serve.layers.flow_matching import gaussian_noise
from omni_serve.layers.padded_decoder import padded_layer, padded_norm_weight, padded_shape
from omni_serve.layers.shape import TransformerShape
from omni_serve.models.dots_tts import files, flow, patch_encoder
from omni_serve.models.dots_tts.config import PATCH_SIZE, LlmConfig, ModelConfig
from omni_serve.models.dots_tts.fields import TalkerInput, from_codes, to_codes
from omni_serve.models.dots_tts.patch_cache import PatchCache
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_ENCODER_GRAPH_PATCHES = 256
_PREFILL_GRAPH_PATCHES = 64
"""The largest CUDA graphs of the patch encoder and of the DiT's prefill. A step with more patches runs in parts."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _Request(FrameRequest):
    reference: NDArray[np.float32]
    """[patches, patch elements]: those that the prompt ends with."""
    speaker_embedding: NDArray[np.float32] | None
    """Scaled already."""


class Talker(PagedStateNetwork):
    frame_dtype = np.float32
    num_sampling_params = 2  # The guidance scale, and the threshold for ending.
    sends_end_frame = True

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        config = ModelConfig.read(context.folder)
        llm = LlmConfig.read(context.folder)
        padded = padded_shape(llm)
        weights = files.talker_weights(context.folder, context.device, context.dtype)
        self.frame_size = config.patch_elements + 1
        self.frame_seconds = config.patch_seconds
        self.num_draws = 2 * config.patch_elements
        self._device = weights.device
        self._width = llm.hidden_size

        model = weights / "llm.model"
        self._embed_tokens = model.take("embed_tokens.weight", llm.vocab_size, self._width)
        layers = (model / "layers" / index for index in range(llm.num_hidden_layers))
        self._layers = [DecoderLayer(padded_layer(layer, llm), padded) for layer in layers]
        self._norm = weights.cast(
            padded_norm_weight(model.take_float32("norm.weight", self._width), padded.hidden_size)
        )
        self._norm_eps = padded.rms_norm_eps
        self._eos_in = biased_linear(weights / "eos_proj.0", self._width, self._width)
        self._eos_out = biased_linear(weights / "eos_proj.2", 2, self._width)
        self._stats = files.LatentStats.read(context.folder, config.latent_dim, self._device)
        self._patch_encoder = patch_encoder.PatchEncoder(
            weights / "patch_encoder", config, self._width, self.block_table
        )
        self._flow = flow.FlowHead(weights, config, self._width, self.block_table)
        weights.finish()

        # Every patch and the hidden state that it was drawn from, by `BlockTable.rows`.
        rows = self.block_table.num_blocks * BLOCK_SIZE
        self._patches = torch.zeros(rows, PATCH_SIZE, config.latent_dim, dtype=torch.float32, device=self._device)
        self._hidden = torch.zeros(rows, self._width, dtype=weights.dtype, device=self._device)
        # By slot.
        self._scratch_slot = context.max_concurrency
        self._text_lens = np.zeros(self._scratch_slot, np.int64)
        self._reference_lens = torch.zeros(self._scratch_slot + 1, dtype=torch.int64, device=self._device)

        no_patch = torch.tensor([self._scratch_slot, 0], device=self._device)
        self._encode_graph = CudaGraphRunner(self._encode, [no_patch], _ENCODER_GRAPH_PATCHES)
        self._prefill_graph = CudaGraphRunner(
            self._prefill, [self._hidden[0].clone(), no_patch], _PREFILL_GRAPH_PATCHES, self._encode_graph
        )

    @staticmethod
    def shape(folder: Path) -> TransformerShape:
        return padded_shape(LlmConfig.read(folder))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = ModelConfig.read(folder)
        llm = LlmConfig.read(folder)
        padded = padded_shape(llm)
        weights = files.talker_weights(folder, "cpu", dtype)
        itemsize = weights.dtype.itemsize
        copies = config.num_steps * flow.num_branches(config)
        cached = (
            llm.kv_elements_per_token
            + llm.hidden_size
            + PatchCache.elements_per_patch(config.PatchEncoder, patch_encoder.ROWS_PER_PATCH)
            + copies * PatchCache.elements_per_patch(config.DiT, flow.ROWS_PER_PATCH)
        )
        modulations = copies * flow.num_modulations(config.DiT) * config.DiT.hidden_size
        # What a batch of the DiT needs for each patch: its modulations, and the activations of a feed-forward network.
        working = modulations + copies * flow.ROWS_PER_PATCH * 3 * config.DiT.ffn_hidden_size
        padding = _layer_elements(padded) - _layer_elements(llm)
        per_token = cached * itemsize + config.patch_elements * torch.float32.itemsize
        padding_block = BLOCK_SIZE * per_token
        prefill_graphs = 2 * _PREFILL_GRAPH_PATCHES * working  # Their pool keeps up to twice their activations.
        return Footprint(
            fixed=weights.nbytes + (llm.num_hidden_layers * padding + prefill_graphs) * itemsize + padding_block,
            per_stream=(modulations + working) * itemsize,
            per_token=per_token,
            tokens_per_stream=224,  # A clip of 10 seconds, 15 seconds of speech, and the text of both.
            most_streams=256,
        )

    def read_request(self, payload: Payload) -> FrameRequest:
        talker_input = TalkerInput.unpack(payload)
        if talker_input.clip is not None:
            raise ValueError("cloning needs a dots_tts.reference stage before the talker")
        reference = np.empty((0, self.frame_size - 1), np.float32)
        lead_in = 0
        if talker_input.has_transcript and talker_input.reference_codes is not None:
            # The last patch is partly padding. The model draws it anew, and that one is not heard.
            reference = from_codes(talker_input.reference_codes[:-1])
            lead_in = 1
        embedding = talker_input.speaker_embedding
        controls = np.array([talker_input.guidance_scale, talker_input.eos_threshold], np.float32)
        # The vocoder looks ahead into the next patch, so a patch counts as playable only once that one is there too.
        playable = count(-lead_in)
        return _Request(
            prompt=Prompt(np.pad(talker_input.prompt_ids, (0, len(reference)))),
            num_lead_in_frames=lead_in,
            min_frames=lead_in + max(talker_input.min_frames - 1, 0),
            max_frames=lead_in + talker_input.max_frames,
            seed=talker_input.seed,
            sampling_params=np.broadcast_to(controls, (self.num_draws, len(controls))),
            count_playable=lambda frame: max(next(playable), 0),
            returns_frames=talker_input.returns_frames,
            reference=reference,
            speaker_embedding=None if embedding is None else embedding * np.float32(talker_input.speaker_scale),
        )

    def start(self, slot: int, request: FrameRequest, frames: NDArray[np.float32]) -> None:
        assert isinstance(request, _Request)
        self._text_lens[slot] = len(request.prompt.ids) - len(request.reference)
        self._reference_lens[slot].fill_(len(request.reference))
        embedding = request.speaker_embedding
        self._flow.set_speaker(slot, None if embedding is None else to_device(embedding, self._device))
        known = np.concatenate([request.reference, frames[:, :-1]])
        if len(known):
            indices = torch.arange(len(known), device=self._device)
            rows = self.block_table.rows(torch.full_like(indices, slot), indices)
            self._patches[rows] = to_device(known, self._device).view(len(known), PATCH_SIZE, -1)

    def embed_prompt(self, ids: torch.Tensor) -> torch.Tensor:
        return self._embed_tokens[ids]

    def embed_tokens(self, inputs: StepInputs, tokens: StepTokens, out: torch.Tensor) -> None:
        out[:, self._width :] = 0
        out = out[:, : self._width]
        for chunk in inputs.prompt_chunks:
            out[chunk.rows] = self.embed_prompt(to_device(chunk.ids, self._device))
        indices = tokens.positions - self._text_lens[tokens.slots]
        for rows in _in_parts(np.flatnonzero(indices >= 0), _ENCODER_GRAPH_PATCHES):
            out[to_device(rows, self._device)] = self._encode_graph(
                np.column_stack([tokens.slots[rows], indices[rows]])
            )

    def forward(self, x: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        for index, layer in enumerate(self._layers):
            layer.finish(x, attend(index, layer.qkv(x), layer.rotary, positions))
        return F.rms_norm(x, x.shape[1:], self._norm, self._norm_eps)

    def after_forward(self, hidden: torch.Tensor, tokens: StepTokens) -> None:
        indices = tokens.positions + 1 - self._text_lens[tokens.slots]
        for rows in _in_parts(np.flatnonzero((indices >= 0) & ~tokens.is_sampled), _PREFILL_GRAPH_PATCHES):
            places = np.column_stack([tokens.slots[rows], indices[rows]])
            self._prefill_graph(hidden[to_device(rows, self._device), : self._width], places)

    def sample(self, hidden: torch.Tensor, batch: SamplingBatch, mode: int) -> torch.Tensor:
        hidden = hidden[:, : self._width].contiguous()
        slots = batch.slots
        indices = torch.where(slots == self._scratch_slot, 0, self._reference_lens[slots] + batch.frame_indices)
        rows, previous_rows = self._rows(slots, indices)
        guidance_scale, eos_threshold = batch.sampling_params[:, 0, :2].unbind(1)
        patches = self._flow.generate(
            hidden=hidden,
            noise=gaussian_noise(batch.uniforms).view(len(hidden), PATCH_SIZE, -1),
            previous_hidden=self._hidden[previous_rows],
            previous_patches=self._patches[previous_rows],
            guidance_scale=guidance_scale,
            slots=slots,
            indices=indices,
        )
        self._hidden[rows] = hidden
        self._patches[rows] = patches
        eos_probability = self._eos_out(F.silu(self._eos_in(hidden))).float().softmax(1)[:, 1]
        is_last = (eos_probability > eos_threshold) & batch.may_end
        return torch.cat([patches.flatten(1), is_last[:, None].float()], 1)

    def is_end(self, frames: NDArray[np.float32]) -> NDArray[np.bool_]:
        return frames[:, -1] > 0

    def pack_frames(self, frames: NDArray[np.float32]) -> Payload:
        return Codes(to_codes(frames[:, :-1])).pack()

    def _rows(self, slots: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of these patches, and of the ones before. A first patch gets its own row twice."""
        rows, previous_rows = self.block_table.rows(slots, torch.stack([indices, (indices - 1).clamp(min=0)]))
        return rows, previous_rows

    def _encode(self, places: torch.Tensor) -> torch.Tensor:
        """`places` has a slot and a patch's index in each row."""
        slots, indices = places.unbind(1)
        patches, previous = (self._stats.denormalize(self._patches[rows]) for rows in self._rows(slots, indices))
        return self._patch_encoder(patches, previous, slots, indices)

    def _prefill(self, hidden: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        slots, indices = places.unbind(1)
        rows = self.block_table.rows(slots, indices)
        self._hidden[rows] = hidden
        self._flow.prefill(hidden, self._patches[rows], slots, indices)
        return rows  # Unused, but a `CudaGraphRunner` needs a result.


def _in_parts(rows: NDArray[np.int64], size: int) -> list[NDArray[np.int64]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _layer_elements(shape: TransformerShape) -> int:
    heads = shape.num_attention_heads + shape.num_key_value_heads
    return shape.hidden_size * (2 * heads * shape.head_dim + 3 * shape.intermediate_size)
