"""From what the operator typed to a stage config with its files on disk, and an adapter."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from msgspec.structs import replace

from omni_serve.checkpoints import Source
from omni_serve.errors import StartupError
from omni_serve.models.registry import Registry
from omni_serve.pipeline.config import PipelineConfig, load_config, shipped_configs
from omni_serve.pipeline.placement import gpu_count, place
from omni_serve.speech.adapter import SpeechAdapter

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Deployment:
    name: str
    config: PipelineConfig
    networks: dict[str, str]  # stage name to "module:Class"
    adapter: SpeechAdapter


def deploy(
    model: str | None, stage_config: Path | None, overrides: Sequence[str], memory_share: float | None = None
) -> Deployment:
    registry, shipped = Registry(), shipped_configs()
    if model is None and stage_config is None:
        model = _default_model()
    if model in shipped and stage_config is None:
        stage_config, model = shipped[model], None
    config = load_config(stage_config or registry.stage_config_for(Source(str(model))), overrides)
    config = place(replace(config, memory_share=memory_share or config.memory_share), gpu_count())
    name = model or config.model
    if name is None:
        raise StartupError(f"The stage config {stage_config} names no model. Give one on the command line.")
    family = registry.family(config.adapter)
    networks = {stage.name: registry.network(stage.network) for stage in config.stages}
    folder = str(family.fetch(Source(name)))
    stages = [
        replace(stage, model=str(networks[stage.name][0].fetch(Source(stage.model))) if stage.model else folder)
        for stage in config.stages
    ]
    config = replace(config, model=folder, stages=stages)
    classes = {stage: path for stage, (_, path) in networks.items()}
    return Deployment(name, config, classes, resolve_name(family.adapter)(config))


def _default_model() -> str:
    if gpu_count():
        log.info("No model was named and there is a CUDA GPU, so serving Qwen3-TTS 1.7B CustomVoice.")
        return "qwen3-tts"
    log.info("No model was named and there is no CUDA GPU, so serving Piper's en_US-ljspeech-medium on the CPU.")
    return "piper"
