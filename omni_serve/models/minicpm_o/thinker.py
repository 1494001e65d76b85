"""The thinker's stage: generates the reply's text, and hands it to the talker ten tokens at a time, with their rows."""

from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from omni_serve.checkpoints import read_json
from omni_serve.engines.llm.network import Llm, attention_graph_bytes
from omni_serve.layers.weights import Weights
from omni_serve.models.chat.adapter import text_config
from omni_serve.models.chat.handover import ThinkerReply, WantedRows
from omni_serve.models.chat.remote_code import QwenTokenizer, RemoteCodeWriter
from omni_serve.models.chat.writer import Send, kv_elements_per_token
from omni_serve.models.minicpm_o.config import ROUND_TOKENS, ImageConfig, ModelConfig
from omni_serve.models.minicpm_o.fields import Handover, SpokenChatInput, TalkerParams, TextPiece
from omni_serve.models.minicpm_o.prompt import CHAT_TEMPLATE, END_TOKENS
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.payload import Payload

_WORKING_BYTES = 2 * 2**30
"""For the activations of a step and of ten slices of an image, and the resampler's tables of positions."""


def _without(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys and not key.startswith("_")}


def _as_qwen3_config(checkpoint: Path) -> dict[str, Any]:
    """With the towers' sections under names that transformers leaves alone."""
    given = read_json(checkpoint / "config.json", dict[str, Any])
    config = ModelConfig.read(checkpoint)
    return _without(given, "auto_map", "vision_config", "audio_config", "tts_config", "slice_config") | {
        "model_type": "qwen3",
        "version": "4.5",
        "query_num": config.query_num,
        "drop_vision_last_layer": config.drop_vision_last_layer,
        "audio_chunk_length": config.audio_chunk_length,
        "audio_pool_step": 5,
        "vision_tower": _without(given["vision_config"], "model_type"),
        "audio_tower": _without(given["audio_config"], "model_type"),
        "image_config": msgspec.to_builtins(ImageConfig.from_file(checkpoint / "preprocessor_config.json")),
    }


class Thinker(RemoteCodeWriter):
    def __init__(self, stage: TextStage) -> None:
        folder = Path(str(stage.model))
        super().__init__(
            stage,
            model_class=f"{__package__}.vllm_model:MiniCpmThinker",
            config=_as_qwen3_config(folder),
            tokenizer=QwenTokenizer(folder, CHAT_TEMPLATE),
            end_tokens=END_TOKENS,
        )
        row_size = ModelConfig.read(folder).tts_config.hidden_size
        self._wanted = WantedRows(prompt_rows="none", reply_rows=True, row_size=row_size)

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        weights = Weights.open(folder / "model.safetensors", "cpu", dtype)
        weight_bytes = weights.nbytes - (weights / "tts").nbytes + (weights / "tts.projector_semantic").nbytes
        # Besides its keys and values, each token has one row kept for the talker.
        per_token = kv_elements_per_token(text_config(folder)) + ModelConfig.read(folder).tts_config.hidden_size
        return Footprint(
            fixed=weight_bytes + _WORKING_BYTES + attention_graph_bytes(text_config(folder)),
            per_token=per_token * weights.dtype.itemsize,
            tokens_per_stream=1024,
            most_streams=64,
        )

    def engine_arguments(self) -> dict[str, Any]:
        return super().engine_arguments() | self._wanted.engine_arguments()

    async def serve(self, llm: Llm, payload: Payload, onward: Send, reply: Send) -> None:
        if not SpokenChatInput.matches(payload):
            await super().serve(llm, payload, onward, reply)
            return
        request = SpokenChatInput.unpack(payload)
        params = {name: getattr(request, name) for name in TalkerParams.__struct_fields__}
        ids: list[int] = []
        rows: list[NDArray[np.float32]] = []

        def send_piece(*, is_last: bool) -> None:
            piece: dict[str, Any] = {"ids": np.array(ids[:ROUND_TOKENS]), "rows": np.stack(rows[:ROUND_TOKENS])}
            onward((Handover if params else TextPiece)(**params, **piece, is_last=is_last).pack())
            params.clear()
            del ids[:ROUND_TOKENS], rows[:ROUND_TOKENS]

        written = ThinkerReply(llm, msgspec.json.decode(request.body), self._wanted)
        async with aclosing(written.follow(reply)) as parts:
            async for part in parts:
                ids.extend(part.ids)
                rows.extend(part.rows)
                while len(ids) > ROUND_TOKENS:  # Only the next token shows that a piece is not the last.
                    send_piece(is_last=False)
        if ids:
            send_piece(is_last=True)
