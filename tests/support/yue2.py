"""Seeded random YuE2 checkpoints in the published layout."""

import base64
import csv
import hashlib
import json
import shutil
import zlib

import numpy as np
import torch
from safetensors.torch import load_file, save_file

VOCABULARY, MUSIC_END = 184_704, 151_852
TOO_LONG = 60
"""In the tiny checkpoint, a song of this many frames meets a NaN during synthesis."""


def draw(name, shape, device="cpu"):
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    noise, leaf = torch.randn(shape, generator=generator, device=device), name.rpartition(".")[2]
    if leaf == "weight_g":
        return (0.5 if name.startswith("decoder.layers.8") else 0.7) * (1 + 0.1 * noise)
    if len(shape) == 1:
        return 0.1 * noise + (leaf == "weight")
    return (
        noise if "embed" in name and "time" not in name else noise * (3 if "lm_head" in name else 1) / shape[1] ** 0.5
    )


def write_weights(model, vae, listings, device="cpu"):
    """The composer never draws the end of a song: its score is far below the best."""
    tensors = {name: draw(name, shape, device).bfloat16().cpu() for name, shape in listings[0].items()}
    tensors["lm_head.weight"][MUSIC_END] = 0
    save_file(tensors, model / "model.safetensors")
    save_file({name: draw(name, shape, device).cpu() for name, shape in listings[1].items()}, vae / "model.safetensors")


def published_listings(data):
    with (data / "tensors.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return [
        {r["name"]: tuple(json.loads(r["shape"])) for r in rows if r["repo"] == repo}
        for repo in ("YuE2-3B", "YuE2-Vae")
    ]


def _copy(source, folder):
    return shutil.copytree(source, folder / source.name, copy_function=shutil.copyfile)


def write_full_size(folder, data, device):
    model, vae = _copy(data / "YuE2-3B", folder), _copy(data / "YuE2-Vae", folder)
    write_weights(model, vae, published_listings(data), device)
    return model, vae


def write_golden(folder, data, **changes):
    """The checkpoint that the golden data was made with. `changes` go into its generation config."""
    model, tables = (
        _copy(data / "golden/tiny/YuE2-3B", folder),
        json.loads((data / "golden/cases.json").read_text())["vocab_tables"],
    )
    shutil.copyfile(data / "YuE2-3B/qwen.tiktoken", model / "qwen.tiktoken")
    tensors = load_file(model / "model-without-vocab.safetensors")
    for name, divisor in {"model.embed_tokens.weight": 64, "lm_head.weight": 256}.items():
        noise = hashlib.shake_128(f"{tables['seed']}/{name}".encode()).digest(VOCABULARY * 64)
        table = np.frombuffer(noise, np.int8).reshape(VOCABULARY, 64) / divisor
        if name == "lm_head.weight":
            table[[*range(0, VOCABULARY, 512), 151_848, MUSIC_END]] *= 2
        tensors[name] = torch.from_numpy(table).bfloat16()
        assert (
            hashlib.sha256(tensors[name].view(torch.uint8).numpy()).hexdigest() == tables["sha256_of_bf16_bytes"][name]
        )
    save_file(tensors, model / "model.safetensors")
    config = json.loads((path := model / "yue2_generation_config.json").read_text())
    path.write_text(json.dumps(config | {k: config[k] | v if isinstance(v, dict) else v for k, v in changes.items()}))
    return model, data / "golden/tiny/YuE2-Vae"


def write_tiny(folder):
    model, vae, width, strides = folder / "model", folder / "vae", 16, [2, 2, 4, 4, 5, 6]
    preset = {"temperature": 1.0, "top_p": 0.95, "top_k": 50, "repetition_penalty": 1.2, "penalty_window": 5}
    shape = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"num_key_value_heads": 1, "head_dim": 32, "rope_theta": 1e6, "vocab_size": VOCABULARY}
    decoder = {
        "channels": 2,
        "c_mults": [1] * 6,
        "strides": strides,
        "latent_dim": 4,
        "out_channels": 2,
        "final_tanh": False,
    }
    files = {
        model / "config.json": {"model_type": "yue2", "latent_dim": 4, "max_latent_frames": 99, "timestep_shift": 1.0}
        | shape,
        model / "yue2_generation_config.json": {"ode_steps": 200, "ode_method": "midpoint", "context": 400}
        | {
            "abc": preset | {"min_tokens": 4, "max_tokens": 6},
            "semantic": preset | {"min_tokens": 5, "max_tokens": 100},
        },
        vae / "config.json": {"model_type": "yue2_vae", "sample_rate": 48_000, "downsampling_ratio": 1920}
        | {"decode_halo_frames": 16, "decoder_config": decoder},
    }
    for path, content in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
    tokens = [*(bytes([n]) for n in range(256)), *(b"<%d>" % n for n in range(256, 151_643))]
    (model / "qwen.tiktoken").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), n) for n, t in enumerate(tokens)))
    write_weights(model, vae, (_model_listing(width), _vae_listing(strides)))
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["latent_pos_embed.pe"][TOO_LONG] = torch.nan
    save_file(tensors, model / "model.safetensors")
    return model, vae


def _model_listing(width):
    attention = {"q_proj": (64, width), "k_proj": (32, width), "v_proj": (32, width), "o_proj": (width, 64)}
    attention |= {"q_norm": (32,), "k_norm": (32,)}
    mlp = {"gate_proj": (32, width), "up_proj": (32, width), "down_proj": (width, 32)}
    norms = ("input_layernorm", "post_attention_layernorm", "nar_input_layernorm", "nar_pre_mlp_layernorm")
    layer = dict.fromkeys(norms, (width,))
    for twin in ("", "nar_"):
        layer |= {f"{twin}self_attn.{name}": shape for name, shape in attention.items()}
        layer |= {f"{twin}mlp.{name}": shape for name, shape in mlp.items()}
    biased = {
        "vae2llm": (width, 4),
        "llm2vae": (4, width),
        "time_embedder.mlp.0": (width, 256),
        "time_embedder.mlp.2": (width, width),
    }
    weights = {f"model.layers.0.{name}": shape for name, shape in layer.items()} | biased | {"model.norm": (width,)}
    weights |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, width))
    listing = {f"{name}.weight": shape for name, shape in weights.items()} | {"latent_pos_embed.pe": (99, width)}
    return listing | {f"{name}.bias": shape[:1] for name, shape in biased.items()}


def _vae_listing(strides):
    convolutions, snakes = {"0": (2, 4, 7), "8": (2, 2, 7)}, ["7"]
    for block, stride in enumerate(reversed(strides), 1):
        convolutions[f"{block}.layers.1"] = (2, 2, 2 * stride)
        snakes.append(f"{block}.layers.0")
        for unit in (f"{block}.layers.{n}.layers" for n in (2, 3, 4)):
            convolutions |= {f"{unit}.1": (2, 2, 7), f"{unit}.3": (2, 2, 1)}
            snakes += [f"{unit}.0", f"{unit}.2"]
    listing = {f"{name}.{leaf}": (2,) for name in snakes for leaf in ("alpha", "beta")}
    for name, shape in convolutions.items():
        listing |= {f"{name}.weight_v": shape, f"{name}.weight_g": (2, 1, 1), f"{name}.bias": (2,)}
    return {f"decoder.layers.{name}": shape for name, shape in listing.items() if name != "8.bias"}
