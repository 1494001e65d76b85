import functools
import gc
import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from omni_serve.models.piper import voice_file
from omni_serve.pipeline.placement import gpu_count
from omni_serve.serving.deployment import deploy
from tests.support import families, litter
from tests.support.server import Server

if not gpu_count():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SLOW_SERVERS = ("servers", "voice_chat", "songs", "music3", "scripted_server", "image_server")


def pytest_configure(config):
    litter.collect_seldom()
    if config.getoption("numprocesses", None):
        # Each worker has a core, so busy-waiting thread pools would starve each other. The workers inherit this.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()  # A full collection would take a second to walk over what the test modules import.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a slow server run in one process, so that it starts once."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if needs_engine(item):
            item.add_marker(pytest.mark.engine)
    # The quick groups come last, so that the workers end together. Without xdist too, a family's tests run in a row.
    slow_groups = {group_of(item) for item in items if item.get_closest_marker("engine")}
    items.sort(key=lambda item: (group_of(item) not in slow_groups, family_of(item)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Stops a group's server after its last test, because all of them together would take over 20 GiB.

    Only under xdist, which runs each group's tests in a row.
    """
    name = "family_servers" if family_of(item) else group_of(item)
    is_last = hasattr(item.config, "workerinput") and nextitem and group_of(nextitem) != group_of(item)
    request = item._request
    fixture = request._fixture_defs.get(name) if is_last and name in ("family_servers", *SLOW_SERVERS) else None
    result = yield
    if fixture:
        fixture.finish(request)  # pytest has no public way to end a fixture before its scope does.
    return result


def group_of(item):
    return family_of(item) or next((name for name in SLOW_SERVERS if name in item.fixturenames), item.path.stem)


def family_of(item):
    return str(item.callspec.params["family_server"]) if "family_server" in item.fixturenames else ""


def needs_engine(item):
    """Whether it starts a server, or runs a network or a kernel. A module that does so otherwise has its own mark."""
    server_fixtures = {"default_server", "puppet_server", "steady_server", *SLOW_SERVERS}
    folder = item.path.relative_to(Path(__file__).parent).parts[0]
    uses_server = hasattr(item.module, "Server") or not server_fixtures.isdisjoint(item.fixturenames)
    return uses_server or folder in ("kernels", "layers", "models")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def published():
    folder = os.environ.get("OMNI_SERVE_REFERENCE_DATA")
    if not folder:
        pytest.skip("needs the published configs and tensor listings: set OMNI_SERVE_REFERENCE_DATA")
    return Path(folder) / "models"


@pytest.fixture(scope="session")
def reference_data(published):
    return published / "qwen3-tts"


@pytest.fixture(scope="session")
def recordings(published):
    if not (published.parent / "recordings").is_dir():
        pytest.skip("needs real speech: the folder `recordings` in OMNI_SERVE_REFERENCE_DATA")
    return published.parent / "recordings"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A seeded tiny checkpoint for each Qwen3-TTS task."""
    from tests.support.checkpoints import VARIANTS, write_tiny

    return {task: write_tiny(tmp_path_factory.mktemp(task), task) for task in VARIANTS}


@pytest.fixture(scope="session")
def default_server(tmp_path_factory):
    """Bare `omni-serve` on a machine without a GPU."""
    with Server(tmp_path_factory.mktemp("default"), environment={"CUDA_VISIBLE_DEVICES": ""}) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def puppet_server(tmp_path_factory):
    with Server.puppet(tmp_path_factory.mktemp("puppet")) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def scripted_server(tmp_path_factory):
    with Server.scripted(tmp_path_factory.mktemp("scripted"), "--served-model-name", "scripted") as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def speak(tmp_path_factory):
    """From a text to Piper's speech of it: 16-bit at 24 kHz, with no silence at either end."""
    import numpy as np
    import soxr
    from piper import PiperVoice

    voice = PiperVoice.load(voice_file(steady_voice(tmp_path_factory.mktemp("speaker") / "piper")))

    @functools.cache
    def speech(text):
        samples = np.concatenate([chunk.audio_int16_array for chunk in voice.synthesize(text)]) // 2
        loud = np.flatnonzero(np.abs(samples) > 300)
        return soxr.resample(samples[loud[0] : loud[-1]], voice.config.sample_rate, 24_000)

    return speech


def steady_voice(folder):
    """The default voice without its noise, which cannot be seeded. Whisper then hears the same in every run."""
    model = voice_file(Path(deploy(["piper"])[0].config.stages[0].model))
    config = json.loads(Path(f"{model}.json").read_text())
    config["inference"] |= {"noise_scale": 0, "noise_w": 0}
    folder.mkdir()
    (folder / model.name).symlink_to(model)
    (folder / f"{model.name}.json").write_text(json.dumps(config))
    return folder


def greedy_copy(checkpoint, folder):
    """The checkpoint, but greedy unless a request sets a temperature. Voice design takes no seed."""
    path = shutil.copytree(checkpoint, folder) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"temperature": 0, "subtalker_temperature": 0}))
    return folder


@pytest.fixture
def steady_server(tmp_path_factory):
    """Piper, giving the same audio for the same text."""
    folder = tmp_path_factory.mktemp("steady")
    with Server(folder, "serve", steady_voice(folder / "piper")) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def voice_chat(tmp_path_factory):
    """Whisper, SmolLM2 and Piper, on their real weights."""
    folder = tmp_path_factory.mktemp("voice_chat")
    arguments = ("serve", "voice-chat", "--max-num-seqs", 4, "--set", f"speech.model={steady_voice(folder / 'piper')}")
    with Server(folder, *arguments, environment={"CUDA_VISIBLE_DEVICES": ""}) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def songs(tmp_path_factory):
    from tests.support.yue2 import write_tiny

    folder = tmp_path_factory.mktemp("songs")
    model, vae = write_tiny(folder)
    limits = ("composer.max_context=400", "composer.kv_cache_tokens=400", "*.dtype=float32")
    with Server.tapped(folder, model, "yue2", f"vae.model={vae}", *limits) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def image_server(tmp_path_factory):
    """Tiny image and video models. `checkpoints` has each one's folder, by its served name."""
    from tests.support import diffusion

    folder = tmp_path_factory.mktemp("images")
    checkpoints = {
        "sana": diffusion.write_sana(folder / "sana"),
        "qwen": diffusion.write_qwen_image(folder / "qwen"),
        "edit": diffusion.write_qwen_image(folder / "edit", "QwenImageEditPipeline"),
        "plus": diffusion.write_qwen_image(folder / "plus", "QwenImageEditPlusPipeline"),
        "sdxl": diffusion.write_sdxl(folder / "sdxl"),
        "video": diffusion.write_sana_video(folder / "video"),
    }
    names = [part for name in checkpoints for part in ("--served-model-name", name)]
    with Server(folder, "serve", *checkpoints.values(), *names, "--set", "*.dtype=float32") as server:
        server.checkpoints = checkpoints
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def music3(tmp_path_factory):
    from tests.support.minimax_music3 import write_tiny

    checkpoint = write_tiny(tmp_path_factory.mktemp("music3_checkpoint"))
    limits = ("max_context=400", "kv_cache_tokens=800", "max_step_tokens=64")
    settings = (*(f"composer.{limit}" for limit in limits), "*.dtype=float32")
    with Server.tapped(tmp_path_factory.mktemp("music3"), checkpoint, "minimax-music3", *settings) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def family_servers(tmp_path_factory):
    """Starts a family's server when it is first asked for, and stops the one before it."""
    with ExitStack() as stack:

        @functools.lru_cache(maxsize=1)
        def get(name):
            stack.close()
            server = stack.enter_context(families.start(name, tmp_path_factory.mktemp(name)))
            server.family = families.FAMILIES[name]
            return server

        yield get


@pytest.fixture
def family_server(request, family_servers):
    """Idle, with an empty tap. Name the family by `@pytest.mark.parametrize("family_server", [NAME], indirect=True)`.

    Its `checkpoint` is the tiny model's folder.
    """
    server = family_servers(request.param).wait_until_ready()
    server.wait_until_idle()
    server.drain_tap()
    return server


@pytest.fixture(scope="session")
def listener():
    from omni_serve.bench.intelligibility import Listener

    return Listener("openai/whisper-base")


# The cache holds one long request or a few short ones, and prompts take several steps.
LIMITS = ("talker.max_context=384", "talker.kv_cache_tokens=384", "talker.max_step_tokens=32")
COMMON = (*LIMITS, "talker.max_concurrency=16", "talker.dtype=float32", "code2wav.dtype=float32")
SERVERS = {
    "custom_voice": ("custom_voice", "qwen3-tts"),
    "voice_design": ("voice_design", "qwen3-tts", "talker.max_batch=3", "talker.prefix_caching=false"),
    "base": ("base", "qwen3-tts-base"),
    "base_apart": ("base", "qwen3-tts-base", "reference.process=front", "code2wav.process=back"),
}


@pytest.fixture(scope="session")
def servers(tiny, tmp_path_factory):
    """Starts each server when it is first asked for, and returns it idle."""
    started = {}

    def get(name):
        if name not in started:
            task, shipped, *settings = SERVERS[name]
            folder = tmp_path_factory.mktemp(name)
            # About half of the tiny model's sampled readings run on, and five in a row would fail a voice's design.
            checkpoint = greedy_copy(tiny[task], folder / "checkpoint") if task == "voice_design" else tiny[task]
            started[name] = stack.enter_context(Server.tapped(folder, checkpoint, shipped, *COMMON, *settings))
        started[name].wait_until_ready().wait_until_idle()
        started[name].drain_tap()
        return started[name]

    with ExitStack() as stack:
        yield get


@pytest.fixture
def dit_kernels_without_data(monkeypatch):
    """For the meta device. These two kernels' references read their spans on the host, which the kernels do not."""
    monkeypatch.setattr("omni_serve.layers.dit.span_attention", lambda qkv, *_: qkv[:, 0].flatten(1))
    monkeypatch.setattr("omni_serve.layers.dit.grouped_conv_mish", lambda x, *_: x)
