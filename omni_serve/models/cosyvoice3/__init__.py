"""Fun-CosyVoice3: a Qwen2 talker, a flow-matching DiT from its codes to a mel spectrogram, and a HiFT vocoder."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.pipeline.config import shipped_configs

_FILES = (
    "cosyvoice3.yaml",
    "CosyVoice-BlankEN/config.json",
    "CosyVoice-BlankEN/vocab.json",
    "CosyVoice-BlankEN/merges.txt",
    "campplus.onnx",
    "speech_tokenizer_v3.onnx",
    "llm.pt",
    "flow.pt",
    "hift.pt",
)


def _stage_config(source: Checkpoint) -> Path | None:
    """A hub id is recognised by its name, so that starting any other model costs no request for this one's files."""
    is_ours = (source.folder / _FILES[0]).exists() if source.folder else "cosyvoice3" in source.model.lower()
    return shipped_configs()["cosyvoice3"] if is_ours else None


FAMILY = ModelFamily(
    name="cosyvoice3",
    adapter=f"{__name__}.adapter:CosyVoice3Adapter",
    networks={
        "reference": f"{__name__}.reference:Reference",
        "talker": f"{__name__}.talker:Talker",
        "flow": f"{__name__}.flow:Flow",
        "vocoder": f"{__name__}.vocoder:Vocoder",
    },
    stage_config=_stage_config,
    fetch=lambda source: source.fetch(*_FILES),
    description="Speech in a cloned voice, in nine languages, with instructions for dialect, emotion and pace.",
    licence="Apache-2.0",
    published=(PublishedModel("FunAudioLLM/Fun-CosyVoice3-0.5B-2512", memory_gib=3.8),),
)
