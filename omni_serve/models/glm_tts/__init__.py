"""GLM-TTS: a Llama talker, a flow-matching DiT from its codes to a mel spectrogram, and a HiFT vocoder."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.models.glm_tts import files
from omni_serve.pipeline.config import shipped_configs


def _stage_config(source: Checkpoint) -> Path | None:
    """A hub id is recognised by its name, so that starting any other model costs no request for this one's files."""
    is_ours = source.has(files.FLOW_CONFIG) if source.folder else "glm-tts" in source.model.lower()
    return shipped_configs()["glm-tts"] if is_ours else None


FAMILY = ModelFamily(
    name="glm_tts",
    adapter=f"{__name__}.adapter:GlmTtsAdapter",
    networks={
        "reference": f"{__name__}.reference:Reference",
        "talker": f"{__name__}.talker:Talker",
        "flow": f"{__name__}.flow:Flow",
        "vocoder": f"{__name__}.vocoder:Vocoder",
    },
    stage_config=_stage_config,
    fetch=files.fetch,
    description="Speech in a cloned voice, in Chinese and English.",
    licence="MIT",
    published=(PublishedModel("zai-org/GLM-TTS", memory_gib=7.7),),
)
