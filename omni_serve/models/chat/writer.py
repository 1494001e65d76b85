"""The chat stage: runs a chat request through vLLM's own engine, and streams the reply's chunks back."""

from collections.abc import Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

import msgspec

from omni_serve.checkpoints import Checkpoint
from omni_serve.engines.llm.network import WORKING_BYTES, Llm, read_template
from omni_serve.errors import GenerationError, InvalidRequestError, StartupError
from omni_serve.layers.weights import Weights
from omni_serve.models.chat.adapter import SPOKEN_SAMPLING, ChatInput, context_length, text_config
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.chat.adapter import ChatOutput

Send = Callable[[Payload], None]


def kv_elements_per_token(config: dict[str, Any]) -> int:
    """How many numbers one token adds to the KV cache, over all layers."""
    try:
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        return 2 * config["num_hidden_layers"] * (config.get("num_key_value_heads") or heads) * head_dim
    except KeyError as error:
        raise StartupError(f"The model's config.json lacks {error}, so its KV cache cannot be sized.") from None


def _given_template(setting: str) -> str:
    """A stage's `chat_template` is a file, or else the template itself."""
    try:
        return Path(setting).read_text(errors="replace")
    except OSError:
        return setting


def _detect_tool_parser(template: str) -> str | None:
    """The name of vLLM's parser for the tool calls that this chat template writes, if we recognise their markup."""
    if "<function=" in template:
        return "qwen3_coder"
    return "hermes" if "<tool_call>" in template else None


def _detect_reasoning_parser(template: str) -> str:
    """The name of vLLM's parser for this chat template's reasoning, or "" for none."""
    return "qwen3" if "enable_thinking" in template and "<think>" in template else ""


async def warm_up_chat(llm: Llm, content: str | list[dict[str, Any]], **fields: Any) -> None:
    """A model that cannot answer such a request can still serve others."""
    body = {"model": "warm-up", "messages": [{"role": "user", "content": content}], "max_tokens": 2} | fields
    with suppress(InvalidRequestError, GenerationError):
        async for _ in llm.chat(body):
            pass


class Writer:
    """A `TextNetwork` for any chat model that vLLM implements."""

    spoken_sampling: dict[str, Any] = SPOKEN_SAMPLING
    """The sampling settings of a spoken reply, which `warm_up` compiles besides the checkpoint's own."""

    def __init__(self, stage: TextStage) -> None:
        self._stage = stage
        self._folder = Path(str(stage.model))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        weights = Weights.open(folder / "model.safetensors", "cpu", dtype)
        stored_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        # vLLM keeps quantized weights as they are stored, and converts others to the stage's dtype.
        weight_bytes = stored_bytes if "quantization_config" in Checkpoint(str(folder)).config() else weights.nbytes
        per_token = kv_elements_per_token(text_config(folder)) * weights.dtype.itemsize
        return Footprint(
            fixed=weight_bytes + WORKING_BYTES, per_token=per_token, tokens_per_stream=1024, most_streams=128
        )

    def engine_arguments(self) -> dict[str, Any]:
        stage = self._stage
        template = _given_template(stage.chat_template) if stage.chat_template else read_template(self._folder)
        config = Checkpoint(str(self._folder)).config()
        return {
            "max_model_len": context_length(self._folder, stage),
            "tool_parser": stage.tool_parser or _detect_tool_parser(template),
            "reasoning_parser": stage.reasoning_parser or _detect_reasoning_parser(template),
            "text_only": "text_config" not in config and "thinker_config" not in config,
        }

    async def warm_up(self, llm: Llm) -> None:
        for sampling in ({}, self.spoken_sampling):
            await llm.warm_up([1, 2, 3], **sampling)
        await llm.warm_up_prefills()
        # The first grammar, such as that of a request's tools, has the whole vocabulary indexed.
        await warm_up_chat(llm, "Hi", response_format={"type": "json_object"})

    async def serve(self, llm: Llm, payload: Payload, onward: Send, reply: Send) -> None:
        async with aclosing(llm.chat(msgspec.json.decode(ChatInput.unpack(payload).body))) as chunks:
            async for chunk in chunks:
                reply(ChatOutput(chunk).pack())
