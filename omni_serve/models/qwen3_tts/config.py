"""The parts of a checkpoint's JSON files that inference needs."""

from pathlib import Path
from typing import Literal

import msgspec

from omni_serve.checkpoints import read_json
from omni_serve.layers.shape import TransformerShape
from omni_serve.models.qwen.config import Code2WavConfig, PredictorConfig


class TalkerConfig(TransformerShape, frozen=True, kw_only=True):
    code_predictor_config: PredictorConfig
    vocab_size: int
    num_code_groups: int
    text_vocab_size: int
    text_hidden_size: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int]
    spk_id: dict[str, int] = {}
    spk_is_dialect: dict[str, str | bool] = {}


class SpeakerEncoderConfig(msgspec.Struct, frozen=True):
    """The published configs leave most of these out."""

    mel_dim: int = 128
    enc_dim: int = 1024
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128


class ModelConfig(msgspec.Struct, frozen=True):
    tokenizer_type: Literal["qwen3_tts_tokenizer_12hz"]
    tts_model_type: Literal["custom_voice", "voice_design", "base"]
    tts_model_size: str
    im_start_token_id: int
    im_end_token_id: int
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int
    talker_config: TalkerConfig
    speaker_encoder_config: SpeakerEncoderConfig = SpeakerEncoderConfig()

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        return read_json(folder / "config.json", cls)


class DecoderConfig(Code2WavConfig, frozen=True, kw_only=True):
    codebook_dim: int
    latent_dim: int


class EncoderConfig(TransformerShape, frozen=True, kw_only=True):
    norm_eps: float
    num_filters: int
    kernel_size: int
    residual_kernel_size: int
    last_kernel_size: int
    compress: int
    num_residual_layers: Literal[1]
    upsampling_ratios: tuple[int, ...]
    codebook_size: int
    codebook_dim: int
    num_quantizers: int


class CodecConfig(msgspec.Struct, frozen=True):
    input_sample_rate: Literal[24_000]
    output_sample_rate: Literal[24_000]
    decode_upsample_rate: int  # samples a frame
    encoder_valid_num_quantizers: int
    decoder_config: DecoderConfig
    encoder_config: EncoderConfig

    @classmethod
    def read(cls, folder: Path) -> "CodecConfig":
        return read_json(folder / "speech_tokenizer/config.json", cls)

    @property
    def frame_seconds(self) -> float:
        return self.decode_upsample_rate / self.output_sample_rate
