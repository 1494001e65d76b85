"""Qwen-Image, and its checkpoints that edit pictures."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.models.image import files
from omni_serve.pipeline.config import shipped_configs

EDIT_PLUS = "QwenImageEditPlusPipeline"
MAX_SOURCES = {"QwenImagePipeline": 0, "QwenImageEditPipeline": 1, EDIT_PLUS: 3}
"""How many pictures each of the pipelines edits at once."""
MAX_PIXELS = 1536 * 1536
"""It holds all the sizes that the maker uses, such as 1328x1328 and 1664x928."""


def _stage_config(source: Checkpoint) -> Path | None:
    return shipped_configs()["qwen-image"] if files.pipeline_name(source) in MAX_SOURCES else None


FAMILY = ModelFamily(
    name="qwen_image",
    adapter=f"{__name__}.adapter:QwenImageAdapter",
    networks={"diffusion": f"{__name__}.network:QwenImage"},
    stage_config=_stage_config,
    fetch=files.fetch,
    description="Pictures from a prompt, with legible text in them, or edits of up to three pictures.",
    licence="Apache-2.0",
    published=tuple(
        PublishedModel(f"Qwen/Qwen-Image{suffix}", memory_gib=67.0)
        for suffix in ("", "-2512", "-Edit", "-Edit-2509", "-Edit-2511")
    ),
)
