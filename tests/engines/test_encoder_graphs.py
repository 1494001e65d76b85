"""What vLLM makes of our settings for a media encoder's CUDA graphs."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch


@pytest.mark.parametrize(("budgets", "clips"), [([104, 208, 416, 832], 19), ([8, 16], 8)])
def test_short_steps_do_not_limit_the_clips_in_a_graph(budgets, clips):
    with mock.patch.dict(os.environ):  # vLLM sets variables at import, which other tests' servers would inherit.
        graphs = pytest.importorskip("vllm.v1.worker.encoder_cudagraph")
        from vllm.config import CompilationConfig, MultiModalConfig

        from omni_serve.engines.llm.async_llm import encoder_graph_config

    encoder = SimpleNamespace(
        get_encoder_cudagraph_config=lambda: graphs.EncoderCudaGraphConfig(
            modalities=["audio"], buffer_keys=[], out_hidden_size=8
        ),
        get_encoder_cudagraph_budget_range=lambda _: (104, 512),  # Qwen3-Omni's, in steps of 512 tokens.
    )
    config = SimpleNamespace(
        compilation_config=CompilationConfig(**encoder_graph_config(budgets)),
        model_config=SimpleNamespace(multimodal_config=MultiModalConfig()),
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
    )
    manager = graphs.EncoderCudaGraphManager(config, torch.device("cpu"), torch.float32, encoder)
    assert (manager.token_budgets, manager.max_batch_size) == (budgets, clips)
