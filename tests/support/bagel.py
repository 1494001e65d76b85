"""Bagel's published layout at any size, a seeded tiny checkpoint in it, and the requests that its maker's code drew.

EXPECTED holds those pictures, from github.com/ByteDance-Seed/Bagel at 056b5fd51a88c1eb4547318609e25d40080fcf87 with its
notebook's settings. It ran on a CPU, with float32 in place of bfloat16 and PyTorch's attention in place of flash_attn.
"""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from omni_serve.layers.weights import Weights

EXPECTED = Path(__file__).parents[1] / "oracle/expected/bagel.npz"
_QUICK = {"prompt": "A fox in the fog", "size": "64x64", "num_inference_steps": 8, "seed": 1}
_EDIT = {"prompt": "At night.", "num_inference_steps": 4, "seed": 2, "image": (90, 14)}
CASES = {
    "quick": _QUICK,
    "default_steps": {"prompt": "Ice, cafe\u0301 \u96ea 42\n", "size": "64x64", "seed": 2**40},
    "unguided": _QUICK | {"guidance_scale": 1},
    "tall": _QUICK | {"size": "64x96", "guidance_scale": 7, "num_inference_steps": 5},
    "edit": _EDIT,
    "edit_sized": _EDIT | {"size": "64x64", "guidance_scale": 2.5, "image": (150, 700)},
    "edit_unguided": _EDIT | {"size": "64x64", "guidance_scale": 1},
}
"""The fields of each request. An `image` is the width and the height of a `source`."""

FULL_LLM = {
    "architectures": ["Qwen2ForCausalLM"], "attention_dropout": 0.0, "bos_token_id": 151643, "eos_token_id": 151645,
    "hidden_act": "silu", "hidden_size": 3584, "initializer_range": 0.02, "intermediate_size": 18944,
    "max_position_embeddings": 32768, "max_window_layers": 28, "model_type": "qwen2", "num_attention_heads": 28,
    "num_hidden_layers": 28, "num_key_value_heads": 4, "rms_norm_eps": 1e-06, "rope_theta": 1000000.0,
    "sliding_window": 131072, "tie_word_embeddings": False, "torch_dtype": "bfloat16",
    "transformers_version": "4.43.1", "use_cache": True, "use_sliding_window": False, "vocab_size": 152064,
}  # fmt: skip
FULL_VIT = {
    "hidden_size": 1152, "image_size": 980, "intermediate_size": 4304, "model_type": "siglip_vision_model",
    "num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14,
}  # fmt: skip
FULL_VAE = (128, 256, 512, 512)
TINY_LLM = FULL_LLM | {
    "hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2,
    "num_hidden_layers": 3, "vocab_size": 272, "bos_token_id": 260, "eos_token_id": 262,
}  # fmt: skip
TINY_VIT = FULL_VIT | {
    "hidden_size": 16, "image_size": 238, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3,
}  # fmt: skip
TINY_VAE = (32, 32, 64, 64)
TINY_SIDE = 16
"""Of the table of the latents' positions, which holds a picture of 256x256. The published one's is 64."""


def source(width, height):
    """Smooth colours with grain, so that the way in which it is resized matters."""
    random = np.random.default_rng(0)
    smooth = Image.fromarray(random.integers(0, 192, (3, 4, 3), np.uint8)).resize((width, height), Image.BILINEAR)
    return Image.fromarray(np.asarray(smooth) + random.integers(0, 64, (height, width, 3), np.uint8))


def _biased(name, outputs, *inputs):
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}


def listing(llm, vit, latent_side):
    """The shapes in ema.safetensors."""
    width, inner, vit_width = llm["hidden_size"], llm["intermediate_size"], vit["hidden_size"]
    head = width // llm["num_attention_heads"]
    kv = head * llm["num_key_value_heads"]
    vit_positions = (vit["image_size"] // vit["patch_size"]) ** 2
    siglip = "vit_model.vision_model"
    shapes = {
        "language_model.model.embed_tokens.weight": (llm["vocab_size"], width),
        "language_model.lm_head.weight": (llm["vocab_size"], width),
        "latent_pos_embed.pos_embed": (latent_side**2, width),
        "vit_pos_embed.pos_embed": (vit_positions, width),
        f"{siglip}.embeddings.position_embedding.weight": (vit_positions, vit_width),
        **_biased(f"{siglip}.embeddings.patch_embedding", vit_width, 3 * vit["patch_size"] ** 2),
        **_biased(f"{siglip}.post_layernorm", vit_width),
        **_biased("connector.fc1", width, vit_width),
        **_biased("connector.fc2", width, width),
        **_biased("time_embedder.mlp.0", width, 256),
        **_biased("time_embedder.mlp.2", width, width),
        **_biased("vae2llm", width, 64),
        **_biased("llm2vae", 64, width),
    }
    for expert in ("", "_moe_gen"):
        shapes[f"language_model.model.norm{expert}.weight"] = (width,)
        for index in range(llm["num_hidden_layers"]):
            layer = f"language_model.model.layers.{index}"
            for name, outputs in (("q", width), ("k", kv), ("v", kv)):
                shapes |= _biased(f"{layer}.self_attn.{name}_proj{expert}", outputs, width)
            shapes |= {
                f"{layer}.self_attn.o_proj{expert}.weight": (width, width),
                f"{layer}.self_attn.q_norm{expert}.weight": (head,),
                f"{layer}.self_attn.k_norm{expert}.weight": (head,),
                f"{layer}.input_layernorm{expert}.weight": (width,),
                f"{layer}.post_attention_layernorm{expert}.weight": (width,),
                f"{layer}.mlp{expert}.gate_proj.weight": (inner, width),
                f"{layer}.mlp{expert}.up_proj.weight": (inner, width),
                f"{layer}.mlp{expert}.down_proj.weight": (width, inner),
            }
    for index in range(vit["num_hidden_layers"] - 1):
        layer = f"{siglip}.encoder.layers.{index}"
        for name in ("q", "k", "v", "out"):
            shapes |= _biased(f"{layer}.self_attn.{name}_proj", vit_width, vit_width)
        shapes |= _biased(f"{layer}.layer_norm1", vit_width) | _biased(f"{layer}.layer_norm2", vit_width)
        shapes |= _biased(f"{layer}.mlp.fc1", vit["intermediate_size"], vit_width)
        shapes |= _biased(f"{layer}.mlp.fc2", vit_width, vit["intermediate_size"])
    return shapes


def vae_listing(channels):
    """The shapes in ae.safetensors."""
    shapes = {}

    def resnet(name, inputs, outputs):
        shapes.update(_biased(f"{name}.norm1", inputs) | _biased(f"{name}.conv1", outputs, inputs, 3, 3))
        shapes.update(_biased(f"{name}.norm2", outputs) | _biased(f"{name}.conv2", outputs, outputs, 3, 3))
        if inputs != outputs:
            shapes.update(_biased(f"{name}.nin_shortcut", outputs, inputs, 1, 1))

    first, last = channels[0], channels[-1]
    for level, width in enumerate(channels):
        for block in range(2):
            resnet(f"encoder.down.{level}.block.{block}", width if block else channels[max(level - 1, 0)], width)
        for block in range(3):
            resnet(f"decoder.up.{level}.block.{block}", width if block else channels[min(level + 1, 3)], width)
        if level < 3:
            shapes |= _biased(f"encoder.down.{level}.downsample.conv", width, width, 3, 3)
        if level > 0:
            shapes |= _biased(f"decoder.up.{level}.upsample.conv", width, width, 3, 3)
    for half, conv_in, conv_out in (("encoder", (first, 3), (32, last)), ("decoder", (last, 16), (3, first))):
        shapes |= _biased(f"{half}.conv_in", *conv_in, 3, 3) | _biased(f"{half}.conv_out", *conv_out, 3, 3)
        shapes |= _biased(f"{half}.norm_out", conv_out[1]) | _biased(f"{half}.mid.attn_1.norm", last)
        resnet(f"{half}.mid.block_1", last, last)
        resnet(f"{half}.mid.block_2", last, last)
        for name in ("q", "k", "v", "proj_out"):
            shapes |= _biased(f"{half}.mid.attn_1.{name}", last, last, 1, 1)
    return shapes


def full_listings():
    return {"ema.safetensors": listing(FULL_LLM, FULL_VIT, 64), "ae.safetensors": vae_listing(FULL_VAE)}


def open_full(path, device, dtype):
    """In place of `Weights.open`: tensors of the published shapes, with no numbers in them."""
    shapes = full_listings()[path.name]
    meta = torch.device("meta")
    return Weights(path.name, shapes, lambda name: torch.empty(shapes[name], device=meta), meta, getattr(torch, dtype))


def write_settings(folder, llm, vit):
    """Everything but the weights. The tokenizer is a small one in the spelling of Qwen2.5's."""
    folder.mkdir(exist_ok=True)
    merges = ["f o", "\u0120 fo", "t h", "i n"]
    tokens = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges)]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
    added = {index: {"content": token, "special": True} for index, token in enumerate(special, len(tokens))}
    files = {
        "llm_config.json": llm,
        "vit_config.json": vit,
        "vocab.json": {token: index for index, token in enumerate(tokens)},
        "tokenizer_config.json": {"added_tokens_decoder": added, "additional_special_tokens": special[1:]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text("\n".join(merges) + "\n", encoding="utf-8")
    (folder / "config.json").write_text('{"name": ["BAGEL-7B-MoT"],}')  # As in the first revisions.
    return folder


def to_weight(name, noise):
    if noise.ndim == 1:
        mean = 1.5 if "q_norm" in name else 1  # Sharp attention, so that a few tokens of text are not drowned.
        return 0.2 * noise + (mean if name.endswith("weight") else 0)
    is_table = any(part in name for part in ("embed_tokens", "pos_embed", "position_embedding"))
    return noise if is_table else noise * noise[0].numel() ** -0.5


def write_tiny(folder):
    random = np.random.default_rng(0)

    def draw(name, shape):
        return to_weight(name, torch.from_numpy(random.standard_normal(shape, np.float32)))

    write_settings(folder, TINY_LLM, TINY_VIT)
    shapes = listing(TINY_LLM, TINY_VIT, TINY_SIDE)
    save_file({name: draw(name, shape).bfloat16() for name, shape in shapes.items()}, folder / "ema.safetensors")
    save_file({name: draw(name, shape) for name, shape in vae_listing(TINY_VAE).items()}, folder / "ae.safetensors")
    return folder
