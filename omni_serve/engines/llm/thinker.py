"""vLLM's thinkers of Qwen3-Omni and Qwen2.5-Omni, extended to hand their talkers rows through `HandoverState`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from omni_serve.engines.llm.handover import HandoverState
from omni_serve.engines.vllm_compat.models import (
    MULTIMODAL_REGISTRY,
    Qwen2_5OmniThinkerDummyInputsBuilder,
    Qwen2_5OmniThinkerForConditionalGeneration,
    Qwen2_5OmniThinkerMultiModalProcessor,
    Qwen2_5OmniThinkerProcessingInfo,
    Qwen3OmniMoeThinkerDummyInputsBuilder,
    Qwen3OmniMoeThinkerForConditionalGeneration,
    Qwen3OmniMoeThinkerMultiModalProcessor,
    Qwen3OmniMoeThinkerProcessingInfo,
)
from omni_serve.errors import StartupError

_HUB_PREFIXES = {
    "thinker.model.audio_tower.": "thinker.audio_tower.",
    "thinker.model.visual.": "thinker.visual.",
    "thinker.model.language_model.": "thinker.model.",
}
_TALKER_PROJECTION = "talker.thinker_to_talker_proj.weight"


def hub_name(name: str) -> str:
    """A tensor's name in the published checkpoint, which vLLM expects. Transformers 5 saves some under other names."""
    return next((old + name.removeprefix(new) for new, old in _HUB_PREFIXES.items() if name.startswith(new)), name)


def _first_position(embeddings: torch.Tensor) -> int:
    """Where in the step the first of them goes. Those of vLLM's own trial runs have no place."""
    start, _, is_embed = getattr(embeddings, "mm_placement", (0, 0, None))
    return start if is_embed is None else start + int(is_embed.nonzero()[0])


class _LongClips:
    """Tells vLLM that one clip or video may fill the context, where it would assume 30 seconds of sound.

    vLLM sizes both its encoder cache and a step's encoder budget from this. Its `encoder_cache_size` raises only the
    first, and a clip over the second would wait for ever.
    """

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int] | None = None) -> Mapping[str, int]:
        tokens = super().get_mm_max_tokens_per_item(seq_len, mm_counts)  # type: ignore[misc]
        return {kind: count if kind == "image" else seq_len for kind, count in tokens.items()}


class Qwen3Info(_LongClips, Qwen3OmniMoeThinkerProcessingInfo):
    pass


class Qwen25Info(_LongClips, Qwen2_5OmniThinkerProcessingInfo):
    pass


class Qwen25Processor(Qwen2_5OmniThinkerMultiModalProcessor):
    def _get_hf_mm_inputs(self, mm_items: Any, hf_kwargs: Mapping[str, object]) -> Any:
        """transformers pads every clip to 300 s before its spectrogram. A second or two give the same features."""
        inputs = super()._get_hf_mm_inputs(mm_items, hf_kwargs)
        if not (clips := inputs.hf_data.get("audio")):
            return inputs
        extractor = self.info.get_feature_extractor()
        padded = (max(map(len, clips)) // extractor.sampling_rate + 2) * extractor.sampling_rate
        if padded >= extractor.n_samples:
            return inputs
        audio_kwargs = {**inputs.hf_kwargs.get("audio_kwargs", {}), "max_length": padded}
        return inputs._replace(hf_kwargs={**inputs.hf_kwargs, "audio_kwargs": audio_kwargs})


class _Thinker:
    """What both add to vLLM's class, which comes after this among their bases."""

    @staticmethod
    def get_model_state_cls() -> type[HandoverState]:
        return HandoverState

    def embed_input_ids(
        self, input_ids: torch.Tensor, multimodal_embeddings: Any = None, **kwargs: Any
    ) -> torch.Tensor:
        """vLLM lists a video before its sound. It fills a step's placeholders in that order unless the two alternate
        within the step, which is wrong for a step that begins in the sound and ends in the next frames.
        """
        in_order = (
            sorted(multimodal_embeddings, key=_first_position) if multimodal_embeddings else multimodal_embeddings
        )
        return super().embed_input_ids(input_ids, in_order, **kwargs)  # type: ignore[misc]

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        try:
            return super().load_weights((hub_name(name), tensor) for name, tensor in weights)  # type: ignore[misc]
        except KeyError as error:
            raise StartupError(f"The checkpoint has a tensor that the thinker does not use: {error}") from None


@MULTIMODAL_REGISTRY.register_processor(
    Qwen3OmniMoeThinkerMultiModalProcessor, info=Qwen3Info, dummy_inputs=Qwen3OmniMoeThinkerDummyInputsBuilder
)
class Qwen3Thinker(_Thinker, Qwen3OmniMoeThinkerForConditionalGeneration):
    """Its rows are the hidden states after the layer `hidden_layer`."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.set_aux_hidden_state_layers((vllm_config.additional_config["hidden_layer"],))
        self.audio_tower.conv_chunksize = vllm_config.additional_config["convolved_seconds"]
        max_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self.step_rows = torch.zeros(max_tokens, self.config.text_config.hidden_size)

    def embed_input_ids(
        self, input_ids: torch.Tensor, multimodal_embeddings: Any = None, **kwargs: Any
    ) -> torch.Tensor:
        """vLLM's `forward` clears a picture's DeepStack features after their step, but not from within a CUDA graph."""
        self._clear_deepstack_input_embeds(getattr(self, "deepstack_input_embeds_num_tokens", 0))
        return super().embed_input_ids(input_ids, multimodal_embeddings, **kwargs)

    def forward(self, input_ids: Any, positions: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        hidden, (layer,) = super().forward(input_ids, positions, *args, **kwargs)
        self.step_rows[: len(layer)] = layer
        return hidden

    def talker_positions(self, prompt: list[int], features: list[Any]) -> torch.Tensor:
        """In transformers, the talker counts through a video that is interleaved with its sound as through audio."""
        whole = [feature for feature in features if feature.mm_position.is_embed is None]
        return self.get_mrope_input_positions(prompt, whole)[0]


@MULTIMODAL_REGISTRY.register_processor(
    Qwen25Processor, info=Qwen25Info, dummy_inputs=Qwen2_5OmniThinkerDummyInputsBuilder
)
class Qwen25Thinker(_Thinker, Qwen2_5OmniThinkerForConditionalGeneration):
    """Its rows are the final hidden states, already projected to the talker's `row_size`, which is far narrower."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        row_size = vllm_config.additional_config["row_size"]
        self.step_rows = torch.zeros(vllm_config.scheduler_config.max_num_batched_tokens, row_size)
        self._projection = torch.zeros(row_size, self.config.text_config.hidden_size)

    def forward(self, input_ids: Any, positions: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        hidden = super().forward(input_ids, positions, *args, **kwargs)
        self.step_rows[: len(hidden)] = F.linear(hidden, self._projection)
        return hidden

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        """The talker's stage checks that the projection is there."""

        def keeping_projection() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in weights:
                if name == _TALKER_PROJECTION:
                    self._projection.copy_(tensor)
                yield name, tensor

        return super().load_weights(keeping_projection())

    def talker_positions(self, prompt: list[int], features: list[Any]) -> torch.Tensor:
        return self.get_mrope_input_positions(prompt, features)[0]

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[torch.Tensor, int]:
        """As in transformers. For a video with its sound, vLLM's own are a token early, and miss the shared marks."""
        tokens = np.array(input_tokens)
        positions = np.arange(len(tokens)).repeat(3).reshape(-1, 3)
        for offset, modality, item in self.iter_mm_features(mm_features):
            if modality == "audio":  # It counts up like text.
                continue
            start = positions[offset, 0]
            grid = np.indices((item["grid_t"], item["grid_h"], item["grid_w"])).reshape(3, -1).T
            grid[:, 0] = grid[:, 0] * item["t_factor"]
            if item.get("use_audio_in_video"):
                # The marks that open the video and its sound share a position, and so do the two that close them.
                stop = input_tokens.index(self.config.audio_end_token_id, offset)
                inside = positions[offset + 1 : stop]
                is_sound = tokens[offset + 1 : stop] == self.config.audio_token_index
                inside[~is_sound] = start + grid
                inside[is_sound] = start + np.arange(is_sound.sum())[:, None]
                positions[offset] = start - 1
                following = positions[stop] = inside[is_sound == is_sound[-1]].max() + 1
                stop += 1
            else:
                stop = offset + len(grid)
                positions[offset:stop] = start + grid
                following = start + grid.max() + 1
            positions[stop:] = following + np.arange(len(tokens) - stop)[:, None]
        return torch.from_numpy(positions.T.copy()), int(positions.max()) + 1 - len(tokens)
