"""The generator's transformer: Qwen3's layers, with no causal mask and no cache, over sequences packed end to end."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from omni_serve.engines.graphs import CudaGraphRunner, to_device, upload
from omni_serve.kernels.support import accelerated
from omni_serve.kernels.varlen_attention import varlen_attention
from omni_serve.layers.decoder import DecoderLayer
from omni_serve.layers.shape import TransformerShape
from omni_serve.layers.weights import Weights

MAX_GRAPH_TOKENS = 2048
"""A batch up to this size would wait on its kernel launches, so it runs as a CUDA graph."""
_MAX_GRAPH_SEQUENCES = 8
"""A graph's attention launches programs for this many sequences of its full length. Most of them exit at once."""


class Backbone:
    def __init__(self, weights: Weights, shape: TransformerShape) -> None:
        self._shape = shape
        self._device = weights.device
        self._layers = [DecoderLayer(weights / "layers" / index, shape) for index in range(shape.num_hidden_layers)]
        self._norm = weights.take_float32("norm.weight", shape.hidden_size)
        self._graph_cu_seqlens = torch.zeros(_MAX_GRAPH_SEQUENCES + 1, dtype=torch.int32, device=weights.device)
        no_token = torch.zeros(shape.hidden_size, dtype=weights.dtype, device=weights.device)
        self._graphs = None
        if accelerated(no_token) or no_token.is_cpu:  # Of the attentions on a GPU, only FlashAttention can be captured.
            padding = [no_token, torch.tensor(0, device=weights.device)]
            self._graphs = CudaGraphRunner(self._run_in_graph, padding, MAX_GRAPH_TOKENS)

    def __call__(self, x: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
        """[tokens, hidden]: from embeddings, which it may overwrite, to normalised hidden states in float32."""
        positions = np.concatenate([np.arange(length) for length in lengths])
        cu_seqlens = np.cumsum([0, *lengths], dtype=np.int32)
        if self._graphs and len(x) <= MAX_GRAPH_TOKENS and len(lengths) <= _MAX_GRAPH_SEQUENCES:
            upload(np.pad(cu_seqlens, (0, _MAX_GRAPH_SEQUENCES - len(lengths)), "edge"), self._graph_cu_seqlens)
            return self._graphs(x, positions)
        return self._run(x, to_device(positions, self._device), to_device(cu_seqlens, self._device), max(lengths))

    def _run_in_graph(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        # `x` is the graph's own buffer, whose padding rows would otherwise grow from one call to the next.
        return self._run(x.clone(), positions, self._graph_cu_seqlens, len(x))

    def _run(self, x: torch.Tensor, positions: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int) -> torch.Tensor:
        for layer in self._layers:
            q, k, v = (part.view(len(x), -1, self._shape.head_dim) for part in layer.project(x, positions))
            layer.finish(x, varlen_attention(q, k, v, cu_seqlens, max_seqlen).flatten(1))
        return F.rms_norm(x.float(), x.shape[1:], self._norm, self._shape.rms_norm_eps)
