"""The models that draw. Each function takes the reference data, the folder to fill and a `TensorWriter`.

A part whose config is not in the reference data has its class's default sizes, or those given here.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from benchmarks.random_weights import files
from benchmarks.random_weights.tensors import TensorWriter, ToWeight, scaled
from tests.support import bagel, checkpoints, glm_image

_T5_HEAD_DIM = 64


def write_sana(data: Path, folder: Path, tensors: TensorWriter) -> None:
    """SANA 1.5 1.6B, with Gemma 2 2B."""
    source = data / "diffusion/SANA1.5_1.6B_1024px_diffusers"
    scheduler = diffusers.DPMSolverMultistepScheduler.from_pretrained(source / "scheduler")
    with torch.device("meta"):
        networks = {
            "text_encoder": transformers.Gemma2Model(transformers.Gemma2Config()),
            "transformer": _build(diffusers.SanaTransformer2DModel, source / "transformer"),
            "vae": _build(diffusers.AutoencoderDC, source / "vae"),
        }
    pipeline = diffusers.SanaPipeline(tokenizer=_gemma_tokenizer(data), scheduler=scheduler, **networks)
    _save(pipeline, folder, tensors, with_gemma)


def write_qwen_image(data: Path, folder: Path, tensors: TensorWriter) -> None:
    pipeline = diffusers.QwenImagePipeline(**_qwen_image_parts(data))
    _save(pipeline, folder, tensors, checkpoints.draw)


def write_qwen_image_edit(data: Path, folder: Path, tensors: TensorWriter) -> None:
    """As Qwen-Image-Edit-2511."""
    parts = _qwen_image_parts(data, zero_cond_t=True)
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    processor = transformers.Qwen2VLProcessor(images, parts["tokenizer"], videos)
    _save(diffusers.QwenImageEditPlusPipeline(processor=processor, **parts), folder, tensors, checkpoints.draw)


def write_glm_image(data: Path, folder: Path, tensors: TensorWriter) -> None:
    """With ByT5 small, and CogView4's sizes for the VAE."""
    config = transformers.GlmImageConfig()
    config.text_config.rope_parameters |= {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}
    num_codes = config.vq_config.num_embeddings
    processor = glm_image.processor(num_codes, config.text_config.vision_vocab_size)
    config.image_token_id = processor.image_token_id
    byt5 = transformers.T5Config(
        vocab_size=384, d_model=1472, d_ff=3584, num_layers=12, num_heads=6, feed_forward_proj="gated-gelu"
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75
    )
    with torch.device("meta"):
        networks = {
            "text_encoder": transformers.T5EncoderModel(byt5),
            "vision_language_encoder": transformers.GlmImageForConditionalGeneration(config),
            "transformer": _build(diffusers.GlmImageTransformer2DModel, data / "diffusion/GLM-Image/transformer"),
            "vae": diffusers.AutoencoderKL(
                block_out_channels=(128, 512, 1024, 1024), layers_per_block=3, latent_channels=16,
                down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
                mid_block_add_attention=False, use_quant_conv=False, use_post_quant_conv=False, sample_size=1024,
                latents_mean=[0.0] * 16, latents_std=[1.0] * 16,
            ),
        }  # fmt: skip
    networks["vision_language_encoder"].generation_config.update(do_sample=True, temperature=0.9, top_p=0.75)
    tokenizer = transformers.ByT5Tokenizer()
    pipeline = diffusers.GlmImagePipeline(tokenizer=tokenizer, processor=processor, scheduler=scheduler, **networks)
    # The stock pipeline fails if its prior draws a special token.
    _save(pipeline, folder, tensors, scaled(with_t5, "lm_head.weight", 0, slice(num_codes, None)))


def write_bagel(data: Path, folder: Path, tensors: TensorWriter) -> None:
    files.copy_vocabulary(data, folder, "tokenizer_config.json")
    files.write_json(folder, llm_config=bagel.FULL_LLM, vit_config=bagel.FULL_VIT)
    listings = bagel.full_listings()
    for name, dtype in (("ema.safetensors", torch.bfloat16), ("ae.safetensors", torch.float32)):
        tensors.safetensors(folder / name, listings[name], bagel.to_weight, dtype)


def write_sana_video(data: Path, folder: Path, tensors: TensorWriter) -> None:
    """SANA-Video 2B for 480p, with Gemma 2 2B and Wan's VAE."""
    source = data / "diffusion/SANA1.5_1.6B_1024px_diffusers"
    scheduler = diffusers.DPMSolverMultistepScheduler.from_pretrained(source / "scheduler", flow_shift=8.0)
    with torch.device("meta"):
        networks = {
            "text_encoder": transformers.Gemma2Model(transformers.Gemma2Config()),
            "transformer": diffusers.SanaVideoTransformer3DModel(mlp_ratio=3.0),
            "vae": diffusers.AutoencoderKLWan(),
        }
    pipeline = diffusers.SanaVideoPipeline(tokenizer=_gemma_tokenizer(data), scheduler=scheduler, **networks)
    _save(pipeline, folder, tensors, with_gemma)


def write_minimax_h3(data: Path, folder: Path, tensors: TensorWriter) -> None:
    """All but the encoder's text layers, which are narrowed to almost nothing and run once for a video.

    With them the files would have 129 GiB, which a host with 128 GiB of memory cannot keep in /dev/shm.
    """
    source = data / "diffusion/MiniMax-H3"
    config = transformers.Qwen3VLConfig.from_pretrained(source / "text_encoder")
    config.text_config.update({"intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1})
    tokenizer = _qwen_tokenizer(data)
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 256**2, "longest_edge": 4096**2})
    parts = {
        "tokenizer": tokenizer,
        "processor": transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor()),
        "scheduler": diffusers.MiniMaxH3Scheduler.from_pretrained(source / "scheduler"),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler.from_pretrained(source / "audio_scheduler"),
    }
    with torch.device("meta"):
        parts |= {
            "text_encoder": transformers.Qwen3VLForConditionalGeneration(config),
            "transformer": _build(diffusers.MiniMaxH3Transformer3DModel, source / "transformer"),
            "vae": _build(diffusers.AutoencoderKLMiniMaxH3, source / "vae"),
            "audio_vae": _build(diffusers.AutoencoderKLMiniMaxH3Audio, source / "audio_vae"),
        }
    shutil.copyfile(source / "modular_model_index.json", folder / "modular_model_index.json")
    _save_parts(parts, folder, tensors, checkpoints.draw)


def with_gemma(name: str, noise: torch.Tensor) -> torch.Tensor:
    """Gemma adds 1 to a norm's weight.

    With weights near 1, attention's logits would have a deviation of 4, and each layer would magnify rounding errors.
    """
    is_gemma_norm = name == "norm.weight" or (name.startswith("layers.") and name.endswith("layernorm.weight"))
    return checkpoints.draw(name, noise) - int(is_gemma_norm)


def with_t5(name: str, noise: torch.Tensor) -> torch.Tensor:
    """T5 does not scale attention's logits, so its queries' weights must, for the same reason as in `with_gemma`."""
    return checkpoints.draw(name, noise) * (_T5_HEAD_DIM**-0.5 if name.endswith("SelfAttention.q.weight") else 1)


def _build(network_class: Any, config_folder: Path, **changes: object) -> torch.nn.Module:
    return network_class.from_config(network_class.load_config(config_folder) | changes)


def _qwen_image_parts(data: Path, zero_cond_t: bool = False) -> dict[str, Any]:
    """With Qwen2.5-VL-7B."""
    source = data / "diffusion/Qwen-Image"
    text = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope}, vision_config={"hidden_size": 1280}
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(source / "scheduler")
    with torch.device("meta"):
        networks = {
            "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
            "transformer": _build(
                diffusers.QwenImageTransformer2DModel, source / "transformer", zero_cond_t=zero_cond_t
            ),
            "vae": diffusers.AutoencoderKLQwenImage(),
        }
    return {"tokenizer": _qwen_tokenizer(data), "scheduler": scheduler, **networks}


def _qwen_tokenizer(data: Path) -> Any:
    return transformers.Qwen2Tokenizer.from_pretrained(data / files.QWEN_TOKENIZER)


def _gemma_tokenizer(data: Path) -> Any:
    """Qwen's, with a BOS token like Gemma's. Without one, the empty negative prompt would be all padding."""
    tokenizer = _qwen_tokenizer(data)
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.add_bos_token = True
    return tokenizer


def _save(pipeline: Any, folder: Path, tensors: TensorWriter, to_weight: ToWeight) -> None:
    """What `save_pretrained` would write, for a pipeline whose networks are on the meta device."""
    pipeline.save_config(folder)
    _save_parts(pipeline.components, folder, tensors, to_weight)


def _save_parts(parts: Mapping[str, Any], folder: Path, tensors: TensorWriter, to_weight: ToWeight) -> None:
    for name, part in parts.items():
        if isinstance(part, diffusers.ModelMixin):
            part.save_config(folder / name)
            stem = "diffusion_pytorch_model"
        elif isinstance(part, transformers.PreTrainedModel):
            part.config.save_pretrained(folder / name)
            if part.can_generate():
                part.generation_config.save_pretrained(folder / name)
            stem = "model"
        else:
            part.save_pretrained(folder / name)
            continue
        stored = part.state_dict().keys() - (getattr(part, "all_tied_weights_keys", None) or {}).keys()
        listing = {key: tuple(tensor.shape) for key, tensor in part.state_dict().items() if key in stored}
        tensors.shards(folder / name / f"{stem}.safetensors", listing, to_weight, torch.bfloat16)
