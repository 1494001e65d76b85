"""The talker: a Qwen2 that draws 50 codes a second. With each, it reads a token of the reply and the thinker's row."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.engines.ar.code_table import CodeTableNetwork
from omni_serve.engines.ar.network import Attend, SamplingBatch
from omni_serve.engines.ar.request import FrameLimits, FrameRequest, Prompt, StreamedText
from omni_serve.kernels.penalties import Restrictions
from omni_serve.layers.decoder import DecoderLayer
from omni_serve.layers.padded_decoder import PaddedHead, padded_layer, padded_norm_weight, padded_shape
from omni_serve.layers.penalties import RepetitionPenalty, penalised
from omni_serve.layers.sampling import MAX_TOP_K, sample_nucleus
from omni_serve.layers.shape import TransformerShape
from omni_serve.layers.weights import Weights
from omni_serve.models.qwen2_5_omni.config import ModelConfig, Token2WavConfig
from omni_serve.models.qwen2_5_omni.fields import FlowParams, Handover, MoreTokens, TextEnd
from omni_serve.models.qwen2_5_omni.speakers import load_speakers
from omni_serve.models.qwen2_5_omni.windows import window
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_TEXT_TABLE = "thinker.model.embed_tokens.weight"
_SAVED_TEXT_TABLE = "thinker.model.language_model.embed_tokens.weight"
"""The name under which transformers 5 saves it."""
_NO_TEXT_ROW = 0
_NO_CODE_ROW = 1
_FIRST_TEXT_ROW = 2


class _PlayableCodes:
    """A `count_playable`: the flow yields a window once it has all its codes, and the vocoder holds back its reach."""

    def __init__(self, config: Token2WavConfig) -> None:
        self._dit = config.dit_config
        self._reach = config.bigvgan_config.reach
        self._num_frames = 0
        self._num_windows = 0
        self._num_playable = 0

    def __call__(self, frame: NDArray[np.int64]) -> int:
        self._num_frames += self._dit.repeats
        awaited = window(self._num_windows, self._dit)
        if self._num_frames >= awaited.stop:
            self._num_windows += 1
            self._num_playable = max(0, awaited.new_stop - self._reach) // self._dit.repeats
        return self._num_playable


class Talker(CodeTableNetwork):
    """Its input is `thinker_to_talker_proj` of a sum, so each term is projected apart, and the bias is the code's."""

    uses_mrope = True
    num_sampling_params = 3  # The temperature, top-k and top-p.

    def __init__(self, context: StageContext) -> None:
        self._config = ModelConfig.read(context.folder)
        config = self._config.talker_config
        token2wav = self._config.token2wav_config
        self.frame_seconds = token2wav.dit_config.repeats * token2wav.frame_seconds
        self.least_speed = 1.5  # While the first two windows' six blocks play, it must make the codes of eight.
        self._num_audio_codes = token2wav.dit_config.num_codes
        self._bos_tokens = [speaker.bos_token for speaker in load_speakers(context.folder, token2wav.dit_config)]
        checkpoint = Weights.open(context.folder / "model.safetensors", context.device, context.dtype)
        checkpoint = checkpoint.renamed({_SAVED_TEXT_TABLE: _TEXT_TABLE})
        weights = checkpoint / "talker"
        padded = padded_shape(config)
        self._padding = padded.hidden_size - config.hidden_size
        self._first_code_row = _FIRST_TEXT_ROW + self._config.thinker_config.text_config.vocab_size
        super().__init__(
            table=self._load_table(checkpoint),
            codebook_offsets=np.array([self._first_code_row]),
            end_code=config.tts_codec_end_token_id,
        )

        axes = torch.from_numpy(np.arange(3).repeat(config.mrope_section)).to(weights.device)
        self._layers = []
        for index in range(config.num_hidden_layers):
            layer = DecoderLayer(padded_layer(weights / "model.layers" / index, config), padded)
            layer.rotary = replace(layer.rotary, axes=axes)
            self._layers.append(layer)
        norm = weights.take_float32("model.norm.weight", config.hidden_size)
        self._norm = weights.cast(padded_norm_weight(norm, padded.hidden_size))
        self._norm_eps = padded.rms_norm_eps
        head = weights.take("codec_head.weight", config.vocab_size, config.hidden_size)
        self._codec_head = PaddedHead(F.pad(head, (0, self._padding)))
        checkpoint.finish("thinker.", "token2wav.")
        self._repetition_penalty = RepetitionPenalty(context.max_concurrency, config.vocab_size, weights.device)
        self._ranks = torch.arange(MAX_TOP_K, device=weights.device)

    def _load_table(self, checkpoint: Weights) -> torch.Tensor:
        config = self._config.talker_config
        weights = checkpoint / "talker"
        projection = weights.take_float32("thinker_to_talker_proj.weight", config.hidden_size, config.embedding_size)
        bias = weights.take_float32("thinker_to_talker_proj.bias", config.hidden_size)
        codes = weights.take_float32("model.embed_tokens.weight", config.vocab_size, config.embedding_size)
        text = checkpoint.take(_TEXT_TABLE, self._first_code_row - _FIRST_TEXT_ROW, config.embedding_size)
        table = text.new_zeros(self._first_code_row + config.vocab_size, config.hidden_size + self._padding)
        rows = table[:, : config.hidden_size]
        rows[_NO_CODE_ROW] = bias
        text_rows = rows[_FIRST_TEXT_ROW : self._first_code_row]
        for target, part in zip(text_rows.split(4096), text.split(4096), strict=True):
            target.copy_(F.linear(part.float(), projection))
        rows[self._first_code_row :] = F.linear(codes, projection, bias)
        return table

    @staticmethod
    def shape(folder: Path) -> TransformerShape:
        return padded_shape(ModelConfig.read(folder).talker_config)

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = ModelConfig.read(folder)
        talker = config.talker_config
        shape = padded_shape(talker)
        itemsize = getattr(torch, dtype).itemsize
        num_text_ids = config.thinker_config.text_config.vocab_size
        layer = 2 * (shape.num_attention_heads + shape.num_key_value_heads) * shape.head_dim
        layers = shape.num_hidden_layers * (layer + 3 * shape.intermediate_size)
        numbers = (num_text_ids + 2 * talker.vocab_size + layers) * shape.hidden_size
        activations = 4 * 1024 * shape.intermediate_size  # For a step of 1,024 tokens.
        return Footprint(
            fixed=(numbers + activations) * itemsize,
            per_stream=8 * talker.vocab_size * torch.float32.itemsize,
            per_token=shape.kv_elements_per_token * itemsize,
            tokens_per_stream=2048,  # The thinker's whole prompt, and twenty seconds of speech.
        )

    def read_request(self, payload: Payload) -> FrameRequest:
        handover = Handover.unpack(payload)
        thinker = self._config.thinker_config
        talker = self._config.talker_config
        # The voice's token stands between the prompt and the reply. It has no row, and media have only their rows.
        length = len(handover.ids) - 1
        text = np.insert(handover.ids, length, self._bos_tokens[handover.voice])
        is_media = np.isin(text, [thinker.audio_token_index, thinker.image_token_index, thinker.video_token_index])
        code_rows = np.full(len(text), _NO_CODE_ROW)
        code_rows[length:] = self._first_code_row + np.array(
            [talker.tts_codec_pad_token_id, talker.tts_codec_start_token_id]
        )
        positions = handover.mrope_positions if len(handover.mrope_positions) else np.indices((length, 3))[0]
        positions = np.concatenate([positions, positions[-1] + np.array([[1], [2]])])
        return FrameRequest(
            prompt=Prompt(
                np.column_stack([np.where(is_media, _NO_TEXT_ROW, _FIRST_TEXT_ROW + text), code_rows]),
                added_embeddings=dict(zip([*range(length), length + 1], self._padded(handover.rows), strict=True)),
                # The codes go on from the largest position, which after a wide video need not be the last.
                mrope_positions=np.concatenate([positions, np.full((1, 3), positions.max() + 1)]),
            ),
            text=StreamedText(np.zeros(0, np.int64), limits=None),
            max_frames=handover.max_frames,
            seed=handover.seed,
            sampling_params=handover.sampling,
            repetition_penalty=handover.repetition_penalty,
            header=FlowParams(voice=handover.voice, seed=handover.seed, is_raw=handover.is_raw).pack(),
            count_playable=None if handover.is_raw else _PlayableCodes(self._config.token2wav_config),
            ends_with_input=True,
        )

    def read_text(self, payload: Payload) -> StreamedText:
        if MoreTokens.matches(payload):
            part = MoreTokens.unpack(payload)
            return StreamedText(_FIRST_TEXT_ROW + part.ids, None, tuple(self._padded(part.rows)))
        end = TextEnd.unpack(payload)
        config = self._config.talker_config
        closing_ids = np.array([config.tts_text_end_token_id, config.tts_text_pad_token_id])  # The last one repeats.
        return StreamedText(_FIRST_TEXT_ROW + closing_ids, FrameLimits(end.min_frames, end.max_frames))

    def _padded(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.pad(rows, ((0, 0), (0, self._padding)))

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
        logits = self._codec_head(hidden).contiguous()
        allowed = self._repetition_penalty.restrict(logits, restrictions)
        # The padding code ends the speech too. It is in the prompt, so transformers always penalises it.
        pad = self._config.talker_config.tts_codec_pad_token_id
        allowed[:, pad] = penalised(logits[:, pad], batch.repetition_penalty).masked_fill(~batch.may_end, -torch.inf)
        # Top-k goes first, so that top-p is measured on what it leaves, as in transformers.
        params = batch.sampling_params[:, 0]
        ranked, codes = allowed.topk(MAX_TOP_K)
        rank = sample_nucleus(ranked.masked_fill(self._ranks >= params[:, 1:2], -torch.inf), params)[:, None]
        drawn = torch.where(rank < 0, rank, codes.gather(1, rank.clamp(min=0)))
        self._repetition_penalty.record(batch.slots, drawn[:, 0])
        return drawn

    def is_end(self, frames: NDArray[np.int64]) -> NDArray[np.bool_]:
        return frames[:, 0] >= self._num_audio_codes

    def resume(self, slot: int, request: FrameRequest, frames: NDArray[np.int64]) -> None:
        self._repetition_penalty.restore(slot, frames[:, 0])

    def pack_frames(self, frames: NDArray[np.int64]) -> Payload:
        return Codes(frames).pack()
