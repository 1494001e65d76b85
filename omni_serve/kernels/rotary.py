"""Rotary position embedding on fused QKV rows, after an optional RMS norm on each head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated, await_inputs, overlap


@dataclass(frozen=True, slots=True)
class Rotary:
    heads: int
    kv_heads: int
    frequencies: torch.Tensor  # [head_dim / 2], float32; a head's first half pairs with its second
    norm_scales: torch.Tensor | None  # [heads + kv_heads, head_dim]
    norm_eps: float
    axes: torch.Tensor | None = None
    """For M-RoPE, which has only the twin: the column of `positions` that each frequency reads."""

    @property
    def head_dim(self) -> int:
        return 2 * len(self.frequencies)

    def __call__(self, qkv: torch.Tensor, positions: torch.Tensor) -> None:
        """Turn the queries and keys of `qkv`, [rows, (heads + 2 kv_heads) * head_dim], in place."""
        (rotary_kernel if accelerated(qkv) and self.axes is None else rotary_twin)(self, qkv, positions)

    def split(self, qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return qkv.split([heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)], -1)


def rotary_twin(rotary: Rotary, qkv: torch.Tensor, positions: torch.Tensor) -> None:
    turned = qkv.unflatten(1, (-1, rotary.head_dim))[:, : rotary.heads + rotary.kv_heads]
    x = turned.float()
    if rotary.norm_scales is not None:
        x = F.rms_norm(x, x.shape[2:], eps=rotary.norm_eps) * rotary.norm_scales
    angles = (positions[:, None] if rotary.axes is None else positions[:, rotary.axes])[:, None] * rotary.frequencies
    cos, sin, (low, high) = angles.cos(), angles.sin(), x.chunk(2, -1)
    turned.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))


def rotary_kernel(rotary: Rotary, qkv: torch.Tensor, positions: torch.Tensor) -> None:
    heads = rotary.heads + rotary.kv_heads
    _rotary[(len(qkv),)](
        *(qkv, qkv.stride(0), positions, positions.stride(0), rotary.frequencies, rotary.norm_scales, rotary.norm_eps),
        HEADS=heads,
        BLOCK=triton.next_power_of_2(heads),
        DIM=rotary.head_dim,
        num_warps=8,
        **overlap(qkv),
    )


@triton.jit
def load_turned(row_ptr, head, valid, position, frequencies_ptr, scales_ptr, eps, DIM: tl.constexpr):
    """The heads `head`, [n, 1], of one QKV row, normalised and turned: [n, DIM] in float32."""
    lane = tl.arange(0, DIM)[None, :]
    partner = (lane + DIM // 2) % DIM
    x = tl.load(row_ptr + head * DIM + lane, valid, 0.0).to(tl.float32)
    other = tl.load(row_ptr + head * DIM + partner, valid, 0.0).to(tl.float32)
    if scales_ptr is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x *= inverse * tl.load(scales_ptr + head * DIM + lane, valid, 0.0).to(tl.float32)
        other *= inverse * tl.load(scales_ptr + head * DIM + partner, valid, 0.0).to(tl.float32)
    angle = position * tl.load(frequencies_ptr + lane % (DIM // 2))
    return x * tl.cos(angle) + tl.where(lane < DIM // 2, -other, other) * tl.sin(angle)


@triton.jit
def _rotary(
    qkv_ptr, stride, positions_ptr, positions_stride, frequencies_ptr, scales_ptr, eps,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row_ptr = qkv_ptr + tl.program_id(0) * stride
    position = tl.load(positions_ptr + tl.program_id(0) * positions_stride).to(tl.float32)
    head = tl.arange(0, BLOCK)[:, None]
    turned = load_turned(row_ptr, head, head < HEADS, position, frequencies_ptr, scales_ptr, eps, DIM)
    tl.debug_barrier()  # Another thread may not have read this lane as its partner yet.
    tl.store(row_ptr + head * DIM + tl.arange(0, DIM)[None, :], turned, head < HEADS)
