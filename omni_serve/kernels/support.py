"""Which tensors the kernels take, and the Hopper features that they use when they can."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def accelerated(tensor: torch.Tensor) -> bool:
    """The kernels are written for bfloat16 on Ampere and later. Everything else runs their twins."""
    return tensor.dtype == torch.bfloat16 and capability(tensor.device) >= (8, 0)


def overlap(tensor: torch.Tensor) -> dict[str, bool]:
    """Launch arguments that let a kernel start while the one before it finishes.

    A frame is hundreds of kernels of a few microseconds, so the pauses between them count. A kernel
    launched this way must call `await_inputs` before it touches anything but constant weights.
    """
    enabled = capability(tensor.device) >= (9, 0)
    return {"OVERLAP": enabled, "launch_pdl": enabled}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
