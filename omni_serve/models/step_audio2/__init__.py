"""Step-Audio 2: one Qwen2 that hears audio, and writes text and speech codes in turn. Token2wav speaks the codes."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models import token2wav
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.models.step_audio2.config import VOICE_CLIPS
from omni_serve.models.token2wav.config import FILES
from omni_serve.pipeline.config import shipped_configs


def _stage_config(source: Checkpoint) -> Path | None:
    return shipped_configs()["step-audio2"] if source.config().get("model_type") == "step_audio_2" else None


def _fetch(source: Checkpoint) -> Path:
    source.fetch(*FILES)
    source.fetch_matching(*VOICE_CLIPS.values())
    return source.fetch_transformers_files()


FAMILY = ModelFamily(
    name="step_audio2",
    adapter=f"{__name__}.adapter:StepAudio2Adapter",
    networks={"thinker": f"{__name__}.thinker:Thinker", **token2wav.NETWORKS},
    stage_config=_stage_config,
    fetch=_fetch,
    description="Chat with text and audio in, and text and speech in a cloned voice out.",
    licence="Apache-2.0",
    published=(PublishedModel("stepfun-ai/Step-Audio-2-mini", memory_gib=23.4),),
)
