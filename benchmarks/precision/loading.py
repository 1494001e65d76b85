"""Builds a stage's network without CUDA graphs, compilation or warm-up, and within a memory limit."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from safetensors import safe_open

from omni_serve.engines.ar.network import FrameNetwork
from omni_serve.layers.weights import Weights
from omni_serve.models.image import loading
from omni_serve.models.image.loading import load_network
from omni_serve.models.minimax_h3.loading import load_weights
from omni_serve.pipeline.stage import StageContext


def eager() -> ExitStack:
    """A context in which networks are built, and run, launch by launch."""
    patches = ExitStack()
    for target, replacement in {
        "omni_serve.engines.graphs.batch_sizes": lambda largest: [],
        "omni_serve.engines.diffusion.packed_graphs.GRAPH_TILES": (),
        "omni_serve.models.glm_tts.velocity.EMBEDDING_GRAPH_FRAMES": (),
        "omni_serve.models.glm_tts.vocoder.PITCH_GRAPH_FRAMES": (),
        "omni_serve.engines.batch.reference.ReferenceNetwork.reserve_memory": lambda *_: None,
        "omni_serve.models.image.denoiser.ImageDenoiser.compile": lambda *_: None,
        "omni_serve.models.minimax_h3.network.H3Denoiser.compile": lambda *_: None,
    }.items():
        patches.enter_context(patch(target, replacement))
    return patches


def build(network_class: Any, context: StageContext, max_bytes: float) -> tuple[Any, StageContext]:
    """Over `max_bytes`, a frame network's float32 runs on the CPU, and diffusers' weights are uploaded as needed."""
    if network_class.footprint(context.folder, context.dtype).fixed <= max_bytes:
        return network_class(context), context
    if issubclass(network_class, FrameNetwork) and context.dtype == "float32":
        context = replace(context, device="cpu")
    with ExitStack() as patches:
        patches.enter_context(patch.object(loading, "load_network", partial(_load_offloaded, context.device)))
        if network_class.__name__ == "MiniMaxH3" and context.dtype == "float32":
            patches.enter_context(patch(f"{network_class.__module__}.load_weights", _load_with_blocks_offloaded))
        return network_class(context), context


def _load_with_blocks_offloaded(transformer: Any, weights: Weights, offloaded: list[torch.nn.Module]) -> None:
    """In float32, H3's blocks alone would fill a GPU of 80 GB."""
    layers = [layer for block in transformer.transformer_blocks for layer in (block.attn, block.ff)]
    load_weights(transformer, weights, [*offloaded, *layers])


class _OffloadedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear, device: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.bias = linear.bias
        stored = linear.weight.detach()
        self._upload = lambda: stored.to(device).to(dtype)

    @property
    def weight(self) -> torch.Tensor:
        return self._upload()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)


def _load_offloaded(device: str, network_class: Any, folder: Path, dtype: str) -> torch.nn.Module:
    with safe_open(min(folder.glob("*.safetensors")), "pt") as file:
        is_bfloat16 = all(file.get_slice(name).get_dtype() == "BF16" for name in file.keys())  # noqa: SIM118
    network = load_network(network_class, folder, "bfloat16" if is_bfloat16 else dtype)
    for name, module in list(network.named_modules()):
        if type(module) is torch.nn.Linear:
            own_dtype = torch.float32 if dtype == "float32" else module.weight.dtype
            network.set_submodule(name, _OffloadedLinear(module, device, own_dtype))
    return torch.nn.Module.float(network) if dtype == "float32" else network
