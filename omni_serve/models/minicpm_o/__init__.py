"""MiniCPM-o 4.5: a Qwen3 that hears and sees, a Llama that speaks its reply ten tokens at a time, and Token2wav."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.models.minicpm_o.config import ASSETS, VOICE_CLIPS, ModelConfig
from omni_serve.models.token2wav.config import FILES
from omni_serve.pipeline.config import shipped_configs


def _stage_config(source: Checkpoint) -> Path | None:
    return shipped_configs()["minicpm-o"] if source.config().get("model_type") == "minicpmo" else None


def _fetch(source: Checkpoint) -> Path:
    ModelConfig.read(source.fetch("config.json"))  # Another version is refused for that, and not for a missing file.
    source.fetch("preprocessor_config.json", "tokenizer_config.json", *(f"{ASSETS}/{name}" for name in FILES))
    source.fetch_matching(*VOICE_CLIPS.values())
    return source.fetch_transformers_files()


FAMILY = ModelFamily(
    name="minicpm_o",
    adapter=f"{__name__}.adapter:MiniCpmAdapter",
    networks={
        "reference": f"{__name__}.token2wav:Reference",
        "thinker": f"{__name__}.thinker:Thinker",
        "talker": f"{__name__}.talker:Talker",
        "flow": f"{__name__}.token2wav:Flow",
        "vocoder": f"{__name__}.token2wav:Vocoder",
    },
    stage_config=_stage_config,
    fetch=_fetch,
    description="Chat with text, audio and images in, and text and speech in a cloned voice out.",
    licence="Apache-2.0",
    published=(PublishedModel("openbmb/MiniCPM-o-4_5", memory_gib=27.9),),
)
