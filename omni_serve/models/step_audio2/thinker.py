"""The thinker's stage. In a spoken reply it parts the tokens: text goes to the caller, and codes to the flow."""

from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from omni_serve.engines.llm.network import Llm, attention_graph_bytes
from omni_serve.models.chat.adapter import text_config
from omni_serve.models.chat.remote_code import QwenTokenizer, RemoteCodeWriter
from omni_serve.models.chat.writer import Send, Writer
from omni_serve.models.length_budget import max_speech_seconds
from omni_serve.models.step_audio2.adapter import SAMPLING
from omni_serve.models.step_audio2.config import ModelConfig
from omni_serve.models.step_audio2.fields import SpokenChatInput
from omni_serve.models.step_audio2.prompt import AUDIO_START, CHAT_TEMPLATE, END_OF_TURN, NUM_CONTROL_TOKENS
from omni_serve.models.token2wav.config import FRAMES_PER_CODE, MEL_RATE, FlowConfig
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.chat.adapter import ChatOutput

_ENCODER_BYTES = 2**28
"""For one window's activations, and the rows that vLLM keeps of the clips in its prompts."""


class _CodeBudget:
    """The text runs ahead of its speech, so what has been written bounds how many codes may have come."""

    def __init__(self) -> None:
        self.text = ""
        self.num_text_tokens = 0
        self._num_codes = 0
        self._limit = 0

    def spend(self, count: int) -> int:
        """How many of these codes are within the budget."""
        if self._num_codes + count > self._limit:
            self._limit = round(max_speech_seconds(self.num_text_tokens, self.text) * MEL_RATE / FRAMES_PER_CODE)
        count = min(count, self._limit - self._num_codes)
        self._num_codes += count
        return count


class Thinker(RemoteCodeWriter):
    spoken_sampling = SAMPLING

    def __init__(self, stage: TextStage) -> None:
        folder = Path(str(stage.model))
        config = ModelConfig.read(folder)
        as_qwen2 = msgspec.to_builtins(config.text_config) | {
            "model_type": "qwen2",
            "tie_word_embeddings": False,
            "audio_encoder_config": msgspec.to_builtins(config.audio_encoder_config),
        }
        tokenizer = QwenTokenizer(folder, CHAT_TEMPLATE)
        self._end_of_text = tokenizer.id_of(AUDIO_START)
        tokenizer.hide_from(self._end_of_text)
        super().__init__(
            stage,
            model_class=f"{__package__}.vllm_model:StepAudio2",
            config=as_qwen2,
            tokenizer=tokenizer,
            end_tokens=(END_OF_TURN,),
        )
        first_code = self._end_of_text + NUM_CONTROL_TOKENS
        self._code_ids = range(first_code, first_code + FlowConfig.read(folder).vocab_size)

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        footprint = Writer.footprint(folder, dtype)
        fixed = footprint.fixed + _ENCODER_BYTES + attention_graph_bytes(text_config(folder))
        return replace(footprint, fixed=fixed, most_streams=64)

    async def serve(self, llm: Llm, payload: Payload, onward: Send, reply: Send) -> None:
        if not SpokenChatInput.matches(payload):
            await super().serve(llm, payload, onward, reply)
            return
        request = SpokenChatInput.unpack(payload)
        onward(request.flow_voice().pack())  # The flow reads the clip while the first codes are being drawn.
        body = msgspec.json.decode(request.body) | {
            "return_token_ids": True,
            "skip_special_tokens": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},  # For a reply that is cut.
        }
        budget = _CodeBudget()
        num_codes = 0
        async with aclosing(llm.chat(body)) as chunks:
            async for serialised in chunks:
                chunk = msgspec.json.decode(serialised)
                chunk.pop("prompt_token_ids", None)
                has_run_on = False
                for choice in chunk["choices"]:
                    ids = choice.pop("token_ids", None) or []
                    budget.text += choice["delta"].get("content") or ""
                    budget.num_text_tokens += sum(id_ < self._end_of_text for id_ in ids)
                    codes = [id_ - self._code_ids.start for id_ in ids if id_ in self._code_ids]
                    num_codes += len(codes)
                    if num_spoken := budget.spend(len(codes)):
                        onward(Codes(np.array(codes[:num_spoken])[:, None]).pack())
                    if has_run_on := num_spoken < len(codes):
                        choice["finish_reason"] = "length"
                if usage := chunk.get("usage"):  # The flow counts the codes, as audio tokens.
                    usage["completion_tokens"] -= num_codes
                    usage["total_tokens"] -= num_codes
                # A chunk that held only codes tells the caller nothing. One without choices has the final usage.
                if all(each.get("finish_reason") or any(each["delta"].values()) for each in chunk["choices"]):
                    reply(ChatOutput(msgspec.json.encode(chunk)).pack())
                if has_run_on:
                    return
