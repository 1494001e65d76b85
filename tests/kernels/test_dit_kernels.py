import pytest
import torch
import torch.nn.functional as F

from omni_serve.kernels.adaptive_norm import adaptive_norm_kernel, adaptive_norm_ref
from omni_serve.kernels.first_head_rotary import rotate_first_head_kernel, rotate_first_head_ref
from omni_serve.kernels.grouped_conv import grouped_conv_mish_kernel, grouped_conv_mish_ref
from omni_serve.kernels.prefix import TILE_ROWS, Prefixes
from omni_serve.kernels.span_attention import span_attention_kernel, span_attention_ref
from omni_serve.layers.dit import Dense


def spans_of(lengths, block, back, device):
    """Each row sees its own block, and `back` blocks before it."""
    spans = [
        (max(0, row // block - back) * block - row, min((row // block + 1) * block, length) - row)
        for length in lengths
        for row in range(length)
    ]
    return torch.tensor(spans, dtype=torch.int32, device=device)


@pytest.mark.parametrize(("head_dim", "block", "back"), [(64, 50, 9), (8, 24, 1)])
def test_span_attention(backend, head_dim, block, back):
    spans = spans_of([150, 3, 20], block, back, backend.device)
    qkv = backend.noise(len(spans), 3, 2, head_dim)
    qkv[:, 2] = backend.cast(qkv[:, 2] + 4)  # So that the tolerance is relative to the values, not to their mean.
    backend.assert_close(span_attention_kernel(backend.cast(qkv), spans), span_attention_ref(qkv, spans))


def test_a_sequence_that_is_not_finite_spoils_no_other_tile(backend):
    spans = spans_of([TILE_ROWS] * 3, 50, 9, backend.device)
    qkv = backend.cast(backend.noise(len(spans), 3, 1, 64))
    qkv[TILE_ROWS : 2 * TILE_ROWS] = torch.nan
    assert span_attention_kernel(qkv, spans).view(3, -1).isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("width", "left"), [(64, 30), (48, 15), (2, 15)])
def test_grouped_conv_mish(backend, width, left):
    spans = spans_of([70, 9], 100, 0, backend.device)
    x, bias = backend.noise(len(spans), 2 * width), backend.noise(2 * width)
    weight = backend.noise(2, 31, width, width, scale=0.1)
    y = grouped_conv_mish_kernel(backend.cast(x), backend.cast(weight), backend.cast(bias), spans, left)
    backend.assert_close(y, grouped_conv_mish_ref(x, weight, bias, spans, left))


@pytest.mark.parametrize("kind", ["attention", "convolution"])
def test_a_sequence_gives_the_same_after_its_saved_prefix(backend, kind):
    weight, bias = backend.cast(backend.noise(2, 31, 64, 64, scale=0.1)), backend.cast(backend.noise(128))
    x = backend.cast(backend.noise(4 * TILE_ROWS, 3, 1, 64))
    cache = backend.cast(backend.noise(200, 128))

    def run(x, spans, tiles):
        prefixes = Prefixes(cache, torch.tensor(tiles, dtype=torch.int32, device=backend.device))
        if kind == "attention":
            return span_attention_kernel(x, spans, prefixes)
        return grouped_conv_mish_kernel(x[:, 1:].flatten(1).contiguous(), weight, bias, spans, 30, prefixes)

    spans = spans_of([len(x)], 50, 9, backend.device)
    whole = run(x, spans, [(0, 0, 7), (0, 0, 71), (0, 0, -1), (0, 0, -1)])
    assert torch.equal(cache[7:135], x[:128, 1:].flatten(1))
    spans[:, 0] += 128
    backend.assert_close(run(x[128:], spans[128:], [(7, 128, -1)] * 2), whole[128:].float())


@pytest.mark.parametrize(("dim", "index", "has_update"), [(768, 0, False), (768, 3, True), (2240, 3, False)])
def test_adaptive_norm(backend, dim, index, has_update):
    x, modulation = backend.noise(2, 3, dim), backend.noise(2, 8, dim)
    update = backend.noise(2, 3, dim) if has_update else None
    residual = backend.cast(x)
    y = adaptive_norm_kernel(residual, backend.cast(update), backend.cast(modulation), index, 1e-6)
    backend.assert_close(y, adaptive_norm_ref(x, update, modulation, index, 1e-6))
    backend.assert_close(residual, x)


def test_rotate_first_head(backend):
    qkv, rotations = backend.noise(19, 3, 2, 64), backend.noise(19, 32, 2)
    rotated = backend.cast(qkv)
    rotate_first_head_kernel(rotated, rotations)
    rotate_first_head_ref(qkv, rotations)
    backend.assert_close(rotated, qkv)


def test_a_dense_layer_with_gelu(backend):
    x = backend.noise(2, 64, 256)
    tensors = {"weight": backend.noise(512, 256, scale=0.1), "bias": backend.noise(512)}

    class Module:
        def take(self, name, *shape):
            return backend.cast(tensors[name])

    y = Dense(Module(), outputs=512, inputs=256).with_gelu(backend.cast(x))
    backend.assert_close(y, F.gelu(F.linear(x, **tensors), approximate="tanh"))
