"""MiniMax H3 against diffusers' MiniMaxH3ModularPipeline: its two stages alone, and then through a server."""

import io
import shutil
from fnmatch import fnmatch
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size
from safetensors.torch import load_file, save_file

from omni_serve.checkpoints import Checkpoint
from omni_serve.errors import InvalidRequestError, StartupError
from omni_serve.media.videos import Sound, encode_video
from omni_serve.models.minimax_h3 import FAMILY
from omni_serve.models.minimax_h3.adapter import MAX_FRAME_TOKENS, MiniMaxH3Adapter
from omni_serve.models.minimax_h3.encoder import Encoder, OffloadedEncoder
from omni_serve.models.minimax_h3.network import MiniMaxH3
from omni_serve.models.registry import Registry
from omni_serve.pipeline.config import load_config, shipped_configs
from omni_serve.pipeline.placement import assign_devices
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.video.adapter import VideoInput
from tests.support.diffusion import MOST_DIFFERENCE, difference, frames_of, photo, saved
from tests.support.minimax_h3 import oracle, write_checkpoint
from tests.support.server import Server, eventually
from tests.support.wire import refusal

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")
CASE = {"prompt": "A fox: <d>Hi</d>", "seed": 1, "width": 96, "height": 64, "num_frames": 124, "num_inference_steps": 4}
MOST_SOUND_DIFFERENCE = 1e-4
"""Of a full scale of 1."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("h3"))


@pytest.fixture
def made(monkeypatch):
    """The frames and the sound of each video, before encoding."""
    videos = []

    def keep(frames, fps, sound):
        videos.append((np.stack(list(frames)), sound))
        return b""

    monkeypatch.setattr("omni_serve.models.image.videos.encode_video", keep)
    return videos


def load(network, folder, dtype="float32", **context):
    return network(StageContext(folder, "cpu", dtype, 4, 4, **context))


def request_of(image=None, with_sound=True, **fields):
    request = VideoInput(fps=24, with_sound=with_sound, **fields)
    return (request if image is None else request.with_sources([np.asarray(image)])).pack()


def make(encoder, network, *requests):
    """The videos take a step each in turn."""
    sessions = [network.open(slot) for slot in range(len(requests))]
    for session, request in zip(sessions, requests, strict=True):
        session.feed(encoder.run(request).payload)
    while running := [session for session in sessions if session.pending]:
        for session in running:
            (outcome,) = network.launch([(session, 1)]).result()
            if isinstance(outcome, Exception):
                raise outcome


def assert_match_the_pipeline(folder, cases, made):
    for case, (frames, sound) in zip(cases, made, strict=True):
        expected_frames, expected_sound = oracle(folder, **case)
        assert difference(frames, expected_frames) <= MOST_DIFFERENCE
        assert (sound.rate, sound.samples.shape) == (32000, expected_sound.shape)
        assert np.abs(sound.samples - expected_sound).max() < MOST_SOUND_DIFFERENCE


def test_videos_that_take_turns_match_from_text_and_from_a_frame(folder, made):
    cases = [
        CASE,
        CASE | {"image": photo(150, 100)},
        {"prompt": "Ice", "seed": 2, "width": 32, "height": 64, "num_frames": 141, "num_inference_steps": 6},
    ]
    make(load(OffloadedEncoder, folder), load(MiniMaxH3, folder), *(request_of(**case) for case in cases))
    assert_match_the_pipeline(folder, cases, made)

    frames, sound = made[0]
    other_frames, other_sound = oracle(folder, **CASE | {"prompt": "A cow: <d>Hi</d>"})
    assert difference(frames, other_frames) > 5 * MOST_DIFFERENCE
    assert np.abs(sound.samples - other_sound).max() > 10 * MOST_SOUND_DIFFERENCE


def test_bfloat16_keeps_in_float32_what_the_pipeline_does(folder, made):
    case = CASE | {"image": photo(96, 64)}
    encoder, network = load(Encoder, folder, "bfloat16"), load(MiniMaxH3, folder, "bfloat16")
    make(encoder, network, request_of(**case))
    ((frames, sound),) = made
    expected_frames, expected_sound = oracle(folder, dtype="bfloat16", **case)
    assert difference(frames, expected_frames) <= MOST_DIFFERENCE
    assert np.abs(sound.samples - expected_sound).max() < MOST_SOUND_DIFFERENCE


def test_one_compiled_block_serves_every_video(folder, made, compiler):
    """On a CPU, the blocks are traced but run without Inductor. These videos' passes have one, two and three times."""
    cases = [CASE, CASE | {"image": photo(150, 100), "width": 32, "num_frames": 141}]
    encoder, network = load(Encoder, folder), load(MiniMaxH3, folder)
    traced, lengths = [], []

    def backend(graph, _):
        def run(*arguments):
            (hidden,) = graph.forward(*arguments)
            lengths.append(hidden.shape[1])
            return (hidden,)

        traced.append(graph)
        return run

    network.denoiser.compile(1000, backend)
    compiler.set_stance("fail_on_recompile")
    make(encoder, network, *(request_of(**case) for case in cases))
    assert (len(traced), len(set(lengths)), len(lengths)) == (1, 3, 1 + 2 * 3 * 2)  # Three passes of two blocks each.
    assert_match_the_pipeline(folder, cases, made)


@pytest.mark.gpu
@torch.no_grad()
def test_compiled_blocks_give_the_eager_predictions(folder, compiler):
    context = StageContext(folder, "cuda", "bfloat16", 4, 4)
    encoder, denoiser = Encoder(context), MiniMaxH3(context).denoiser
    for case in (CASE, CASE | {"image": photo(150, 100), "width": 320, "height": 256}):
        stream = denoiser.open_stream(0)
        stream.feed(encoder.run(request_of(**case)).payload)
        job = denoiser.prepare(stream)
        compiler.set_stance("fail_on_recompile")
        (compiled,) = denoiser.predict([job])
        compiler.set_stance("force_eager")
        (eager,) = denoiser.predict([job])
        for name, expected in eager.items():
            assert (compiled[name] - expected).norm() < 0.02 * expected.norm()


def is_mapped(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith(".safetensors")
    return False


def test_offloaded_weights_stay_in_their_files_and_each_part_sends_a_heartbeat(folder, made):
    """The files hold float32, so in bfloat16 a module that runs has a copy, as on a GPU."""
    beats = []
    encoder = load(OffloadedEncoder, folder, "bfloat16", heartbeat=lambda: beats.append("encoder"))
    network = load(MiniMaxH3, folder, "bfloat16", heartbeat=lambda: beats.append("diffusion"))
    layers = encoder.model.language_model.layers
    copied = []
    layers[7].mlp.register_forward_hook(
        lambda *_: copied.extend(index for index, layer in enumerate(layers) if layer.mlp.up_proj.weight.itemsize == 2)
    )
    request = request_of(**CASE, with_sound=False)
    make(encoder, network, request)
    assert (copied, made[0][1]) == ([7], None)
    projections = network.denoiser._modulations._projections
    assert all(map(is_mapped, [layers[7].mlp.up_proj.weight, *(module.linear.weight for module in projections)]))
    assert not is_mapped(encoder.model.language_model.embed_tokens.weight)

    per_video = 3 * 2 + 7 + 124  # Three passes of two blocks, the VAE's clips, and the frames.
    assert (beats.count("encoder"), beats.count("diffusion")) == (50, len(projections) + per_video)
    beats.clear()
    make(encoder, network, request)
    assert beats.count("diffusion") == per_video  # The modulations were kept.


def test_a_prompt_is_refused_if_it_is_too_long_or_holds_a_reserved_token(folder):
    encoder = load(OffloadedEncoder, folder)
    for prompt, complaint in (("x" * 4097, "has 4097 tokens"), ("A <|image_pad|>", "reserved")):
        with pytest.raises(InvalidRequestError, match=complaint):
            encoder.run(request_of(**CASE | {"prompt": prompt}))


def test_an_offloaded_tensor_is_checked_at_the_start(folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "broken")
    name = "transformer_blocks.1.adaln_proj.linear.bias"
    (path,) = (path for path in broken.glob("transformer/*.safetensors") if name in load_file(path))
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != name}, path)
    with pytest.raises(StartupError, match=f"lacks the tensor {name}"):
        load(MiniMaxH3, broken)


def test_a_first_frame_gets_the_pipelines_size_which_the_memory_plan_covers():
    for ratio in np.geomspace(1 / 3, 3, 2001).tolist():
        width, height = MiniMaxH3Adapter.capabilities.size_for(ratio)
        assert (height, width) == resolve_canvas_size(ratio, 1, 32, 768, 768 * 1344)
        assert width * height <= MAX_FRAME_TOKENS * 32**2


def test_only_the_components_in_use_are_fetched(folder, monkeypatch):
    patterns = []
    monkeypatch.setattr(Checkpoint, "fetch_matching", lambda self, *globs: patterns.extend(globs) or self.folder)
    FAMILY.fetch(Checkpoint(str(folder)))
    used = {str(path.relative_to(folder)) for path in folder.glob("*/*")}
    unused = {name.replace("transformer/", "transformer_ref/") for name in used} | {f"FL2VA/{name}" for name in used}
    assert {name for name in used | unused if any(fnmatch(name, pattern) for pattern in patterns)} == used


def test_with_two_gpus_the_encoder_keeps_its_layers_on_its_own(folder):
    encoder, diffusion = assign_devices(load_config(shipped_configs()["minimax-h3-2gpu"]), gpus=2).stages
    assert (encoder.device, diffusion.device) == ("cuda:0", "cuda:1")
    assert Registry().network(encoder.network)[1].endswith(":Encoder")
    layers = load(Encoder, folder).model.language_model.layers
    assert not is_mapped(layers[0].mlp.up_proj.weight)
    more = Encoder.footprint(folder, "float32").fixed - OffloadedEncoder.footprint(folder, "float32").fixed
    assert more == sum(parameter.nbytes for parameter in layers[1:].parameters())


def sound_of(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        assert (container.streams.video[0].average_rate, container.streams.audio[0].rate) == (24, 32000)
        return np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)


def distance(values, other):
    return np.abs(values.astype(np.float32) - other).mean()


def test_a_server_makes_an_mp4_with_the_pipelines_frames_and_sound(folder, tmp_path):
    with Server(tmp_path, "serve", folder) as server:
        frames, sound = oracle(folder, **CASE, image=photo(150, 100))
        videos = server.wait_until_ready().sdk.videos
        job = videos.create(
            prompt=CASE["prompt"],
            seconds="5",
            size="96x64",
            input_reference=("a.png", saved(photo(150, 100))),
            extra_body={"seed": 1, "num_inference_steps": 4, "fps": 24},
        )
        eventually(lambda: videos.retrieve(job.id).status in ("completed", "failed"), "the job to end", 120)
        mp4 = videos.download_content(job.id).content
        for field, value in {"seconds": 4, "fps": 30, "size": "80x64", "num_inference_steps": 1}.items():
            assert refusal(server.http.post("/v1/videos", json={"prompt": "A fox", field: value}))["param"] == field
    assert "exclude the US, the EU, the UK and South Korea" in (tmp_path / "log").read_text()

    # It differs from the pipeline's video, encoded, by less than encoding loses. A shift or a swap would be more.
    expected = encode_video(frames, 24, Sound(sound, 32000))
    served, encoded = frames_of(mp4), frames_of(expected)
    assert 2 * distance(served, encoded) < distance(encoded, frames) < distance(served[1:], encoded[:-1])
    served, encoded = sound_of(mp4), sound_of(expected)
    loss = distance(encoded[:, : sound.shape[1]], sound)
    assert 2 * distance(served, encoded) < loss < distance(served[::-1], encoded)
