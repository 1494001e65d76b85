"""Compilation and CUDA graphs, which must change no picture, and the step cache and FP8, which change it a little."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention import FeedForward
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel

from omni_serve.engines.diffusion.shape_graphs import ShapeGraphs
from omni_serve.errors import StartupError
from omni_serve.models.image import attention
from omni_serve.models.image.fp8 import Fp8Linear
from omni_serve.models.image.gelu import fuse_gelu
from omni_serve.models.image.step_cache import StepCache
from omni_serve.models.qwen_image.network import QwenImage
from omni_serve.models.sana.network import Sana
from omni_serve.models.sana.video import ASPECT_RATIO_480_BIN, SanaVideo
from omni_serve.pipeline.config import DiffusionOptions, load_config, shipped_configs
from omni_serve.pipeline.measurement import Device, measure
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput
from omni_serve.tasks.video.adapter import VideoInput
from tests.support.diffusion import MOST_DIFFERENCE, difference, write_qwen_image, write_sana, write_sana_video
from tests.support.drawing import draw

NETWORKS = {"sana": Sana, "sprint": Sana, "sana_video": SanaVideo, "qwen_image": QwenImage}
UNGUIDED = ImageInput(prompt="A fox", seed=1, width=512, height=512, num_inference_steps=2, guidance_scale=1)
GUIDED = replace(UNGUIDED, prompt="Ice on a lake, under the northern lights", guidance_scale=3, true_cfg_scale=3)
BATCHES = [
    [UNGUIDED],
    [GUIDED],
    [replace(UNGUIDED, prompt="Fog", seed=2)] * 2,
    [GUIDED, UNGUIDED],
    [replace(GUIDED, prompt="x" * 290)],
    [replace(GUIDED, width=80, height=160)],
    [replace(UNGUIDED, width=240, height=160)],
]
"""Some have a graph. The others have too many rows, too long a prompt or an unusual size."""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return {
        "sana": write_sana(folder / "sana"),
        "sprint": write_sana(folder / "sprint", sprint=True),
        "sana_video": write_sana_video(folder / "sana_video", num_layers=2),
        "qwen_image": write_qwen_image(folder / "qwen_image"),
    }


@pytest.fixture
def load(folders, compiler):
    def loaded(name, device="cpu", dtype="float32", **options):
        return NETWORKS[name](StageContext(folders[name], device, dtype, 8, 8, diffusion=DiffusionOptions(**options)))

    return loaded


@torch.no_grad()
def predictions(denoiser):
    return [torch.cat(denoiser.predict([denoiser.prepare_input(one) for one in batch])).float() for batch in BATCHES]


def relative_error(tensor, expected):
    return ((tensor - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("name", "num_compiled", "have_graphs"),
    [("sana", 0, [1, 1, 1, 0, 1, 0, 1]), ("qwen_image", 2, [1, 1, 1, 0, 0, 0, 0])],
)
def test_what_is_compiled_and_captured_at_start_serves_every_batch(load, monkeypatch, name, num_compiled, have_graphs):
    """On a CPU, the blocks are traced but run without Inductor, and a graph is only its static buffers."""
    denoiser = load(name).denoiser
    expected = predictions(denoiser)
    traced = []
    denoiser.compile(cuda_graphs=True, backend=lambda graph, _: traced.append(graph) or graph.forward)
    assert len(traced) == num_compiled  # A graph break, or a first block unlike the others, would add some.
    torch.compiler.set_stance("fail_on_recompile")
    used = []

    def call(self, key, *arguments, call=ShapeGraphs.__call__):
        if self is denoiser.graphs:
            used.append(self.has(key, len(arguments[0])))
        return call(self, key, *arguments)

    monkeypatch.setattr(ShapeGraphs, "__call__", call)
    assert max(map(relative_error, predictions(denoiser), expected)) < 1e-5
    assert used == have_graphs


@torch.no_grad()
def test_sana_videos_blocks_are_compiled_once_for_each_kind_of_video(load, monkeypatch):
    """On a CPU, the choice of a convolution's kernel ties a trace to fewer than 16 latent frames, or to more."""
    monkeypatch.setitem(ASPECT_RATIO_480_BIN, "0.57", [32.0, 48.0])
    monkeypatch.setitem(ASPECT_RATIO_480_BIN, "1.0", [64.0, 64.0])
    denoiser = load("sana_video").denoiser
    usual = VideoInput(prompt="A fox", seed=1, width=832, height=480, num_frames=81, fps=16)
    longest = replace(usual, width=640, height=640, num_frames=129).with_sources([np.zeros((64, 64, 3), np.uint8)])
    jobs = [denoiser.prepare_input(video) for video in (usual, longest)]
    expected = [denoiser.predict([job]) for job in jobs]
    traced = []
    denoiser.compile(cuda_graphs=True, backend=lambda graph, _: traced.append(graph) or graph.forward)
    assert len(traced) == 4
    torch.compiler.set_stance("fail_on_recompile")
    torch.testing.assert_close([denoiser.predict([job]) for job in jobs], expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "quantization"), [("sana", None), ("sprint", "fp8"), ("qwen_image", None), ("qwen_image", "fp8")]
)
def test_compiled_graphs_give_the_eager_predictions(load, name, quantization):
    denoiser = load(name, "cuda", "bfloat16", quantization=quantization).denoiser
    torch.compiler.set_stance("fail_on_recompile")
    replayed = predictions(denoiser)
    assert all(map(torch.equal, predictions(denoiser), replayed))
    denoiser.graphs = ShapeGraphs(denoiser._pass_for)
    torch.compiler.set_stance("force_eager")
    # Inductor rounds less often than eager bfloat16, and FP8 magnifies the difference.
    assert max(map(relative_error, replayed, predictions(denoiser))) < (0.08 if quantization else 0.02)


@pytest.mark.gpu
def test_graphs_give_the_pictures_of_a_stage_without_them(load):
    requests = [replace(request, num_inference_steps=6) for request in (GUIDED, UNGUIDED, replace(GUIDED, seed=5))]
    with_graphs, without = (load("sana", "cuda", cuda_graphs=on) for on in (True, False))
    shape = torch.Size([1, 4, 16, 16])
    assert (with_graphs.denoiser.graphs.has(shape, 2), without.denoiser.graphs.has(shape, 2)) == (True, False)
    assert max(map(difference, draw(with_graphs, *requests), draw(without, *requests))) <= MOST_DIFFERENCE


def test_a_step_is_skipped_while_the_estimated_change_is_below_the_threshold():
    """The latents move by 1 at each step, and the prediction grows by 3% of its first size."""
    cache = StepCache(threshold=0.08, num_steps=15)
    ran = []
    for step in range(15):
        latents = torch.full((4,), float(step))
        if (cached := cache.lookup(step, latents)) is None:
            cache.store(latents, 100 + 3 * latents)
            ran.append(step)
        else:
            assert cached.tolist() == [100 + 3 * ran[-1]] * 4
    assert ran == [0, 1, 2, 5, 9, 13, 14]


@pytest.mark.parametrize("name", ["sana", "qwen_image"])
def test_each_job_has_its_own_cache_and_a_raw_one_has_none(load, name):
    fox = replace(UNGUIDED, width=64, height=64, num_inference_steps=12)
    ice = replace(GUIDED, width=64, height=64, num_inference_steps=9)
    (exact,) = draw(load(name), fox)
    network = load(name, step_cache=0.5)
    passes = []
    network.denoiser.pipeline.transformer.proj_out.register_forward_pre_hook(lambda *_: passes.append(1))
    (alone,) = draw(network, fox)
    assert len(passes) < 12
    _, together, raw = draw(network, ice, fox, replace(fox, raw=True))
    assert difference(together, alone) <= MOST_DIFFERENCE < difference(alone, exact)
    assert difference(raw, exact) <= MOST_DIFFERENCE


@torch.no_grad()
def test_fp8_rounds_each_token_and_channel_by_its_own_size():
    torch.manual_seed(0)
    linear = torch.nn.Linear(64, 32, bias=False)
    linear.weight[0] *= 1e6
    x = torch.randn(2, 40, 64)
    x[0] *= 1e6
    x[1, 0] = 0
    result = Fp8Linear(linear)(x)
    assert 0.01 < relative_error(result[1, :, 1:], linear(x)[1, :, 1:]) < 0.05
    assert not result[1, 0].any()


@pytest.mark.parametrize("name", ["sana", "qwen_image"])
def test_fp8_is_near_the_exact_prediction_and_the_plan_counts_what_it_saves(load, folders, name):
    exact, quantized = (load(name, quantization=quantization).denoiser for quantization in (None, "fp8"))
    assert 1e-3 < max(map(relative_error, predictions(quantized), predictions(exact))) < 0.1
    held = [sum(t.nbytes for t in one.pipeline.transformer.state_dict().values()) for one in (exact, quantized)]
    options = [DiffusionOptions(quantization=quantization) for quantization in (None, "fp8")]
    planned = [NETWORKS[name].footprint(folders[name], "float32", one).fixed for one in options]
    assert planned[0] - planned[1] == held[0] - held[1] > 0


def test_the_options_reach_the_plan_and_the_network_and_others_refuse_them(folders):
    def measured(config, *overrides, network="omni_serve.models.sana.network:Sana"):
        settings = [f"*.model={folders['sana']}", "*.device=cuda:0", "*.max_concurrency=1", *overrides]
        return measure(
            load_config(shipped_configs()[config], settings), Device("cuda:0", 0, 0, True), {"diffusion": network}
        )

    usual, without = measured("sana"), measured("sana", "*.cuda_graphs=false")
    assert usual.footprints[0].fixed > without.footprints[0].fixed
    assert StageContext.of(usual.stages[0]).diffusion == DiffusionOptions(True, None, 0)
    (stage,) = measured("sana", "*.cuda_graphs=false", "*.quantization=fp8", "*.step_cache=0.1").stages
    assert StageContext.of(stage).diffusion == DiffusionOptions(False, "fp8", 0.1)
    with pytest.raises(StartupError, match="no such key"):
        measured("bagel", "*.quantization=fp8")
    with pytest.raises(StartupError, match="none of the options"):
        measured("bagel", "*.engine=diffusion", network="omni_serve.models.bagel.network:Bagel")


def test_a_long_row_on_hopper_gets_cudnns_attention_though_vllm_has_turned_it_off(monkeypatch):
    def has_cudnn(capability, tokens):
        monkeypatch.setattr(attention, "capability", lambda _: capability)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION), attention.fastest_attention(torch.device("cpu"), tokens):
            return torch.backends.cuda.cudnn_sdp_enabled()

    assert [has_cudnn((9, 0), 4096), has_cudnn((9, 0), 1024), has_cudnn((8, 0), 4096)] == [True, False, False]


def test_a_new_prompt_is_encoded_and_its_short_rows_are_run_without_cudnns_attention(load, monkeypatch):
    """In a process without vLLM, PyTorch would prefer it on Hopper, and it would plan for the prompt's length."""
    network = load("qwen_image")
    has_cudnn = []

    def attend(*arguments, attend=F.scaled_dot_product_attention, **options):
        has_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    session = network.open(0)
    session.feed(replace(GUIDED, width=64, height=64).pack())
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        network.launch([(session, 1)]).result()
    assert has_cudnn == [False] * 4  # The encoder's one layer for each prompt, and two blocks.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_the_fused_gelu_is_the_tanh_approximation(device):
    """The exact GELU differs from it by up to 5e-4."""
    torch.manual_seed(0)
    feed_forward = FeedForward(64, activation_fn="gelu-approximate").to(device)
    unfused = feed_forward.net[0]
    fuse_gelu(feed_forward)
    x = 4 * torch.randn(2, 40, 64, device=device)
    assert feed_forward.net[0] is not unfused
    torch.testing.assert_close(feed_forward.net[0](x), unfused(x), atol=1e-4, rtol=0)
