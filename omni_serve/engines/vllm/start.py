"""Sets the environment that vLLM reads at import, then starts the engine."""

import os
import sys
from importlib.metadata import entry_points

from omni_serve.engines.vllm import cpu
from omni_serve.errors import StartupError
from omni_serve.pipeline.config import VllmStage
from omni_serve.pipeline.stage import Emit, Engine

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The engine shares its streams with the model runner.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Frames have their own sampler.
    "TRITON_F32_DEFAULT": "ieee",  # Else float32 attention rounds as float16 does.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}


def start_engine(stage: VllmStage, network: str, emit: Emit) -> Engine:
    if sys.platform != "linux":
        raise StartupError(f"The stage '{stage.name}' needs vLLM, which runs only on Linux.")
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    if stage.device == "cpu":
        if not entry_points(group="vllm.platform_plugins", name="omni_serve_cpu"):
            raise StartupError("On a CPU, omni-serve must be installed, so that vLLM finds its platform plugin.")
        os.environ[cpu.SWITCH] = "1"
    from omni_serve.engines.vllm.engine import VllmEngine

    return VllmEngine(stage, network, emit)
