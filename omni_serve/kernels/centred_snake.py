"""BigVGAN's anti-aliased activation as it was published, which reads to both sides. `alias_free_snake` is causal.

It upsamples by two, applies Snake and downsamples again, each time through a low-pass filter of 12 taps. Beyond either
end of a clip, each filter sees its outermost input repeated.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

FILTER_TAPS = 12
_BLOCK = 128
_RUN = 4
"""How many rows in a row one thread computes. They share their sines. At least 3, so only the first run meets row 0."""


@dataclass(frozen=True, slots=True)
class CentredSnake:
    """Every tensor is in float32."""

    filter: torch.Tensor
    """[taps], which sum to 1."""
    snake: torch.Tensor
    """[2, channels]: a and b of y + b * sin(a * y) ** 2."""
    input_bias: torch.Tensor
    """[channels], added first, so that the convolution before this needs no kernel for its bias."""


def centred_snake(layer: CentredSnake, x: torch.Tensor) -> torch.Tensor:
    """[batch, time, channels], contiguous, to the same."""
    return (centred_snake_kernel if x.is_cuda else centred_snake_ref)(layer, x)


def centred_snake_ref(layer: CentredSnake, x: torch.Tensor) -> torch.Tensor:
    channels = x.shape[2]
    taps = layer.filter.expand(channels, 1, -1)
    y = F.pad((x + layer.input_bias).mT, (5, 5), "replicate")
    y = F.conv_transpose1d(y, 2 * taps, stride=2, padding=15, groups=channels)
    a, b = layer.snake[:, :, None]
    y = F.pad(torch.addcmul(y, (a * y).sin().square(), b), (5, 6), "replicate")
    return F.conv1d(y, taps, stride=2, groups=channels).mT.to(x.dtype).contiguous()


def centred_snake_kernel(layer: CentredSnake, x: torch.Tensor) -> torch.Tensor:
    batch, length, channels = x.shape
    y = torch.empty_like(x)
    _centred_snake[triton.cdiv(triton.cdiv(length, _RUN) * channels, _BLOCK), batch](
        x_ptr=x,
        filter_ptr=layer.filter,
        snake_ptr=layer.snake,
        bias_ptr=layer.input_bias,
        y_ptr=y,
        length=length,
        channels=channels,
        TAPS=FILTER_TAPS,
        RUN=_RUN,
        BLOCK=_BLOCK,
    )
    return y


@triton.jit(do_not_specialize=["length", "channels"])
def _centred_snake(
    x_ptr, filter_ptr, snake_ptr, bias_ptr, y_ptr, length, channels,
    TAPS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A thread keeps the upsampled rows of its run in registers, so none is ever written to memory."""
    BEFORE: tl.constexpr = TAPS // 2 - 1  # How many earlier rows a run needs, at either rate.
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    channel = index % channels
    first = index // channels * RUN
    column = tl.program_id(1).to(tl.int64) * length * channels + channel
    bias = tl.load(bias_ptr + channel)
    a = tl.load(snake_ptr + channel)
    b = tl.load(snake_ptr + channels + channel)
    taps = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(filter_ptr + tap),)
    inputs = ()
    for step in tl.static_range(RUN + 2 * BEFORE):
        row = tl.minimum(tl.maximum(first + step - BEFORE, 0), length - 1)
        inputs += (tl.load(x_ptr + column + row * channels).to(tl.float32) + bias,)

    activated = ()
    latest = tl.zeros((BLOCK,), tl.float32)
    for step in tl.static_range(2 * (RUN + BEFORE)):
        upsampled = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS // 2):
            upsampled += inputs[BEFORE + step // 2 - tap] * taps[2 * tap + step % 2]
        upsampled *= 2
        sine = tl.sin(a * upsampled)
        latest = tl.where(2 * first + step - BEFORE < 2 * length, upsampled + b * sine * sine, latest)
        activated += (latest,)

    for step in tl.static_range(RUN):
        y = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            if 2 * step + tap < BEFORE:
                y += tl.where(first == 0, activated[BEFORE], activated[2 * step + tap]) * taps[tap]
            else:
                y += activated[2 * step + tap] * taps[tap]
        tl.store(y_ptr + column + (first + step) * channels, y, first + step < length)
