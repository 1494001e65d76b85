"""BigVGAN: from a mel spectrogram to a waveform. Activations are [batch, time, channels]."""

import math

import torch

from omni_serve.kernels.centred_snake import FILTER_TAPS, CentredSnake, centred_snake
from omni_serve.layers.channels_last import conv1d, conv_transpose1d
from omni_serve.layers.streaming import load_snake
from omni_serve.layers.weights import Weights
from omni_serve.models.qwen2_5_omni.config import BigVganConfig

_MIN_DB = -115
_REFERENCE_DB = 20


def _half_band_filter() -> torch.Tensor:
    """A sinc under a Kaiser window, whose beta follows from the taps and a transition band of 0.3 to each side."""
    attenuation = 2.285 * (FILTER_TAPS // 2 - 1) * math.pi * 4 * 0.3 + 7.95
    window = torch.kaiser_window(FILTER_TAPS, periodic=False, beta=0.1102 * (attenuation - 8.7))
    taps = window * torch.sinc((torch.arange(FILTER_TAPS) - (FILTER_TAPS - 1) / 2) / 2)
    return taps / taps.sum()


def _load_activation(weights: Weights, input_bias: torch.Tensor) -> CentredSnake:
    return CentredSnake(
        _half_band_filter().to(weights.device), load_snake(weights / "act", len(input_bias)), input_bias
    )


def _take_kernel(weights: Weights, *shape: int) -> torch.Tensor:
    """A convolution's weight, with its taps in the middle."""
    return weights.take("weight", *shape).mT.contiguous()


class _AmpBlock:
    """Its convolutions leave their biases to the activations that read them. So its result lacks `bias`."""

    def __init__(self, weights: Weights, channels: int, kernel_size: int, dilations: tuple[int, ...]) -> None:
        self.bias = torch.zeros(channels, device=weights.device)
        self._units = []
        for index, dilation in enumerate(dilations):
            first, second = weights / "convs1" / index, weights / "convs2" / index
            act1 = _load_activation(weights / "activations" / (2 * index), self.bias)
            act2 = _load_activation(weights / "activations" / (2 * index + 1), first.take_float32("bias", channels))
            conv1, conv2 = (_take_kernel(conv, channels, channels, kernel_size) for conv in (first, second))
            self._units.append((act1, conv1, dilation, act2, conv2))
            self.bias = self.bias + second.take_float32("bias", channels)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        for act1, conv1, dilation, act2, conv2 in self._units:
            hidden = conv1d(centred_snake(act1, x), conv1, dilation=dilation)
            x = conv1d(centred_snake(act2, hidden), conv2).add_(x)
        return x


class _Level:
    """Upsamples to half the channels, and averages several blocks."""

    def __init__(self, weights: Weights, config: BigVganConfig, index: int) -> None:
        channels = config.upsample_initial_channel >> (index + 1)
        self._rate = config.upsample_rates[index]
        ups = weights / f"ups.{index}.0"
        self._weight = _take_kernel(ups, 2 * channels, channels, config.upsample_kernel_sizes[index])
        self._bias = ups.take("bias", channels)
        sizes = list(zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True))
        self._blocks = [
            _AmpBlock(weights / "resblocks" / number, channels, size, dilations)
            for number, (size, dilations) in enumerate(sizes, index * len(sizes))
        ]
        self._blocks_bias = weights.cast(torch.stack([block.bias for block in self._blocks]).mean(0))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = conv_transpose1d(x, self._weight, self._bias, self._rate)
        mean = self._blocks_bias
        for block in self._blocks:
            mean = mean.add(block(x), alpha=1 / len(self._blocks))
        return mean


class BigVgan:
    def __init__(self, weights: Weights, config: BigVganConfig) -> None:
        channels = config.upsample_initial_channel
        self._conv_pre = _take_kernel(weights / "conv_pre", channels, config.mel_dim, 7)
        self._bias_pre = weights.take("conv_pre.bias", channels)
        self._levels = [_Level(weights, config, index) for index in range(len(config.upsample_rates))]
        channels >>= len(self._levels)
        no_bias = torch.zeros(channels, device=weights.device)
        self._activation_post = _load_activation(weights / "activation_post", no_bias)
        self._conv_post = _take_kernel(weights / "conv_post", 1, channels, 7)

    def __call__(self, mel: torch.Tensor) -> torch.Tensor:
        """[batch, frames, mel bins] of natural logarithms, to [batch, samples] in float32, not yet clamped."""
        decibels = mel * (20 / math.log(10)) - _REFERENCE_DB
        x = (1 - 2 * decibels / _MIN_DB).clamp(-1, 1)
        x = conv1d(x.to(self._conv_pre.dtype), self._conv_pre).add_(self._bias_pre)
        for level in self._levels:
            x = level(x)
        return conv1d(centred_snake(self._activation_post, x), self._conv_post)[:, :, 0].float()
