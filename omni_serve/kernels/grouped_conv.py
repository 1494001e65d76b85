"""A grouped convolution over time and then Mish, for sequences that lie end to end. cuDNN runs each group apart."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.mish import mish
from omni_serve.kernels.prefix import TILE_ROWS, Prefixes


def grouped_conv_mish(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    spans: torch.Tensor,
    left: int,
    prefixes: Prefixes | None = None,
) -> torch.Tensor:
    """`x` is [rows, channels], and `weight` is [groups, taps, inputs, outputs]. Every tensor is contiguous.

    A row's first tap is `left` rows before it. It takes the rows outside its span as zeros: see `span_attention`.
    """
    return (grouped_conv_mish_kernel if x.is_cuda else grouped_conv_mish_ref)(x, weight, bias, spans, left, prefixes)


def grouped_conv_mish_ref(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    spans: torch.Tensor,
    left: int,
    prefixes: Prefixes | None = None,
) -> torch.Tensor:
    groups, taps, width, _ = weight.shape
    padded = F.pad(x.float(), (0, 0, left, taps - 1 - left))
    y = padded.new_zeros(groups, len(x), width)
    for tap in range(taps):
        is_inside = (spans[:, :1] <= tap - left) & (tap - left < spans[:, 1:])
        inputs = torch.where(is_inside, padded[tap : tap + len(x)], 0)
        if prefixes is not None:
            origin, length, _ = prefixes.tiles.repeat_interleave(TILE_ROWS, 0).unbind(1)
            back = spans[:, 0] - (tap - left)
            is_cached = (back > 0) & (back <= length)
            inputs[is_cached] = prefixes.cache[(origin + length - back)[is_cached]].float()
        y.baddbmm_(inputs.unflatten(1, (groups, width)).transpose(0, 1), weight[:, tap].float())
    if prefixes is not None:
        prefixes.save(x)
    return F.mish(y.transpose(0, 1).flatten(1) + bias).to(x.dtype)


def grouped_conv_mish_kernel(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    spans: torch.Tensor,
    left: int,
    prefixes: Prefixes | None = None,
) -> torch.Tensor:
    groups, taps, width, _ = weight.shape
    y = torch.empty_like(x)
    _grouped_conv_mish[triton.cdiv(len(x), TILE_ROWS), groups](
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        spans_ptr=spans,
        cache_ptr=prefixes and prefixes.cache,
        tiles_ptr=prefixes and prefixes.tiles,
        y_ptr=y,
        rows=len(x),
        GROUPS=groups,
        WIDTH=width,
        TAPS=taps,
        LEFT=left,
        BLOCK_M=TILE_ROWS,
        BLOCK_W=max(16, triton.next_power_of_2(width)),
        num_warps=4,
        num_stages=1 if x.dtype == torch.float32 else 3,
    )
    return y


@triton.jit(do_not_specialize=["rows"])
def _grouped_conv_mish(
    x_ptr, weight_ptr, bias_ptr, spans_ptr, cache_ptr, tiles_ptr, y_ptr, rows,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, LEFT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    group = tl.program_id(1)
    lane = tl.arange(0, BLOCK_W)[None, :]
    input_lane = tl.arange(0, BLOCK_W)[:, None]
    start = tl.load(spans_ptr + 2 * row, row < rows, 0)
    stop = tl.load(spans_ptr + 2 * row + 1, row < rows, 0)
    CHANNELS: tl.constexpr = GROUPS * WIDTH
    TAP: tl.constexpr = WIDTH * WIDTH
    is_weight = (input_lane < WIDTH) & (lane < WIDTH)
    column = group * WIDTH + lane
    offsets = row * CHANNELS + column
    weight_ptr += (group * TAPS * WIDTH + input_lane) * WIDTH + lane
    y = tl.zeros((BLOCK_M, BLOCK_W), tl.float32)
    if cache_ptr is not None:
        length = tl.load(tiles_ptr + 3 * tl.program_id(0) + 1)
        prefix_stop = tl.load(tiles_ptr + 3 * tl.program_id(0)) + length
        destination = tl.load(tiles_ptr + 3 * tl.program_id(0) + 2)
        if destination >= 0:
            saved_ptr = cache_ptr + (destination + tl.arange(0, BLOCK_M)[:, None]) * CHANNELS + column
            tl.store(saved_ptr, tl.load(x_ptr + offsets, lane < WIDTH), lane < WIDTH)
        # Only a sequence's first rows reach back into its prefix. A loop of its own keeps both loops' loads wide.
        for cached_tap in range(tl.where(length > 0, LEFT + tl.max(start), 0)):
            back = start - (cached_tap - LEFT)
            is_cached = (back > 0) & (back <= length) & (lane < WIDTH)
            cached = tl.load(cache_ptr + (prefix_stop - back) * CHANNELS + column, is_cached, 0.0)
            y = tl.dot(cached, tl.load(weight_ptr + cached_tap * TAP, is_weight, 0.0), y, input_precision="ieee")
    for tap in range(TAPS):
        shift = tap - LEFT
        x = tl.load(x_ptr + offsets + shift * CHANNELS, (start <= shift) & (shift < stop) & (lane < WIDTH), 0.0)
        y = tl.dot(x, tl.load(weight_ptr + tap * TAP, is_weight, 0.0), y, input_precision="ieee")
    y += tl.load(bias_ptr + group * WIDTH + lane, lane < WIDTH, 0.0).to(tl.float32)
    y = mish(y)
    tl.store(y_ptr + offsets, y, (row < rows) & (lane < WIDTH))
