"""Seeded tiny checkpoints in diffusers' layout, and the pictures that diffusers' own pipelines make from them."""

import base64
import functools
import io

import av
import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

MOST_DIFFERENCE = 2
"""Of 255, between a served picture and the pipeline's."""
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
QWEN_TOKENS += ["<|video_pad|>"]


def lively(network, gain=1.0):
    """Some layers start at zero or near it, and the prompt would then change nothing."""
    for parameter in network.parameters():
        if parameter.dim() > 1 and parameter[0].numel() > 1:
            torch.nn.init.normal_(parameter, std=gain * parameter[0].numel() ** -0.5)
    return network.eval()


def gemma():
    characters = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\N{LOWER ONE EIGHTH BLOCK}", "\n"]
    characters += map(chr, range(33, 127))
    tokenizer = transformers.GemmaTokenizer(
        vocab={c: i for i, c in enumerate(characters)}, merges=[], add_bos_token=True
    )
    text = transformers.Gemma2Config(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=1, head_dim=8,
    )  # fmt: skip
    return tokenizer, text


def flow_dpm_solver(shift):
    return diffusers.DPMSolverMultistepScheduler(
        flow_shift=shift, prediction_type="flow_prediction", use_flow_sigmas=True
    )


def write_sana_video(folder, num_layers=1):
    torch.manual_seed(0)
    tokenizer, text = gemma()
    transformer = diffusers.SanaVideoTransformer3DModel(
        in_channels=4, out_channels=4, num_attention_heads=1, attention_head_dim=12, num_layers=num_layers,
        num_cross_attention_heads=1, cross_attention_head_dim=12, cross_attention_dim=12, caption_channels=16,
    )  # fmt: skip
    vae = diffusers.AutoencoderKLWan(  # Its norms would magnify rounding if they were over only two channels.
        base_dim=4, z_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1,
        latents_mean=[0.3, -0.5, 0.1, 0.7], latents_std=[1.5, 2.5, 0.8, 1.1],
    )  # fmt: skip
    diffusers.SanaVideoPipeline(
        tokenizer=tokenizer,
        text_encoder=lively(transformers.Gemma2Model(text)),
        vae=lively(vae),
        transformer=lively(transformer),
        scheduler=flow_dpm_solver(8.0),
    ).save_pretrained(folder)
    return folder


def write_sana(folder, sprint=False):
    torch.manual_seed(0)
    tokenizer, text = gemma()
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=8, num_layers=2,
        num_cross_attention_heads=2, cross_attention_head_dim=8, cross_attention_dim=16, caption_channels=16,
        sample_size=32 if sprint else 16, qk_norm="rms_norm_across_heads", guidance_embeds=sprint,
    )  # fmt: skip
    blocks = {"block_types": "ResBlock", "block_out_channels": (4,) * 6, "qkv_multiscales": ((),) * 6}
    vae = diffusers.AutoencoderDC(
        latent_channels=4, upsample_block_type="interpolate", downsample_block_type="Conv", scaling_factor=0.41407,
        encoder_layers_per_block=(1,) * 6, decoder_layers_per_block=(0, 1, 1, 1, 1, 1),
        **{f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in blocks.items()},
    )  # fmt: skip
    (diffusers.SanaSprintPipeline if sprint else diffusers.SanaPipeline)(
        tokenizer=tokenizer,
        text_encoder=lively(transformers.Gemma2Model(text)),
        vae=vae,
        transformer=lively(transformer),
        scheduler=diffusers.SCMScheduler() if sprint else flow_dpm_solver(3.0),
    ).save_pretrained(folder, max_shard_size="40KB")
    return folder


def qwen_tokenizer():
    """With the ids of its special tokens."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    return tokenizer, dict(zip(QWEN_TOKENS, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True))


def write_qwen_image(folder, pipeline="QwenImagePipeline"):
    torch.manual_seed(0)
    tokenizer, ids = qwen_tokenizer()
    encoder = transformers.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(tokenizer) + 2, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
            "num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]},
        },
        vision_config={
            "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16,
            "fullatt_block_indexes": [],
        },
        image_token_id=ids["<|image_pad|>"], video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"], vision_end_token_id=ids["<|vision_end|>"],
    )  # fmt: skip
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=1 if "Edit" in pipeline else 2, attention_head_dim=16,
        num_attention_heads=1, joint_attention_dim=16, axes_dims_rope=(4, 6, 6), zero_cond_t="Plus" in pipeline,
    )  # fmt: skip
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=2, z_dim=4, dim_mult=[1, 1, 2, 2], num_res_blocks=1,
        latents_mean=[0.3, -0.5, 0.1, 0.7], latents_std=[1.5, 2.5, 0.8, 1.1],
    )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02
    )
    for block in lively(transformer).transformer_blocks:  # Otherwise the patches, which are more, drown the text.
        block.attn.norm_added_k.weight.data *= 3
        block.attn.add_v_proj.weight.data *= 3
    parts = {"scheduler": scheduler, "vae": lively(vae), "tokenizer": tokenizer, "transformer": transformer}
    if "Edit" in pipeline:
        parts["processor"] = transformers.Qwen2VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(),
            video_processor=transformers.Qwen2VLVideoProcessor(),
            tokenizer=tokenizer,
        )
    text_encoder = lively(transformers.Qwen2_5_VLForConditionalGeneration(encoder))
    built = getattr(diffusers, pipeline)(text_encoder=text_encoder, **parts)
    # One more token holds the end of the system message, so that the template has its published length in tokens.
    system_message = built.prompt_template_encode.removeprefix("<|im_start|>").partition("<|im_end|>")[0]
    tokenizer.add_tokens([system_message[built.prompt_template_encode_start_idx - 10 :], "assistant"])
    built.save_pretrained(folder)
    return folder


def kl_vae(**options):
    return diffusers.AutoencoderKL(
        block_out_channels=(4,) * 4, down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4, norm_num_groups=2, **options,
    )  # fmt: skip


def write_sdxl(folder):
    torch.manual_seed(0)
    alphabet = sorted(ByteLevel.alphabet())
    words = [*alphabet, *(f"{byte}</w>" for byte in alphabet), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={w: i for i, w in enumerate(words)}, merges=[], model_max_length=77)
    text = transformers.CLIPTextConfig(
        vocab_size=len(words), hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2,
        projection_dim=8, bos_token_id=len(words) - 2, eos_token_id=len(words) - 1,
    )  # fmt: skip
    unet = diffusers.UNet2DConditionModel(
        sample_size=16, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2, cross_attention_dim=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2, addition_embed_type="text_time", addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )  # fmt: skip
    vae = kl_vae()
    diffusers.StableDiffusionXLPipeline(
        vae=vae,
        text_encoder=transformers.CLIPTextModel(text),
        text_encoder_2=transformers.CLIPTextModelWithProjection(text),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        unet=lively(unet),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(),
    ).save_pretrained(folder)
    return folder


@functools.cache
def pipeline_of(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def oracle(folder, seed, size=None, **arguments):
    """What the stock pipeline makes of a request's fields."""
    if size:
        arguments["width"], arguments["height"] = map(int, size.split("x"))
    return np.asarray(pipeline_of(folder)(generator=torch.Generator().manual_seed(seed), **arguments).images[0])


def video_oracle(folder, seed, **arguments):
    """The stock pipeline's frames. With an `image`, it is the pipeline that starts from one."""
    pipeline = pipeline_of(folder)
    if "image" in arguments:
        pipeline = diffusers.SanaImageToVideoPipeline(**pipeline.components)
        pipeline.set_progress_bar_config(disable=True)
    return np.stack(pipeline(generator=torch.Generator().manual_seed(seed), **arguments).frames[0])


def frames_of(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def pixels_of(b64_json):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(b64_json))))


def difference(pixels, other):
    assert pixels.shape == other.shape
    return np.abs(pixels.astype(int) - other).max()


def photo(width, height, seed=0):
    """Smooth colours, which survive being resized and compressed."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, image_format="png", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()
