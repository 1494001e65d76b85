"""The decoder stage: from a segment's codes to its audio, in one piece, because its convolutions look ahead."""

from math import prod
from pathlib import Path

import numpy as np
import torch

from omni_serve.engines.batch.network import Output
from omni_serve.engines.batch.threaded import ThreadedNetwork
from omni_serve.engines.graphs import side_stream, to_device
from omni_serve.errors import GenerationError
from omni_serve.kernels.compiling import compiled_together
from omni_serve.models.omnivoice.codec import DECODER_MODULES, CodecDecoder, open_codec
from omni_serve.models.omnivoice.config import CodecConfig
from omni_serve.models.omnivoice.fields import MAX_FRAMES, DecoderInput
from omni_serve.models.omnivoice.waveform import finish_speech
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Audio
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext


class Decoder(ThreadedNetwork[DecoderInput]):
    def __init__(self, setting: StageContext) -> None:
        super().__init__()
        config = CodecConfig.read(setting.folder)
        weights = open_codec(setting.folder, setting.device, setting.dtype)
        self._sample_rate = config.sample_rate
        self._device = weights.device
        self._cuda_stream = side_stream(setting.device)
        with self._cuda_stream():
            self._decoder = CodecDecoder(weights, config)
            if setting.device == "cuda":
                with compiled_together():
                    self._decoder(torch.zeros(2, config.num_quantizers, dtype=torch.int64, device=self._device))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        acoustic = CodecConfig.read(folder).acoustic_model_config
        weights = open_codec(folder, "cpu", dtype)
        loaded = sum((weights / module).nbytes for module in (*DECODER_MODULES, "quantizer"))
        last_channels = acoustic.decoder_hidden_size >> len(acoustic.upsampling_ratios)
        largest_activation = MAX_FRAMES * prod(acoustic.upsampling_ratios) * last_channels
        return Footprint(fixed=loaded + 5 * largest_activation * weights.dtype.itemsize)

    def split(self, payload: Payload) -> list[DecoderInput]:
        return [DecoderInput.unpack(payload)]

    def run(self, item: DecoderInput) -> Output:
        with self._cuda_stream():
            wave = self._decoder(to_device(item.codes, self._device)).float().cpu().numpy()
        if not np.isfinite(wave).all():
            raise GenerationError("the audio is not finite")
        wave = finish_speech(wave, self._sample_rate, item.reference_rms, item.fade_seconds)
        samples = (wave * 32767).round().astype(np.int16)
        return Output(Audio(samples).pack(), seconds=len(samples) / self._sample_rate)
