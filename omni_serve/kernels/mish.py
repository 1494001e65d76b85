"""The Mish activation, for use inside kernels."""

import triton
import triton.language as tl


@triton.jit
def mish(x):
    """tanh(softplus(x)) is n / (n + 2), where n = e^x (e^x + 2). In float32 that is 1 long before e^x overflows."""
    exp = tl.exp(tl.minimum(x, 20.0))
    n = exp * (exp + 2)
    return x * (n / (n + 2))
