"""Each image and video model keeps its tensors on the right device, and makes there what it makes on the CPU."""

from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omni_serve.models.bagel.network import Bagel
from omni_serve.models.bagel.transformer import MixtureOfTransformers
from omni_serve.models.diffusers_pipeline.network import Pipeline
from omni_serve.models.glm_image import denoiser as glm_denoiser
from omni_serve.models.glm_image import encoder as glm_encoder
from omni_serve.models.glm_image.fields import Codes, EncodedImage
from omni_serve.models.minimax_h3.encoder import OffloadedEncoder
from omni_serve.models.minimax_h3.network import H3Denoiser, MiniMaxH3
from omni_serve.models.qwen_image import network as qwen_image
from omni_serve.models.sana.network import Sana
from omni_serve.models.sana.video import ASPECT_RATIO_480_BIN, SanaVideo
from omni_serve.pipeline.config import DiffusionOptions
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput, Picture
from omni_serve.tasks.video.adapter import VideoFiles, VideoInput
from tests.support import bagel, glm_image, minimax_h3
from tests.support.diffusion import (
    MOST_DIFFERENCE,
    difference,
    photo,
    write_qwen_image,
    write_sana,
    write_sana_video,
    write_sdxl,
)
from tests.support.simulated_gpu import simulated_gpu
from tests.support.streams import run

SOURCE = np.asarray(photo(96, 64))
PICTURE = ImageInput(prompt='A sign says "Fox"', seed=1, width=96, height=64, num_inference_steps=3, num_previews=1)
QWEN_WITH_A_GRAPH = replace(PICTURE, width=128, height=128, negative_prompt="fog")
EDIT = PICTURE.with_sources([SOURCE])
GUIDED_EDIT = replace(EDIT, negative_prompt="fog")
VIDEO = VideoInput(prompt="A fox", seed=1, width=208, height=120, num_frames=5, fps=24, num_inference_steps=3)
VIDEO_WITH_SOUND = replace(VIDEO, width=96, height=64, num_frames=124, with_sound=True)


def with_first_frame_too(video):
    return [video, video.with_sources([SOURCE])]


def no_encoder(context):
    return lambda request: [request.pack()]


def h3_encoder(context):
    encoder = OffloadedEncoder(context)
    return lambda request: [encoder.run(request.pack()).payload]


def glm_encoder_and_codes(context):
    encoder = glm_encoder.Encoder(context)

    def encode(request):
        header = encoder.run(request.pack()).payload
        return [header, Codes(np.arange(EncodedImage.unpack(header).num_codes) % glm_image.NUM_CODES).pack()]

    return encode


MODELS = {
    "sana": (write_sana, no_encoder, Sana, [PICTURE]),
    "sprint": (partial(write_sana, sprint=True), no_encoder, Sana, [PICTURE]),
    "qwen_image": (write_qwen_image, no_encoder, qwen_image.QwenImage, [PICTURE, QWEN_WITH_A_GRAPH]),
    "qwen_image_edit": (
        partial(write_qwen_image, pipeline="QwenImageEditPlusPipeline"),
        no_encoder,
        qwen_image.QwenImage,
        [GUIDED_EDIT, replace(GUIDED_EDIT, mask=SOURCE[:, :, 0].copy())],
    ),
    "sdxl": (write_sdxl, no_encoder, Pipeline, [replace(PICTURE, num_previews=0)]),
    "glm_image": (glm_image.write_tiny, glm_encoder_and_codes, glm_denoiser.GlmImage, [PICTURE, EDIT]),
    "bagel": (bagel.write_tiny, no_encoder, Bagel, [PICTURE, EDIT]),
    "sana_video": (write_sana_video, no_encoder, SanaVideo, with_first_frame_too(VIDEO)),
    "minimax_h3": (minimax_h3.write_checkpoint, h3_encoder, MiniMaxH3, with_first_frame_too(VIDEO_WITH_SOUND)),
}
"""For each: what writes its checkpoint, what loads the stages before its denoiser, that network, and its requests."""


def pixels_in(payload):
    """Of a preview, a picture or a video."""
    if Picture.matches(payload):
        return Picture.unpack(payload).pixels
    return np.frombuffer(VideoFiles.unpack(payload).video, np.uint8)


@pytest.fixture
def uncompiled(monkeypatch, compiler):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    monkeypatch.setattr(MixtureOfTransformers, "compile_kernels", lambda _: None)
    monkeypatch.setattr(H3Denoiser, "compile", lambda *_: None)


@pytest.mark.parametrize("name", MODELS)
def test_a_simulated_gpu_gives_the_cpus_pictures(name, tmp_path, monkeypatch, uncompiled):
    write, load_encoder, network_class, requests = MODELS[name]
    folder = write(tmp_path)
    # H.264 would magnify a difference in rounding.
    monkeypatch.setattr("omni_serve.models.image.videos.encode_video", lambda frames, *_: np.stack([*frames]).tobytes())
    monkeypatch.setattr(qwen_image, "_DEFAULT_SIDE", 128)  # These three are for speed.
    monkeypatch.setattr(qwen_image, "_GRAPH_SIDE", 128)
    monkeypatch.setitem(ASPECT_RATIO_480_BIN, "0.57", [32.0, 48.0])

    def make(device):
        context = StageContext(folder, device, "float32", 2, 2, diffusion=DiffusionOptions(step_cache=0.01))
        encode, network = load_encoder(context), network_class(context)
        outputs = run(network, *map(encode, requests))
        return [pixels_in(payload) for output in outputs for payload in output if payload is not None]

    expected = make("cpu")
    with simulated_gpu():
        made = make("cuda")
    assert len(made) == len(expected) >= len(requests)
    assert max(map(difference, made, expected)) <= MOST_DIFFERENCE
