"""The codec's decoder: frames of codes to a waveform, strictly causal."""

import torch

from omni_serve.kernels.linear import Linear
from omni_serve.layers.decoder import biased_linear
from omni_serve.layers.streaming import Packed, StateLayout, StreamingConv, WindowLayer, load_conv
from omni_serve.layers.vocoder import Vocoder
from omni_serve.layers.weights import Weights
from omni_serve.models.qwen3_tts.config import DecoderConfig


def load_codebook(weights: Weights, sums: str, size: int, width: int) -> torch.Tensor:
    """Checkpoints hold each row as the sum of the vectors assigned to it, and their count."""
    return weights.exact(sums, size, width) / weights.exact("cluster_usage", size).clamp(min=1e-5)[:, None]


class CodecDecoder:
    delay = 0

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        layout, latent, width = StateLayout(), config.latent_dim, config.hidden_size
        self._table = _load_table(weights / "quantizer", config)
        self._first_rows = torch.arange(config.num_quantizers, device=weights.device) * config.codebook_size
        self._pre_conv = StreamingConv(load_conv(weights / "pre_conv", config.codebook_dim, latent, 3), layout)
        transformer = weights / "pre_transformer"
        self._input = biased_linear(transformer / "input_proj", width, latent)
        self._layers = [
            WindowLayer(transformer / "layers" / index, config, config.sliding_window, layout)
            for index in range(config.num_hidden_layers)
        ]
        output = transformer.exact("output_proj.weight", latent, width) * transformer.exact("norm.weight", width)
        self._output = Linear(weights.cast(output), transformer.take("output_proj.bias", latent), config.rms_norm_eps)
        strides = config.upsampling_ratios, config.upsample_rates
        self._vocoder = Vocoder(weights, latent, config.decoder_dim, *strides, layout)
        self.state_size = layout.size

    def __call__(self, codes: torch.Tensor, batch: Packed) -> torch.Tensor:
        """[frames, groups] to [frames, samples] in float32, not yet limited to [-1, 1]."""
        x = self._table[codes + self._first_rows].sum(1)
        x = self._input(self._pre_conv(x, batch)[0])
        for layer in self._layers:
            layer(x, batch)
        return self._vocoder(self._output(x), batch)


def _load_table(weights: Weights, config: DecoderConfig) -> torch.Tensor:
    """All codebooks end to end, each already through its quantiser's output projection."""
    outer, inner, books = config.codebook_dim, config.codebook_dim // 2, []
    for quantiser, count in ((weights / "rvq_first", 1), (weights / "rvq_rest", config.num_quantizers - 1)):
        quantiser.skip("input_proj.weight", inner, outer, 1)
        projection = quantiser.exact("output_proj.weight", outer, inner, 1)[:, :, 0]
        for index in range(count):
            book = quantiser / "vq.layers" / index / "_codebook"
            books.append(load_codebook(book, "embedding_sum", config.codebook_size, inner) @ projection.T)
    return weights.cast(torch.cat(books))
