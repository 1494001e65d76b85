"""Attention over one tile of keys at a time, as in FlashAttention, for use inside kernels."""

import triton
import triton.language as tl


@triton.jit
def add_keys(y, total, running_max, scores, values, BASE_2: tl.constexpr):
    """Returns the first three arguments, with these keys added. After the last keys, the result is `y / total`."""
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    rescale = _exp(running_max - new_max, BASE_2)
    weights = _exp(scores - new_max[:, None], BASE_2)
    y = tl.dot(weights.to(values.dtype), values, y * rescale[:, None], input_precision="ieee")
    return y, total * rescale + tl.sum(weights, 1), new_max


@triton.jit
def _exp(x, BASE_2: tl.constexpr):
    return tl.exp2(x) if BASE_2 else tl.exp(x)
