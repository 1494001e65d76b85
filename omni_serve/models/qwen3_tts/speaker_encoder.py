"""The speaker encoder, an ECAPA-TDNN: a waveform to the x-vector that stands for its voice."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank

from omni_serve.layers.weights import Weights
from omni_serve.models.qwen3_tts.config import SpeakerEncoderConfig

_RATE, _WINDOW, _HOP = 24_000, 1024, 256


class _Conv:
    """Keeps the length, by reflection."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, taps: int = 1, dilation: int = 1) -> None:
        self._weight, self._bias = weights.take("weight", outputs, inputs, taps), weights.take("bias", outputs)
        self._margin, self._dilation = (taps - 1) * dilation // 2, dilation

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = F.pad(x, (self._margin, self._margin), "reflect") if self._margin else x
        return F.conv1d(x, self._weight, self._bias, dilation=self._dilation)


class _Block:
    def __init__(self, weights: Weights, config: SpeakerEncoderConfig, index: int) -> None:
        inputs, width = config.enc_channels[index - 1 : index + 1]
        narrow, shape = width // config.enc_res2net_scale, (config.enc_kernel_sizes[index], config.enc_dilations[index])
        self._first = _Conv(weights / "tdnn1.conv", inputs, width)
        self._slices = [
            _Conv(weights / "res2net_block.blocks" / part / "conv", narrow, narrow, *shape)
            for part in range(config.enc_res2net_scale - 1)
        ]
        self._last = _Conv(weights / "tdnn2.conv", width, width)
        self._squeeze = _Conv(weights / "se_block.conv1", width, config.enc_se_channels)
        self._excite = _Conv(weights / "se_block.conv2", config.enc_se_channels, width)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self._first(x).relu().chunk(1 + len(self._slices)))
        for index, conv in enumerate(self._slices, 1):
            parts[index] = conv(parts[index] + parts[index - 1] if index > 1 else parts[index]).relu()
        y = self._last(torch.cat(parts)).relu()
        return x + y * self._excite(self._squeeze(y.mean(1, keepdim=True)).relu()).sigmoid()


class SpeakerEncoder:
    def __init__(self, weights: Weights, config: SpeakerEncoderConfig) -> None:
        channels, taps, dilations = config.enc_channels, config.enc_kernel_sizes, config.enc_dilations
        self._device, self._dtype = weights.device, weights.dtype
        self._bands = mel_filter_bank(_WINDOW // 2 + 1, config.mel_dim, 0, _RATE / 2, _RATE, "slaney", "slaney")
        self._first = _Conv(weights / "blocks.0.conv", config.mel_dim, channels[0], taps[0], dilations[0])
        self._blocks = [_Block(weights / "blocks" / index, config, index) for index in range(1, len(channels) - 1)]
        self._merge = _Conv(weights / "mfa.conv", channels[-1], channels[-1], taps[-1], dilations[-1])
        self._attend = _Conv(weights / "asp.tdnn.conv", 3 * channels[-1], config.enc_attention_channels)
        self._score = _Conv(weights / "asp.conv", config.enc_attention_channels, channels[-1])
        self._project = _Conv(weights / "fc", 2 * channels[-1], config.enc_dim)

    def __call__(self, wave: NDArray[np.float32]) -> torch.Tensor:
        x = self._first(self._log_mel(wave)).relu()  # [channels, time]
        x = self._merge(torch.cat([x := block(x) for block in self._blocks])).relu()
        overall = _statistics(x, torch.full_like(x[:1], 1 / x.shape[1]))
        context = torch.cat([x, overall.expand(-1, x.shape[1])])
        return self._project(_statistics(x, self._score(self._attend(context).relu().tanh()).softmax(1)))[:, 0]

    def _log_mel(self, wave: NDArray[np.float32]) -> torch.Tensor:
        # On the host, because a GPU would plan a new FFT for every length of clip.
        padded = np.pad(wave, (_WINDOW - _HOP) // 2, "reflect")
        windows = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::_HOP]
        magnitudes = np.sqrt(np.abs(np.fft.rfft(windows * np.hanning(_WINDOW + 1)[:-1])) ** 2 + 1e-9)
        bands, spectrum = (torch.from_numpy(x.T).float().to(self._device) for x in (self._bands, magnitudes))
        return (bands @ spectrum).clamp(min=1e-5).log().to(self._dtype)


def _statistics(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """[2 * channels, 1]: the weighted mean over time, then the deviation."""
    mean = (weights * x).sum(1, keepdim=True)
    return torch.cat([mean, (weights * (x - mean) ** 2).sum(1, keepdim=True).clamp(min=1e-12).sqrt()])
