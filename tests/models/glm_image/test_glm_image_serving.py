"""GLM-Image through HTTP and the real engines, against transformers' codes and diffusers' pictures."""

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import pytest

from tests.support.diffusion import MOST_DIFFERENCE, difference, oracle, photo, pixels_of, saved
from tests.support.glm_image import codes_and_picture
from tests.support.preemption import check_until_preempted
from tests.support.server import Server, eventually
from tests.support.wire import refusal, sse

FOX = {"prompt": "A fox", "size": "96x64", "seed": 1, "num_inference_steps": 3}


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    """The KV cache holds one picture's codes, with their draft of about 256, and a prompt takes several steps."""
    limits = ("prior.max_context=352", "prior.kv_cache_tokens=352", "prior.max_step_tokens=32", "*.dtype=float32")
    with Server.tapped(tmp_path_factory.mktemp("server"), checkpoint, "glm-image", *limits) as started:
        started.wait_until_ready().drain_tap()
        yield started


def post(server, fields):
    if "image" not in fields:
        return server.http.post("/v1/images/generations", json=fields)
    files = [("image[]", ("source.png", saved(source))) for source in fields["image"]]
    return server.http.post("/v1/images/edits", data={k: v for k, v in fields.items() if k != "image"}, files=files)


def picture(server, fields):
    reply = post(server, fields)
    assert reply.status_code == 200, reply.text
    return pixels_of(reply.json()["data"][0]["b64_json"])


def test_a_streamed_picture_is_the_stock_pipelines(server, checkpoint):
    fields = {"prompt": 'A sign: "Open"', "size": "64x96", "seed": 5}
    *previews, done = sse(post(server, fields | {"stream": True, "partial_images": 2}).text)
    assert difference(pixels_of(done["b64_json"]), oracle(checkpoint, **fields)) <= MOST_DIFFERENCE
    early, late = (difference(pixels_of(preview["b64_json"]), pixels_of(done["b64_json"])) for preview in previews)
    assert early > late > 0
    assert (done["usage"]["input_tokens"], done["usage"]["output_tokens"]) == (14, 24)


def test_codes_and_pictures_match_in_a_mixed_batch_under_preemption(server, checkpoint):
    sources = [photo(96, 64), photo(64, 128, seed=1)]
    cases = [
        FOX,
        FOX | {"prompt": "Signs that say 'Ice' and “冰”, on a lake", "size": "64x128", "guidance_scale": 4, "seed": 2},
        FOX | {"prompt": 'Join them, with "Hi"', "image": sources, "seed": 3},
        FOX | {"prompt": "At night", "image": sources[1:], "guidance_scale": 1, "num_inference_steps": 4, "seed": 4},
    ]

    def check(cases):
        server.drain_tap()
        with ThreadPoolExecutor(len(cases)) as pool:
            served = list(pool.map(lambda fields: picture(server, fields), cases))
        drawn = {
            header[1]["seed"]: np.concatenate([tensors["codes"] for tensors, _ in pieces]).tolist()
            for header, *pieces in server.drain_tap()
        }
        for fields, pixels in zip(cases, served, strict=True):
            codes, expected = codes_and_picture(checkpoint, **fields)
            assert drawn[fields["seed"]] == codes
            assert difference(pixels, expected) <= MOST_DIFFERENCE
        assert len(set(drawn[1])) > 16

    check_until_preempted(server, ["prior"], cases, check)


def test_progress_goes_from_planning_to_drawing_and_a_hang_up_stops_the_work(server):
    seen = []

    def is_drawing():
        if progress := server.http.get("/v1/requests/slow").json().get("progress"):
            seen.append(progress)
        return seen and seen[-1]["activity"] == "drawing" and seen[-1]["done"] > 20

    before = server.wait_until_idle()["step_items_total", "diffusion"]
    with server.hanging_request(FOX | {"n": 2, "num_inference_steps": 200}, "/v1/images/generations", "slow"):
        eventually(is_drawing, "the denoiser's steps", 60)
    phases = [(progress["activity"], progress["total"]) for progress in seen]
    assert [phase for phase, _ in groupby(phases)] == [("planning", 2 * (13 * 19 + 2 * 3)), ("drawing", 2 * 200)]
    assert all(progress["done"] <= progress["total"] for progress in seen)
    assert server.wait_until_idle()["step_items_total", "diffusion"] - before < 2 * 200


def test_an_edit_of_any_size_is_by_default_as_large_as_the_model_sees_it(server):
    pixels = picture(server, {"prompt": "At night", "image": [photo(150, 101)], "num_inference_steps": 1})
    assert pixels.shape == (96, 160, 3)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"size": "80x64"}, "size", "divide by 32"),
        ({"size": "2080x2048"}, "size", "4,194,304 pixels. Try 2048x2016."),
        ({"size": "608x608", "prompt": "x" * 290, "image": [photo(64, 64)]}, "size", "max_model_len"),
        ({"negative_prompt": "fog"}, "negative_prompt", "not supported"),
        ({"prompt": "x" * 2049}, "prompt", "2049 tokens"),
        ({"prompt": "'a' " * 101}, "prompt", "101 quotes"),
        ({"prompt": f"'{'a' * 2001}'"}, "prompt", "2001 bytes"),
        ({"prompt": "A <|image|>"}, "prompt", "<|image|>"),
        ({"prompt": "A <|dit_token_7|>"}, "prompt", "<|dit_token_7|>"),
        ({"prompt": 'A "</s>"'}, "prompt", "</s>"),
        ({"image": [photo(330, 64)]}, "image", "4 times"),
        ({"image": [photo(20, 20)]}, "image", "at least 32"),
        ({"image": [photo(64, 64)] * 5}, "image", "takes 4"),
    ],
)
def test_a_request_beyond_a_limit_is_refused_with_the_cause(server, fields, param, cause):
    error = refusal(post(server, FOX | fields))
    assert error["param"] == param
    assert cause in error["message"]
