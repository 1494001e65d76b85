"""The VAE's decoder, from patches of latents to a waveform, and its stage.

An LSTM comes first, then a convolution that looks two latents ahead, and then a causal BigVGAN.
"""

from itertools import accumulate
from operator import mul
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from omni_serve.engines.batch.codec import StreamingCodec, codec_footprint
from omni_serve.kernels.alias_free_snake import REACH
from omni_serve.kernels.lstm import lstm
from omni_serve.kernels.support import accelerated
from omni_serve.layers.dit import Dense
from omni_serve.layers.streaming import PackedBatch, StateLayout, StreamingConv
from omni_serve.layers.weights import Weights
from omni_serve.models.dots_tts import files
from omni_serve.models.dots_tts.bigvgan import KERNEL_CHANNELS, BigVgan, load_conv
from omni_serve.models.dots_tts.config import PATCH_SIZE, SAMPLE_RATE, ModelConfig, VocoderConfig
from omni_serve.models.dots_tts.fields import LEVELS_PER_UNIT, ZERO_LEVEL
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.stage import StageContext

_LOOKAHEAD = 2
_FLUSH_CODE = -1
"""Fills the patch that stands for the zeros after a stream's last latent."""


class _LstmLayer:
    def __init__(self, weights: Weights, index: int, width: int, layout: StateLayout) -> None:
        self._weight_ih = weights.take(f"weight_ih_l{index}", 4 * width, width)
        self._weight_hh = weights.take(f"weight_hh_l{index}", 4 * width, width)
        bias_ih = weights.take_float32(f"bias_ih_l{index}", 4 * width)
        self._bias = weights.cast(bias_ih + weights.take_float32(f"bias_hh_l{index}", 4 * width))
        # The state is kept in float32, so that the audio does not depend on where the chunks end.
        self._state = layout.allocate(2, width * torch.float32.itemsize // weights.dtype.itemsize)

    def __call__(self, x: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        state = self._state.view(batch).view(torch.float32)
        return lstm(F.linear(x, self._weight_ih, self._bias), self._weight_hh, state, batch.frames).to(x.dtype)


class VaeDecoder:
    def __init__(
        self, weights: Weights, config: VocoderConfig, stats: files.LatentStats, channel_multiple: int
    ) -> None:
        self._stats = stats
        self._dtype = weights.dtype
        layout = StateLayout()
        dim = config.latent_dim
        self._post_proj = (weights.take("post_proj.weight", dim, dim, 1)[:, :, 0], weights.take("post_proj.bias", dim))
        bridge = weights / "dec_mi_layer"
        self._lstm_in = Dense(bridge / 0, outputs=4 * dim, inputs=dim)
        self._lstm = [_LstmLayer(bridge / "1.lstm", index, 4 * dim, layout) for index in range(config.mi_num_layers)]
        self._lstm_out = Dense(bridge / 2, outputs=dim, inputs=4 * dim)
        conv_pre = load_conv(weights / "decoder.conv_pre", dim, config.upsample_initial_channel, 2 * _LOOKAHEAD + 1)
        self._conv_pre = StreamingConv(conv_pre, layout)
        self._bigvgan = BigVgan(weights / "decoder", config, layout, channel_multiple)
        self.state_size = layout.size
        self.delay = _LOOKAHEAD * config.hop_size

    def __call__(self, codes: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """[patches, patch elements] to [patches, samples] in float32, which lag by `delay`."""
        latent_codes = codes.view(PATCH_SIZE * len(codes), -1)
        latents = self._stats.denormalize((latent_codes - ZERO_LEVEL).float() / LEVELS_PER_UNIT).to(self._dtype)
        batch = _by_latent(batch)
        x = self._lstm_in(F.linear(latents, *self._post_proj))
        y = x
        for layer in self._lstm:
            y = layer(y, batch)
        x = self._lstm_out(x + y).masked_fill_(latent_codes == _FLUSH_CODE, 0)
        x = self._conv_pre(x, batch)[0]
        return self._bigvgan(x, _delayed(batch)).view(len(codes), -1)


def _by_latent(batch: PackedBatch) -> PackedBatch:
    """The same batch, with an entry of `frames` for each latent in place of each patch."""
    slot, position, before, after = batch.frames[:, None].expand(-1, PATCH_SIZE, -1).unbind(2)
    index = torch.arange(PATCH_SIZE, dtype=slot.dtype, device=slot.device)
    columns = [slot, PATCH_SIZE * position + index, PATCH_SIZE * before + index, PATCH_SIZE * (after + 1) - 1 - index]
    return PackedBatch(torch.stack(columns, 2).flatten(0, 1), batch.state)


def _delayed(batch: PackedBatch) -> PackedBatch:
    """The batch as the layers after the look-ahead see it. A stream's first rows go to the scratch slot."""
    slot, position, before, after = batch.frames.unbind(1)
    is_early = position < _LOOKAHEAD
    position = (position - _LOOKAHEAD).clamp(min=0)
    slot = slot.masked_fill(is_early, len(batch.state) - 1)
    columns = [slot, position, torch.minimum(before, position), after.masked_fill(is_early, 0)]
    return PackedBatch(torch.stack(columns, 1), batch.state)


class Code2Wav(StreamingCodec):
    def __init__(self, context: StageContext) -> None:
        config = ModelConfig.read(context.folder)
        weights = files.vocoder_weights(context.folder, context.device, context.dtype)

        def load() -> VaeDecoder:
            stats = files.LatentStats.read(context.folder, config.latent_dim, weights.device)
            channel_multiple = KERNEL_CHANNELS if accelerated(weights.cast(stats.mean)) else 1
            return VaeDecoder(weights, config.vocoder, stats, channel_multiple)

        super().__init__(
            context,
            load,
            num_codebooks=config.patch_elements,
            frame_samples=config.patch_samples,
            sample_rate=SAMPLE_RATE,
            flush_codes=np.full((1, config.patch_elements), _FLUSH_CODE, np.int64),
        )
        weights.finish(*files.ENCODER_PREFIXES)

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = ModelConfig.read(folder).vocoder
        weights = files.vocoder_weights(folder, "cpu", dtype)
        itemsize = weights.dtype.itemsize
        widths = [config.upsample_initial_channel >> stage for stage in range(1, 1 + len(config.upsample_rates))]
        has_kernels = weights.dtype == torch.bfloat16
        if has_kernels:
            widths = [width + -width % KERNEL_CHANNELS for width in widths]
        blocks = zip(config.resblock_kernel_sizes, config.resblock_dilation_sizes, strict=True)
        ring_rows = sum((taps - 1) * (dilation + 1) + 2 * REACH for taps, dilations in blocks for dilation in dilations)
        lstm_state = config.mi_num_layers * 2 * 4 * config.latent_dim * torch.float32.itemsize
        rows = accumulate(config.upsample_rates, mul)
        largest_activation = PATCH_SIZE * max(map(mul, rows, widths))
        # The kernels keep six such activations alive, for which the CUDA graphs reserve fourteen. The PyTorch code that
        # runs in float32 keeps far more, because it copies a convolution's input once for each of up to eleven taps.
        activations = 14 if has_kernels else 24
        return codec_footprint(
            weights=files.nbytes_under(weights, files.DECODER_PREFIXES),
            state_per_stream=(ring_rows + REACH) * sum(widths) * itemsize + lstm_state,
            working_per_frame=activations * largest_activation * itemsize,
        )
