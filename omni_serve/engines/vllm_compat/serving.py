"""The names with which the LLM engine runs AsyncLLM behind vLLM's own chat templates and parsers."""

from typing import Any

from vllm import AsyncEngineArgs, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.logprobs import Logprob
from vllm.renderers.chat_utils import load_chat_template
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

__all__ = [
    "AsyncEngineArgs", "AsyncLLM", "BaseModelPath", "ChatCompletionRequest", "ChatServing", "ErrorResponse",
    "OnlineRenderer", "OpenAIServingModels", "RequestOutputKind", "SamplingParams", "StatLoggerBase",
    "create_error_response", "load_chat_template",
]  # fmt: skip


class ChatServing(OpenAIServingChat):
    """vLLM's chat completions, with `top_logprobs` as OpenAI defines it: the likeliest tokens."""

    def _get_top_logprobs(self, logprobs: dict[int, Logprob], *arguments: Any, **keywords: Any) -> Any:
        # vLLM puts the drawn token first, however unlikely it is, and then cuts the list to length.
        likeliest_first = dict(sorted(logprobs.items(), key=lambda item: -item[1].logprob))
        return super()._get_top_logprobs(likeliest_first, *arguments, **keywords)
