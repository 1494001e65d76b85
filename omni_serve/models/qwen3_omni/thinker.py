"""The thinker's stage: generates the reply's text, and streams its tokens to the talker."""

from contextlib import aclosing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from omni_serve.engines.llm.network import Llm
from omni_serve.media.audio.clips import tone_data_url
from omni_serve.models.chat.adapter import text_config
from omni_serve.models.chat.handover import ThinkerReply, WantedRows
from omni_serve.models.chat.writer import Send, Writer, warm_up_chat
from omni_serve.models.qwen.config import frame_budget
from omni_serve.models.qwen.fields import MoreText
from omni_serve.models.qwen.thinker import thinker_arguments, thinker_footprint
from omni_serve.models.qwen3_omni.config import PATCH_SIDE, ModelConfig
from omni_serve.models.qwen3_omni.fields import Handover, SpokenChatInput, TalkerParams
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.transcription.adapter import TRANSCRIPTION_RATE

_CONVOLVED_SECONDS = 8
"""How much of a clip the audio tower convolves at once, in place of the published 500, which give the same result.

cuDNN plans anew for each number of seconds while every reply waits, so `warm_up` runs them all.
"""
_AUDIO_GRAPH_TOKENS = [104, 208, 416, 832]
"""The audio tower's layers run as a CUDA graph for up to 64 s of a step's clips."""


class Thinker(Writer):
    def __init__(self, stage: TextStage) -> None:
        super().__init__(stage)
        talker = ModelConfig.read(self._folder).talker_config
        self._hidden_layer = talker.accept_hidden_layer
        self._wanted = WantedRows(prompt_rows="media", reply_rows=False, row_size=talker.thinker_hidden_size)

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        return thinker_footprint(folder, dtype, text_config(folder)["hidden_size"])

    def engine_arguments(self) -> dict[str, Any]:
        return (
            super().engine_arguments()
            | thinker_arguments("Qwen3OmniMoeThinkerForConditionalGeneration", "Qwen3Thinker", PATCH_SIDE)
            | self._wanted.engine_arguments(hidden_layer=self._hidden_layer, convolved_seconds=_CONVOLVED_SECONDS)
            | {"encoder_graph_tokens": _AUDIO_GRAPH_TOKENS}
            # The template has a switch for thinking, but the checkpoint that has a talker never thinks.
            | {"reasoning_parser": self._stage.reasoning_parser or ""}
        )

    async def warm_up(self, llm: Llm) -> None:
        await super().warm_up(llm)
        for seconds in range(1, _CONVOLVED_SECONDS + 1):
            url = tone_data_url(seconds, TRANSCRIPTION_RATE)
            await warm_up_chat(llm, [{"type": "audio_url", "audio_url": {"url": url}}])

    async def serve(self, llm: Llm, payload: Payload, onward: Send, reply: Send) -> None:
        if not SpokenChatInput.matches(payload):
            await super().serve(llm, payload, onward, reply)
            return
        request = SpokenChatInput.unpack(payload)
        written = ThinkerReply(llm, msgspec.json.decode(request.body), self._wanted)
        async with aclosing(written.follow(reply)) as parts:
            async for part in parts:
                ids = part.ids
                if prompt := part.prompt:
                    handover = Handover(
                        **{name: getattr(request, name) for name in TalkerParams.__struct_fields__},
                        ids=np.append(prompt.ids, ids[0]),
                        media_positions=prompt.positions,
                        hidden=prompt.rows,
                        mrope_positions=prompt.mrope_positions,
                    )
                    onward(handover.pack())
                    ids = ids[1:]
                if len(ids):
                    onward(MoreText(more_ids=ids, length=None).pack())
        if written.num_spoken:
            # The talker reads one token for each frame, so this minimum stops it from ending before the text does.
            length = [written.num_spoken, frame_budget(written.num_spoken, written.text)]
            onward(MoreText(more_ids=np.zeros(0, np.int64), length=length).pack())
