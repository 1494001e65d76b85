"""RoPE as F5-TTS's DiT was trained with it: applied before the heads are split, so it reaches only the first head."""

import torch
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated

_BLOCK_ROWS = 16


def rotate_first_head(qkv: torch.Tensor, rotations: torch.Tensor) -> None:
    """In place on [rows, 3, heads, head_dim]. `rotations`, [rows, head_dim / 2, 2], has float32 cosines and sines."""
    (rotate_first_head_kernel if accelerated(qkv) else rotate_first_head_ref)(qkv, rotations)


def rotate_first_head_ref(qkv: torch.Tensor, rotations: torch.Tensor) -> None:
    pairs = qkv[:, :2, 0].unflatten(-1, (-1, 2))
    pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float()) * torch.view_as_complex(rotations)[:, None]))


def rotate_first_head_kernel(qkv: torch.Tensor, rotations: torch.Tensor) -> None:
    rows, _, heads, head_dim = qkv.shape
    _rotate_first_head[triton.cdiv(rows, _BLOCK_ROWS), 2](
        qkv_ptr=qkv,
        rotations_ptr=rotations,
        rows=rows,
        HEADS=heads,
        DIM=head_dim,
        BLOCK_M=_BLOCK_ROWS,
        BLOCK_D=triton.next_power_of_2(head_dim),
    )


@triton.jit(do_not_specialize=["rows"])
def _rotate_first_head(
    qkv_ptr, rotations_ptr, rows, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr
):
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    lane = tl.arange(0, BLOCK_D)[None, :]
    exists = (row < rows) & (lane < DIM)
    head_ptr = qkv_ptr + (3 * row + tl.program_id(1)) * (HEADS * DIM) + lane
    real, imaginary = tl.split(tl.load(head_ptr, exists).to(tl.float32).reshape(BLOCK_M, BLOCK_D // 2, 2))
    cos, sin = tl.split(tl.load(rotations_ptr + row * DIM + lane, exists).reshape(BLOCK_M, BLOCK_D // 2, 2))
    rotated = tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos)
    tl.store(head_ptr, rotated.reshape(BLOCK_M, BLOCK_D), exists)
