"""Sets the environment that vLLM reads at import, then starts the engine."""

import os
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from omni_serve.engines.vllm_compat import cpu
from omni_serve.errors import StartupError
from omni_serve.pipeline.config import TextStage, VllmStage
from omni_serve.pipeline.stage import Emit, Engine

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # FlashInfer would compile its sampler at start.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # And its all-reduce, under tensor parallelism.
    "TRITON_F32_DEFAULT": "ieee",  # The default, TF32, would give float32 attention the precision of float16.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}
_TEXT_ENVIRONMENT = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # Forking is unsafe with threads.
    # The API process has held a request's media to our limits. vLLM's own are lower, and would refuse what passed.
    "VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": "1024",  # It measures the whole video, when it takes the sound from one.
    "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": "0",  # No limit.
}


def import_engine(stage: VllmStage | TextStage) -> Callable[[Any, str, Emit], Engine]:
    """Import vLLM and return the stage's engine class. That takes seconds, but no GPU memory."""
    if isinstance(stage, TextStage):
        _set_environment(stage, _TEXT_ENVIRONMENT)
        from omni_serve.engines.llm.engine import TextEngine

        return TextEngine
    # A step returns frames that are still on their way from the GPU, so the model runner must be in this process.
    _set_environment(stage, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    from omni_serve.engines.ar.engine import AutoregressiveEngine

    return AutoregressiveEngine


def start_engine(stage: VllmStage | TextStage, network: str, emit: Emit) -> Engine:
    return import_engine(stage)(stage, network, emit)


def _set_environment(stage: VllmStage | TextStage, environment: dict[str, str]) -> None:
    if sys.platform != "linux":
        raise StartupError(f"The stage '{stage.name}' needs vLLM, which runs only on Linux.")
    os.environ.update(_ENVIRONMENT | environment)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    if stage.device == "cpu":
        if not entry_points(group="vllm.platform_plugins", name="omni_serve_cpu"):
            raise StartupError("On a CPU, omni-serve must be installed, so that vLLM finds its platform plugin.")
        os.environ[cpu.SWITCH] = "1"
