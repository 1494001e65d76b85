"""A device's memory is budgeted once, for all its stages, by the first worker to start on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import psutil
from msgspec.structs import replace

from omni_serve.errors import StartupError
from omni_serve.pipeline.config import CachedStage, PipelineConfig, Stage
from omni_serve.pipeline.stage import Footprint

GIB = 2**30
_PROCESS_OVERHEAD = 7 * GIB // 4
"""A CUDA context, its libraries' workspaces and our graphs took up to 1.6 GiB on an H100."""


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
    # A limit on one stage bounds its whole chain, so the others follow it.
    stages: list[Stage] = []
    for chain in config.chains.values():
        asked = min((stage.max_concurrency for stage in chain if stage.max_concurrency), default=None)
        ours = (_with_dtype(stage, device) for stage in chain if stage.device == device.name)
        stages += [replace(stage, max_concurrency=stage.max_concurrency or asked) for stage in ours]
    footprints: list[Footprint] = [
        resolve_name(networks[stage.name]).footprint(Path(str(stage.model)), stage.dtype) for stage in stages
    ]
    overhead = 0 if device.name == "cpu" else _PROCESS_OVERHEAD * len({stage.process for stage in stages})

    def need(concurrency: int) -> int:
        return overhead + sum(_bytes(_sized(s, f, concurrency), f) for s, f in zip(stages, footprints, strict=True))

    most = min(16 if device.name == "cpu" else 512, *(footprint.most_streams for footprint in footprints))
    fixed = [stage.max_concurrency for stage in stages if stage.max_concurrency]
    choices = [min(fixed)] if len(fixed) == len(stages) else range(most, 0, -1)
    concurrency = next((choice for choice in choices if need(choice) <= device.free_bytes), None)
    if concurrency is None:
        raise StartupError(
            f"The model does not fit on {device.name}: it needs {need(choices[-1]) / GIB:.1f} GiB at a concurrency"
            f" of {choices[-1]}, and {device.free_bytes / GIB:.1f} GiB are free. Free some memory, serve a smaller"
            " model, or lower max_concurrency or max_context with --set."
        )
    sized = {s.name: _sized(s, f, concurrency) for s, f in zip(stages, footprints, strict=True)}
    return config.with_stages([sized.get(stage.name, stage) for stage in config.stages])


def _with_dtype(stage: Stage, device: Device) -> Stage:
    # Never float16: it overflows to NaN in these models.
    if stage.dtype == "bfloat16" and not device.has_bfloat16:
        raise StartupError(f"The stage '{stage.name}' asks for bfloat16, but {device.name} runs only float32.")
    return replace(stage, dtype=stage.dtype or ("bfloat16" if device.has_bfloat16 else "float32"))


def _sized(stage: Stage, footprint: Footprint, concurrency: int) -> Stage:
    streams = stage.max_concurrency or concurrency
    if isinstance(stage, CachedStage):
        tokens = stage.kv_cache_tokens or stage.max_context + streams * footprint.tokens_per_stream
        return replace(stage, max_concurrency=streams, kv_cache_tokens=tokens)
    return replace(stage, max_concurrency=streams)


def _bytes(stage: Stage, footprint: Footprint) -> int:
    tokens = stage.kv_cache_tokens if isinstance(stage, CachedStage) else None
    whole = footprint.fixed + footprint.per_stream * (stage.max_concurrency or 0) + footprint.per_token * (tokens or 0)
    return whole // stage.gpus
