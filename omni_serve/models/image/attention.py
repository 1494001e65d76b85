"""Chooses the kernel of `scaled_dot_product_attention` for a pass of a transformer."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from omni_serve.kernels.support import capability

_HOPPER = (9, 0)
_MIN_TOKENS = 2048
"""cuDNN plans anew for each length, which a shorter row would not earn back."""
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fastest_attention(device: torch.device, row_tokens: int) -> AbstractContextManager[Any]:
    """Only cuDNN's uses Hopper's own instructions, and vLLM turns it off in any process that imports it."""
    if capability(device) == _HOPPER and row_tokens >= _MIN_TOKENS:
        return sdpa_kernel(_BACKENDS, set_priority=True)
    return nullcontext()
