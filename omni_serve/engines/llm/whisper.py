"""vLLM's Whisper, extended to keep the cross-attention of its alignment heads, from which words are timed.

A request asks for that with a unique `ticket` in its `extra_args`, and fetches it with `take_attention`. Its keys and
queries are kept as it runs, so timing needs no second pass, and a prompt is timed just as generated tokens are.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from cachetools import LRUCache
from transformers import BatchFeature

from omni_serve.engines.llm.whisper_features import log_mel
from omni_serve.engines.vllm_compat.multimodal import MULTIMODAL_REGISTRY
from omni_serve.engines.vllm_compat.whisper import (
    EncoderDecoderModelState,
    WhisperDummyInputsBuilder,
    WhisperForConditionalGeneration,
    WhisperMultiModalProcessor,
    WhisperProcessingInfo,
    tensor_model_parallel_all_gather,
)

_SPARE_RECORDS = 32
"""Kept beyond those of the running requests, for requests that have just ended. A cancelled one never fetches its."""
_MEDIAN_FRAMES = 7


class Processor(WhisperMultiModalProcessor):
    def _call_hf_processor(self, hf_data: Mapping[str, Any], hf_kwargs: Mapping[str, object]) -> BatchFeature:
        extractor = self.info.get_feature_extractor()
        if extractor.dither or extractor.padding_value:  # Its padding is then not silent.
            return super()._call_hf_processor(hf_data, hf_kwargs)
        features = torch.stack([log_mel(np.asarray(clip, np.float32), extractor) for clip in hf_data["audio"]])
        return BatchFeature({"input_features": features.to(self.info.ctx.model_config.dtype)})


@MULTIMODAL_REGISTRY.register_processor(Processor, info=WhisperProcessingInfo, dummy_inputs=WhisperDummyInputsBuilder)
class AlignedWhisper(WhisperForConditionalGeneration):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        heads_by_layer = defaultdict(list)
        for layer, head in vllm_config.additional_config["alignment_heads"]:
            heads_by_layer[layer].append(head)
        self._head_size = self.config.d_model // self.config.decoder_attention_heads
        num_heads = 0
        for layer, heads in heads_by_layer.items():
            hook = partial(self._record, torch.tensor(heads), slice(num_heads, num_heads + len(heads)))
            self.model.decoder.layers[layer].encoder_attn.attn.register_forward_pre_hook(hook)
            num_heads += len(heads)
        # A fixed buffer, so that CUDA graphs write to it too.
        self.step_queries = torch.zeros(vllm_config.scheduler_config.max_num_batched_tokens, num_heads, self._head_size)
        self.step_keys: list[torch.Tensor] | None = None
        """If it is a list, each layer adds the keys of the step's new windows. Such a step is never a CUDA graph."""

    @staticmethod
    def get_model_state_cls() -> type["AttentionState"]:
        return AttentionState

    def _record(self, heads: torch.Tensor, columns: slice, _: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        def select(states: torch.Tensor) -> torch.Tensor:
            return tensor_model_parallel_all_gather(states).unflatten(1, (-1, self._head_size)).index_select(1, heads)

        queries, keys, _ = inputs
        self.step_queries[: len(queries), columns] = select(queries)
        if self.step_keys is not None:
            self.step_keys.append(select(keys))


@dataclass(slots=True)
class _Record:
    keys: torch.Tensor
    """[frames, heads, head size]"""
    queries: list[torch.Tensor] = field(default_factory=list)
    """One [tokens, heads, head size] for each step, from the prompt's first token on."""


class AttentionState(EncoderDecoderModelState):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.records: LRUCache[str, _Record] = LRUCache(self.max_num_reqs + _SPARE_RECORDS)
        self._tickets: dict[str, str] = {}  # By request id.
        # For a step with a ticket: its batch, and the requests whose audio it encodes, in order.
        self._step: tuple[Any, list[str]] | None = None

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        if ticket := (new_req_data.sampling_params.extra_args or {}).get("ticket"):
            self._tickets[new_req_data.req_id] = ticket

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._tickets.pop(req_id, None)

    def prepare_inputs_embeds(self, scheduled_encoder_inputs: dict[str, list[int]], batch: Any, *args: Any) -> None:
        super().prepare_inputs_embeds(scheduled_encoder_inputs, batch, *args)
        if not self._tickets.keys().isdisjoint(batch.req_ids):
            encoded = [request_id for request_id in batch.req_ids if scheduled_encoder_inputs.get(request_id)]
            self._step = batch, encoded
            self.model.step_keys = [] if encoded else None

    def compute_sample_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self._step is not None:
            self._keep_step(*self._step)
            self._step = None
            self.model.step_keys = None
        return super().compute_sample_logits(hidden_states)

    def _keep_step(self, batch: Any, encoded: list[str]) -> None:
        """A request that resumes after preemption is encoded and prefilled again, so its record starts afresh."""
        for index, request_id in enumerate(encoded):
            if ticket := self._tickets.get(request_id):
                keys = [layer.chunk(len(encoded))[index] for layer in self.model.step_keys]
                self.records[ticket] = _Record(torch.cat(keys, 1))
        queries = self.model.step_queries[: batch.num_tokens].clone()
        bounds = batch.query_start_loc_np
        for row, request_id in enumerate(batch.req_ids):
            if record := self.records.get(self._tickets.get(request_id, "")):
                record.queries.append(queries[bounds[row] : bounds[row + 1]])


def attention_scores(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[tokens, frames]: how much more each token attends to a frame than the other tokens do, over all heads."""
    weights = (torch.einsum("thd,fhd->htf", queries.float(), keys.float()) * keys.shape[-1] ** -0.5).softmax(-1)
    deviation, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
    standardised = (weights - mean) / deviation.clamp(min=1e-12)
    padded = F.pad(standardised, (_MEDIAN_FRAMES // 2, _MEDIAN_FRAMES // 2), mode="replicate")
    return padded.unfold(-1, _MEDIAN_FRAMES, 1).median(-1).values.mean(0)


class AttentionCalls:
    """vLLM mixes this into its worker, as `worker_extension_cls`."""

    def take_attention(self: Any, ticket: str, start: int, stop: int, frames: int) -> bytes | None:
        """The `attention_scores` of the decoder's positions from `start` to `stop`, as float32."""
        record = self.model_runner.model_state.records.pop(ticket, None)
        if record is None:
            return None
        return attention_scores(torch.cat(record.queries)[start:stop], record.keys[:frames]).cpu().numpy().tobytes()
