"""The Higgs Audio 2 codec. It quantizes DAC's acoustic features beside HuBERT's, and decodes only the acoustic ones."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torchaudio.functional import resample

from omni_serve.kernels.causal_conv import Conv
from omni_serve.kernels.centred_conv import centred_conv
from omni_serve.layers.dac import TRANSFORMERS_NAMES, DacBlocks, Layer, VectorQuantizer, chain, residual_encode, snake
from omni_serve.layers.decoder import biased_linear
from omni_serve.layers.streaming import as_upsampler, load_dac_snake
from omni_serve.layers.weights import Weights
from omni_serve.models.omnivoice.config import CODEC_FOLDER, AcousticConfig, CodecConfig

ENCODER_MODULES = ("acoustic_encoder", "semantic_model", "encoder_semantic", "fc")
DECODER_MODULES = ("fc2", "acoustic_decoder")
_TRAINING_MODULES = ("fc1", "decoder_semantic")
_HUBERT_PADDING = 160
"""Samples of silence at each end of HuBERT's input, with which it makes as many frames as its hop implies."""
_BLOCKS = DacBlocks(names=TRANSFORMERS_NAMES)


def open_codec(folder: Path, device: str, dtype: str) -> Weights:
    return Weights.open(folder / CODEC_FOLDER / "model.safetensors", device, dtype)


def _finish(weights: Weights, other_modules: tuple[str, ...]) -> None:
    """Refuses unused tensors, except those of the other half of the codec and those that only training needs."""
    weights.finish(*(f"{module}." for module in (*other_modules, *_TRAINING_MODULES)))


def _load_quantizers(weights: Weights, config: CodecConfig) -> list[VectorQuantizer]:
    quantizers = []
    for index in range(config.num_quantizers):
        quantizer = weights / "quantizer.quantizers" / index
        quantizer.skip("codebook.inited", 1)
        quantizer.skip("codebook.cluster_size", config.codebook_size)
        quantizer.skip("codebook.embed_avg", config.codebook_size, config.codebook_dim)
        quantizers.append(
            VectorQuantizer(
                in_weight=quantizer.take("project_in.weight", config.codebook_dim, config.hidden_size),
                in_bias=quantizer.take("project_in.bias", config.codebook_dim),
                codebook=quantizer.take("codebook.embed", config.codebook_size, config.codebook_dim),
                out_weight=quantizer.take("project_out.weight", config.hidden_size, config.codebook_dim),
                out_bias=quantizer.take("project_out.bias", config.hidden_size),
                cosine=False,
            )
        )
    return quantizers


def _load_acoustic_encoder(weights: Weights, config: AcousticConfig) -> Layer:
    channels = config.encoder_hidden_size
    layers = [_BLOCKS.conv(weights / "conv1", 1, channels, kernel_size=7)]
    for index, stride in enumerate(config.downsampling_ratios):
        layers.append(_BLOCKS.encoder_block(weights / "block" / index, channels, stride))
        channels *= 2
    layers.append(snake(weights / "snake1", channels))
    layers.append(_BLOCKS.conv(weights / "conv2", channels, config.hidden_size, kernel_size=3))
    return chain(layers)


def _load_semantic_encoder(weights: Weights, channels: int) -> Layer:
    """The convolutions after HuBERT. They keep both the length and the channels."""

    def conv(module: Weights, kernel_size: int) -> Layer:
        return partial(
            F.conv1d, weight=module.take("weight", channels, channels, kernel_size), padding=kernel_size // 2
        )

    def residual_unit(unit: Weights) -> Layer:
        branch = chain([F.elu, conv(unit / "conv1", 3), F.elu, conv(unit / "conv2", 1)])
        return lambda x: x + branch(x)

    layers = [conv(weights / "conv", 3)]
    for block in (weights / "conv_blocks.0", weights / "conv_blocks.1"):
        layers.append(residual_unit(block / "res_units.0"))
        layers.append(residual_unit(block / "res_units.1"))
        layers.append(_BLOCKS.conv(block / "conv", channels, channels, kernel_size=3))
    return chain(layers)


def _load_hubert(weights: Weights, config: CodecConfig) -> torch.nn.Module:
    from transformers import HubertConfig, HubertModel  # Slow to import, and the decoder does without it.

    unmasked = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0}  # Only training masks, with `masked_spec_embed`.
    with torch.device("meta"):
        hubert = HubertModel(HubertConfig(**config.semantic_model_config | unmasked))
    if f"{weights.prefix}masked_spec_embed" in weights.shapes:
        weights.skip("masked_spec_embed", config.semantic_hidden_size)
    tensors = {name: weights.take(name, *tensor.shape) for name, tensor in hubert.state_dict().items()}
    hubert.load_state_dict(tensors, assign=True)
    return hubert.eval().requires_grad_(False)


class CodecEncoder:
    def __init__(self, weights: Weights, config: CodecConfig) -> None:
        self._config = config
        self._acoustic_encoder = _load_acoustic_encoder(weights / "acoustic_encoder", config.acoustic_model_config)
        self._hubert = _load_hubert(weights / "semantic_model", config)
        self._semantic_encoder = _load_semantic_encoder(weights / "encoder_semantic", config.semantic_hidden_size)
        self._fc = biased_linear(weights / "fc", config.hidden_size, config.hidden_size)
        self._quantizers = _load_quantizers(weights, config)
        _finish(weights, DECODER_MODULES)

    def __call__(self, wave: torch.Tensor) -> torch.Tensor:
        """[samples] to [frames, codebooks]. What is left after the last whole frame is dropped."""
        config = self._config
        wave = wave[None, : len(wave) // config.hop_length * config.hop_length]
        hubert_wave = resample(wave, config.sample_rate, config.semantic_sample_rate)
        hubert = self._hubert(F.pad(hubert_wave, (_HUBERT_PADDING, _HUBERT_PADDING)), output_hidden_states=True)
        stride = config.hop_length * config.semantic_sample_rate // (config.sample_rate * config.downsample_factor)
        mean_of_layers = torch.stack(hubert.hidden_states).mean(0)[:, ::stride]
        features = torch.cat([self._acoustic_encoder(wave[None]), self._semantic_encoder(mean_of_layers.mT)], 1)
        return residual_encode(self._quantizers, self._fc(features[0].T.contiguous()))


def _load_conv(weights: Weights, inputs: int, outputs: int, taps: int, dilation: int = 1) -> Conv:
    weight = weights.take("weight", outputs, inputs, taps).transpose(1, 2).contiguous()
    return Conv(weight, weights.take_float32("bias", outputs), dilation)


def _with_snake(conv: Conv, snake: Weights, *, keep_pre_activation: bool = False, stride: int = 1) -> Conv:
    """Fuses in the Snake that follows. An upsampler's row holds the channels `stride` times."""
    loaded = load_dac_snake(snake, len(conv.weight) // stride).repeat(1, stride)
    return replace(conv, snake=loaded, keep_pre_activation=keep_pre_activation)


class _DecoderBlock:
    """It starts after its own first Snake, and ends after `next_snake`."""

    def __init__(self, weights: Weights, inputs: int, stride: int, next_snake: Weights) -> None:
        self._stride = stride
        channels = inputs // 2
        units = [weights / f"res_unit{number}" for number in (1, 2, 3)]
        weight = weights.take("conv_t1.weight", inputs, channels, 2 * stride)
        upsampler = as_upsampler(weight, weights.take_float32("conv_t1.bias", channels), stride)
        self._upsampler = _with_snake(upsampler, units[0] / "snake1", keep_pre_activation=True, stride=stride)
        next_snakes = [units[1] / "snake1", units[2] / "snake1", next_snake]
        self._units = [
            (
                _with_snake(_load_conv(unit / "conv1", channels, channels, 7, dilation), unit / "snake2"),
                _with_snake(_load_conv(unit / "conv2", channels, channels, 1), after, keep_pre_activation=True),
            )
            for unit, dilation, after in zip(units, (1, 3, 9), next_snakes, strict=True)
        ]

    def __call__(self, activated: torch.Tensor) -> torch.Tensor:
        padding = (self._stride + 1) // 2
        kept = slice(padding, padding + self._stride * len(activated))
        x, activated = (y.view(self._stride * len(y), -1)[kept] for y in centred_conv(self._upsampler, activated))
        for dilated, pointwise in self._units:
            activated = centred_conv(dilated, activated)[1]
            x, activated = centred_conv(pointwise, activated, x)
        return activated


class CodecDecoder:
    """DAC's decoder, without its last tanh. Activations are [time, channels]."""

    def __init__(self, weights: Weights, config: CodecConfig) -> None:
        acoustic = config.acoustic_model_config
        self._quantizers = _load_quantizers(weights, config)
        self._fc2 = (
            weights.take("fc2.weight", acoustic.hidden_size, config.hidden_size),
            weights.take("fc2.bias", acoustic.hidden_size),
        )
        decoder = weights / "acoustic_decoder"
        channels = acoustic.decoder_hidden_size
        blocks = [decoder / "block" / index for index in range(len(acoustic.upsampling_ratios))]
        snakes = [module / "snake1" for module in (*blocks, decoder)]
        self._conv1 = _with_snake(_load_conv(decoder / "conv1", acoustic.hidden_size, channels, 7), snakes[0])
        self._blocks = []
        for block, stride, next_snake in zip(blocks, acoustic.upsampling_ratios, snakes[1:], strict=True):
            self._blocks.append(_DecoderBlock(block, channels, stride, next_snake))
            channels //= 2
        self._conv2 = _load_conv(decoder / "conv2", channels, 1, 7)
        _finish(weights, ENCODER_MODULES)

    def __call__(self, codes: torch.Tensor) -> torch.Tensor:
        """[frames, codebooks] to [samples]."""
        entries = [quantizer.decode(column) for quantizer, column in zip(self._quantizers, codes.T, strict=True)]
        x = centred_conv(self._conv1, F.linear(torch.stack(entries).sum(0), *self._fc2))[1]
        for block in self._blocks:
            x = block(x)
        return centred_conv(self._conv2, x)[0][:, 0]
