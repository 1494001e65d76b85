"""Qwen3-Omni: a thinker that answers text, audio and images in text, and a talker that speaks its answer."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.pipeline.config import shipped_configs


def _stage_config(source: Checkpoint) -> Path | None:
    return shipped_configs()["qwen3-omni"] if source.config().get("model_type") == "qwen3_omni_moe" else None


FAMILY = ModelFamily(
    name="qwen3_omni",
    adapter=f"{__name__}.adapter:Qwen3OmniAdapter",
    networks={
        "thinker": f"{__name__}.thinker:Thinker",
        "talker": f"{__name__}.talker:Talker",
        "code2wav": f"{__name__}.code2wav:Code2Wav",
    },
    stage_config=_stage_config,
    fetch=Checkpoint.fetch_transformers_files,
    description="Chat with text, audio and images in, and text and speech out.",
    licence="Apache-2.0",
    published=(PublishedModel("Qwen/Qwen3-Omni-30B-A3B-Instruct", memory_gib=74.4),),
)
