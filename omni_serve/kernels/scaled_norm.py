"""RMSNorm, or LayerNorm with a diffusion transformer's modulation, in one pass over memory."""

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
    return _launch(x, weight, bias, eps, modulated=False)


def modulated_norm(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, eps: float) -> torch.Tensor:
    """`LayerNorm(x) * (1 + scale) + shift`, for x of [batch, tokens, width].

    `scale` and `shift` are [batch, 1, width], with equal strides.
    """
    return (modulated_norm_kernel if accelerated(x) else modulated_norm_ref)(x, scale, shift, eps)


def modulated_norm_ref(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, eps: float) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift


def modulated_norm_kernel(x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor, eps: float) -> torch.Tensor:
    return _launch(x, scale, shift, eps, modulated=True)


def _launch(
    x: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor | None, eps: float, modulated: bool
) -> torch.Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    batch, width = len(x), x.shape[-1]
    tokens = x.numel() // (batch * width)
    block = triton.next_power_of_2(width)
    rows = max(1, _TILE_ELEMENTS // block)
    _scaled_norm[triton.cdiv(tokens, rows), batch](
        x_ptr=x,
        scale_ptr=scale,
        shift_ptr=shift,
        y_ptr=y,
        tokens=tokens,
        eps=eps,
        SCALE_STRIDE=scale.stride(0) if modulated else 0,
        MODULATED=modulated,
        WIDTH=width,
        ROWS=rows,
        BLOCK=block,
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _scaled_norm(
    x_ptr, scale_ptr, shift_ptr, y_ptr, tokens, eps,
    SCALE_STRIDE: tl.constexpr, MODULATED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    batch = tl.program_id(1).to(tl.int64)
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, BLOCK)[None, :]
    inside = (token < tokens) & (lane < WIDTH)
    offsets = (batch * tokens + token) * WIDTH + lane
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    scale = tl.load(scale_ptr + batch * SCALE_STRIDE + lane, lane < WIDTH).to(tl.float32)
    if MODULATED:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
        scale += 1
    y = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * scale
    if shift_ptr is not None:
        y += tl.load(shift_ptr + batch * SCALE_STRIDE + lane, lane < WIDTH).to(tl.float32)
    tl.store(y_ptr + offsets, y, inside)
