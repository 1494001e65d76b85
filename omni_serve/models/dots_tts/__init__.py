"""dots.tts: speech at 48 kHz from continuous latents, in a cloned or a made-up voice."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.pipeline.config import shipped_configs


def _stage_config(source: Checkpoint) -> Path | None:
    return shipped_configs()["dots-tts"] if source.config().get("model_type") == "dots_tts" else None


def _fetch(source: Checkpoint) -> Path:
    source.fetch("config.json", "llm_config.json", "tokenizer.json", "latent_stats.pt")
    source.fetch("vocoder.safetensors", "speaker_encoder.safetensors")
    return source.fetch_weights()


FAMILY = ModelFamily(
    name="dots_tts",
    adapter=f"{__name__}.adapter:DotsTtsAdapter",
    networks={
        "reference": f"{__name__}.reference:Reference",
        "talker": f"{__name__}.talker:Talker",
        "code2wav": f"{__name__}.code2wav:Code2Wav",
    },
    stage_config=_stage_config,
    fetch=_fetch,
    description="Speech at 48 kHz in 24 languages that clones voices. The mf checkpoint is the fastest.",
    licence="Apache-2.0",
    published=(
        PublishedModel("dots-studio/dots.tts-mf", memory_gib=9.1),
        PublishedModel("dots-studio/dots.tts-soar", memory_gib=15.3),
        PublishedModel("dots-studio/dots.tts-base", memory_gib=15.3),
    ),
)
