"""What the vllm-text engine expects of a network, and offers it. Nothing here needs vLLM.

The model is one that vLLM implements. The network only says how to load it and what to ask it.
"""

from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from omni_serve.checkpoints import read_json
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.payload import Payload

WORKING_BYTES = 2**28
"""A step's activations and logits. The memory plan adds the CUDA context and graphs, which vLLM's engine process holds.

The stage's worker has a context only if it measured the device, and the free memory that it found excludes that one.
"""
PREFILL_GRAPH_TOKENS = 512
"""The longest step that runs as a CUDA graph."""
_ATTENTION_SPLITS = 32
"""vLLM's `flash_attn_max_num_splits_for_cuda_graph`."""


def attention_graph_bytes(config: dict[str, Any]) -> int:
    """In a CUDA graph, FlashAttention 3 keeps a float32 result for each split of the keys. `config` is a decoder's."""
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    return 4 * _ATTENTION_SPLITS * PREFILL_GRAPH_TOKENS * heads * head_dim


class Decoded(NamedTuple):
    tokens: list[int]
    logprobs: list[dict[int, float]]
    """If `logprob_token_ids` was set, then for each token, its log probability and that of those ids in its place."""


class Llm(Protocol):
    """The running vLLM engine, as a network sees it."""

    def chat(self, body: dict[str, Any]) -> AsyncGenerator[bytes, None]:
        """Answer an OpenAI chat request with JSON: each chunk if it streams, and otherwise the one response.

        The reply's `model` repeats the request's. Raises InvalidRequestError for a request that vLLM refuses.
        """

    async def decode(self, audio: NDArray[np.float32], prompt: list[int], **sampling: Any) -> Decoded:
        """Run an encoder-decoder model such as Whisper on 16 kHz audio. `sampling` holds vLLM's SamplingParams."""

    async def warm_up(self, prompt: list[int], audio: NDArray[np.float32] | None = None, **sampling: Any) -> None:
        """Run a batch of each size that has kernels of its own. `sampling` overrides the checkpoint's settings."""

    async def warm_up_prefills(self) -> None:
        """Run prompts of the lengths that have kernels of their own, of those that no CUDA graph has covered."""

    async def ask_worker(self, method: str, *arguments: object) -> Any:
        """Call a method of the network's `worker_extension_cls` in vLLM's first worker, and return its result."""

    def special_tokens(self) -> set[int]:
        """The ids of the tokenizer's added tokens, such as the end of a turn."""


class TextNetwork(Protocol):
    """It also has a static `footprint(folder, dtype)`, for the memory plan."""

    def __init__(self, stage: TextStage) -> None: ...

    def engine_arguments(self) -> dict[str, Any]:
        """The AsyncEngineArgs that this model needs, and optionally `tool_parser`, `content_format` and `text_only`.

        A short prefill runs as a CUDA graph if the model is `text_only`. One that takes media can ask for that with
        `prefill_graphs`, if its `forward` launches the same kernels whether or not a step has any.
        `encoder_graph_tokens` lists the sizes at which to capture a media encoder that vLLM can run as a graph.
        """

    async def warm_up(self, llm: Llm) -> None:
        """Called once on a GPU, where vLLM compiles a kernel when a step first needs it, and all requests wait."""

    async def serve(
        self, llm: Llm, payload: Payload, onward: Callable[[Payload], None], reply: Callable[[Payload], None]
    ) -> None:
        """Serve one request. `onward` sends to the next stage, and `reply` to the caller.

        An InvalidRequestError reaches the caller as a 400.
        """


def read_template(folder: Path) -> str:
    """A checkpoint's chat template, from whichever file holds it. Empty if it has none."""
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(errors="replace")
    paths = [folder / name for name in ("chat_template.json", "tokenizer_config.json") if (folder / name).exists()]
    return "".join(str(read_json(path, dict[str, Any]).get("chat_template") or "") for path in paths)
