"""A depthwise 3x3 convolution over pictures, whose second half of channels then gates the first through SiLU."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated

_BLOCK_PIXELS = 64
_BLOCK_CHANNELS = 64


def conv_glu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """From [batch, height, width, 2 * channels] to half of the channels. `weight` is [3, 3, 2 * channels].

    All are contiguous. The picture is padded with zeros.
    """
    return (conv_glu_kernel if accelerated(x) else conv_glu_ref)(x, weight, bias)


def conv_glu_ref(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    filters = weight.permute(2, 0, 1)[:, None].contiguous()
    value, gate = F.conv2d(x.movedim(3, 1), filters, bias, padding=1, groups=len(bias)).movedim(1, 3).chunk(2, 3)
    return value * F.silu(gate)


def conv_glu_kernel(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    batch, height, width, _ = x.shape
    channels = len(bias) // 2
    y = x.new_empty(batch, height, width, channels)
    _conv_glu[triton.cdiv(channels, _BLOCK_CHANNELS), triton.cdiv(height * width, _BLOCK_PIXELS), batch](
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        y_ptr=y,
        height=height,
        width=width,
        CHANNELS=channels,
        BLOCK_PIXELS=_BLOCK_PIXELS,
        BLOCK_CHANNELS=_BLOCK_CHANNELS,
        num_warps=8,
    )
    return y


@triton.jit(do_not_specialize=["height", "width"])
def _conv_glu(
    x_ptr, weight_ptr, bias_ptr, y_ptr, height, width,
    CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    lane = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    pixel = tl.program_id(1) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    first_pixel = tl.program_id(2).to(tl.int64) * height * width
    is_channel = lane < CHANNELS
    centre = x_ptr + first_pixel * 2 * CHANNELS + (pixel * 2 * CHANNELS + lane)
    zeros = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    value = zeros + tl.load(bias_ptr + lane, is_channel).to(tl.float32)
    gate = zeros + tl.load(bias_ptr + CHANNELS + lane, is_channel).to(tl.float32)
    for i in range(3):  # Unrolled, its loads would all be hoisted, and take every register.
        for j in tl.static_range(3):
            row, column = pixel // width + i - 1, pixel % width + j - 1
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width) & is_channel
            neighbour = centre + ((i - 1) * width + j - 1) * (2 * CHANNELS)
            tap = weight_ptr + (3 * i + j) * 2 * CHANNELS + lane
            value += _product(neighbour, inside, tap, is_channel)
            gate += _product(neighbour + CHANNELS, inside, tap + CHANNELS, is_channel)
    y = y_ptr + first_pixel * CHANNELS + (pixel * CHANNELS + lane)
    tl.store(y, value * gate * tl.sigmoid(gate), (pixel < height * width) & is_channel)


@triton.jit
def _product(x_ptr, inside, weight_ptr, is_channel):
    return tl.load(x_ptr, inside, 0.0).to(tl.float32) * tl.load(weight_ptr, is_channel).to(tl.float32)
