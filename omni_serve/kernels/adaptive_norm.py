"""What lies between the matrix products of a DiT block: the gated residual, and the next adaptive layer norm."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated


def adaptive_norm(
    x: torch.Tensor, update: torch.Tensor | None, modulation: torch.Tensor, index: int, eps: float
) -> torch.Tensor:
    """Adds any gated `update` to `x` in place, and returns the norm of that. Both are contiguous [batch, frames, dim].

    `modulation`, [batch, vectors, dim], has the shift at `index`, the gate before it and the scale after it.
    The scale has 1 added already.
    """
    return (adaptive_norm_kernel if accelerated(x) else adaptive_norm_ref)(x, update, modulation, index, eps)


def adaptive_norm_ref(
    x: torch.Tensor, update: torch.Tensor | None, modulation: torch.Tensor, index: int, eps: float
) -> torch.Tensor:
    if update is not None:
        x.addcmul_(modulation[:, index - 1, None], update)
    normed = F.layer_norm(x, x.shape[-1:], eps=eps)
    return torch.addcmul(modulation[:, index, None], normed, modulation[:, index + 1, None])


def adaptive_norm_kernel(
    x: torch.Tensor, update: torch.Tensor | None, modulation: torch.Tensor, index: int, eps: float
) -> torch.Tensor:
    batch, frames, dim = x.shape
    y = torch.empty_like(x)
    _adaptive_norm[frames, batch](
        x_ptr=x,
        update_ptr=update,
        shift_ptr=modulation[:, index],
        batch_stride=modulation.stride(0),
        vector_stride=modulation.stride(1),
        y_ptr=y,
        EPS=eps,
        DIM=dim,
        BLOCK=triton.next_power_of_2(dim),
        num_warps=4,
    )
    return y


@triton.jit
def _adaptive_norm(
    x_ptr, update_ptr, shift_ptr, batch_stride, vector_stride, y_ptr,
    EPS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane = tl.arange(0, BLOCK)
    exists = lane < DIM
    offsets = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * DIM + lane
    shift_ptr += tl.program_id(1) * batch_stride + lane
    x = tl.load(x_ptr + offsets, exists, 0.0).to(tl.float32)
    shift = tl.load(shift_ptr, exists, 0.0).to(tl.float32)
    scale = tl.load(shift_ptr + vector_stride, exists, 0.0).to(tl.float32)
    if update_ptr is not None:
        gate = tl.load(shift_ptr - vector_stride, exists, 0.0).to(tl.float32)
        x += gate * tl.load(update_ptr + offsets, exists, 0.0).to(tl.float32)
        tl.store(x_ptr + offsets, x, exists)
    centred = tl.where(exists, x - tl.sum(x) / DIM, 0.0)
    tl.store(y_ptr + offsets, centred * tl.rsqrt(tl.sum(centred * centred) / DIM + EPS) * scale + shift, exists)
