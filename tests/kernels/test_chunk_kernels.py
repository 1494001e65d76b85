"""The kernels of Token2wav's DiT against their references."""

import pytest
import torch

from omni_serve.kernels.chunk_attention import CachePlaces, chunk_attention_kernel, chunk_attention_ref
from omni_serve.kernels.conv_windows import conv_windows_kernel, conv_windows_ref


@pytest.mark.parametrize("frames", [5, 70])
def test_attention_writes_the_chunk_and_reads_only_visible_rows(backend, frames):
    device = backend.device
    rows = 66 + 2 * torch.arange(frames, device=device) + torch.arange(2, device=device)[:, None]
    is_visible = torch.zeros(2, 210, dtype=torch.bool, device=device).scatter_(1, rows, True)
    is_visible[1, [0, 3, 209]] = True  # The other job's first tile has none.
    places = CachePlaces(torch.tensor([2, 0], device=device), rows, is_visible)
    qkv, norms = backend.noise(2, 2, frames, 3, 2, 64), backend.noise(4, 64, scale=0.25)
    caches = backend.noise(3, 2, 210, 2, 2, 2, 64)
    cast_caches = backend.cast(caches)
    actual = chunk_attention_kernel(backend.cast(qkv), backend.cast(norms), cast_caches[:, 1], places)
    backend.assert_close(actual, chunk_attention_ref(qkv, norms, caches[:, 1], places))
    backend.assert_close(cast_caches, caches)


@pytest.mark.parametrize("normed", [False, True])
def test_windows_begin_with_the_history_and_leave_the_next(backend, normed):
    lengths = torch.tensor([5, 1, 0], device=backend.device)
    tensors = backend.noise(3, 2, 5, 48), backend.noise(2, 48, scale=8), backend.noise(3, 2, 2, 2, 48)

    def run(function, x, norm, histories):
        return function(norm if normed else None, x, histories[:, 0], histories[:, 1], lengths), histories

    results = run(conv_windows_kernel, *map(backend.cast, tensors)), run(conv_windows_ref, *tensors)
    for actual, expected in zip(*results, strict=True):
        backend.assert_close(actual, expected)
