"""RMSNorm with a weight and an optional bias, in one pass over memory."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated

_TILE_ELEMENTS = 4096
"""Narrow tokens share a program, up to this many elements."""


def rms_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
    """Over the last dimension."""
    return (rms_norm_kernel if accelerated(x) else rms_norm_ref)(x, weight, bias, eps)


def rms_norm_ref(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
    y = F.rms_norm(x, weight.shape, eps=eps) * weight
    return y if bias is None else y + bias


def rms_norm_kernel(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float) -> torch.Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    batch, width = len(x), x.shape[-1]
    tokens = x.numel() // (batch * width)
    block = triton.next_power_of_2(width)
    rows = max(1, _TILE_ELEMENTS // block)
    _rms_norm[triton.cdiv(tokens, rows), batch](
        x_ptr=x, weight_ptr=weight, bias_ptr=bias, y_ptr=y, tokens=tokens, eps=eps, WIDTH=width, ROWS=rows, BLOCK=block
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _rms_norm(
    x_ptr, weight_ptr, bias_ptr, y_ptr, tokens, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    batch = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (lane < WIDTH)
    offsets = (batch * tokens + token) * WIDTH + lane
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + lane, lane < WIDTH).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * weight
    if bias_ptr is not None:
        y += tl.load(bias_ptr + lane, lane < WIDTH).to(tl.float32)
    tl.store(y_ptr + offsets, y, inside)
