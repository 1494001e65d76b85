"""The convolutional half of Code2Wav: latent frames to a waveform."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from omni_serve.layers.streaming import (
    ConvNeXtBlock,
    Packed,
    StateLayout,
    StreamingConv,
    load_conv,
    load_snake,
    load_upsampler,
    then_snake,
)
from omni_serve.layers.weights import Weights

_TAPS = 7
_DILATIONS = (1, 3, 9)


class _UpsamplingBlock:
    """Each Snake is computed by the convolution before it, so a block ends with the next one's first."""

    def __init__(self, weights: Weights, inputs: int, stride: int, then: torch.Tensor, layout: StateLayout) -> None:
        self._width = width = inputs // 2
        units = [weights / (2 + index) for index in range(len(_DILATIONS))]
        snakes = [*(load_snake(unit / "act1", width) for unit in units), then]
        upsampler = load_upsampler(weights / 1, inputs, width, stride, taps=2)
        self._upsample = StreamingConv(then_snake(upsampler, snakes[0], keep_plain=True), layout)
        self._units = []
        for unit, dilation, snake in zip(units, _DILATIONS, snakes[1:], strict=True):
            wide = load_conv(unit / "conv1", width, width, _TAPS, dilation)
            wide = then_snake(wide, load_snake(unit / "act2", width))
            mix = then_snake(load_conv(unit / "conv2", width, width, 1), snake, keep_plain=snake is not then)
            self._units.append((StreamingConv(wide, layout), StreamingConv(mix, layout)))

    def __call__(self, x: torch.Tensor, batch: Packed) -> torch.Tensor:
        plain, x = (y.view(-1, self._width) for y in self._upsample(x, batch))
        for wide, mix in self._units:
            plain, x = mix(wide(x, batch)[1], batch, residual=plain)
        return x


class Vocoder:
    def __init__(
        self,
        weights: Weights,
        latent: int,
        channels: int,
        latent_strides: Sequence[int],
        strides: Sequence[int],
        layout: StateLayout,
    ) -> None:
        self._latent_stages = [
            (
                StreamingConv(load_upsampler(weights / "upsample" / index / 0, latent, latent, stride, taps=1), layout),
                ConvNeXtBlock(weights / "upsample" / index / 1, latent, layout),
            )
            for index, stride in enumerate(latent_strides)
        ]
        decoder, count = weights / "decoder", len(strides)
        blocks = [decoder / (1 + index) / "block" for index in range(count)]
        snakes = [load_snake(block / 0, channels >> index) for index, block in enumerate(blocks)]
        snakes.append(load_snake(decoder / (1 + count), channels >> count))
        self._first = StreamingConv(then_snake(load_conv(decoder / 0, latent, channels, _TAPS), snakes[0]), layout)
        self._blocks = [
            _UpsamplingBlock(block, channels >> index, strides[index], snakes[index + 1], layout)
            for index, block in enumerate(blocks)
        ]
        last = load_conv(decoder / (2 + count), channels >> count, 1, _TAPS)
        self._last = StreamingConv(replace(last, dtype=torch.float32), layout)

    def __call__(self, x: torch.Tensor, batch: Packed) -> torch.Tensor:
        """[frames, latent] to [frames, samples] in float32, not yet limited to [-1, 1]."""
        for upsample, convnext in self._latent_stages:
            x = convnext(upsample(x, batch)[0].view(-1, x.shape[1]), batch)
        _, x = self._first(x, batch)
        for block in self._blocks:
            x = block(x, batch)
        return self._last(x, batch)[0].view(len(batch.frames), -1)
