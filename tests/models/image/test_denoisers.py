"""Each denoiser against diffusers' own pipeline, in mixed batches, without a server."""

import json

import diffusers
import numpy as np
import pytest
import torch
from diffusers.image_processor import PixArtImageProcessor
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_inpaint as inpaint
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import load_file, save_file

from omni_serve.errors import StartupError
from omni_serve.models.image.denoiser import to_pixels
from omni_serve.models.qwen_image import network as qwen_image
from omni_serve.models.sana import network as sana
from omni_serve.models.sana import video as sana_video
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput
from omni_serve.tasks.video.adapter import VideoInput
from tests.support.diffusion import (
    MOST_DIFFERENCE,
    difference,
    oracle,
    photo,
    pipeline_of,
    video_oracle,
    write_qwen_image,
    write_sana,
    write_sana_video,
)
from tests.support.drawing import draw, load


def edit_of(images, **fields):
    return ImageInput(**fields).with_sources([np.asarray(image) for image in images])


def test_sprint_matches_in_a_mixed_batch(tmp_path):
    folder = write_sana(tmp_path, sprint=True)
    cases = [
        {"prompt": "A Fox", "seed": 1, "num_inference_steps": 3},
        {"prompt": "ice", "seed": 2, "guidance_scale": 9},
    ]
    slow, usual = draw(load(sana.Sana, folder), *(ImageInput(**case) for case in cases))
    assert difference(slow, oracle(folder, **cases[0], intermediate_timesteps=None)) <= MOST_DIFFERENCE
    assert difference(usual, oracle(folder, **cases[1])) <= MOST_DIFFERENCE
    assert difference(usual, oracle(folder, **cases[1] | {"guidance_scale": 4.5})) > 5 * MOST_DIFFERENCE


def test_sana_video_matches_from_text_in_a_mixed_batch_and_from_a_picture(tmp_path, monkeypatch):
    monkeypatch.setitem(sana_video.ASPECT_RATIO_480_BIN, "0.57", [96.0, 160.0])  # For speed. The pipelines share it.
    folder = write_sana_video(tmp_path)
    denoiser = load(sana_video.SanaVideo, folder).denoiser
    common = {"width": 208, "height": 120, "num_inference_steps": 3}
    cases = [
        {"prompt": "A Fox", "seed": 1, "negative_prompt": "fog"},
        {"prompt": "ice", "seed": 2, "guidance_scale": 1},
    ]
    first_frame = photo(416, 240)

    def make(*requests):
        with torch.no_grad():
            jobs = [denoiser.prepare_input(request) for request in requests]
            for _ in range(3):
                for job, prediction in zip(jobs, denoiser.predict(jobs), strict=True):
                    denoiser.advance(job, prediction)
                    job.step += 1
            return [np.stack([to_pixels(frame) for frame in denoiser.decode_frames(job)]) for job in jobs]

    requests = [VideoInput(num_frames=5, fps=16, **common, **case) for case in cases]
    served = make(*requests) + make(requests[0].with_sources([np.asarray(first_frame)]))
    for frames, case in zip(served, [*cases, cases[0] | {"image": first_frame}], strict=True):
        assert difference(frames, video_oracle(folder, frames=5, **common, **case)) <= MOST_DIFFERENCE
    assert difference(served[0][-1], served[2][-1]) > 5 * MOST_DIFFERENCE


def test_sana_video_takes_the_most_steps_and_shows_life_while_it_decodes(tmp_path, monkeypatch):
    monkeypatch.setitem(sana_video.ASPECT_RATIO_480_BIN, "0.57", [32.0, 48.0])
    beats = []
    setting = StageContext(write_sana_video(tmp_path), "cpu", "float32", 1, 1, heartbeat=lambda: beats.append(1))
    denoiser = sana_video.SanaVideo(setting).denoiser
    with torch.no_grad():
        job = denoiser.prepare_input(VideoInput(prompt="A", seed=0, num_frames=9, fps=16, num_inference_steps=200))
        assert job.scheduler.timesteps[0] == job.scheduler.timesteps[1]
        for step in range(200):
            job.step = step
            denoiser.advance(job, job.latents)
        assert (len(list(denoiser.decode_frames(job))), len(beats)) == (9, 3)


def test_a_size_that_diffusers_would_crop_to_one_pixel_is_whole():
    image = torch.zeros(1, 3, 49, 49)
    assert PixArtImageProcessor.resize_and_crop_tensor(image, 64, 64).shape == (1, 3, 1, 1)
    assert sana.resize_and_crop(image, 64, 64).shape == (1, 3, 64, 64)


def test_an_edit_of_two_pictures_matches_beside_an_unguided_one(tmp_path):
    folder = write_qwen_image(tmp_path, "QwenImageEditPlusPipeline")
    images = [photo(300, 200), photo(90, 160, seed=1)]
    common = {"width": 96, "height": 64, "num_inference_steps": 2}
    cases = [{"prompt": "Join them", "negative_prompt": "fog", "seed": 1}, {"prompt": "At night.", "seed": 2}]
    served = draw(load(qwen_image.QwenImage, folder), *(edit_of(images, **common, **case) for case in cases))
    for pixels, case in zip(served, cases, strict=True):
        assert difference(pixels, oracle(folder, image=images, **common, **case)) <= MOST_DIFFERENCE
    assert difference(served[1], oracle(folder, image=images[::-1], **common, **cases[1])) > 2 * MOST_DIFFERENCE


def test_a_masked_edit_is_the_inpainting_pipelines(tmp_path, monkeypatch):
    # For speed, both take a picture at the area of 128x128.
    fit = inpaint.calculate_dimensions
    monkeypatch.setattr(inpaint, "calculate_dimensions", lambda _, ratio: fit(128 * 128, ratio))
    monkeypatch.setattr(qwen_image, "_DEFAULT_SIDE", 128)
    folder = write_qwen_image(tmp_path, "QwenImageEditPipeline")
    image = photo(300, 200)
    mask = np.zeros((200, 300), np.uint8)
    mask[20:130, 170:290] = 255
    fields = {"prompt": "A hat", "negative_prompt": "fog", "num_inference_steps": 3}
    plain = edit_of([image], seed=1, **fields)
    masked = replace(plain, mask=mask)
    served, unmasked, resized = draw(
        load(qwen_image.QwenImage, folder), masked, plain, replace(masked, width=64, height=80)
    )
    pipeline = inpaint.QwenImageEditInpaintPipeline(**pipeline_of(folder).components)
    generator = torch.Generator().manual_seed(1)
    expected = pipeline(image, mask_image=Image.fromarray(mask), strength=1, generator=generator, **fields).images[0]
    assert difference(served, np.asarray(expected)) <= MOST_DIFFERENCE < difference(served, unmasked) / 5
    assert resized.shape == (80, 64, 3)


@pytest.mark.parametrize(("network", "write"), [(sana.Sana, write_sana), (qwen_image.QwenImage, write_qwen_image)])
def test_bfloat16_is_the_pipelines_bfloat16(tmp_path, network, write):
    served = load(network, write(tmp_path), "bfloat16")
    fields = {"prompt": "A fox", "width": 96, "height": 64, "num_inference_steps": 3}
    (pixels,) = draw(served, ImageInput(seed=1, **fields))
    stock = diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected = stock(generator=torch.Generator().manual_seed(1), **fields).images[0]
    assert difference(pixels, np.asarray(expected)) <= MOST_DIFFERENCE


def test_a_missing_tensor_and_a_checkpoints_own_code_are_refused(tmp_path):
    folder = write_qwen_image(tmp_path)
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if name != "img_in.bias"}, path)
    with pytest.raises(StartupError, match=r"lacks 1 tensors, such as img_in\.bias"):
        load(qwen_image.QwenImage, folder)
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"vae": ["my_vae", "MyVae"]}))
    with pytest.raises(StartupError, match=r"my_vae\.MyVae.*own code is never run"):
        load(qwen_image.QwenImage, folder)
