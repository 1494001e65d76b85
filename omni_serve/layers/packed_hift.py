"""The non-causal HiFT vocoder, for clips of any lengths that lie end to end in one batch of mel frames.

A gap of `GAP_FRAMES` goes before each clip and after the last. Every convolution reads zeros there, as from its
own padding. It runs on the fused causal kernel, which becomes centred when its input is shifted by half its reach.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from omni_serve.errors import StartupError
from omni_serve.kernels.causal_conv import Conv, ConvOutputs, causal_conv
from omni_serve.kernels.centred_conv import conv_epilogue
from omni_serve.layers.channels_last import conv1d
from omni_serve.layers.hift import ShortStft, SourceFusion, load_normed_conv, to_spectrum
from omni_serve.layers.hift_config import HiftConfig, IstftConfig, PitchPredictorConfig
from omni_serve.layers.streaming import as_upsampler
from omni_serve.layers.weights import Weights

SAMPLE_RATE = 24_000
MEL_BINS = 80
FRAME_SAMPLES = 480
NOISE_FRAMES = 4096
"""The source's noise repeats after this many frames."""
GAP_FRAMES = 4
"""No single convolution reads further than this to either side."""
CONTEXT_FRAMES = 16
"""Given the source, no sample depends on a mel frame that is further away than this."""
_PITCH_CONVS = 5


def read_hift_config(weights: Weights) -> HiftConfig:
    """CosyVoice 2's vocoder, as the official code builds it. The widths are read off the tensors."""
    try:
        (base_channels,) = weights.shapes["conv_pre.bias"]
        _, cond_channels = weights.shapes["f0_predictor.classifier.weight"]
    except KeyError as error:
        raise StartupError(f"{weights.source} lacks the tensor {error.args[0]}.") from None
    return HiftConfig(
        in_channels=MEL_BINS,
        base_channels=base_channels,
        nb_harmonics=8,
        sampling_rate=SAMPLE_RATE,
        nsf_alpha=0.1,
        nsf_sigma=0.003,
        nsf_voiced_threshold=10,
        upsample_rates=(8, 5, 3),
        upsample_kernel_sizes=(16, 11, 7),
        istft_params=IstftConfig(n_fft=16, hop_len=4),
        resblock_kernel_sizes=(3, 7, 11),
        resblock_dilation_sizes=((1, 3, 5),) * 3,
        source_resblock_kernel_sizes=(7, 7, 11),
        source_resblock_dilation_sizes=((1, 3, 5),) * 3,
        lrelu_slope=0.1,
        audio_limit=0.99,
        f0_predictor=PitchPredictorConfig(cond_channels=cond_channels),
    )


def hift_bytes(weights: Weights, graph_frames: int, pitch_frames: int) -> int:
    """The memory of a vocoder that decodes `graph_frames` at once, and predicts the pitch of `pitch_frames`."""
    config = read_hift_config(weights)
    float32 = torch.float32.itemsize
    pitch_weights = (weights / "f0_predictor").nbytes * (float32 // weights.dtype.itemsize - 1)
    pitch = pitch_frames * 6 * config.f0_predictor.cond_channels * float32
    noise = NOISE_FRAMES * FRAME_SAMPLES * float32
    widest = FRAME_SAMPLES // config.istft_params.hop_len * config.channels(len(config.upsample_rates) - 1)
    # The PyTorch code that runs in float32 copies a convolution's input for each of its taps, four times over.
    working = graph_frames * widest * (48 if weights.dtype == torch.bfloat16 else 256)
    return weights.nbytes + pitch_weights + pitch + noise + working


def source_noise() -> torch.Tensor:
    """[frames, samples], the same for every stream. The official code draws it anew for each block."""
    return torch.randn(NOISE_FRAMES, FRAME_SAMPLES, generator=torch.Generator().manual_seed(0))


class Pitch:
    """In float32, because the source's phase sums the pitch over the whole stream, errors included."""

    def __init__(self, weights: Weights, config: HiftConfig) -> None:
        weights = replace(weights, dtype=torch.float32)
        width = config.f0_predictor.cond_channels
        self._condnet = [
            load_normed_conv(weights / "condnet" / (2 * index), width if index else MEL_BINS, width, taps=3)
            for index in range(_PITCH_CONVS)
        ]
        self._classifier = (weights.take("classifier.weight", 1, width), weights.take("classifier.bias", 1))

    def __call__(self, x: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        """[frames] in Hz for packed mels, and zero in their gaps."""
        for conv in self._condnet:
            windows = torch.cat([x.roll(1, 0), x, x.roll(-1, 0)], 1)
            x = F.elu(F.linear(windows, conv.weight.flatten(1), conv.bias)) * is_real[:, None]
        return F.linear(x, *self._classifier)[:, 0].abs() * is_real


class _Source:
    """The harmonics of the pitch and the noise, merged into one signal."""

    def __init__(self, weights: Weights, config: HiftConfig) -> None:
        self._config = config
        sines = config.nb_harmonics + 1
        self._multiples = torch.arange(1, sines + 1, device=weights.device)
        self._merge_weight = weights.take_float32("l_linear.weight", 1, sines)[0]
        self._merge_bias = weights.take_float32("l_linear.bias", 1)
        # Each sine has Gaussian noise of its own. Their weighted sum is one Gaussian, this much larger.
        self._noise = source_noise().to(weights.device) * torch.linalg.vector_norm(self._merge_weight)
        self._from_centre = torch.arange(FRAME_SAMPLES, device=weights.device) - (FRAME_SAMPLES - 1) / 2

    def __call__(
        self, pitch: torch.Tensor, cycles: torch.Tensor, positions: torch.Tensor, noise_rows: torch.Tensor
    ) -> torch.Tensor:
        """[frames, samples]. The phase runs straight from one frame's centre to the next, and is flat at the ends."""
        config = self._config
        before = torch.where(positions == 0, 0, pitch)[:, None]
        after = pitch.roll(-1)[:, None]
        cycles = cycles[:, None] + self._from_centre / SAMPLE_RATE * torch.where(self._from_centre < 0, before, after)
        sines = torch.sin(2 * torch.pi * cycles[:, :, None] * self._multiples) @ self._merge_weight
        noise = self._noise[noise_rows % NOISE_FRAMES]
        voiced = config.nsf_alpha * sines + config.nsf_sigma * noise
        merged = torch.where(pitch[:, None] > config.nsf_voiced_threshold, voiced, config.nsf_alpha / 3 * noise)
        return torch.tanh(merged + self._merge_bias)


@dataclass(frozen=True, slots=True)
class _Rows:
    """A batch at one level of upsampling."""

    is_real: torch.Tensor
    """[rows, 1]."""
    frames: torch.Tensor
    """The causal kernel's table, which makes the whole batch one stream from its start."""

    def masked(self, x: torch.Tensor) -> torch.Tensor:
        return torch.where(self.is_real, x, 0)


class _PackedConv:
    def __init__(self, conv: Conv, *, centred: bool = True) -> None:
        self._conv = conv
        self._shift = conv.reach // 2 if centred else 0
        self._no_history = conv.weight.new_zeros(1, conv.reach, conv.weight.shape[2])

    def __call__(self, x: torch.Tensor, rows: _Rows, residual: torch.Tensor | None = None) -> ConvOutputs:
        return causal_conv(self._conv, rows.masked(x).roll(-self._shift, 0), self._no_history, rows.frames, residual)


class _Tf32Conv:
    """A centred `_PackedConv` on cuDNN, for float32, which the fused kernel does not take."""

    def __init__(self, conv: Conv) -> None:
        self._conv = conv

    def __call__(self, x: torch.Tensor, rows: _Rows, residual: torch.Tensor | None = None) -> ConvOutputs:
        conv = self._conv
        return conv_epilogue(conv, conv1d(rows.masked(x)[None], conv.weight, conv.dilation)[0], residual)


class _Level:
    """An upsampler, and the fusion of the source at its rate."""

    def __init__(self, weights: Weights, config: HiftConfig, level: int, tf32: bool) -> None:
        self.rate = config.upsample_rates[level]
        self.is_last = level == len(config.upsample_rates) - 1
        self._channels = config.channels(level)
        self._slope = config.lrelu_slope
        kernel_size = config.upsample_kernel_sizes[level]
        self._trimmed_rows = (kernel_size - self.rate) // 2
        ups = weights / "ups" / level
        weight = F.pad(
            ups.take_weight_normed(2 * self._channels, self._channels, kernel_size), (0, -kernel_size % self.rate)
        )
        upsampler = as_upsampler(weights.cast(weight), ups.take_float32("bias", self._channels), self.rate)
        self._upsampler = _PackedConv(upsampler, centred=False)

        self._stride = config.source_stride(level)
        self._source_taps = 1 if self.is_last else 2 * self._stride
        source_down = weights / "source_downs" / level
        weight = source_down.take_float32("weight", self._channels, config.istft_params.n_fft + 2, self._source_taps)
        self._source_down = (weight.flatten(1), source_down.take_float32("bias", self._channels))
        self._fusion = SourceFusion(weights, config, level, _Tf32Conv if tf32 else _PackedConv)

    def __call__(self, x: torch.Tensor, source_stft: torch.Tensor, before: _Rows, after: _Rows) -> torch.Tensor:
        x = self._upsampler(F.leaky_relu(x, self._slope), before)[0].view(-1, self._channels)
        x = x.roll(-self._trimmed_rows, 0)
        if self.is_last:  # Each clip is padded on the left with a reflection of one row.
            x = torch.where(after.is_real.roll(1, 0), x.roll(1, 0), x.roll(-1, 0))
        padded = F.pad(source_stft, (0, 0, self._stride // 2, self._source_taps))
        windows = padded.unfold(0, self._source_taps, self._stride)[: len(x)]
        return self._fusion(x, F.linear(windows.flatten(1), *self._source_down).to(x.dtype), after)


class Hift:
    """All but the pitch predictor. It fits a CUDA graph."""

    def __init__(self, weights: Weights, config: HiftConfig, *, allow_tf32: bool = False) -> None:
        """With `allow_tf32`, float32 ResBlocks run on cuDNN. It plans anew for each length, so keep the lengths few."""
        tf32 = allow_tf32 and weights.dtype == torch.float32
        self._dtype = weights.dtype
        self._n_fft = config.istft_params.n_fft
        self._hop = config.istft_params.hop_len
        self._stft = ShortStft(self._n_fft, weights.device)
        self.source = _Source(weights / "m_source", config)
        conv_pre = replace(weights, dtype=torch.float32) / "conv_pre"
        self._conv_pre = _PackedConv(load_normed_conv(conv_pre, MEL_BINS, config.base_channels, taps=7))
        levels = range(len(config.upsample_rates))
        self._levels = [_Level(weights, config, level, tf32) for level in levels]
        conv_post = load_normed_conv(weights / "conv_post", config.channels(levels[-1]), self._n_fft + 2, taps=7)
        self._conv_post = _PackedConv(replace(conv_post, dtype=torch.float32))

    def __call__(
        self, mel: torch.Tensor, pitch: torch.Tensor, cycles: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """[frames, samples], not yet limited in range. What it holds in the gaps means nothing.

        For each frame, `positions` is its index in its stream, or -1 in a gap, where `pitch` must be zero.
        `cycles` is the fundamental's phase at its centre, from 0 to 1.
        """
        return self.decode(mel, self.source(pitch, cycles, positions, noise_rows=positions), positions)

    def decode(self, mel: torch.Tensor, source: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The same, for a source that is given as [frames, samples]."""
        index = torch.arange(len(mel), dtype=torch.int32, device=mel.device)
        rows = [_Rows(positions[:, None] >= 0, torch.stack([torch.zeros_like(index), index, index, index.flip(0)], 1))]
        for level in self._levels:
            is_real = rows[-1].is_real.repeat_interleave(level.rate, dim=0)
            # The last level has a row for each frame of the STFT, of which a clip has one more than it has hops.
            rows.append(replace(rows[-1], is_real=is_real | is_real.roll(1, 0) if level.is_last else is_real))

        source_stft = rows[-1].masked(self._source_stft(source, rows[0]))
        x = self._conv_pre(mel, rows[0])[0].to(self._dtype)
        for level, before, after in zip(self._levels, rows, rows[1:], strict=False):
            x = level(x, source_stft, before, after)
        spectrum = to_spectrum(self._conv_post(F.leaky_relu(x), rows[-1])[0])
        wave = self._overlap_add(rows[-1].masked(spectrum @ self._stft.inverse))
        envelope = self._overlap_add(rows[-1].masked(self._stft.window_power))
        return (wave / envelope).view(len(mel), -1)

    def _source_stft(self, signal: torch.Tensor, frames: _Rows) -> torch.Tensor:
        """The STFT pads each clip with its reflection, for half a window at either end."""
        half = self._n_fft // 2
        signal = frames.masked(signal)
        clip_end = signal[:, -half - 1 : -1].flip(1).roll(1, 0)
        clip_start = signal[:, 1 : half + 1].flip(1).roll(-1, 0)
        reflections = torch.cat([clip_end, signal[:, half:-half], clip_start], 1)
        padded = F.pad(torch.where(frames.is_real, signal, reflections).flatten(), (half, half - self._hop))
        return padded.unfold(0, self._n_fft, self._hop) @ self._stft.forward

    def _overlap_add(self, windows: torch.Tensor) -> torch.Tensor:
        """[rows, n_fft] to [rows, hop]. Each window is centred on the start of its own hop."""
        hops = windows.split(self._hop, dim=1)
        return torch.stack([hop.roll(index - len(hops) // 2, 0) for index, hop in enumerate(hops)]).sum(0)
