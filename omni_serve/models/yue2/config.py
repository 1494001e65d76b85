"""The vocabulary's landmarks, and the parts of the checkpoints' JSON files that inference needs."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from omni_serve.checkpoints import read_json
from omni_serve.layers.shape import TransformerShape

END_OF_TEXT = 151_643  # Text ids are those below it.
SCORE_START, SCORE_END = 151_847, 151_848
MUSIC_START, MUSIC_END = 151_851, 151_852
CODES = 32_768  # Their ids follow MUSIC_END.
SAMPLE_RATE, FRAME_SECONDS = 48_000, 0.04

_Count = Annotated[int, msgspec.Meta(ge=1)]


class ModelConfig(TransformerShape, frozen=True, kw_only=True):
    model_type: Literal["yue2"]
    vocab_size: Annotated[int, msgspec.Meta(gt=MUSIC_END + CODES)]
    latent_dim: int
    max_latent_frames: int
    timestep_shift: float

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        return read_json(folder / "config.json", cls)


class Preset(msgspec.Struct, frozen=True):
    temperature: Annotated[float, msgspec.Meta(ge=0)]
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)]
    top_k: int
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)]
    penalty_window: _Count
    min_tokens: Annotated[int, msgspec.Meta(ge=0)]
    max_tokens: _Count


class GenerationConfig(msgspec.Struct, frozen=True):
    abc: Preset
    semantic: Preset
    ode_steps: _Count
    ode_method: Literal["midpoint"]
    context: _Count

    @classmethod
    def read(cls, folder: Path) -> "GenerationConfig":
        return read_json(folder / "yue2_generation_config.json", cls)


class DecoderConfig(msgspec.Struct, frozen=True):
    channels: int
    c_mults: tuple[int, ...]
    strides: tuple[int, ...]
    latent_dim: int
    out_channels: Literal[2]
    final_tanh: bool


class VaeConfig(msgspec.Struct, frozen=True):
    model_type: Literal["yue2_vae"]
    sample_rate: Literal[48_000]
    downsampling_ratio: Literal[1920]
    decode_halo_frames: int
    decoder_config: DecoderConfig

    @classmethod
    def read(cls, folder: Path) -> "VaeConfig":
        return read_json(folder / "config.json", cls)
