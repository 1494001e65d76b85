from dataclasses import replace

import pytest
import torch

from omni_serve.kernels.linear import Linear, linear_kernel, linear_twin
from omni_serve.kernels.rotary import Rotary, rotary_kernel, rotary_twin
from omni_serve.kernels.short_attention import short_attention_kernel, short_attention_twin


@pytest.mark.parametrize("rows", [1, 2, 5, 11, 17, 100])
@pytest.mark.parametrize("use", ["plain", "norm", "gated", "residual", "biased_residual"])
def test_linear(place, rows, use):
    shapes = {"plain": (2048, 3072), "norm": (1024, 2048), "gated": (2048, 12288), "residual": (6144, 2048)}
    inputs, outputs = shapes.get(use, (3072, 1024))
    if place.device == "cpu":
        inputs, outputs = 1536, 1152 if rows == 5 else 32
    layer = Linear(
        place.noise(outputs, inputs, scale=inputs**-0.5),
        bias=place.noise(outputs) if "biased" in use else None,
        norm_eps=1e-6 if use in ("norm", "gated") else None,
        gated=use == "gated",
    )
    x, residual = place.noise(2 * rows, inputs, scale=3), place.noise(rows, outputs) if "residual" in use else None
    rounded = replace(layer, weight=place.cast(layer.weight), bias=place.cast(layer.bias))
    result = linear_kernel(rounded, place.cast(x)[1::2], place.cast(residual))
    place.assert_close(result, linear_twin(layer, x[1::2], residual))


def make_rotary(place, heads, kv_heads, dim, norms):
    frequencies = 1e6 ** -(torch.arange(0, dim, 2, device=place.device) / dim)
    rotary = Rotary(heads, kv_heads, frequencies, place.noise(heads + kv_heads, dim) if norms else None, 1e-6)
    return rotary, replace(rotary, norm_scales=place.cast(rotary.norm_scales))


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "norms"), [(16, 8, 128, True), (16, 16, 64, False)])
def test_rotary(place, heads, kv_heads, dim, norms):
    rotary, rounded = make_rotary(place, heads, kv_heads, dim, norms)
    qkv = place.noise(4, (heads + 2 * kv_heads) * dim)
    positions = torch.tensor([0, 1, 77, 8191], device=place.device)
    rotary_kernel(rounded, result := place.cast(qkv), positions)
    rotary_twin(rotary, qkv, positions)
    place.assert_close(result, qkv)


def test_short_attention_through_a_whole_frame(place):
    batch, heads, kv_heads, dim, length = (3, 16, 8, 128, 16) if place.device == "cuda" else (2, 4, 2, 16, 6)
    rotary, rounded = make_rotary(place, heads, kv_heads, dim, norms=True)
    twin_cache = torch.full((batch, 2, kv_heads, length, dim), torch.nan, device=place.device)
    cache = place.cast(twin_cache)
    for start, new in [(0, 2), *((start, 1) for start in range(2, length))]:
        qkv = place.noise(batch * new, (heads + 2 * kv_heads) * dim)
        result = short_attention_kernel(rounded, place.cast(qkv), cache, start)
        place.assert_close(result, short_attention_twin(rotary, qkv, twin_cache, start))
        place.assert_close(cache[:, :, :, : start + new], twin_cache[:, :, :, : start + new])
        twin_cache.copy_(cache)
