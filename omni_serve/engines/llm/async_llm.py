"""A stock AsyncLLM, with vLLM's own chat templates and parsers in front of it."""

import json
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_serve.checkpoints import Checkpoint
from omni_serve.engines.graphs import batch_sizes
from omni_serve.engines.llm.errors import from_body, from_exception
from omni_serve.engines.llm.grammar_trial import GrammarTrial
from omni_serve.engines.llm.network import PREFILL_GRAPH_TOKENS, Decoded, read_template
from omni_serve.engines.llm.stats import StatLogger
from omni_serve.engines.vllm_compat.arguments import common_arguments, max_num_batched_tokens
from omni_serve.engines.vllm_compat.serving import (
    AsyncEngineArgs,
    AsyncLLM,
    BaseModelPath,
    ChatCompletionRequest,
    ChatServing,
    ErrorResponse,
    OnlineRenderer,
    OpenAIServingModels,
    RequestOutputKind,
    SamplingParams,
    load_chat_template,
)
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.stage import StageContext

_SERVED_MODEL_NAME = "served"
_WARM_UP_BATCHES = (1, 2, 16, 65)
"""Triton compiles anew for a count of 1 and for a multiple of 16, and vLLM applies top-p in another way above 64."""
_WARM_UP_TOKENS = 32
"""Enough steps for a batch's last sequence to join before its first ends."""
_ENCODER_GRAPH_ITEMS = 19
"""The most clips in an encoder's graph. Left to vLLM, a short `max_step_tokens` would allow only a few."""


def prefill_lengths(shortest: int, longest: int) -> list[int]:
    """vLLM's experts choose their tiles by a step's size, and Triton compiles apart for an odd size and a round one."""
    return [size - odd for size in batch_sizes(longest) for odd in (1, 0) if size - odd >= shortest]


def encoder_graph_config(budgets: list[int]) -> dict[str, Any]:
    return {
        "cudagraph_mm_encoder": True,
        "encoder_cudagraph_token_budgets": budgets,
        "encoder_cudagraph_max_vision_items_per_batch": min(_ENCODER_GRAPH_ITEMS, *budgets),  # No item may be empty.
    }


class StockLlm:
    """Implements `Llm`, which documents its methods."""

    def __init__(
        self, stage: TextStage, arguments: dict[str, Any], bytes_per_token: int, stat_logger: StatLogger
    ) -> None:
        """`arguments` override our AsyncEngineArgs, except for the keys of our own that `TextNetwork` names."""
        context = StageContext.of(stage)
        arguments = dict(arguments)
        self._stage = stage
        self._tool_parser = arguments.pop("tool_parser", None)
        self._content_format = arguments.pop("content_format", "auto")
        self._servings: dict[str, ChatServing] = {}  # By the name that their replies give as `model`.
        self._reasoning_parser = arguments.get("reasoning_parser", "")
        cudagraph_config: dict[str, Any] = {"cudagraph_mode": "FULL_DECODE_ONLY"}
        text_only = arguments.pop("text_only", False)
        self._longest_graph_prefill = 0
        if arguments.pop("prefill_graphs", text_only):
            self._longest_graph_prefill = PREFILL_GRAPH_TOKENS
            sizes = batch_sizes(PREFILL_GRAPH_TOKENS)
            cudagraph_config = {"cudagraph_mode": "FULL", "prefill_cudagraph_capture_token_sizes": sizes}
        if budgets := arguments.pop("encoder_graph_tokens", None):
            cudagraph_config |= encoder_graph_config(budgets)
        # Clips arrive as WAV. Left to choose, vLLM first tries to load torchcodec for each, which takes milliseconds.
        arguments["media_io_kwargs"] = {"audio": {"audio_backend": "soundfile"}} | arguments.get("media_io_kwargs", {})
        defaults = common_arguments(stage, cudagraph_config, Checkpoint(str(context.folder)).config()) | {
            "model": str(context.folder),
            "served_model_name": _SERVED_MODEL_NAME,
            "tensor_parallel_size": stage.tensor_parallel,
            "kv_cache_memory_bytes": ((stage.kv_cache_tokens or 0) + 256) * bytes_per_token // stage.tensor_parallel,
            "distributed_executor_backend": "uni" if stage.tensor_parallel == 1 else "mp",
            "seed": uuid.uuid4().int % 2**31,
        }
        if context.device == "cpu":
            defaults["block_size"] = 16  # As on a GPU. The CPU's default is too coarse for the prefix cache.
        config = AsyncEngineArgs(**defaults | arguments).create_engine_config()
        self.engine = AsyncLLM.from_vllm_config(config, stat_loggers=[lambda *_, **__: stat_logger])
        self._grammar_trial = GrammarTrial(config, self.engine.renderer.tokenizer)

    def _chat_template(self) -> str | None:
        """None leaves the choice to vLLM. For a request with tools, it would not look in chat_template.json."""
        if self._stage.chat_template or getattr(self.engine.renderer.tokenizer, "chat_template", None):
            return load_chat_template(self._stage.chat_template)
        return read_template(StageContext.of(self._stage).folder) or None

    def _create_serving(self, name: str) -> ChatServing:
        engine = self.engine
        common = {
            "request_logger": None,
            "chat_template": self._chat_template(),
            "chat_template_content_format": self._content_format,
            "enable_auto_tools": self._tool_parser is not None,
            "tool_parser": self._tool_parser,
            "reasoning_parser": self._reasoning_parser,
        }
        models = OpenAIServingModels(engine, [BaseModelPath(name, engine.model_config.model)])
        # A request's `mm_processor_kwargs` are the adapter's. A caller's are not passed on.
        renderer = OnlineRenderer(engine.model_config, engine.renderer, trust_request_mm_kwargs=True, **common)
        return ChatServing(
            engine, models, "assistant", online_renderer=renderer, enable_prompt_tokens_details=True, **common
        )

    async def chat(self, body: dict[str, Any]) -> AsyncGenerator[bytes, None]:
        name = body["model"]
        try:
            if name not in self._servings:
                self._servings[name] = self._create_serving(name)
            serving = self._servings[name]
            await self._grammar_trial.check(body, serving.parser_cls)
            result = await serving.create_chat_completion(ChatCompletionRequest.model_validate(body))
        except Exception as error:
            raise from_exception(error) from None
        if isinstance(result, ErrorResponse):
            raise from_body(result.model_dump()["error"])
        if not body.get("stream"):
            yield result.model_dump_json().encode()
            return
        async with aclosing(result):
            async for line in result:
                if line.startswith('data: {"error"'):
                    raise from_body(json.loads(line.removeprefix("data: "))["error"])
                if line.startswith("data: {"):
                    yield line.removeprefix("data: ").rstrip().encode()

    async def decode(self, audio: NDArray[np.float32], prompt: list[int], **sampling: Any) -> Decoded:
        rendered = await self._render(prompt, audio)
        parameters = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **sampling)
        (final,) = [output async for output in self.engine.generate(rendered, parameters, uuid.uuid4().hex)]
        steps = final.outputs[0].logprobs or []
        logprobs = [{token: float(entry.logprob) for token, entry in step.items()} for step in steps]
        return Decoded(list(final.outputs[0].token_ids), logprobs)

    async def warm_up(self, prompt: list[int], audio: NDArray[np.float32] | None = None, **sampling: Any) -> None:
        config = self.engine.model_config
        settings = config.get_diff_sampling_param() | sampling
        settings |= {
            "temperature": 0.5,  # vLLM refuses several greedy choices.
            "max_tokens": min(_WARM_UP_TOKENS, config.max_model_len - len(prompt)),
            "ignore_eos": True,
        }
        rendered = await self._render(prompt, audio)
        for size in sorted({min(size, StageContext.of(self._stage).max_concurrency) for size in _WARM_UP_BATCHES}):
            parameters = SamplingParams(n=size, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **settings)
            async for _ in self.engine.generate(rendered, parameters, uuid.uuid4().hex):
                pass

    async def warm_up_prefills(self) -> None:
        longest = min(max_num_batched_tokens(self._stage), self.engine.model_config.max_model_len - 1)
        parameters = SamplingParams(max_tokens=1, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
        for index, length in enumerate(prefill_lengths(self._longest_graph_prefill + 1, longest)):
            rendered = await self._render([index] * length, None)  # Unlike the others, so that none of it is cached.
            async for _ in self.engine.generate(rendered, parameters, uuid.uuid4().hex):
                pass

    async def _render(self, prompt: list[int], audio: NDArray[np.float32] | None) -> Any:
        prompts: dict[str, Any] = {"prompt_token_ids": prompt}
        if audio is not None:
            encoder = {"prompt": "", "multi_modal_data": {"audio": (audio, 16_000)}}
            prompts = {"encoder_prompt": encoder, "decoder_prompt": prompts}
        (rendered,) = await self.engine.renderer.render_cmpl_async([prompts])
        return rendered

    async def ask_worker(self, method: str, *arguments: object) -> Any:
        return (await self.engine.collective_rpc(method, args=arguments))[0]

    def special_tokens(self) -> set[int]:
        return set(self.engine.renderer.tokenizer.get_added_vocab().values())
