"""The talker: a Qwen2 that reads the text, and draws 25 codes a second by repetition-aware sampling."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import asdict
from numpy.typing import NDArray

from omni_serve.engines.ar.code_table import CodeTableNetwork
from omni_serve.engines.ar.network import Attend, SamplingBatch
from omni_serve.engines.ar.request import FrameRequest, Prompt
from omni_serve.layers.decoder import DecoderLayer
from omni_serve.layers.padded_decoder import PaddedHead, padded_layer, padded_norm_weight, padded_shape
from omni_serve.layers.penalties import RecentCodes
from omni_serve.layers.sampling import redraw_repeats, sample_nucleus, sample_unfiltered
from omni_serve.layers.shape import TransformerShape
from omni_serve.layers.weights import Weights
from omni_serve.models.cosyvoice3.chunks import Chunker
from omni_serve.models.cosyvoice3.config import NUM_CONTROL_CODES, ModelConfig, QwenConfig
from omni_serve.models.cosyvoice3.fields import FlowPrompt, TalkerInput
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_START, _TASK = 0, 2
"""Among the control codes: those before and after the text."""
_VOCODER_LOOKAHEAD_CODES = 2
"""The vocoder holds back the audio of four mel frames until later ones come."""


class Talker(CodeTableNetwork):
    num_sampling_params = 4
    """How many control codes are banned while the speech is too short, and then the temperature, top-k and top-p."""

    def __init__(self, context: StageContext) -> None:
        self._config = ModelConfig.read(context.folder)
        self.frame_seconds = self._config.code_seconds
        self.least_speed = 2.0  # The shortest first chunk plays for about half as long as the codes of the next.
        qwen = QwenConfig.read(context.folder)
        padded = padded_shape(qwen)
        weights = Weights.open_pickle(context.folder / "llm.pt", context.device, context.dtype)
        backbone = weights / "llm.model.model"
        self._num_speech_codes = self._config.llm.speech_token_size
        self._num_codes = self._num_speech_codes + NUM_CONTROL_CODES

        # The table's rows are a zero row, the text's tokens and the codes.
        self._first_code_row = 1 + qwen.vocab_size
        rows = self._first_code_row + self._num_codes
        table = torch.zeros(rows, padded.hidden_size, dtype=weights.dtype, device=weights.device)
        _, text_rows, code_rows = table[:, : qwen.hidden_size].tensor_split([1, self._first_code_row])
        text_rows.copy_(backbone.take("embed_tokens.weight", *text_rows.shape))
        code_rows.copy_(weights.take("speech_embedding.weight", *code_rows.shape))
        super().__init__(
            table=table, codebook_offsets=np.array([self._first_code_row]), end_code=self._num_speech_codes
        )
        self.num_draws = 2

        layers = (backbone / "layers" / index for index in range(qwen.num_hidden_layers))
        self._layers = [DecoderLayer(padded_layer(layer, qwen), padded) for layer in layers]
        norm = backbone.take_float32("norm.weight", qwen.hidden_size)
        self._norm = weights.cast(padded_norm_weight(norm, padded.hidden_size))
        self._norm_eps = padded.rms_norm_eps
        head = weights.take("llm_decoder.weight", self._num_codes, qwen.hidden_size)
        self._llm_decoder = PaddedHead(F.pad(head, (0, padded.hidden_size - qwen.hidden_size)))
        weights.skip("llm.model.lm_head.weight", qwen.vocab_size, qwen.hidden_size)
        weights.finish()
        self._recent = RecentCodes(context.max_concurrency, self._config.llm.sampling.win_size, weights.device)
        self._codes = torch.arange(self._num_codes, device=weights.device)

    @staticmethod
    def shape(folder: Path) -> TransformerShape:
        return padded_shape(QwenConfig.read(folder))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        qwen = QwenConfig.read(folder)
        shape = padded_shape(qwen)
        itemsize = getattr(torch, dtype).itemsize
        num_codes = ModelConfig.read(folder).llm.speech_token_size + NUM_CONTROL_CODES
        attention_rows = 2 * (shape.num_attention_heads + shape.num_key_value_heads) * shape.head_dim
        layer_rows = attention_rows + 3 * shape.intermediate_size
        rows = qwen.vocab_size + 2 * num_codes + shape.num_hidden_layers * layer_rows
        return Footprint(
            fixed=rows * shape.hidden_size * itemsize,
            per_stream=12 * num_codes * torch.float32.itemsize,  # The logits, at each step of the two draws.
            per_token=shape.kv_elements_per_token * itemsize,
            tokens_per_stream=768,  # A clip of ten seconds, the text, and fifteen seconds of speech.
        )

    def read_request(self, payload: Payload) -> FrameRequest:
        segment = TalkerInput.unpack(payload)
        clip = segment.encoded_clip()
        flow_prompt = FlowPrompt(
            **asdict(clip),
            is_raw=segment.is_raw,
            is_streamed=segment.is_streamed,
        )
        first_control_row = self._first_code_row + self._num_speech_codes
        rows = np.array([first_control_row + _START, *(1 + segment.text_ids), first_control_row + _TASK])
        if segment.continues_clip:
            rows = np.concatenate([rows, self._first_code_row + clip.reference_codes[:, 0]])
        # The official code means to enforce a minimum length, but bans only the first control code, and not the end's.
        banned_codes = 1 if segment.is_raw else NUM_CONTROL_CODES
        params = [banned_codes, *segment.sampling]
        chunker = Chunker(self._config.flow, flow_prompt)
        return FrameRequest(
            prompt=Prompt(np.column_stack([rows, np.zeros_like(rows)])),
            min_frames=segment.min_frames,
            max_frames=segment.max_frames,
            seed=segment.seed,
            sampling_params=np.array([params] * self.num_draws, np.float32),
            header=flow_prompt.pack(),
            count_playable=lambda frame: max(0, chunker.add(int(frame[0])) - _VOCODER_LOOKAHEAD_CODES),
        )

    def forward(self, x: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        for index, layer in enumerate(self._layers):
            layer.finish(x, attend(index, layer.qkv(x), layer.rotary, positions))
        return F.rms_norm(x, x.shape[1:], self._norm, self._norm_eps)

    def sample(self, hidden: torch.Tensor, batch: SamplingBatch, mode: int) -> torch.Tensor:
        params = batch.sampling_params[:, 0]
        logits = self._llm_decoder(hidden)
        control_codes = self._codes - self._num_speech_codes
        too_early = (control_codes >= 0) & (control_codes < params[:, :1]) & ~batch.may_end[:, None]
        logits = logits.masked_fill(too_early, -torch.inf)
        drawn = sample_nucleus(logits, params[:, 1:])
        others = logits.masked_fill(self._codes == drawn[:, None], -torch.inf)
        redrawn = sample_unfiltered(others / params[:, 1:2], batch.uniforms[:, 1])
        codes = redraw_repeats(
            self._recent, slots=batch.slots, frames=batch.frame_indices, drawn=drawn, redrawn=redrawn
        )
        return codes[:, None]

    def is_end(self, frames: NDArray[np.int64]) -> NDArray[np.bool_]:
        return frames[:, 0] >= self._num_speech_codes

    def resume(self, slot: int, request: FrameRequest, frames: NDArray[np.int64]) -> None:
        self._recent.restore(slot, frames[:, 0])

    def pack_frames(self, frames: NDArray[np.int64]) -> Payload:
        return Codes(frames).pack()
