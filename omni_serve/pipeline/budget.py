"""A device's memory is budgeted once, for all its stages, by the first worker to start on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import psutil
from msgspec.structs import replace

from omni_serve.errors import StartupError
from omni_serve.pipeline.config import PipelineConfig, Stage, VllmStage
from omni_serve.pipeline.stage import Footprint

GIB = 2**30
TOKENS_PER_STREAM = 256
"""KV cache for 20 seconds of speech. Longer streams borrow from shorter ones."""
_PROCESS_OVERHEAD = GIB
"""A CUDA context, its libraries' workspaces and our graphs."""


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    free_bytes: int
    has_bfloat16: bool

    @classmethod
    def probe(cls, name: str, share: float) -> "Device":
        if name == "cpu":
            memory = psutil.virtual_memory()
            return cls(name, min(memory.available, int(share * memory.total)), has_bfloat16=False)
        import torch

        if not torch.cuda.is_available():
            raise StartupError(f"PyTorch {torch.__version__} cannot use the GPU. The driver may be too old for it.")
        free, total = torch.cuda.mem_get_info()
        return cls(name, min(free, int(share * total)), torch.cuda.is_bf16_supported(including_emulation=False))


def budget(config: PipelineConfig, device: Device, networks: Mapping[str, str]) -> PipelineConfig:
    """Fill in dtype, concurrency and KV cache size for the stages on `device`, or say that they do not fit."""
    stages = [_with_dtype(stage, device) for stage in config.stages if stage.device == device.name]
    footprints: list[Footprint] = [
        resolve_name(networks[stage.name]).footprint(Path(str(stage.model)), stage.dtype) for stage in stages
    ]
    overhead = 0 if device.name == "cpu" else _PROCESS_OVERHEAD * len({stage.process for stage in stages})

    def need(concurrency: int) -> int:
        return overhead + sum(_bytes(_sized(s, concurrency), f) for s, f in zip(stages, footprints, strict=True))

    # A limit on one stage bounds the whole chain, so the others follow it.
    asked = min((stage.max_concurrency for stage in config.stages if stage.max_concurrency), default=None)
    choices = [asked] if asked else range(16 if device.name == "cpu" else 512, 0, -1)
    concurrency = next((choice for choice in choices if need(choice) <= device.free_bytes), None)
    if concurrency is None:
        raise StartupError(
            f"The model does not fit on {device.name}: it needs {need(choices[-1]) / GIB:.1f} GiB at a concurrency"
            f" of {choices[-1]}, and {device.free_bytes / GIB:.1f} GiB are free. Free some memory, serve a smaller"
            " model, or lower max_concurrency or max_context with --set."
        )
    sized = {stage.name: _sized(stage, concurrency) for stage in stages}
    return config.with_stages([sized.get(stage.name, stage) for stage in config.stages])


def _with_dtype(stage: Stage, device: Device) -> Stage:
    # Never float16: it overflows to NaN in these models.
    if stage.dtype == "bfloat16" and not device.has_bfloat16:
        raise StartupError(f"The stage '{stage.name}' asks for bfloat16, but {device.name} runs only float32.")
    return replace(stage, dtype=stage.dtype or ("bfloat16" if device.has_bfloat16 else "float32"))


def _sized(stage: Stage, concurrency: int) -> Stage:
    streams = stage.max_concurrency or concurrency
    if isinstance(stage, VllmStage):
        tokens = stage.kv_cache_tokens or stage.max_context + streams * TOKENS_PER_STREAM
        return replace(stage, max_concurrency=streams, kv_cache_tokens=tokens)
    return replace(stage, max_concurrency=streams)


def _bytes(stage: Stage, footprint: Footprint) -> int:
    tokens = stage.kv_cache_tokens if isinstance(stage, VllmStage) else None
    return footprint.fixed + footprint.per_stream * (stage.max_concurrency or 0) + footprint.per_token * (tokens or 0)
