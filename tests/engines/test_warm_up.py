"""What a chat stage runs before it is ready, so that nothing compiles while callers wait."""

import os
from unittest import mock

import pytest

from omni_serve.engines.llm.network import PREFILL_GRAPH_TOKENS


@pytest.mark.parametrize("shortest", [1, PREFILL_GRAPH_TOKENS + 1])
@pytest.mark.parametrize(("num_experts", "top_k"), [(128, 8), (32, 4), (8, 2)])
def test_the_prefills_reach_every_variant_of_the_experts_kernel(num_experts, top_k, shortest):
    with mock.patch.dict(os.environ):  # vLLM sets variables at import, which other tests' servers would inherit.
        moe = pytest.importorskip("vllm.model_executor.layers.fused_moe.fused_moe")
        from omni_serve.engines.llm.async_llm import prefill_lengths

    def variant(tokens):
        tiles = moe.get_default_config(tokens, num_experts, 768, 2048, top_k, None)
        return *tiles.values(), tokens * top_k % 16 == 0

    assert set(map(variant, prefill_lengths(shortest, 2048))) == set(map(variant, range(shortest, 2049)))
