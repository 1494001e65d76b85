"""The models that speak or sing. Each function takes the reference data, the folder to fill and a `TensorWriter`."""

import base64
import json
from pathlib import Path

import torch

from benchmarks.random_weights import files
from benchmarks.random_weights.tensors import TURN_MARK, TensorWriter, ToWeight, in_turns, scaled
from omni_serve.models.cosyvoice3.config import QWEN_FOLDER, ModelConfig
from omni_serve.models.minimax_music3.config import AUDIO_END_ID
from omni_serve.models.qwen.pretokenizer import PRETOKENIZE_REGEX
from omni_serve.models.voxtral_tts.config import END_CODE as VOXTRAL_END_CODE
from tests.support import checkpoints, cosyvoice3, dots_tts, fish_s2, glm_tts, minimax_music3, omnivoice, voxtral_tts
from tests.support.checkpoints import read_listing

_QWEN_CODES = 2048
_QWEN_TALKER_ROWS = 3072
_VOXTRAL_VOICE_POSITIONS = 150
_GLM_WORDS = 59_000
"""So that the speech codes fit the vocabulary after them."""


def qwen3_tts_ending_after(frames: int) -> ToWeight:
    """Weights whose first codes come in a cycle of so many turns, after which the end code outweighs the first."""
    head = "talker.codec_head.weight"
    turn = torch.arange(_QWEN_TALKER_ROWS) % frames
    turn[_QWEN_CODES:] = -1
    turns = dict.fromkeys(("talker.model.codec_embedding.weight", head), turn)
    ordered = in_turns(checkpoints.draw, layers="talker.model.layers.", turns=turns, head=head)

    def to_weight(name: str, noise: torch.Tensor) -> torch.Tensor:
        weight = ordered(name, noise)
        if name == head:
            weight[checkpoints.END_CODE, frames - 1] = 2 * TURN_MARK
        return weight

    return to_weight


def write_cosyvoice3(data: Path, folder: Path, tensors: TensorWriter) -> None:
    source = data / "cosyvoice3"
    files.copy_configs(source, folder)
    files.copy_vocabulary(data, folder / QWEN_FOLDER)
    cosyvoice3.write_speaker_encoder(folder / "campplus.onnx", files.CAMPPLUS_WIDTH)
    cosyvoice3.write_speech_tokenizer(folder / "speech_tokenizer_v3.onnx")
    # A repeated code is drawn again without top-k, so the other logits must also be far above those of the ends.
    ends = slice(ModelConfig.read(folder).llm.speech_token_size, None)
    to_weight = scaled(scaled(cosyvoice3.to_weight, "llm_decoder.weight", 8), "llm_decoder.weight", 0, ends)
    for name in ("llm", "flow", "hift"):
        tensors.pickle(folder / f"{name}.pt", read_listing(source / f"{name}.tensors.tsv"), to_weight)


def write_fish_s2(data: Path, folder: Path, tensors: TensorWriter) -> None:
    source = data / "fish-s2-pro"
    files.copy_configs(source, folder)
    config = json.loads((source / "config.json").read_text())
    end = config["eos_token_id"]
    added = {end - 1: "<|im_start|>", end: "<|im_end|>", config["audio_pad_token_id"] - 1: "<|voice|>"}
    added |= {config["semantic_start_token_id"] + code: f"<|semantic:{code}|>" for code in range(4096)}
    files.write_tokenizer(data, folder, files.in_order(added))
    to_weight = scaled(fish_s2.to_weight, "text_model.model.embeddings.weight", 0, end)
    tensors.shards(folder / "model.safetensors", read_listing(source / "tensors.tsv"), to_weight, torch.bfloat16)
    tensors.pickle(folder / "codec.pth", read_listing(source / "codec.tensors.tsv"), fish_s2.to_weight)


def write_voxtral_tts(data: Path, folder: Path, tensors: TensorWriter) -> None:
    source = data / "voxtral-tts"
    files.copy_configs(source, folder)
    params = json.loads((source / "params.json").read_text())
    voices = dict.fromkeys(params["multimodal"]["audio_tokenizer_args"]["voice"], _VOXTRAL_VOICE_POSITIONS)
    words = files.ranked_words(data, params["vocab_size"])
    tekken = {
        "config": {"pattern": PRETOKENIZE_REGEX, "num_vocab_tokens": len(words), "default_num_special_tokens": 1000},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(word).decode(), "token_str": None}
            for rank, word in enumerate(words)
        ],
    }
    voxtral_tts.write_tokenizer(folder, voices, params["vocab_size"], tekken)
    (folder / "voice_embedding").mkdir()
    for voice, length in voices.items():
        torch.save(cosyvoice3.noise(voice, (length, params["dim"])).bfloat16(), folder / f"voice_embedding/{voice}.pt")
    to_weight = scaled(checkpoints.draw, "acoustic_transformer.semantic_codebook_output.weight", 0, VOXTRAL_END_CODE)
    to_weight = scaled(to_weight, "audio_tokenizer.output_proj.conv.parametrizations.weight.original0", 0.04)
    listing = read_listing(source / "tensors.tsv")
    tensors.safetensors(folder / "consolidated.safetensors", listing, to_weight, torch.bfloat16)


def write_omnivoice(data: Path, folder: Path, tensors: TensorWriter) -> None:
    """Its text fixes the length of its speech."""
    source = data / "omnivoice"
    files.copy_configs(source, folder)
    files.write_tokenizer(data, folder, omnivoice.SPECIAL_TOKENS)

    def to_weight(name: str, noise: torch.Tensor) -> torch.Tensor:
        return 1025 * torch.arange(8) if name == "codebook_layer_offsets" else omnivoice.to_weight(name, noise)

    for part in ("", "audio_tokenizer"):
        listing = read_listing(source / part / "tensors.tsv")
        tensors.safetensors(folder / part / "model.safetensors", listing, to_weight, torch.float32)


def write_glm_tts(data: Path, folder: Path, tensors: TensorWriter) -> None:
    glm_tts.write_full_configs(folder, files.ranked_words(data, _GLM_WORDS))
    (folder / "frontend").mkdir()
    cosyvoice3.write_speaker_encoder(folder / "frontend/campplus.onnx", files.CAMPPLUS_WIDTH)
    listings = glm_tts.listings("full")
    end = _GLM_WORDS + glm_tts.ADDED.index("<|user|>")
    to_weight = scaled(glm_tts.to_weight, "model.embed_tokens.weight", 0, end)
    tensors.shards(folder / "llm/model.safetensors", listings["llm"], to_weight, torch.float32)
    tokenizer_file = folder / "speech_tokenizer/model.safetensors"
    tensors.safetensors(tokenizer_file, listings["speech_tokenizer"], glm_tts.to_weight, torch.float32)
    for name in ("flow", "hift"):
        tensors.pickle(folder / name / f"{name}.pt", listings[name], glm_tts.to_weight)


def write_dots_tts(data: Path, folder: Path, tensors: TensorWriter) -> None:
    """The MeanFlow checkpoint."""
    source = data / "dots-tts/mf"
    files.copy_configs(source, folder)
    added = json.loads((source / "added_tokens.json").read_text())
    files.write_tokenizer(data, folder, files.in_order({id_: token for token, id_ in added.items()}))
    dots_tts.write_latent_stats(folder, json.loads((source / "config.json").read_text())["latent_dim"])
    # The probability of the end is then always a half, which is under its threshold.
    to_weight = scaled(scaled(dots_tts.to_weight, "eos_proj.2.weight", 0), "eos_proj.2.bias", 0)
    for name, listing in dots_tts.published_listings(source).items():
        dtype = torch.bfloat16 if name == "model" else torch.float32
        tensors.safetensors(folder / f"{name}.safetensors", listing, to_weight, dtype)


def write_minimax_music3(data: Path, folder: Path, tensors: TensorWriter) -> None:
    source = data / "minimax-music3"
    files.copy_configs(source, folder)
    files.write_tokenizer(data, folder / "tokenizer", files.in_order(minimax_music3.ADDED_TOKENS))
    to_weight = scaled(minimax_music3.to_weight, "lm_head.weight", 0, AUDIO_END_ID)
    for component, write, stem, dtype in (
        ("language_model", tensors.shards, "model", torch.bfloat16),
        ("rvq_depth_decoder", tensors.safetensors, "diffusion_pytorch_model", torch.bfloat16),
        ("condition_encoder", tensors.safetensors, "diffusion_pytorch_model", torch.float32),
        ("transformer", tensors.shards, "diffusion_pytorch_model", torch.float32),
        ("vocoder", tensors.safetensors, "diffusion_pytorch_model", torch.float32),
    ):
        listing = read_listing(source / component / "tensors.tsv")
        write(folder / component / f"{stem}.safetensors", listing, to_weight, dtype)
