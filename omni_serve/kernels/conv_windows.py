"""Lays out a chunk of frames so that the causal convolution after it is one matrix product."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.mish import mish
from omni_serve.kernels.support import accelerated

_NORM_EPS = 1e-5


def conv_windows(
    norm: torch.Tensor | None, x: torch.Tensor, history: torch.Tensor, next_history: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """[jobs, sides, frames, dim] to [jobs, sides, frames, taps * dim]: what each frame reads, oldest first.

    `history`, [jobs, sides, taps - 1, dim], goes before the chunk. `next_history`, with the same strides, gets the
    last of those and of the chunk's first `lengths` frames. The frames after them are padding.
    With `norm`, the weight and the bias of a LayerNorm as [2, dim], the chunk first goes through that and Mish.
    """
    return (conv_windows_kernel if accelerated(x) else conv_windows_ref)(norm, x, history, next_history, lengths)


def conv_windows_ref(
    norm: torch.Tensor | None, x: torch.Tensor, history: torch.Tensor, next_history: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    if norm is not None:
        x = F.mish(F.layer_norm(x, x.shape[-1:], norm[0], norm[1], _NORM_EPS))
    x = torch.cat([history, x], 2)
    reach = history.shape[2]
    tail = lengths[:, None] + torch.arange(reach, device=x.device)
    next_history.copy_(x.gather(2, tail[:, None, :, None].expand_as(history)))
    return x.unfold(2, reach + 1, 1).mT.flatten(3)


def conv_windows_kernel(
    norm: torch.Tensor | None, x: torch.Tensor, history: torch.Tensor, next_history: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    jobs, sides, frames, dim = x.shape
    reach = history.shape[2]
    y = x.new_empty(jobs, sides, frames, (reach + 1) * dim)
    _conv_windows[reach + frames, sides, jobs](
        x_ptr=x,
        norm_ptr=norm,
        history_ptr=history,
        next_history_ptr=next_history,
        history_stride=history.stride(0),
        lengths_ptr=lengths,
        y_ptr=y,
        frames=frames,
        eps=_NORM_EPS,
        SIDES=sides,
        REACH=reach,
        DIM=dim,
        BLOCK=triton.next_power_of_2(dim),
        num_warps=2,
    )
    return y


@triton.jit(do_not_specialize=["frames"])
def _conv_windows(
    x_ptr, norm_ptr, history_ptr, next_history_ptr, history_stride, lengths_ptr, y_ptr, frames, eps,
    SIDES: tl.constexpr, REACH: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one row of the history or the chunk, and writes it to every window that has it."""
    row = tl.program_id(0)
    job = tl.program_id(2)
    first_token = (job * SIDES + tl.program_id(1)) * frames
    lane = tl.arange(0, BLOCK)
    inside = lane < DIM
    in_history = job * history_stride + tl.program_id(1) * REACH * DIM + lane

    x = tl.load(x_ptr + (first_token + row - REACH) * DIM + lane, inside & (row >= REACH), 0.0).to(tl.float32)
    if norm_ptr is not None:
        x = tl.where(inside, x - tl.sum(x) / DIM, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / DIM + eps) * tl.load(norm_ptr + lane, inside).to(tl.float32)
        x += tl.load(norm_ptr + DIM + lane, inside).to(tl.float32)
        x = mish(x)
    earlier = tl.load(history_ptr + in_history + row * DIM, inside & (row < REACH), 0.0)
    x = tl.where(row < REACH, earlier, x.to(earlier.dtype))

    for tap in tl.static_range(REACH + 1):
        frame = row - tap
        target = y_ptr + ((first_token + frame) * (REACH + 1) + tap) * DIM + lane
        tl.store(target, x, inside & (frame >= 0) & (frame < frames))
    kept = row - tl.load(lengths_ptr + job)
    tl.store(next_history_ptr + in_history + kept * DIM, x, inside & (kept >= 0) & (kept < REACH))
