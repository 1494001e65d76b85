"""Has cuBLAS apply an MLP's GELU as it stores the first product, which saves a pass over a block's widest tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def fuse_gelu(feed_forward: Any) -> None:
    """For diffusers' `FeedForward` with "gelu-approximate", which is cuBLAS's GELU. One in FP8 stays as it is."""
    projection = feed_forward.net[0].proj
    if isinstance(projection, nn.Linear):
        feed_forward.net[0] = _LinearGelu(projection)


class _LinearGelu(nn.Module):
    def __init__(self, proj: nn.Linear) -> None:
        super().__init__()
        self.proj = proj

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _linear_gelu(x, self.proj.weight, self.proj.bias)


@torch.library.custom_op("omni_serve::linear_gelu", mutates_args=())
def _linear_gelu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """An operator of its own, so that the compiler cannot take it apart again."""
    if not x.is_cuda:  # There, the fused operator has the exact GELU.
        return F.gelu(F.linear(x, weight, bias), approximate="tanh").contiguous()
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])


@_linear_gelu.register_fake
def _result_shape(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])
