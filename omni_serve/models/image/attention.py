"""Chooses the kernel of `scaled_dot_product_attention`.

On Hopper, PyTorch prefers cuDNN's, and vLLM turns that off in any process that imports it. Only cuDNN's uses Hopper's
own instructions, but it plans anew for each length, while the other requests wait.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from omni_serve.kernels.support import capability

_HOPPER = (9, 0)
_MIN_TOKENS = 2048
"""A shorter row would not earn its plan back."""
BACKENDS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def without_cudnn_attention() -> AbstractContextManager[Any]:
    return sdpa_kernel(BACKENDS_WITHOUT_CUDNN)


def fastest_attention(device: torch.device, row_tokens: int) -> AbstractContextManager[Any]:
    """For a pass that is repeated at each step."""
    if capability(device) == _HOPPER and row_tokens >= _MIN_TOKENS:
        return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *BACKENDS_WITHOUT_CUDNN], set_priority=True)
    return without_cudnn_attention()
