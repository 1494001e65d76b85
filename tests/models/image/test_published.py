"""At the published sizes, the memory plan covers the activations. They are traced without weights or arithmetic."""

import json
import weakref

import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_serve.layers.weights import Weights
from omni_serve.models.bagel import network as bagel
from omni_serve.models.diffusers_pipeline.network import ELEMENTS_PER_PIXEL_AND_CHANNEL
from omni_serve.models.glm_image import denoiser as glm_image
from omni_serve.models.glm_image.transformer import PackedTransformer, Row
from omni_serve.models.minimax_h3 import encoder as h3_encoder
from omni_serve.models.minimax_h3 import network as h3
from omni_serve.models.qwen_image import network as qwen_image
from omni_serve.models.sana import network as sana
from omni_serve.models.sana import video as sana_video
from omni_serve.pipeline.stage import StageContext
from tests.support.bagel import FULL_LLM, FULL_VIT, open_full, write_settings

SIDE = 1024
SANA = "SANA1.5_1.6B_1024px_diffusers"
SLACK = 1.25
"""For the allocator's fragments and the kernels' workspaces, which a trace does not show."""


class PeakMemory(TorchDispatchMode):
    """Of the tensors made inside it, in elements of bfloat16."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if (
                torch.is_tensor(tensor)
                and not function.is_view
                and id(storage := tensor.untyped_storage()) not in self.live
            ):
                self.live[id(storage)] = storage.nbytes() / 2
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture(autouse=True)
def fused_attention(monkeypatch):
    """As on a GPU, where the scores are never stored."""
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda query, *_, **__: query.clone())


def build(network, path=None, **config):
    with torch.device("meta"):
        return network.from_config((json.loads(path.read_text()) if path else {}) | config).to(torch.bfloat16)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def peak_of(work):
    with torch.no_grad(), PeakMemory() as memory:
        work()
    return SLACK * memory.peak


def test_sana(published):
    vae = build(diffusers.AutoencoderDC, published / f"diffusion/{SANA}/vae/config.json")
    per_pixel = peak_of(lambda: vae.decode(empty(1, 32, 32, 32))) / SIDE**2 / 128
    transformer = build(diffusers.SanaTransformer2DModel, published / f"diffusion/{SANA}/transformer/config.json")
    per_token = peak_of(lambda: transformer(empty(2, 32, 32, 32), empty(2, 300, 2304), empty(2))) / 2048 / 2240
    assert per_pixel <= sana.ELEMENTS_PER_PIXEL_AND_CHANNEL <= 2 * per_pixel
    assert per_token <= sana.ELEMENTS_PER_TOKEN_AND_CHANNEL <= 2 * per_token


def test_sana_video():
    """But for `mlp_ratio`, the classes' defaults are the published sizes. The VAE runs in float32."""
    vae = build(diffusers.AutoencoderKLWan).float()
    per_pixel = peak_of(lambda: vae.decode(empty(1, 16, 3, 60, 104).float())) / (480 * 832) / 96
    transformer = build(diffusers.SanaVideoTransformer3DModel, num_layers=2, mlp_ratio=3.0)
    timesteps = empty(2, 1, 21, 30, 52)  # One for each patch, as with a first frame.
    per_token = peak_of(lambda: transformer(empty(2, 16, 21, 60, 104), empty(2, 300, 2304), timesteps)) / 65520 / 2240
    assert per_pixel <= sana_video.ELEMENTS_PER_PIXEL_AND_CHANNEL <= 2 * per_pixel
    assert per_token <= sana_video.ELEMENTS_PER_TOKEN_AND_CHANNEL <= 2 * per_token


def test_qwen_image(published):
    vae = build(diffusers.AutoencoderKLQwenImage)
    per_pixel = peak_of(lambda: vae.decode(empty(1, 16, 1, 128, 128))) / SIDE**2 / 96
    path = published / "diffusion/Qwen-Image/transformer/config.json"
    transformer = build(diffusers.QwenImageTransformer2DModel, path, num_layers=2)
    inputs = {"timestep": empty(1), "img_shapes": [[(1, 64, 64)]]}
    per_token = peak_of(lambda: transformer(empty(1, 4096, 64), empty(1, 512, 3584), **inputs)) / 4096 / 3072
    assert per_pixel <= qwen_image.ELEMENTS_PER_PIXEL_AND_CHANNEL <= 2 * per_pixel
    assert per_token <= qwen_image.ELEMENTS_PER_TOKEN_AND_CHANNEL <= 2 * per_token


def test_qwen_images_plan_covers_the_rotary_angles_that_diffusers_keeps():
    rope = QwenEmbedRope(theta=10_000, axes_dim=[16, 56, 56], scale_rope=True)
    with PeakMemory() as memory:
        for height in range(30, 230):  # More grids than it keeps, each with nearly the largest area.
            rope([[(1, height, 96**2 // height)]], max_txt_seq_len=1, device="meta")
    assert memory.peak * torch.bfloat16.itemsize == pytest.approx(
        qwen_image.rotary_cache_bytes(head_size=128), rel=0.05
    )


@pytest.mark.parametrize("widths", [[128, 256, 512, 512], [128, 512, 1024, 1024]])
def test_glm_image(published, widths):
    """The reference data lacks the VAE's config, so this shows that the plan follows a checkpoint's own widths."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = build(diffusers.AutoencoderKL, block_out_channels=widths, layers_per_block=3, **blocks)
    per_pixel = peak_of(lambda: vae.decode(empty(1, 4, 128, 128))) / SIDE**2 / widths[1]
    path = published / "diffusion/GLM-Image/transformer/config.json"
    transformer = build(diffusers.GlmImageTransformer2DModel, path, num_layers=2)
    packed = PackedTransformer(transformer)
    latents = empty(1, 16, 128, 128)
    row = Row(latents, empty(512, 1472), empty(1, 4096).long(), empty(), empty(1, 2), packed.rotary(latents))
    per_token = peak_of(lambda: packed.velocities([row])) / 4096 / 4096
    assert per_pixel <= glm_image.ELEMENTS_PER_PIXEL_AND_CHANNEL <= 2 * per_pixel
    assert per_token <= glm_image.ELEMENTS_PER_TOKEN_AND_CHANNEL <= 2 * per_token


def test_bagel(tmp_path, monkeypatch):
    """It loads every tensor of the published listing, too."""
    monkeypatch.setattr(Weights, "open", open_full)
    denoiser = bagel.BagelDenoiser(StageContext(write_settings(tmp_path, FULL_LLM, FULL_VIT), "meta", "bfloat16", 1, 1))
    transformer = denoiser.transformer
    assert transformer.max_side == SIDE
    per_pixel = peak_of(lambda: denoiser.vae.decode(empty(64, 64, 64))) / SIDE**2 / 128
    del transformer._layers[2:]
    branches = [(transformer.empty_context, empty(4096, 3584))] * 3
    per_token = peak_of(lambda: transformer.velocities(branches)) / (3 * 4096) / 18944
    assert per_pixel <= bagel.ELEMENTS_PER_PIXEL_AND_CHANNEL <= 2 * per_pixel
    assert per_token <= bagel.ELEMENTS_PER_TOKEN_AND_CHANNEL <= 2 * per_token


def test_minimax_h3(published):
    folder = published / "diffusion/MiniMax-H3"
    vae = build(diffusers.AutoencoderKLMiniMaxH3, folder / "vae/config.json", decoder_num_layers=0)
    tokens = h3.max_tokens(vae)
    transformer = build(diffusers.MiniMaxH3Transformer3DModel, folder / "transformer/config.json", num_layers=2)
    for name in ("proj_in", "audio_proj_in", "proj_out", "audio_proj_out"):
        getattr(transformer, name).float()
    counts = {"video_indices": tokens - 6150, "audio_indices": 1150, "text_indices": 5000}
    counts |= {"token_tags": tokens, "timestep_indices": tokens}
    layout = {name: empty(count).long() for name, count in counts.items()} | {"position_ids": empty(tokens, 3)}
    inputs = empty(1, tokens - 6150, 96), empty(1, 1150, 32), empty(1, 5000, 5120), empty(3)
    per_token = peak_of(lambda: transformer(*inputs, **layout)) / tokens / 5376
    assert per_token <= h3.ELEMENTS_PER_TOKEN_AND_CHANNEL <= 1.1 * per_token

    vae.disable_tiling()  # For speed. The frames take the memory, and a tile's activations are small.
    assert peak_of(lambda: vae.decode(empty(1, 24, 102, 48, 84))) < per_token * tokens * 5376

    layer = h3_encoder.build_model(folder).language_model.layers[0].to(torch.bfloat16)
    rotary = empty(1, 4096, 128), empty(1, 4096, 128)
    per_token = peak_of(lambda: layer(empty(1, 4096, 5120), rotary)) / 4096 / 5120
    assert per_token <= h3_encoder.ELEMENTS_PER_TOKEN_AND_CHANNEL <= 2 * per_token


def test_the_vae_of_stable_diffusion_and_flux():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = build(diffusers.AutoencoderKL, block_out_channels=[128, 256, 512, 512], layers_per_block=2, **blocks)
    per_pixel = peak_of(lambda: vae.decode(empty(1, 4, 128, 128))) / SIDE**2 / 128
    assert per_pixel <= ELEMENTS_PER_PIXEL_AND_CHANNEL <= 2 * per_pixel
