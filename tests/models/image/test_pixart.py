"""A pipeline of diffusers that reports its steps only by the older `callback`."""

import diffusers
import torch
import transformers

from omni_serve.models.diffusers_pipeline.network import Pipeline
from omni_serve.pipeline.messages import Progress
from omni_serve.tasks.image.adapter import ImageInput, Picture
from tests.support.diffusion import MOST_DIFFERENCE, difference, kl_vae, lively, oracle
from tests.support.drawing import load


def write_pixart(folder):
    torch.manual_seed(0)
    pieces = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, 0.0) for piece in pieces], extra_ids=0)
    text = transformers.T5Config(vocab_size=len(pieces), d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=32, num_layers=1, num_attention_heads=2, attention_head_dim=4, cross_attention_dim=8,
        caption_channels=8,
    )  # fmt: skip
    vae = kl_vae()
    diffusers.PixArtSigmaPipeline(
        tokenizer=tokenizer,
        text_encoder=transformers.T5EncoderModel(text),
        vae=vae,
        transformer=lively(transformer),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    ).save_pretrained(folder)
    return folder


def test_pixart_pauses_after_each_step_and_draws_its_pipelines_picture(tmp_path):
    folder = write_pixart(tmp_path)
    network = load(Pipeline, folder)
    fields = {"prompt": "a fox", "seed": 1, "num_inference_steps": 3}
    session = network.open(0)
    session.feed(ImageInput(**fields).pack())
    *steps, last = [network.launch([(session, 1)]).result()[0] for _ in range(4)]

    reports = [Progress.unpack(step.aside) for step in steps]
    assert [(report.done, report.total) for report in reports] == [(1, 4), (2, 4), (3, 4)]
    assert difference(Picture.unpack(last.payload).pixels, oracle(folder, **fields)) <= MOST_DIFFERENCE
