"""A channels-last causal convolution over packed streams, with bias, residual and Snake fused in."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice

from omni_serve.kernels.history import locate, look_back, past_row
from omni_serve.kernels.support import Tile, accelerated


@dataclass(frozen=True, slots=True)
class Conv:
    weight: torch.Tensor  # [out, taps, in], oldest tap first
    bias: torch.Tensor  # [out], float32
    dilation: int = 1
    snake: torch.Tensor | None = None
    """[2, out], float32: a and b of the activation that follows, y + b * sin(a * y) ** 2."""
    keep_plain: bool = True
    """Whether the result is wanted before the activation too."""
    dtype: torch.dtype | None = None
    """Of the result, where it is not the input's."""

    @property
    def reach(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation


Results = tuple[torch.Tensor, torch.Tensor]
"""Before and after the activation. Where only one is computed, both are that one."""


def causal_conv(
    conv: Conv, x: torch.Tensor, ring: torch.Tensor | None, frames: torch.Tensor, residual: torch.Tensor | None = None
) -> Results:
    """[rows, in] to [rows, out]. `ring` holds `conv.reach` rows a stream, or is None for one tap."""
    fits = accelerated(x) and x.shape[1] % 32 == 0
    return (causal_conv_kernel if fits else causal_conv_twin)(conv, x, ring, frames, residual)


def causal_conv_twin(
    conv: Conv, x: torch.Tensor, ring: torch.Tensor | None, frames: torch.Tensor, residual: torch.Tensor | None
) -> Results:
    window = x if ring is None else look_back(x, ring, frames, conv.weight.shape[1], conv.dilation).flatten(1)
    y = F.linear(window, conv.weight.flatten(1)) + conv.bias
    if residual is not None:
        y += residual
    dtype = conv.dtype or x.dtype
    activated = (y if conv.snake is None else y + conv.snake[1] * (conv.snake[0] * y).sin() ** 2).to(dtype)
    return y.to(dtype) if conv.keep_plain else activated, activated


def choose_tile(rows: int, outputs: int, inputs: int) -> Tile:
    """The largest tile of which there are enough to occupy the GPU. `benchmarks/tiles.py` times the choices."""

    def tiles(height: int, width: int) -> int:
        return triton.cdiv(rows, height) * triton.cdiv(outputs, width)

    depth, stages = (64, 3) if inputs % 64 == 0 else (32, 4)
    if outputs <= 16:
        return Tile(128, 16, depth, 4, stages)
    if tiles(128, 128) >= 160 and outputs not in (192, 288):  # Those would leave a tile mostly empty.
        return Tile(128, 128, depth, 4, stages)
    height, width = next((size for size in [(128, 64), (64, 64)] if tiles(*size) >= 90), (16 if rows <= 16 else 64, 32))
    if inputs % 128 == 0 and tiles(height, width) <= 192:  # With a multiprocessor each, they can look further ahead.
        depth, stages = 128, 4
    return Tile(height, width, depth, 4, stages)


def causal_conv_kernel(
    conv: Conv, x: torch.Tensor, ring: torch.Tensor | None, frames: torch.Tensor, residual: torch.Tensor | None
) -> Results:
    rows, (outputs, taps, inputs) = len(x), conv.weight.shape
    activated = x.new_empty(rows, outputs, dtype=conv.dtype)
    both = conv.keep_plain and conv.snake is not None
    plain = torch.empty_like(activated) if both else activated
    tile = choose_tile(rows, outputs, inputs).fitted(x.device)
    _causal_conv[(triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.columns),)](
        *(x, ring, 0 if ring is None else ring.stride(0), frames, conv.weight, conv.bias, conv.snake, residual),
        *(plain if both else None, activated, rows, rows // len(frames), inputs, outputs, taps, conv.dilation),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        FAST_SINE=accelerated(x),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return plain, activated


@triton.jit(do_not_specialize=["rows", "rate", "taps", "dilation"])
def _causal_conv(
    x_ptr, ring_ptr, ring_stride, frames_ptr, weight_ptr, bias_ptr, snake_ptr, residual_ptr,
    plain_ptr, activated_ptr, rows, rate, inputs, outputs, taps, dilation,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, FAST_SINE: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(outputs, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source = tl.minimum(row, rows - 1)  # Rows past the end compute a copy that is not stored.
    current, reach, depth = x_ptr + source * inputs, (taps - 1) * dilation, tl.arange(0, DEPTH)
    if ring_ptr is not None:
        slot, position, before, ring_start = locate(frames_ptr, source, rate, reach)
        ring = ring_ptr + slot * ring_stride
    weights = weight_ptr + column * taps * inputs + depth[:, None]
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    lag, channel = reach, 0
    for start in range(0, taps * inputs, DEPTH):  # One loop over taps and channels, so that it pipelines.
        lanes = (tl.multiple_of(channel, DEPTH) + depth)[None, :]
        if ring_ptr is not None:
            past = past_row(current, inputs, ring, inputs, reach, before, ring_start, lag)
            x = tl.load(past[:, None] + lanes, (lag <= position)[:, None], 0.0)
        else:
            x = tl.load(current[:, None] + lanes)
        y = tl.dot(x, tl.load(weights + start, column < outputs, 0.0), y)
        next_tap = channel + DEPTH == inputs
        lag, channel = tl.where(next_tap, lag - dilation, lag), tl.where(next_tap, 0, channel + DEPTH)
    place, inside = row[:, None] * outputs + column, (row[:, None] < rows) & (column < outputs)
    y += tl.load(bias_ptr + column, column < outputs)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + place, inside).to(tl.float32)
    if plain_ptr is not None:
        tl.store(plain_ptr + place, y, inside)
    if snake_ptr is not None:
        angle = y * tl.load(snake_ptr + column, column < outputs)
        sine = libdevice.fast_sinf(angle) if FAST_SINE else tl.sin(angle)
        y += tl.load(snake_ptr + outputs + column, column < outputs) * sine * sine
    tl.store(activated_ptr + place, y, inside)
