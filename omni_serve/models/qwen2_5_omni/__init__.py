"""Qwen2.5-Omni: a thinker that answers in text, a talker that follows its hidden states, a DiT and BigVGAN."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.models.qwen2_5_omni.config import SPEAKERS_FILE
from omni_serve.pipeline.config import shipped_configs


def _stage_config(source: Checkpoint) -> Path | None:
    """A fine-tune without a talker is left to the chat family."""
    config = source.config()
    speaks = config.get("model_type") == "qwen2_5_omni" and config.get("enable_audio_output", True)
    return shipped_configs()["qwen2.5-omni"] if speaks else None


def _fetch(source: Checkpoint) -> Path:
    source.fetch(SPEAKERS_FILE)
    return source.fetch_transformers_files()


FAMILY = ModelFamily(
    name="qwen2_5_omni",
    adapter=f"{__name__}.adapter:Qwen25OmniAdapter",
    networks={
        "thinker": f"{__name__}.thinker:Thinker",
        "talker": f"{__name__}.talker:Talker",
        "flow": f"{__name__}.flow:Flow",
        "vocoder": f"{__name__}.vocoder:Vocoder",
    },
    stage_config=_stage_config,
    fetch=_fetch,
    description="Chat with text, audio, images and video in, and text and speech out.",
    licence="Apache-2.0 for the 7B. The 3B is for research only.",
    published=(
        PublishedModel("Qwen/Qwen2.5-Omni-7B", memory_gib=29.2),
        PublishedModel("Qwen/Qwen2.5-Omni-3B", memory_gib=18.5),
    ),
)
