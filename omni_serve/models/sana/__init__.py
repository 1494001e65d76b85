"""SANA, SANA Sprint and SANA-Video: pictures and videos from a transformer with linear attention."""

from dataclasses import replace
from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.models.image import files
from omni_serve.pipeline.config import shipped_configs

SPRINT = "SanaSprintPipeline"


def _stage_config(source: Checkpoint) -> Path | None:
    return shipped_configs()["sana"] if files.pipeline_name(source) in ("SanaPipeline", SPRINT) else None


def _video_stage_config(source: Checkpoint) -> Path | None:
    return shipped_configs()["sana-video"] if files.pipeline_name(source) == "SanaVideoPipeline" else None


FAMILY = ModelFamily(
    name="sana",
    adapter=f"{__name__}.adapter:SanaAdapter",
    networks={"diffusion": f"{__name__}.network:Sana"},
    stage_config=_stage_config,
    fetch=files.fetch,
    description="Pictures from a prompt, in 20 steps, or with Sprint in 2.",
    licence="Each checkpoint's own, some non-commercial: see its model card. Gemma's terms apply to the text encoder.",
    licence_notice="Some SANA checkpoints are for non-commercial use, and Gemma's terms apply. See the model card.",
    published=(
        PublishedModel("Efficient-Large-Model/SANA1.5_1.6B_1024px_diffusers", memory_gib=14.4),
        PublishedModel("Efficient-Large-Model/Sana_Sprint_1.6B_1024px_diffusers"),
        PublishedModel("Efficient-Large-Model/Sana_600M_1024px_diffusers"),
    ),
)

VIDEO_FAMILY = replace(
    FAMILY,
    name="sana_video",
    adapter=f"{__name__}.adapter:SanaVideoAdapter",
    networks={"diffusion": f"{__name__}.video:SanaVideo"},
    stage_config=_video_stage_config,
    description="Silent videos of up to 8 seconds at 480p, from a prompt, and from a first frame.",
    published=(PublishedModel("Efficient-Large-Model/SANA-Video_2B_480p_diffusers"),),
)
