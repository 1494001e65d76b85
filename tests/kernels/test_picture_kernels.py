import pytest
import torch

from omni_serve.kernels.conv_glu import conv_glu_kernel, conv_glu_ref
from omni_serve.kernels.gated_add import gated_add_kernel, gated_add_ref
from omni_serve.kernels.linear_attention import linear_attention_kernel, linear_attention_ref
from omni_serve.kernels.rms_norm import rms_norm_kernel, rms_norm_ref


@pytest.mark.parametrize(("shape", "has_bias"), [((2, 3, 2240), False), ((1, 5, 9, 128), True)])
def test_rms_norm(backend, shape, has_bias):
    arguments = backend.noise(*shape), backend.noise(shape[-1]), backend.noise(shape[-1]) if has_bias else None
    backend.assert_close(rms_norm_kernel(*map(backend.cast, arguments), 0.1), rms_norm_ref(*arguments, 0.1))


def test_gated_add(backend):
    (x, branch), modulation = backend.noise(2, 2, 3, 2240), backend.noise(2, 6, 2240)
    result = gated_add_kernel(backend.cast(x), backend.cast(modulation)[:, 2:3], backend.cast(branch))
    backend.assert_close(result, gated_add_ref(x, modulation[:, 2:3], branch))


def test_linear_attention(backend):
    query, key, value = backend.noise(3, 2, 150, 3, 32)
    query[0, 0] = -1  # It weighs no key at all.
    result = linear_attention_kernel(*map(backend.cast, (query, key, value)))
    weights = torch.einsum("bqhd,bkhd->bhqk", query.relu(), key.relu())
    expected = torch.einsum("bhqk,bkhd->bqhd", (weights / weights.sum(-1, keepdim=True)).nan_to_num(), value)
    backend.assert_close(result, expected)
    backend.assert_close(linear_attention_ref(query, key, value), expected)


@pytest.mark.parametrize(("height", "width"), [(7, 11), (1, 3)])
def test_conv_glu(backend, height, width):
    arguments = backend.noise(2, height, width, 160), backend.noise(3, 3, 160, scale=0.3), backend.noise(160)
    backend.assert_close(conv_glu_kernel(*map(backend.cast, arguments)), conv_glu_ref(*arguments))
