"""Tries a request's grammar in a process that can be killed, before vLLM sees it.

vLLM parses a grammar on the stage's event loop, compiles it on a thread that nothing can stop, and computes each
token's mask inside the step that all requests share. A few bytes can make any of the three take minutes, so a grammar's
size says little. The trial does the same work with vLLM's own code, under a limit for each part.
"""

import asyncio
import hashlib
from functools import partial
from typing import Any

import msgspec
import numpy as np
from cachetools import LRUCache

from omni_serve.engines.llm.errors import from_exception
from omni_serve.engines.llm.forked import Budget, OverLimitError, run_forked
from omni_serve.engines.vllm_compat.grammars import (
    BACKENDS,
    allocate_token_bitmask,
    chosen_backend,
    get_structured_output_key,
)
from omni_serve.engines.vllm_compat.serving import ChatCompletionRequest
from omni_serve.errors import InvalidRequestError

PARSE_SECONDS = 0.5
COMPILE_SECONDS = 5
MASK_SECONDS = 2
"""For the masks of TRIAL_TOKENS random tokens together. Like the other two, it is processor time."""
VOCABULARY_UNIT = 50_000
"""Compiling and masking visit every token, so a vocabulary of N times this size gets N times as long for them."""
TRIAL_TOKENS = 64
_MAX_WALKS = 4
"""A walk may reach the grammar's end by chance, before its masks have grown costly. Then another is tried."""
MAX_BYTES = 2**30
_MAX_TRIALS = 4
_GRAMMAR_FIELDS = ("response_format", "structured_outputs", "tools")
_TOOL_FIELDS = ("tool_choice", "parallel_tool_calls")


class GrammarTrial:
    def __init__(self, vllm_config: Any, tokenizer: Any) -> None:
        self._config = vllm_config
        self._tokenizer = tokenizer
        self._xgrammar: asyncio.Future[Any] | None = None
        self._free = asyncio.Semaphore(_MAX_TRIALS)
        self._passed: LRUCache[bytes, bool] = LRUCache(4096)

    async def check(self, body: dict[str, Any], parser_class: Any) -> None:
        """Raises InvalidRequestError if the chat request's grammar is wrong or too costly.

        `parser_class` is vLLM's parser of tool calls and reasoning, if any. It makes a grammar of the tools.
        """
        given = [name for name in _GRAMMAR_FIELDS if body.get(name)]
        if not given:
            return
        fields = {name: body[name] for name in (*_GRAMMAR_FIELDS, *_TOOL_FIELDS) if name in body}
        digest = hashlib.sha256(msgspec.json.encode(fields)).digest()
        if self._passed.get(digest):
            return
        if self._xgrammar is None:  # It reads the whole vocabulary, so that is done once for all forks.
            self._xgrammar = asyncio.ensure_future(asyncio.to_thread(self._create_backend, "xgrammar"))
        xgrammar = await asyncio.shield(self._xgrammar)
        try:
            async with self._free:
                if not self._passed.get(digest):
                    await run_forked(partial(self._try, fields, parser_class, xgrammar), MAX_BYTES)
        except OverLimitError as limit:
            names = " and ".join(f"`{name}`" for name in given)
            advice = "Use fewer optional properties, smaller repetition counts or less nesting."
            raise InvalidRequestError(given[0], f"The grammar of {names} takes over {limit}. {advice}") from None
        self._passed[digest] = True

    def _create_backend(self, name: str) -> Any:
        vocab_size = self._config.model_config.get_vocab_size()
        return BACKENDS[name](self._config, tokenizer=self._tokenizer, vocab_size=vocab_size)

    def _try(self, fields: dict[str, Any], parser_class: Any, xgrammar: Any, budget: Budget) -> None:
        """Runs in the fork."""
        budget.allow(PARSE_SECONDS, f"{PARSE_SECONDS} s to parse")
        try:
            constraint = self._parse(fields, parser_class)
        except Exception as error:
            raise from_exception(error) from None
        if constraint is None:
            return
        scale = max(1, round(xgrammar.vocab_size / VOCABULARY_UNIT))
        compile_limit = scale * COMPILE_SECONDS, f"{scale * COMPILE_SECONDS} s to compile"
        budget.allow(*compile_limit)
        name = chosen_backend(constraint)
        backend = xgrammar if name == "xgrammar" else self._create_backend(name)
        for _ in range(_MAX_WALKS):
            try:
                grammar = backend.compile_grammar(*get_structured_output_key(constraint))
            except Exception as error:  # Each back end has exceptions of its own.
                param = next(name for name in _GRAMMAR_FIELDS if fields.get(name))
                message = f"The grammar of `{param}` does not compile: {error!s:.500}"
                raise InvalidRequestError(param, message) from None
            budget.allow(scale * MASK_SECONDS, f"{scale * MASK_SECONDS} s to follow for {TRIAL_TOKENS} tokens")
            if _walk(grammar, backend.vocab_size):
                return
            budget.allow(*compile_limit)

    def _parse(self, fields: dict[str, Any], parser_class: Any) -> Any:
        """The `structured_outputs` that vLLM would give its engine, or None."""
        config = self._config
        request = ChatCompletionRequest.model_validate(fields | {"messages": [{"role": "user", "content": ""}]})
        if parser_class is not None:
            parser = parser_class(self._tokenizer, request.tools, model_config=config.model_config)
            request = parser.adjust_request(request=request)
        params = request.to_sampling_params(TRIAL_TOKENS, {})
        params.verify(config.model_config, None, config.structured_outputs_config, self._tokenizer)
        return params.structured_outputs


def _walk(grammar: Any, vocab_size: int) -> bool:
    """Takes random tokens that the grammar allows. Returns whether it took TRIAL_TOKENS before the grammar ended."""
    random = np.random.default_rng()
    bitmask = allocate_token_bitmask(1, vocab_size)
    for _ in range(TRIAL_TOKENS):
        grammar.fill_bitmask(bitmask, 0)
        allowed = np.flatnonzero(np.unpackbits(bitmask.numpy().view(np.uint8), count=vocab_size, bitorder="little"))
        if not len(allowed) or not grammar.accept_tokens("", [int(random.choice(allowed))]) or grammar.is_terminated():
            return False
    return True
