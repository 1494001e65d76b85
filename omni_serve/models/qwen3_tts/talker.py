"""The talker: a Qwen3 decoder that draws each frame's first code, and has the predictor draw the rest."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.engines.frames import Attend, FrameRequest, Length, Prompt, Text
from omni_serve.kernels.linear import Linear
from omni_serve.layers.code_predictor import CodePredictor
from omni_serve.layers.decoder import DecoderLayer, biased_linear
from omni_serve.layers.shape import TransformerShape
from omni_serve.layers.weights import Weights
from omni_serve.models.qwen3_tts import files
from omni_serve.models.qwen3_tts.config import CodecConfig, ModelConfig, TalkerConfig
from omni_serve.models.qwen3_tts.fields import Codes, MoreText, Script
from omni_serve.models.qwen3_tts.prompt import NOTHING, lay_out
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import Footprint, Setting


class Talker:
    def __init__(self, setting: Setting) -> None:
        self._config = ModelConfig.read(setting.folder)
        config = self._config.talker_config
        self.frame_seconds = CodecConfig.read(setting.folder).frame_seconds
        self.first_codes, self.end_code = config.vocab_size, config.codec_eos_token_id

        file = files.model_weights(setting.folder, setting.device, setting.dtype)
        weights, width = file / "talker", config.hidden_size
        self.table, parts = _load_table(weights, config)
        self._first_rows = 1 + np.cumsum([0, *map(len, parts[:-1])])  # of the text, then of each group
        self.code_rows = self._first_rows[1:]
        self._layers = [
            DecoderLayer(weights / "model.layers" / index, config, head_norms=True)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = weights.take("model.norm.weight", width)
        self._head = Linear(weights.take("codec_head.weight", config.vocab_size, width))
        self._predictor = CodePredictor(weights / "code_predictor", config.code_predictor_config, parts[1:])
        file.finish(*(["speaker_encoder."] if self._config.tts_model_type == "base" else []))

        codes = torch.arange(config.vocab_size, device=weights.device)
        self._control_codes, self._is_end = codes >= config.code_predictor_config.vocab_size, codes == self.end_code

    @staticmethod
    def shape(folder: Path) -> TransformerShape:
        config = ModelConfig.read(folder).talker_config
        return TransformerShape(**{name: getattr(config, name) for name in TransformerShape.__struct_fields__})

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config, weights = ModelConfig.read(folder).talker_config, files.model_weights(folder, "cpu", dtype)

        def cache_bytes(shape: TransformerShape) -> int:
            return 2 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_dim * weights.dtype.itemsize

        predictor_cache = config.num_code_groups * cache_bytes(config.code_predictor_config)
        return Footprint((weights / "talker").nbytes, 2 * predictor_cache, cache_bytes(config))

    def read(self, payload: Payload) -> FrameRequest:
        script = Script.unpack(payload)
        if script.clip is not None:
            raise ValueError("cloning needs a qwen3_tts.reference stage before the talker")
        layout = lay_out(script, self._config)
        prompt = Prompt(
            rows=np.where(layout.ids == NOTHING, 0, layout.ids + self._first_rows),
            vectors={} if script.x_vector is None else {layout.speaker_position: script.x_vector},
        )
        opening = None
        if script.in_context and script.reference_codes is not None:
            opening = Codes(script.reference_codes, reference_frames=len(script.reference_codes)).pack()
        text = Text(layout.text_queue + self._first_rows[0], Length(*script.length) if script.length else None)
        return FrameRequest(
            *(prompt, text, script.max_frames, script.seed, script.sampling, script.repetition_penalty),
            opening=opening,
            echo=script.echo,
        )

    def read_more(self, payload: Payload) -> Text:
        more = MoreText.unpack(payload)
        if more.length is None:
            return Text(more.more_ids + self._first_rows[0], None)
        ids = np.append(more.more_ids, [self._config.tts_eos_token_id, self._config.tts_pad_token_id])
        return Text(ids + self._first_rows[0], Length(*more.length))

    def forward(self, x: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(x)
            layer.rotary(qkv, positions)  # The checkpoint's M-RoPE gives all its axes one position: plain RoPE.
            layer.finish(x, attend(index, *layer.rotary.split(qkv)))
        return F.rms_norm(x, x.shape[1:], self._norm, self._config.talker_config.rms_norm_eps)

    def sample(
        self, hidden: torch.Tensor, may_end: torch.Tensor, penalties: torch.Tensor, knobs: torch.Tensor
    ) -> torch.Tensor:
        logits = self._head(hidden).float()
        logits = torch.where(logits > 0, logits / penalties, logits * penalties)
        banned = torch.where(self._is_end, ~may_end[:, None], self._control_codes)
        return self._predictor(hidden, logits.masked_fill_(banned, -torch.inf), knobs)

    def write(self, codes: NDArray[np.int64]) -> Payload:
        return Codes(codes).pack()


def _load_table(weights: Weights, config: TalkerConfig) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """One table of a zero row, every text id already projected, and each group's codes. Also its parts."""
    width, text_width, codes = config.hidden_size, config.text_hidden_size, config.code_predictor_config.vocab_size
    sizes = [config.text_vocab_size, config.vocab_size, *[codes] * (config.num_code_groups - 1)]
    table = torch.zeros(1 + sum(sizes), width, dtype=weights.dtype, device=weights.device)
    text, first, *others = parts = list(table[1:].split(sizes))

    fc1 = biased_linear(weights / "text_projection.linear_fc1", text_width, text_width)
    fc2 = biased_linear(weights / "text_projection.linear_fc2", width, text_width)
    embeddings = weights.take("model.text_embedding.weight", len(text), text_width)
    for target, rows in zip(text.split(4096), embeddings.split(4096), strict=True):
        target.copy_(fc2(F.silu(fc1(rows))))
    first.copy_(weights.take("model.codec_embedding.weight", len(first), width))
    for group, part in enumerate(others):
        part.copy_(weights.take(f"code_predictor.model.codec_embedding.{group}.weight", codes, width))
    return table, parts
