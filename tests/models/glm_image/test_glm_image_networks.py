"""Each of GLM-Image's networks against transformers or diffusers, without a server."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import GlmImageForConditionalGeneration

from omni_serve.checkpoints import Checkpoint
from omni_serve.engines.ar.network import SamplingBatch
from omni_serve.errors import InvalidRequestError, StartupError
from omni_serve.models.glm_image.config import CODE_SIDE, MAX_SOURCE_CODES, PRIOR_FOLDER
from omni_serve.models.glm_image.denoiser import GlmImage
from omni_serve.models.glm_image.encoder import Encoder
from omni_serve.models.glm_image.fields import EncodedImage
from omni_serve.models.glm_image.prior import Prior
from omni_serve.models.image.denoiser import to_pixels
from omni_serve.models.registry import Registry
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput
from tests.support.diffusion import MOST_DIFFERENCE, difference, oracle, photo, pipeline_of
from tests.support.glm_image import NUM_CODES, processed

SIZE = {"width": 96, "height": 64}


def load(network, folder, dtype="float32"):
    return network(StageContext(folder, "cpu", dtype, 8, 8))


@pytest.fixture(scope="module")
def encode(checkpoint):
    """From a request to what the denoiser gets, with random codes."""
    encoder = load(Encoder, checkpoint)

    def encoded(prompt="A fox", sources=(), seed=1, **fields):
        request = ImageInput(prompt=prompt, seed=seed, **SIZE | {"num_inference_steps": 3} | fields)
        if sources:
            request = request.with_sources([np.asarray(source) for source in sources])
        request = EncodedImage.unpack(encoder.run(request.pack()).payload)
        return replace(request, codes=np.random.default_rng(seed).integers(0, NUM_CODES, request.num_codes))

    return encoded


def changed(checkpoint, folder, name, change):
    """A copy of the prior, after `change` has altered the contents of one of its files."""
    path = shutil.copytree(checkpoint / PRIOR_FOLDER, folder / PRIOR_FOLDER) / name
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))
    return folder


def teacher_forced(prior, request):
    """The hidden state from which each of the request's codes would be drawn."""

    def attend(_, qkv, rotary, positions):
        rotary(qkv, positions)
        q, k, v = (part.unflatten(1, (-1, rotary.head_dim)).transpose(0, 1) for part in rotary.split(qkv))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)

    prompt = prior.read_request(request.pack()).prompt
    codes = torch.from_numpy(request.codes)
    x = torch.cat([prior.embed_prompt(torch.from_numpy(prompt.ids)), prior.embed_frames(codes[:, None], 0 * codes)])
    return prior.forward(x, torch.from_numpy(prompt.mrope_positions), attend)[len(prompt.ids) - 1 : -1]


def draw_codes(prior, request, hidden, count):
    """From one hidden state, at evenly spaced uniform numbers."""
    params = torch.from_numpy(prior.read_request(request.pack()).sampling_params).expand(count, 1, -1)
    params = torch.cat([params, ((torch.arange(count) + 0.5) / count)[:, None, None]], 2)
    return prior.sample(hidden.expand(count, -1), SamplingBatch(None, None, None, None, params), 0)[:, 0]


def draw(denoiser, *requests):
    """Each request joins the batch one step after the one before it."""
    with torch.no_grad():
        waiting = [denoiser.prepare_input(request) for request in requests]
        jobs = []
        while waiting or any(job.step < job.num_steps for job in jobs):
            jobs += waiting[:1]
            del waiting[:1]
            running = [job for job in jobs if job.step < job.num_steps]
            for job, prediction in zip(running, denoiser.predict(running), strict=True):
                denoiser.advance(job, prediction)
                job.step += 1
        return [to_pixels(denoiser.decode_latents(job, job.latents)) for job in jobs]


def patch_codes(pipeline, request):
    return pipeline._upsample_token_ids(torch.from_numpy(request.codes[-6:]), 2, 3)


def test_the_checkpoint_is_not_left_to_the_family_that_takes_any_pipeline(checkpoint):
    assert Registry().stage_config_for(Checkpoint(str(checkpoint))).stem == "glm-image"


@pytest.mark.parametrize("sources", [[], [photo(96, 64), photo(64, 128, seed=1)]], ids=["generation", "edit"])
def test_teacher_forced_logits_are_transformers(checkpoint, encode, sources):
    request = encode(sources=sources)
    model = pipeline_of(checkpoint).vision_language_encoder
    with torch.no_grad():
        inputs = processed(checkpoint, request.prompt, sources, **SIZE)
        first = model(**inputs, use_cache=True)
        rest = model(input_ids=torch.from_numpy(request.codes[None, :-1]), cache=first.cache)
        expected = torch.cat([first.logits[0, -1:], rest.logits[0]])

        def logits(dtype):
            return model.lm_head(teacher_forced(load(Prior, checkpoint, dtype), request).float())

        torch.testing.assert_close(logits("float32"), expected, atol=2e-4, rtol=0)
        assert (logits("bfloat16") - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    "settings", [{"top_k": 16512}, {"top_k": 5}, {"top_k": None, "top_p": None, "temperature": 3.0}]
)
def test_codes_are_drawn_as_generate_would_draw_them(checkpoint, encode, tmp_path, settings):
    """The first case is the published one. The last leaves transformers' top-k of 50."""
    folder = changed(checkpoint, tmp_path, "generation_config.json", lambda config: config.update(settings))
    model = GlmImageForConditionalGeneration.from_pretrained(folder / PRIOR_FOLDER)
    output = model.generate(
        **processed(checkpoint, "A fox", [], **SIZE),
        max_new_tokens=1,
        suppress_tokens=list(range(NUM_CODES, model.lm_head.out_features)),
        output_scores=True,
        return_dict_in_generate=True,
    )
    expected = output.scores[0][0, :NUM_CODES].softmax(0)
    assert 1 < expected.count_nonzero() < NUM_CODES
    prior = load(Prior, folder)
    request = encode()
    codes = draw_codes(prior, request, teacher_forced(prior, request)[0], 2000)
    torch.testing.assert_close(codes.bincount(minlength=NUM_CODES) / 2000, expected, atol=1e-3, rtol=0)


def test_a_special_token_is_never_drawn(checkpoint, encode):
    """Their logits are zero in this checkpoint, and here every code's is far below."""
    head = pipeline_of(checkpoint).vision_language_encoder.lm_head.weight.detach()
    hidden = torch.linalg.solve(head[:NUM_CODES], -20.0 - torch.arange(NUM_CODES))
    assert (head @ hidden).argmax() >= NUM_CODES
    assert draw_codes(load(Prior, checkpoint), encode(), hidden, 4).tolist() == [0] * 4


@pytest.mark.parametrize(
    ("name", "change", "key"),
    [
        ("generation_config.json", lambda config: config.update(repetition_penalty=1.2), "repetition_penalty"),
        ("config.json", lambda config: config["text_config"].update(hidden_act="gelu"), "hidden_act"),
        (
            "config.json",
            lambda config: config["text_config"]["rope_parameters"].update(rope_type="linear", factor=2),
            "scaling",
        ),
        (
            "config.json",
            lambda config: config["text_config"]["rope_parameters"].update(partial_rotary_factor=1),
            "mrope_section",
        ),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(checkpoint, tmp_path, name, change, key):
    with pytest.raises(StartupError, match=key):
        load(Prior, changed(checkpoint, tmp_path, name, change))


def test_a_tensor_that_the_prior_does_not_use_is_refused(checkpoint, tmp_path):
    shard = min(shutil.copytree(checkpoint / PRIOR_FOLDER, tmp_path / PRIOR_FOLDER).glob("*.safetensors"))
    save_file(load_file(shard) | {"lm_head.bias": torch.zeros(1)}, shard)
    with pytest.raises(StartupError, match=r"does not use: lm_head\.bias"):
        load(Prior, tmp_path)


def test_large_sources_are_scaled_down_to_what_the_memory_is_planned_for(encode):
    request = encode(sources=[photo(1500, 900), photo(900, 1400)])
    assert [CODE_SIDE * side for grid in request.source_grids for side in grid] == [800, 1312, 1280, 832]


def test_sources_that_the_processor_enlarges_beyond_the_plan_are_refused(checkpoint):
    encoder = load(Encoder, checkpoint)
    encoder._processor.image_processor.size.shortest_edge = 512**2
    request = ImageInput(prompt="Join them", seed=0).with_sources([np.asarray(photo(256, 64))] * 3)
    with pytest.raises(InvalidRequestError, match=f"takes {MAX_SOURCE_CODES * CODE_SIDE**2}"):
        encoder.run(request.pack())


def test_the_denoiser_matches_in_a_mixed_batch_and_heeds_each_input(checkpoint, encode):
    denoiser = load(GlmImage, checkpoint).denoiser
    cases = [{}, {"prompt": "'Ice'"}, {"prompt": "'Fog'"}, {"guidance_scale": 1}, {"guidance_scale": 4}]
    requests = [encode(**case) for case in cases]
    requests += [replace(requests[0], codes=requests[0].codes[::-1].copy())]
    *served, edited = draw(denoiser, *requests, replace(encode(sources=[photo(128, 128)]), codes=requests[0].codes))
    for case, request, pixels in zip([*cases, {}], requests, served, strict=True):
        fields = {"prompt": "A fox", "num_inference_steps": 3, **SIZE} | case
        expected = oracle(checkpoint, 1, prior_token_ids=patch_codes(pipeline_of(checkpoint), request), **fields)
        assert difference(pixels, expected) <= MOST_DIFFERENCE
    assert min(difference(pixels, served[0]) for pixels in [*served[1:], edited]) > 3 * MOST_DIFFERENCE
    assert difference(served[1], served[2]) > 3 * MOST_DIFFERENCE


def test_bfloat16_is_the_pipelines_bfloat16(checkpoint, encode):
    denoiser = load(GlmImage, checkpoint, "bfloat16").denoiser
    request = encode("'Ice'")
    expected = denoiser.pipeline(
        prompt=request.prompt,
        prior_token_ids=patch_codes(denoiser.pipeline, request),
        generator=torch.Generator().manual_seed(1),
        num_inference_steps=3,
        **SIZE,
    )
    assert difference(draw(denoiser, request)[0], np.asarray(expected.images[0])) <= MOST_DIFFERENCE


@pytest.fixture
def requests_of_each_kind(encode, compiler):
    """With quotes of two lengths and with none, unguided, and edits of one picture and of two."""
    requests = [encode("'Ice'", guidance_scale=1), encode("'Ice' and 'fog'"), encode()]
    return [*requests, encode(sources=[photo(64, 96)]), encode("'Ice'", [photo(64, 96), photo(32, 32)])]


@torch.no_grad()
def velocities(denoiser, requests):
    """Of all the requests in one batch, and then of each alone."""
    jobs = [denoiser.prepare_input(request) for request in requests]
    return torch.cat([*denoiser.predict(jobs), *(denoiser.predict([job])[0] for job in jobs)])


def test_each_half_of_a_block_is_compiled_once_for_every_kind_of_pass(checkpoint, requests_of_each_kind):
    denoiser = load(GlmImage, checkpoint).denoiser
    expected = velocities(denoiser, requests_of_each_kind)
    traced = []
    denoiser.compile(cuda_graphs=True, backend=lambda graph, _: traced.append(graph) or graph.forward)
    assert len(traced) == 2
    torch.compiler.set_stance("fail_on_recompile")
    torch.testing.assert_close(velocities(denoiser, requests_of_each_kind), expected)


@pytest.mark.gpu
def test_the_compiled_blocks_on_a_gpu_give_the_velocities_of_a_cpu(checkpoint, requests_of_each_kind):
    expected = velocities(load(GlmImage, checkpoint, "bfloat16").denoiser, requests_of_each_kind)
    denoiser = GlmImage(StageContext(checkpoint, "cuda", "bfloat16", 8, 8)).denoiser
    torch.compiler.set_stance("fail_on_recompile")
    assert (velocities(denoiser, requests_of_each_kind).cpu() - expected).norm() < 0.05 * expected.norm()
