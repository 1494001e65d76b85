"""Sliding-window attention over packed streams, one row a frame."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.history import POSITION, locate, look_back, past_row
from omni_serve.kernels.support import accelerated


def window_attention(q: torch.Tensor, kv: torch.Tensor, ring: torch.Tensor, frames: torch.Tensor) -> torch.Tensor:
    """Each frame attends to itself and to as many before it as `ring` is long.

    `q` is [frames, heads, head_dim]. A row of `kv` and of `ring` holds the keys, then the values.
    """
    return (window_attention_kernel if accelerated(q) else window_attention_twin)(q, kv, ring, frames)


def window_attention_twin(q: torch.Tensor, kv: torch.Tensor, ring: torch.Tensor, frames: torch.Tensor) -> torch.Tensor:
    window = ring.shape[1] + 1
    keys, values = look_back(kv, ring, frames, window, 1).unflatten(2, (2, -1, q.shape[2])).permute(2, 0, 3, 1, 4)
    exists = torch.arange(window - 1, -1, -1, device=q.device) <= frames[:, POSITION, None, None, None]
    return F.scaled_dot_product_attention(q[:, :, None], keys, values, exists, enable_gqa=True).flatten(1)


def window_attention_kernel(
    q: torch.Tensor, kv: torch.Tensor, ring: torch.Tensor, frames: torch.Tensor
) -> torch.Tensor:
    (rows, heads, head_dim), length = q.shape, ring.shape[1]
    y = q.new_empty(rows, heads * head_dim)
    _window_attention[rows, heads](
        *(q, q.stride(0), kv, kv.stride(0), ring, ring.stride(0), frames, y),
        HEADS=heads,
        KV_HEADS=kv.shape[1] // (2 * head_dim),
        DIM=head_dim,
        LENGTH=length,
        BLOCK=triton.next_power_of_2(length + 1),
    )
    return y


@triton.jit
def _window_attention(
    q_ptr, q_stride, kv_ptr, kv_stride, ring_ptr, ring_stride, frames_ptr, y_ptr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, LENGTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    lag, lane = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM)[None, :]
    slot, position, before, ring_start = locate(frames_ptr, row, 1, LENGTH)
    current, ring = kv_ptr + row * kv_stride, ring_ptr + slot * ring_stride
    past = past_row(current, kv_stride, ring, 2 * KV_HEADS * DIM, LENGTH, before, ring_start, lag)
    keys_ptr, exists = past + head // (HEADS // KV_HEADS) * DIM + lane, (lag <= LENGTH) & (lag <= position)
    keys = tl.load(keys_ptr, exists, 0.0).to(tl.float32)
    values = tl.load(keys_ptr + KV_HEADS * DIM, exists, 0.0).to(tl.float32)
    q = tl.load(q_ptr + row * q_stride + head * DIM + lane).to(tl.float32)
    scores = tl.where(exists, tl.sum(q * keys, 1)[:, None] * DIM**-0.5, -float("inf"))
    weights = tl.exp(scores - tl.max(scores))
    tl.store(y_ptr + (row * HEADS + head) * DIM + lane, tl.sum(weights * values, 0)[None, :] / tl.sum(weights))
