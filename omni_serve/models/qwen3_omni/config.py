"""The parts of config.json that the talker and Code2Wav need, in the spellings of transformers 4 and 5."""

from pathlib import Path
from typing import Any

import msgspec

from omni_serve.checkpoints import read_json
from omni_serve.errors import StartupError
from omni_serve.layers.shape import TransformerShape
from omni_serve.models.qwen.config import Code2WavConfig, PredictorConfig


class TalkerShape(TransformerShape, frozen=True, kw_only=True):
    vocab_size: int
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    norm_topk_prob: bool
    mrope_section: tuple[int, int, int]


class TalkerConfig(msgspec.Struct, frozen=True):
    text_config: TalkerShape
    code_predictor_config: PredictorConfig
    accept_hidden_layer: int
    num_code_groups: int
    thinker_hidden_size: int
    speaker_id: dict[str, int]
    codec_bos_id: int
    codec_eos_token_id: int
    codec_nothink_id: int
    codec_pad_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int


class _Vocabulary(msgspec.Struct, frozen=True):
    vocab_size: int


class _ThinkerConfig(msgspec.Struct, frozen=True):
    text_config: _Vocabulary


class ModelConfig(msgspec.Struct, frozen=True):
    thinker_config: _ThinkerConfig
    talker_config: TalkerConfig
    code2wav_config: Code2WavConfig
    im_start_token_id: int
    user_token_id: int
    assistant_token_id: int
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        config = read_json(folder / "config.json", dict[str, Any])
        if not config.get("enable_audio_output", True):
            raise StartupError(f"{folder} has no talker. Use the Instruct checkpoint of Qwen3-Omni.")
        try:
            return msgspec.convert(_respelled(config), cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"Cannot read {folder / 'config.json'}: {error}") from None


def _respelled(config: dict[str, Any]) -> dict[str, Any]:
    config = {key: _respelled(value) if isinstance(value, dict) else value for key, value in config.items()}
    config |= (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    if "num_local_experts" in config:
        config["num_experts"] = config["num_local_experts"]
    if "num_attention_heads" in config and not config.get("head_dim"):
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    return config
