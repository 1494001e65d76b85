"""A seeded tiny GLM-Image, and the codes and pictures that transformers and diffusers make from it.

The tokenizer and its chat template are stand-ins, with the published names of the special tokens.
"""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.diffusion import kl_vae, lively, oracle, pipeline_of

NUM_CODES = 64
HEAD_ROWS = NUM_CODES + 8
IMAGE_START, IMAGE_END = (f"<|dit_token_{NUM_CODES + offset}|>" for offset in (0, 1))
TEMPLATE = (
    "{% for item in messages[0].content %}{% if item.type == 'image' %}"
    f"{IMAGE_START}<|image|>{IMAGE_END}"
    "{% else %}{{ item.text }}{% endif %}{% endfor %}"
)


def processor(num_codes=NUM_CODES, head_rows=HEAD_ROWS):
    code_tokens = [f"<|dit_token_{code}|>" for code in range(head_rows)]
    start, end = code_tokens[num_codes : num_codes + 2]
    words = [*code_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_tokens(code_tokens)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=start, eos_token=end, pad_token="<|endoftext|>",
        extra_special_tokens={"image_token": "<|image|>", "grid_bos_token": "<sop>", "grid_eos_token": "<eop>"},
    )  # fmt: skip
    images = transformers.GlmImageImageProcessor(
        patch_size=16, temporal_patch_size=1, merge_size=1, min_pixels=64**2, max_pixels=2048**2
    )
    template = TEMPLATE.replace(IMAGE_START, start).replace(IMAGE_END, end)
    return transformers.GlmImageProcessor(images, tokenizer, chat_template=template)


def write_tiny(folder):
    """Its prior is greedy, through a top-k of 1, so that the stock pipeline draws the same codes as we do."""
    torch.manual_seed(0)
    tiny_processor = processor()
    config = transformers.GlmImageConfig(
        text_config={
            "vocab_size": len(tiny_processor.tokenizer), "vision_vocab_size": HEAD_ROWS, "hidden_size": 64,
            "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
            "pad_token_id": tiny_processor.tokenizer.pad_token_id, "eos_token_id": NUM_CODES + 1,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 30, "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5,
            },
        },
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "image_size": 128},
        vq_config={"embed_dim": 8, "num_embeddings": NUM_CODES, "latent_channels": 16},
        image_token_id=tiny_processor.image_token_id, image_start_token_id=NUM_CODES, image_end_token_id=NUM_CODES + 1,
    )  # fmt: skip
    prior = lively(transformers.GlmImageForConditionalGeneration(config), gain=2)
    for name, parameter in prior.model.language_model.named_parameters():
        if parameter.dim() == 1:  # They start as ones and zeros, which would hide one that is left out.
            torch.nn.init.normal_(parameter, mean=1 if "norm" in name else 0, std=0.3)
    prior.lm_head.weight.data[NUM_CODES:] = 0  # The pipeline fails if it draws a special token.
    prior.generation_config.update(do_sample=True, temperature=0.9, top_p=0.75, top_k=1)
    text = transformers.T5Config(vocab_size=384, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    transformer = diffusers.GlmImageTransformer2DModel(
        in_channels=4, out_channels=4, num_layers=2, attention_head_dim=8, num_attention_heads=2, text_embed_dim=16,
        time_embed_dim=16, condition_dim=4, prior_vq_quantizer_codebook_size=NUM_CODES,
    )  # fmt: skip
    lively(transformer).prior_token_embedding.weight.data *= 8
    vae = kl_vae(mid_block_add_attention=False, latents_mean=[0.3, -0.5, 0.1, 0.7], latents_std=[1.5, 2.5, 0.8, 1.1])
    diffusers.GlmImagePipeline(
        tokenizer=transformers.ByT5Tokenizer(),
        processor=tiny_processor,
        text_encoder=transformers.T5EncoderModel(text).eval(),
        vision_language_encoder=prior,
        vae=lively(vae),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, time_shift_type="linear", base_shift=0.25, max_shift=0.75
        ),
    ).save_pretrained(folder, max_shard_size="200KB")
    return folder


def processed(folder, prompt, sources, width, height):
    """The inputs that the pipeline gives its prior."""
    content = [*({"type": "image", "image": source} for source in sources), {"type": "text", "text": prompt}]
    return pipeline_of(folder).processor.apply_chat_template(
        [[{"role": "user", "content": content}]],
        tokenize=True, return_dict=True, return_tensors="pt", target_h=height, target_w=width,
    )  # fmt: skip


@torch.no_grad()
def codes_and_picture(folder, *, prompt, size, seed, image=(), **settings):
    """Every code of transformers' `generate`, and the pipeline's picture for those codes.

    The pipeline's own `generate_prior_tokens` drops the draft, and with transformers 5.25 it fails on an edit.
    """
    pipeline = pipeline_of(folder)
    prior = pipeline.vision_language_encoder
    width, height = map(int, size.split("x"))
    inputs = processed(folder, prompt, image, width, height)
    grids = inputs["image_grid_thw"]
    count, offset, rows, columns = pipeline._compute_generation_params(grids, is_text_to_image=not image)
    codes = prior.generate(**inputs, max_new_tokens=count - 1)[0, inputs["input_ids"].shape[1] :]
    settings["prior_token_ids"] = pipeline._upsample_token_ids(codes[offset:], rows, columns)
    if image:
        features = prior.get_image_features(inputs["pixel_values"], grids[:-1]).pooler_output
        source_codes = [pipeline._upsample_token_ids(prior.get_image_tokens([one]), *one.shape[1:]) for one in features]
        settings["image"] = list(image)
        settings["prior_token_image_ids"] = [torch.cat(source_codes, 1)[0]]
        settings["source_image_grid_thw"] = [grids[:-1] * torch.tensor([1, 2, 2])]
    return codes.tolist(), oracle(folder, seed, size, prompt=prompt, **settings)
