"""The adapter for a text chat model, which passes the request's body on to vLLM."""

from pathlib import Path
from typing import Any

import msgspec

from omni_serve.checkpoints import Checkpoint, read_json
from omni_serve.engines.llm.network import read_template
from omni_serve.errors import StartupError
from omni_serve.pipeline.config import PipelineConfig, TextStage
from omni_serve.pipeline.payload import Payload, PayloadSchema
from omni_serve.tasks.chat.adapter import ChatAdapter
from omni_serve.tasks.speech.request import SpeechOptions, draw_seed

SPOKEN_SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
"""What Qwen uses for Qwen3-Omni. vLLM's own default samples the whole vocabulary at temperature 1."""


def speech_seed(body: dict[str, Any], speech: SpeechOptions) -> int:
    """The seed of a spoken reply, as 64 unsigned bits: the audio's own, else the request's, else a new one."""
    # The chat body has not been validated yet, so its seed may be of any type.
    return next((seed for seed in (speech.seed, body.get("seed")) if type(seed) is int), draw_seed()) % 2**64


def text_config(folder: Path) -> dict[str, Any]:
    """The language model's section of config.json, which a multimodal checkpoint nests inside its own."""
    config = Checkpoint(str(folder)).config()
    config = config.get("thinker_config") or config
    return config.get("text_config") or config


def context_length(folder: Path, stage: TextStage) -> int:
    """The stage's limit, unless the model's own is lower."""
    return min(stage.max_context, text_config(folder).get("max_position_embeddings") or stage.max_context)


class ChatInput(PayloadSchema, frozen=True):
    """The input of a chat stage."""

    body: bytes
    """A chat request for vLLM, as JSON."""


class TextChatAdapter(ChatAdapter):
    _fallback_sampling: dict[str, Any] = SPOKEN_SAMPLING
    """For a checkpoint that does not say how to sample."""

    def __init__(self, config: PipelineConfig) -> None:
        self.sees = "vision_config" in Checkpoint(str(config.model)).config()
        if not (read_template(Path(str(config.model))) or getattr(config.stages[0], "chat_template", None)):
            advice = f"Use its Instruct version, or --set {config.stages[0].name}.chat_template=FILE."
            raise StartupError(f"{config.model} has no chat template. {advice}")
        if isinstance(stage := config.stages[0], TextStage):
            self.max_context = context_length(Path(str(config.model)), stage)
        path = Path(str(config.model), "generation_config.json")
        stated = read_json(path, dict[str, Any]) if path.exists() else {}
        # vLLM applies a checkpoint's own settings. They were tuned together, so ours are not mixed with them.
        has_own = any(stated.get(name) is not None for name in (*SPOKEN_SAMPLING, "min_p"))
        self._sampling: dict[str, Any] = {} if has_own else self._fallback_sampling

    def defaults(self, spoken: bool) -> dict[str, Any]:
        return super().defaults(spoken) | (self._sampling if spoken else {})

    def create_input(self, body: dict[str, Any], speech: SpeechOptions | None) -> Payload:
        return ChatInput(msgspec.json.encode(body)).pack()
