"""A Qwen3 decoder that draws each frame's first code, and has the code predictor draw the rest."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.engines.ar.code_table import CodeTableNetwork
from omni_serve.engines.ar.network import Attend, SamplingBatch
from omni_serve.engines.ar.request import FrameLimits, FrameRequest, StreamedText
from omni_serve.kernels.linear import Linear, linear_ref
from omni_serve.kernels.penalties import Restrictions
from omni_serve.layers.code_predictor import CodePredictor
from omni_serve.layers.decoder import DecoderLayer, biased_linear
from omni_serve.layers.penalties import RepetitionPenalty
from omni_serve.layers.shape import TransformerShape
from omni_serve.layers.weights import Weights
from omni_serve.models.qwen.config import PredictorConfig
from omni_serve.models.qwen.fields import NO_TOKEN, MoreText
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload


class Projection:
    """A two-layer MLP from a text model's hidden size to the talker's.

    It runs on cuBLAS, because it sees any number of rows, and our kernels would compile anew while others are speaking.
    """

    def __init__(self, weights: Weights, inputs: int, inner: int, outputs: int) -> None:
        self._linear_fc1 = biased_linear(weights / "linear_fc1", inner, inputs)
        self._linear_fc2 = biased_linear(weights / "linear_fc2", outputs, inner)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return linear_ref(self._linear_fc2, F.silu(linear_ref(self._linear_fc1, x, None)), None)


class BaseTalker(CodeTableNetwork):
    """What the talkers of Qwen3-TTS and Qwen3-Omni share. A subclass loads the layers and lays out the prompt."""

    num_sampling_params = 3  # Each codebook has its own temperature, top-k and top-p.

    def __init__(
        self,
        weights: Weights,
        layers: Sequence[DecoderLayer],
        *,
        shape: TransformerShape,
        predictor: PredictorConfig,
        first_codebook_size: int,
        num_codebooks: int,
        end_code: int,
        text_embedding: torch.Tensor,
        text_projection: Projection,
        text_eos_id: int,
        text_pad_id: int,
        num_slots: int,
    ) -> None:
        hidden_size = shape.hidden_size
        # The table has a zero row, then every text id's embedding already projected, then each codebook.
        sizes = [len(text_embedding), first_codebook_size, *[predictor.vocab_size] * (num_codebooks - 1)]
        table = torch.zeros(1 + sum(sizes), hidden_size, dtype=weights.dtype, device=weights.device)
        self._offsets = 1 + np.cumsum([0, *sizes[:-1]])
        projected_text, *codebooks = table[1:].split(sizes)
        for target, rows in zip(projected_text.split(4096), text_embedding.split(4096), strict=True):
            target.copy_(text_projection(rows))
        names = ["model.codec_embedding"]
        names += [f"code_predictor.model.codec_embedding.{index}" for index in range(num_codebooks - 1)]
        for name, codebook in zip(names, codebooks, strict=True):
            codebook.copy_(weights.take(f"{name}.weight", len(codebook), hidden_size))
        super().__init__(table=table, codebook_offsets=self._offsets[1:], end_code=end_code)

        self._layers = layers
        self._norm = weights.take("model.norm.weight", hidden_size)
        self._norm_eps = shape.rms_norm_eps
        self._codec_head = Linear(weights.take("codec_head.weight", first_codebook_size, hidden_size))
        self._code_predictor = CodePredictor(weights / "code_predictor", predictor, codebooks)
        self._repetition_penalty = RepetitionPenalty(num_slots, first_codebook_size, weights.device)
        self._num_audio_codes = predictor.vocab_size  # The first codebook has control codes after these.
        self._closing_ids = (text_eos_id, text_pad_id)  # The last id of a text repeats, so this pads it for good.

    def table_rows(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """A prompt's text ids and codes, [positions, 1 + codebooks], as rows of the table. NO_TOKEN is the zero row."""
        return np.where(ids == NO_TOKEN, 0, ids + self._offsets)

    def streamed_text(self, ids: NDArray[np.int64], limits: list[int] | None) -> StreamedText:
        """Text ids as rows of the table. The last part of a text has `limits`: its fewest and its most frames."""
        frame_limits = FrameLimits(min_frames=limits[0], max_frames=limits[1]) if limits else None
        return StreamedText(ids + self._offsets[0], frame_limits)

    def read_text(self, payload: Payload) -> StreamedText:
        part = MoreText.unpack(payload)
        ids = np.append(part.more_ids, self._closing_ids) if part.length else part.more_ids
        return self.streamed_text(ids, part.length)

    def forward(self, x: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        for index, layer in enumerate(self._layers):
            layer.finish(x, attend(index, layer.qkv(x), layer.rotary, positions))
        return F.rms_norm(x, x.shape[1:], self._norm, self._norm_eps)

    def sample(self, hidden: torch.Tensor, batch: SamplingBatch, mode: int) -> torch.Tensor:
        restrictions = Restrictions(
            slots=batch.slots,
            frames=batch.frame_indices,
            penalty=batch.repetition_penalty,
            may_end=batch.may_end,
            audio_codes=self._num_audio_codes,
            end_code=self.end_code,
        )
        first_logits = self._repetition_penalty.restrict(self._codec_head(hidden), restrictions)
        codes = self._code_predictor(hidden, first_logits, batch.sampling_params)
        self._repetition_penalty.record(batch.slots, codes[:, 0])
        return codes

    def resume(self, slot: int, request: FrameRequest, frames: NDArray[np.int64]) -> None:
        self._repetition_penalty.restore(slot, frames[:, 0])

    def pack_frames(self, frames: NDArray[np.int64]) -> Payload:
        return Codes(frames).pack()
