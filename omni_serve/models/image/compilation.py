"""Compilation at the start, and never while requests wait."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.fx.experimental._config

_MAX_COMPILED_VARIANTS = 64
"""Of one class of module. PyTorch would stop compiling at 8, which the layers in FP8 can exceed."""


@contextmanager
def compiling() -> Iterator[None]:
    """For running the examples. After it, a call that fits none of their graphs runs uncompiled."""
    torch.compiler.set_stance("default")
    # Without duck shapes, sizes that happen to be equal in an example are not assumed to be equal for ever.
    duck_shapes_off = torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    # A float, such as a norm's epsilon, would otherwise become an input, for which the block is traced a second time.
    options = {"specialize_float": True, "suppress_errors": True, "recompile_limit": _MAX_COMPILED_VARIANTS}
    with torch.no_grad(), duck_shapes_off, torch._dynamo.config.patch(options):
        yield
    torch.compiler.set_stance("eager_on_recompile")
