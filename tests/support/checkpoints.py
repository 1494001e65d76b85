"""Seeded random Qwen3-TTS checkpoints in the published layout. The oracle's environment imports this too."""

import csv
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

EXPECTED = Path(__file__).parents[1] / "oracle/expected"
END_CODE = 2150
WORDS = ["assistant", "user", " the", " river", " morning", " quiet", " voice", " and"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
# The talker's width, and a gain on the end code's logit. The predictor is 32 wide, so one has no projection.
VARIANTS = {"custom_voice": (64, 1.0), "voice_design": (32, 2.2), "base": (64, 1.0)}


def vocabulary():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    symbols = {byte: chr(byte) for byte in printable} | {byte: chr(256 + n) for n, byte in enumerate(others)}
    tokens, merges = list(symbols.values()), []
    for word in WORDS:
        spelled = "".join(symbols[byte] for byte in word.encode())
        for length in range(2, len(spelled) + 1):
            if spelled[:length] not in tokens:
                tokens.append(spelled[:length])
                merges.append(f"{spelled[: length - 1]} {spelled[length - 1]}")
    return {token: index for index, token in enumerate(tokens)}, merges


def _transformer(width, layers, heads, kv_heads, head_dim, theta):
    return {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rope_theta": theta,
    }


def model_config(task):
    first, width = len(vocabulary()[0]), VARIANTS[task][0]
    presets = {"vivian": 3065, "ryan": 3061, "eric": 2875} if task == "custom_voice" else {}
    common = {"num_code_groups": 16, "rms_norm_eps": 1e-6}
    talker = {
        **_transformer(width, 2, 4, 2, 32, 1e6),
        **common,
        "code_predictor_config": _transformer(32, 2, 4, 2, 16, 1e6) | common | {"vocab_size": 2048},
        "rope_scaling": {"interleaved": True, "mrope_section": [6, 5, 5], "rope_type": "default", "type": "default"},
        "vocab_size": 3072,
        "text_hidden_size": 16,
        "text_vocab_size": first + len(SPECIAL),
        "codec_pad_id": 2148,
        "codec_bos_id": 2149,
        "codec_eos_token_id": END_CODE,
        "codec_think_id": 2154,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
        "codec_language_id": {"english": 2050, "chinese": 2055, "german": 2053, "sichuan_dialect": 2062},
        "spk_id": presets,
        "spk_is_dialect": {name: name == "eric" and "sichuan_dialect" for name in presets},
    }
    names = ["im_start_token_id", "im_end_token_id", "tts_pad_token_id", "tts_bos_token_id", "tts_eos_token_id"]
    config = {name: first + offset for offset, name in enumerate(names, 1)} | {
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": "1b7",
        "tts_model_type": task,
        "talker_config": talker,
    }
    if task == "base":
        sizes = {"enc_channels": [16, 16, 16, 16, 48], "enc_attention_channels": 8, "enc_se_channels": 8}
        config["speaker_encoder_config"] = {"enc_dim": width, "sample_rate": 24000, **sizes}
    return config


CODEC_CONFIG = {
    "architectures": ["Qwen3TTSTokenizerV2Model"],
    "model_type": "qwen3_tts_tokenizer_12hz",
    "encoder_valid_num_quantizers": 16,
    "input_sample_rate": 24000,
    "output_sample_rate": 24000,
    "decode_upsample_rate": 1920,
    "encode_downsample_rate": 1920,
    "decoder_config": {
        **_transformer(16, 2, 2, 2, 16, 1e4),
        "rms_norm_eps": 1e-5,
        "sliding_window": 72,
        "codebook_size": 2048,
        "codebook_dim": 16,
        "num_quantizers": 16,
        "latent_dim": 32,
        "decoder_dim": 64,
        "upsample_rates": [8, 5, 4, 3],
        "upsampling_ratios": [2, 2],
    },
    "encoder_config": {
        **_transformer(32, 2, 2, 2, 16, 1e4),
        "_frame_rate": 12.5,
        "norm_eps": 1e-5,
        "sliding_window": 250,
        "num_filters": 4,
        "kernel_size": 7,
        "residual_kernel_size": 3,
        "last_kernel_size": 3,
        "compress": 2,
        "num_residual_layers": 1,
        "upsampling_ratios": [8, 6, 5, 4],
        "upsample_groups": 32,
        "codebook_size": 2048,
        "codebook_dim": 8,
        "vector_quantization_hidden_dimension": 8,
        "num_quantizers": 18,
    },
}


def write_configs(folder, task):
    vocab, merges = vocabulary()
    sampling = {"temperature": 0.9, "top_p": 1.0, "top_k": 50}
    files = {
        "config.json": model_config(task),
        "generation_config.json": {"do_sample": True, "subtalker_dosample": True, "repetition_penalty": 1.05}
        | {"max_new_tokens": 8192, **sampling}
        | {f"subtalker_{key}": value for key, value in sampling.items()},
        "preprocessor_config.json": {"processor_class": "Qwen3TTSProcessor", "padding_side": "left"},
        "vocab.json": vocab,
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": {len(vocab) + n: {"content": t, "special": True} for n, t in enumerate(SPECIAL)},
        },
        "speech_tokenizer/config.json": CODEC_CONFIG,
        "speech_tokenizer/preprocessor_config.json": {
            "feature_extractor_type": "EncodecFeatureExtractor",
            "feature_size": 1,
            "sampling_rate": 24000,
            "return_attention_mask": True,
        },
    }
    (folder / "speech_tokenizer").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text("\n".join(merges) + "\n", encoding="utf-8")


def draw(name, noise):
    """Turn standard normal noise into a weight that keeps activations near 1, so that every layer matters."""
    shape, leaf = noise.shape, name.rpartition(".")[2]
    if leaf in ("scale", "gamma"):
        return 0.5 + 0.2 * noise.tanh()
    if leaf in ("cluster_usage", "initialized"):
        return 1 + 0.5 * noise.tanh()
    if leaf in ("embed_sum", "embedding_sum", "alpha", "beta") or "codec_embedding" in name:
        return 0.25 * noise
    if "text_embedding" in name:
        return noise
    if len(shape) == 1:
        return 0.02 * noise if leaf == "bias" else 1 + 0.1 * noise
    fan_in = noise[0].numel()
    if name.startswith("decoder.upsample") and name.endswith(".0.conv.weight"):
        fan_in = shape[0]
    elif name.startswith("decoder.decoder") and name.endswith("block.1.conv.weight"):
        fan_in = 2 * shape[0]
    gains = {"_head": 3, "conv2.conv": 0.3, "decoder.decoder.6": 0.06, "encoder.encoder.layers.0": 10}
    return noise * fan_in**-0.5 * next((gain for part, gain in gains.items() if part in name), 1)


def _stable_noise(name, shape):
    # RandomState, because NumPy promises never to change its streams.
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def _write_weights(folder, model, codec, noise, end_gain, to_weight=draw):
    tensors = {name: to_weight(name, noise(name, shape)).bfloat16().cpu() for name, shape in model.items()}
    tensors["talker.codec_head.weight"][END_CODE] *= end_gain
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tensors = {name: draw(name, noise(name, shape)).cpu() for name, shape in codec.items()}
    save_file(tensors, folder / "speech_tokenizer/model.safetensors", {"format": "pt"})


def read_listing(path):
    with path.open() as file:
        rows = csv.DictReader(file, delimiter="\t")
        return {row["name"]: tuple(map(int, row["shape"].split(","))) for row in rows}


def write_tiny(folder, task):
    """The tensors' names and shapes are those that the official classes gave the oracle."""
    write_configs(folder, task)
    listings = (read_listing(EXPECTED / f"{name}.tsv") for name in (task, "codec"))
    _write_weights(folder, *listings, _stable_noise, VARIANTS[task][1])
    return folder


def write_full_size(folder, reference_data, name, device, to_weight=None):
    """A published config and listing. Without `to_weight`, the weights never draw the end code."""
    shutil.copytree(reference_data / name, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for file in ("vocab.json", "merges.txt"):
        shutil.copyfile(reference_data / "tokenizer" / file, folder / file)
    generator = torch.Generator(device).manual_seed(0)
    listings = (read_listing(reference_data / part / "tensors.tsv") for part in (name, "speech_tokenizer"))

    def noise(_, shape):
        return torch.randn(shape, generator=generator, device=device)

    _write_weights(folder, *listings, noise, 1 if to_weight else 0, to_weight or draw)
    return folder


def write_tiny_base(folder):
    return write_tiny(folder, "base")
