"""A diffusion transformer's gated residual. PyTorch's kernels that broadcast do not load whole vectors."""

import torch
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated


def gated_add(x: torch.Tensor, gate: torch.Tensor, branch: torch.Tensor) -> torch.Tensor:
    """`x + gate * branch`. `gate` is [batch, 1, width], and the others are [batch, tokens, width]."""
    return (gated_add_kernel if accelerated(x) else gated_add_ref)(x, gate, branch)


def gated_add_ref(x: torch.Tensor, gate: torch.Tensor, branch: torch.Tensor) -> torch.Tensor:
    return x + gate * branch


def gated_add_kernel(x: torch.Tensor, gate: torch.Tensor, branch: torch.Tensor) -> torch.Tensor:
    batch, tokens, width = x.shape
    x, branch = x.contiguous(), branch.contiguous()
    y = torch.empty_like(x)
    _gated_add[tokens, batch](
        x_ptr=x,
        gate_ptr=gate,
        branch_ptr=branch,
        y_ptr=y,
        GATE_STRIDE=gate.stride(0),
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
    )
    return y


@triton.jit
def _gated_add(x_ptr, gate_ptr, branch_ptr, y_ptr, GATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    batch = tl.program_id(1).to(tl.int64)
    lane = tl.arange(0, BLOCK)
    offsets = (batch * tl.num_programs(0) + tl.program_id(0)) * WIDTH + lane
    x = tl.load(x_ptr + offsets, lane < WIDTH).to(tl.float32)
    gate = tl.load(gate_ptr + batch * GATE_STRIDE + lane, lane < WIDTH).to(tl.float32)
    branch = tl.load(branch_ptr + offsets, lane < WIDTH).to(tl.float32)
    tl.store(y_ptr + offsets, x + gate * branch, lane < WIDTH)
