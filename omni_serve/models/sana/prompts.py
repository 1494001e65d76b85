"""SANA's prompt embeddings, as `SanaPipeline.encode_prompt` gives them, with the text encoder in a CUDA graph."""

from collections.abc import Sequence
from typing import Any

import torch

from omni_serve.engines.diffusion.shape_graphs import ShapeGraphs
from omni_serve.layers.masks import additive_mask

POSITIONS = 300
"""How many the transformer reads."""
Encoded = tuple[torch.Tensor, torch.Tensor]
"""The embeddings, [POSITIONS, width], and which positions are not padding."""


class PromptEncoder:
    def __init__(self, pipeline: Any, instruction: Sequence[str]) -> None:
        self._pipeline = pipeline
        self._instruction = "\n".join(instruction)
        self._length = len(pipeline.tokenizer.encode(self._instruction)) + POSITIONS - 2
        self._graphs: ShapeGraphs[int] = ShapeGraphs(lambda _: self._forward)
        self._empty_negative: Encoded | None = None

    def capture_graph(self) -> None:
        self._graphs.capture(self._length, [one[0] for one in self._tokenize("A")], max_rows=1)

    def encode(self, prompt: str) -> Encoded:
        ids, mask = self._tokenize(prompt)
        return self._graphs(self._length, ids, mask)[0].to(self._pipeline.text_encoder.dtype), _kept(mask)[0]

    def encode_negative(self, prompt: str) -> Encoded:
        """It has no instruction before it. The usual one, which is empty, is encoded only once."""
        if not prompt and self._empty_negative:
            return self._empty_negative
        embeddings, mask, *_ = self._pipeline.encode_prompt(prompt, do_classifier_free_guidance=False)
        if not prompt:
            self._empty_negative = embeddings[0], mask[0]
        return embeddings[0], mask[0]

    def _tokenize(self, prompt: str) -> tuple[torch.Tensor, torch.Tensor]:
        text = self._instruction + prompt.lower().strip()
        options = {"padding": "max_length", "padding_side": "right", "max_length": self._length, "truncation": True}
        tokens = self._pipeline.tokenizer([text], return_tensors="pt", **options).to(self._pipeline.text_encoder.device)
        return tokens.input_ids, tokens.attention_mask

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """transformers would read the padding mask on the host, so it is given a finished bias."""
        encoder = self._pipeline.text_encoder
        visible = mask.bool()[:, None, None].expand(-1, 1, self._length, -1).tril()
        bias = additive_mask(visible, encoder.dtype)
        return _kept(encoder(ids, attention_mask=bias, use_cache=False)[0]).float()


def _kept(sequence: torch.Tensor) -> torch.Tensor:
    """The BOS token, and what follows the instruction."""
    return torch.cat([sequence[:, :1], sequence[:, 1 - POSITIONS :]], 1)
