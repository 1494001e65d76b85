"""OmniVoice: a masked language model that speaks 646 languages, with the Higgs Audio 2 codec."""

from pathlib import Path

from omni_serve.checkpoints import Checkpoint
from omni_serve.models.family import ModelFamily, PublishedModel
from omni_serve.pipeline.config import shipped_configs

_FILES = ("config.json", "tokenizer.json", "audio_tokenizer/config.json", "audio_tokenizer/model.safetensors")


def _stage_config(source: Checkpoint) -> Path | None:
    return shipped_configs()["omnivoice"] if source.config().get("model_type") == "omnivoice" else None


def _fetch(source: Checkpoint) -> Path:
    source.fetch(*_FILES)
    return source.fetch_weights()


FAMILY = ModelFamily(
    name="omnivoice",
    adapter=f"{__name__}.adapter:OmniVoiceAdapter",
    networks={
        "reference": f"{__name__}.reference:Reference",
        "generator": f"{__name__}.generator:Generator",
        "decoder": f"{__name__}.decoder:Decoder",
    },
    stage_config=_stage_config,
    fetch=_fetch,
    description="Speech in 646 languages, in a cloned voice, a random one or one made from a list of attributes.",
    licence="CC BY-NC",
    licence_notice=(
        "OmniVoice's weights are for non-commercial use only (CC BY-NC), and its codec is under Boson AI's terms for"
        " Higgs Audio 2."
    ),
    published=(PublishedModel("k2-fsa/OmniVoice", memory_gib=6.3),),
)
