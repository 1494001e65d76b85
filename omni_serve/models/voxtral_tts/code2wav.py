"""The codec's decoder, from frames of codes to a waveform, and its stage. It is causal from frame to frame."""

from pathlib import Path

import torch

from omni_serve.engines.batch.codec import StreamingCodec, codec_footprint
from omni_serve.layers.streaming import PackedBatch, StateLayout, StreamingConv, as_upsampler
from omni_serve.layers.weights import Weights
from omni_serve.models.voxtral_tts.codec_layers import AlibiLayer, PaddedConv
from omni_serve.models.voxtral_tts.config import AudioTokenizerArgs, Params
from omni_serve.models.voxtral_tts.weights import CODEC, open_weights
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.stage import StageContext

_STRIDE = 2


class CodecDecoder:
    """Transformers with an upsampler between each two. Every row of the last one becomes a patch of samples."""

    delay = 0

    def __init__(self, weights: Weights, config: AudioTokenizerArgs) -> None:
        self._config = config
        self._dtype = weights.dtype
        layout = StateLayout()
        dim = config.dim
        # The checkpoint stores each entry as the sum and the count of the vectors in its cluster.
        codebook = weights / "quantizer.semantic_codebook"
        sums = codebook.take_float32("embedding_sum", config.semantic_codebook_size, config.semantic_dim)
        counts = codebook.take_float32("cluster_usage", config.semantic_codebook_size)
        self._semantic_codebook = sums / counts.clamp(min=1e-5)[:, None]

        blocks = weights / "decoder_blocks"  # Convolutions and transformers, in turn.
        input_taps, *upsampler_kernels = config.decoder_convs_kernels
        weight = (blocks / "0.conv").take_weight_normed(dim, config.semantic_dim + config.acoustic_dim, input_taps)
        self._input_conv = PaddedConv(weight, layout, rows_per_frame=1, mode="replicate")
        self._upsamplers = []
        for stage, kernel in enumerate(upsampler_kernels, start=1):
            weight = (blocks / (2 * stage) / "conv").take_weight_normed(dim, dim, kernel)
            conv = as_upsampler(weights.cast(weight), bias=weight.new_zeros(dim), stride=_STRIDE)
            self._upsamplers.append(StreamingConv(conv, layout))
        self._transformers = []
        for stage, length in enumerate(config.decoder_transformer_lengths):
            layers = [blocks / (2 * stage + 1) / "layers" / index for index in range(length)]
            self._transformers.append([AlibiLayer(layer, config, layout, _STRIDE**stage) for layer in layers])
        output_proj = weights / "output_proj.conv"
        weight = output_proj.take_weight_normed(config.pretransform_patch_size, dim, config.patch_proj_kernel_size)
        self._output_proj = PaddedConv(weight, layout, rows_per_frame=config.rows_per_frame, mode="reflect")
        self.state_size = layout.size

    def __call__(self, codes: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """[frames, codebooks] to [frames, samples] in float32, not yet clamped to [-1, 1]."""
        acoustic = codes[:, 1:].float() * 2 / (self._config.acoustic_codebook_size - 1) - 1
        latents = torch.cat([self._semantic_codebook[codes[:, 0]], acoustic], 1).to(self._dtype)
        x = self._input_conv(latents, batch).to(self._dtype)
        for stage, layers in enumerate(self._transformers):
            if stage:
                x = self._upsamplers[stage - 1](x, batch)[0].view(-1, self._config.dim)
            for layer in layers:
                layer(x, batch)
        return self._output_proj(x, batch).view(len(codes), -1)


class Code2Wav(StreamingCodec):
    def __init__(self, context: StageContext) -> None:
        config = Params.read(context.folder).codec
        weights = open_weights(context.folder, context.device, context.dtype) / CODEC
        # cuDNN's attention would set itself up inside a graph's capture. vLLM turns it off only in its own process.
        torch.backends.cuda.enable_cudnn_sdp(False)
        super().__init__(
            context,
            lambda: CodecDecoder(weights, config),
            num_codebooks=1 + config.acoustic_dim,
            frame_samples=config.frame_samples,
            sample_rate=config.sampling_rate,
        )
        weights.finish()

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = Params.read(folder).codec
        weights = open_weights(folder, "cpu", dtype) / CODEC
        itemsize = weights.dtype.itemsize
        rows = config.rows_per_frame
        float32_modules = ("quantizer", "decoder_blocks.0", "output_proj")
        widened = sum((weights / name).nbytes for name in float32_modules) * (4 - itemsize) // itemsize
        kv_size = 2 * config.n_kv_heads * config.head_dim
        layer_rows = sum(length * _STRIDE**stage for stage, length in enumerate(config.decoder_transformer_lengths))
        # A stream's state is its windows of keys and values. All the convolutions keep under two frames' worth.
        state = config.window_frames * layer_rows * kv_size + 2 * rows * config.dim
        # A frame's activations peak in the last stage: in its MLP, or in the copies that gather its window.
        # The CUDA graphs keep twice that, as each smaller batch splits the blocks of the one before.
        working = 2 * rows * 4 * max(config.hidden_dim, (config.window_frames + 2) * kv_size)
        return codec_footprint(
            weights=weights.nbytes + widened, state_per_stream=state * itemsize, working_per_frame=working * itemsize
        )
