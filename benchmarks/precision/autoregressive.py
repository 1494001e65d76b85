"""Runs a frame network on one unguided sequence, without vLLM but with the engine's attention kernels."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.precision.recording import Recording
from omni_serve.engines.ar.blocks import BLOCK_SIZE, blocks_for
from omni_serve.engines.ar.network import FrameNetwork, PromptChunk, SamplingBatch, StepInputs
from omni_serve.engines.ar.paged_state import PagedStateNetwork, StepTokens
from omni_serve.engines.ar.request import FrameRequest
from omni_serve.engines.ar.seeds import uniforms
from omni_serve.kernels import paged_attention
from omni_serve.kernels.rotary import Rotary
from omni_serve.kernels.sampling import sample
from omni_serve.kernels.support import accelerated
from omni_serve.layers.sampling import sample_nucleus, sample_unfiltered
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_COMPARED_STEPS = 12
"""The prefill and the first decodes. A large network's float32 runs on the CPU, at about a step a second."""
_SAMPLERS = (sample, sample_nucleus, sample_unfiltered)


def run_frames(
    network: FrameNetwork, context: StageContext, payloads: Sequence[Payload], recording: Recording
) -> list[Payload]:
    request = network.read_request(payloads[0])
    sequence = _Sequence(network, context, request, payloads[1:])
    num_steps = min(request.max_frames, _COMPARED_STEPS) if recording.leader else request.max_frames
    with _following_samplers(recording):
        for step in range(num_steps):
            hidden = sequence.forward()
            recording.add("hidden states, decode" if step else "hidden states, prefill", hidden)
            drawn = sequence.draw(hidden[-1:])
            is_code = recording.follow("columns", drawn[0] % 1 == 0)  # A frame of floats may hold codes too.
            if is_code.all() and "logits" not in recording.outputs:  # From the same logits, they would have to agree.
                recording.add("codes", drawn)
            recording.add("frames", drawn[:, ~is_code].float())
            frame = recording.follow("frames", drawn).cpu().numpy()
            if network.is_broken(frame)[0]:
                raise ValueError(f"frame {step} is not finite")
            if network.is_end(frame)[0]:
                break
            sequence.frames = np.concatenate([sequence.frames, frame])
    header = [] if request.header is None else [request.header]
    return [*header, network.pack_frames(sequence.frames[request.num_lead_in_frames :])]


@contextmanager
def _following_samplers(recording: Recording) -> Iterator[None]:
    """Each draw is made from the leader's logits, so a frame's later codebooks are teacher-forced too."""

    def draw(sampler: Callable[..., torch.Tensor], logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        recording.add("logits", logits.float())
        return sampler(recording.follow("logits", logits), *args, **kwargs)

    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            for sampler in _SAMPLERS if name.startswith("omni_serve.") else ():
                if name != sampler.__module__ and vars(module).get(sampler.__name__) is sampler:
                    patches.enter_context(patch.object(module, sampler.__name__, partial(draw, sampler)))
        yield


class _Sequence:
    """It has slot 0, and the KV cache's blocks in order from block 1."""

    def __init__(
        self, network: FrameNetwork, context: StageContext, request: FrameRequest, later: Sequence[Payload]
    ) -> None:
        self.frames = np.empty((0, network.frame_size), network.frame_dtype)
        self._network = network
        self._request = request
        self._device = torch.device(context.device)
        texts = [request.text, *map(network.read_text, later)] if request.text else []
        self._text_ids = np.concatenate([text.ids for text in texts] or [[0]]).astype(np.int32)
        shape = network.shape(context.folder)
        self._hidden_size = shape.hidden_size
        num_blocks = blocks_for(len(request.prompt.ids) + request.max_frames)
        self._blocks = list(range(1, 1 + num_blocks))
        self._caches = torch.zeros(
            (shape.num_hidden_layers, 1 + num_blocks, shape.num_key_value_heads, BLOCK_SIZE, 2 * shape.head_dim),
            dtype=getattr(torch, context.dtype),
            device=self._device,
        )
        group = shape.num_attention_heads // shape.num_key_value_heads
        self._has_kernels = accelerated(self._caches) and paged_attention.fits_kernel(group, shape.head_dim)
        self._split_counters = paged_attention.split_counters(self._device)

    def forward(self) -> torch.Tensor:
        """The hidden states of the prompt, or of the last frame."""
        network = self._network
        prompt = self._request.prompt
        stop = len(prompt.ids) + len(self.frames)
        positions = np.arange(stop - 1 if len(self.frames) else 0, stop)
        tokens = StepTokens(slots=np.zeros_like(positions), positions=positions, is_sampled=positions + 1 == stop)
        rotary_positions = positions
        if network.uses_mrope:
            given = np.zeros((1, 3), np.int64) if prompt.mrope_positions is None else prompt.mrope_positions
            in_prompt = np.minimum(positions, len(given) - 1)
            rotary_positions = given[in_prompt] + (positions - in_prompt)[:, None]
        batch = paged_attention.PagedBatch(
            query_start_loc=self._tensor([0, len(positions)], torch.int32),
            seq_lens=self._tensor([stop], torch.int32),
            block_table=self._tensor([self._blocks], torch.int32),
        )
        attend = partial(self._attend, batch, self._tensor(BLOCK_SIZE + positions, torch.int64))
        hidden = network.forward(self._embed(tokens), self._tensor(rotary_positions, torch.int64), attend)
        if isinstance(network, PagedStateNetwork):
            network.after_forward(hidden, tokens)
        return hidden

    def draw(self, hidden: torch.Tensor) -> torch.Tensor:
        network = self._network
        request = self._request
        index = np.array([len(self.frames)])
        if len(self.frames):
            network.resume(0, request, self.frames)
        params = np.zeros((1, network.num_draws, network.num_sampling_params + 1), np.float32)
        if request.sampling_params is not None:
            params[0, :, :-1] = request.sampling_params
        params[:, :, -1] = uniforms(np.array([request.seed % 2**64], np.uint64), index, network.num_draws)
        hidden = hidden.clone()
        batch = SamplingBatch(
            slots=self._tensor([0], torch.int64),
            frame_indices=self._tensor(index, torch.int64),
            may_end=self._tensor([False], torch.bool),
            repetition_penalty=self._tensor([request.repetition_penalty], torch.float32),
            sampling_params=self._tensor(params, torch.float32),
            negative_hidden=hidden.clone() if network.supports_guidance else None,
            guidance_scale=self._tensor([1], torch.float32) if network.supports_guidance else None,
        )
        return network.sample(hidden, batch, request.sampling_mode)

    def _embed(self, tokens: StepTokens) -> torch.Tensor:
        network = self._network
        prompt = self._request.prompt
        num_decodes = min(len(self.frames), 1)
        last_frames = np.zeros((2, network.frame_size), network.frame_dtype)
        last_frames[:num_decodes] = self.frames[-1:]
        inputs = StepInputs(
            prompt_chunks=[] if num_decodes else [PromptChunk(slice(0, len(prompt.ids)), prompt.ids)],
            frame_chunks=[],
            decode_rows=np.zeros(num_decodes, np.int32),
            decode_slots=np.zeros(num_decodes, np.int64),
            decode_text_ids=self._text_ids[: len(self.frames)][-1:],
            last_frames=torch.from_numpy(last_frames).to(self._device),
        )
        x = self._caches.new_zeros(len(tokens.positions), self._hidden_size)
        if isinstance(network, PagedStateNetwork):
            network.block_table.assign(0, self._blocks)
            network.block_table.upload()
            network.start(0, self._request, self.frames)  # At every step, which replaces the frames that it drew.
            network.embed_tokens(inputs, tokens, x)
        else:
            network.embed_step(inputs, x)
        for position, embedding in {} if num_decodes else prompt.added_embeddings.items():
            x[position] = x[position] + self._tensor(embedding, torch.float32)
        return x

    def _attend(
        self,
        batch: paged_attention.PagedBatch,
        slots: torch.Tensor,
        layer: int,
        qkv: torch.Tensor,
        rotary: Rotary,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        cache = self._caches[layer]
        if self._has_kernels:
            return paged_attention.rotate_and_attend(
                qkv,
                rotary,
                positions,
                kv_cache=cache,
                slot_mapping=slots,
                batch=batch,
                split_counters=self._split_counters,
            )
        rotary(qkv, positions)
        q, k, v = (part.unflatten(1, (-1, rotary.head_dim)) for part in rotary.split(qkv))
        cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = torch.cat([k, v], 2)
        return paged_attention.paged_attention_ref(q.contiguous(), cache, batch).flatten(1)

    def _tensor(self, values: NDArray[Any] | list[Any], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)
