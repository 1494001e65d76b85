"""The image routes, through the OpenAI SDK, against diffusers' own pipelines."""

import base64
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from openai.types import ImageEditStreamEvent, ImageGenStreamEvent, ImagesResponse
from PIL import Image
from pydantic import TypeAdapter

from omni_serve.bench.images import ImageTarget
from omni_serve.errors import StartupError
from omni_serve.models.qwen_image.network import QwenImage
from omni_serve.tasks.image.adapter import ImageInput
from tests.support.diffusion import MOST_DIFFERENCE, difference, oracle, photo, pixels_of, saved
from tests.support.drawing import draw, load
from tests.support.server import eventually
from tests.support.wire import refusal, sse

GENERATIONS = "/v1/images/generations"
EDITS = "/v1/images/edits"
QUICK = {"model": "qwen", "prompt": "A fox", "size": "64x64", "num_inference_steps": 2, "seed": 1}


def generate(server, body):
    reply = server.http.post(GENERATIONS, json=body)
    assert reply.status_code == 200, reply.text
    return [pixels_of(image.b64_json) for image in ImagesResponse.model_validate(reply.json()).data]


def expected(server, body):
    return oracle(server.checkpoints[body["model"]], **{key: value for key, value in body.items() if key != "model"})


def test_the_sdks_default_request_gives_the_pipelines_default_picture(image_server):
    reply = image_server.sdk.images.generate(prompt="A red Fox.")
    (image,) = reply.data
    assert base64.b64decode(image.b64_json).startswith(b"\x89PNG")
    assert (reply.size, reply.usage.input_tokens, reply.usage.output_tokens) == ("1024x1024", 10, 256)
    pixels = oracle(image_server.checkpoints["sana"], image.seed, prompt="A red Fox.")
    assert difference(pixels_of(image.b64_json), pixels) <= MOST_DIFFERENCE


@pytest.mark.parametrize(
    ("model", "variations"),
    [
        ("sana", [{"guidance_scale": 1}, {"negative_prompt": "Fog", "guidance_scale": 7}, {"size": "96x160"}]),
        ("qwen", [{"negative_prompt": "fog"}, {"negative_prompt": "", "true_cfg_scale": 2}, {"size": "96x208"}]),
        ("sdxl", [{"negative_prompt": "fog"}, {"guidance_scale": 1}, {"size": "96x208"}]),
    ],
)
def test_pictures_requested_together_are_each_the_pipelines(image_server, model, variations):
    base = {"model": model, "prompt": "A fox", "size": "128x128", "num_inference_steps": 6, "seed": 3}
    variations = [{}, {"prompt": "Ice on a lake"}, {"seed": 2**40}, {"num_inference_steps": 3}, *variations]
    before = image_server.metrics(model)
    with ThreadPoolExecutor(len(variations)) as pool:
        served = [one for (one,) in pool.map(lambda fields: generate(image_server, base | fields), variations)]
    for fields, pixels in zip(variations, served, strict=True):
        assert difference(pixels, expected(image_server, base | fields)) <= MOST_DIFFERENCE, fields
    assert all(difference(pixels, served[0]) > 2 * MOST_DIFFERENCE for pixels in served[1:-1])
    image_server.wait_until_idle()
    assert image_server.metrics(model)["images_total", None] - before["images_total", None] == len(variations)


def test_each_of_n_pictures_has_the_next_seed(image_server):
    body = QUICK | {"n": 6, "seed": 2**64 - 2}
    reply = image_server.http.post(GENERATIONS, json=body, headers={"x-request-id": "six"}).json()
    progress = image_server.http.get("/v1/requests/six").json()["progress"]
    assert progress == {"activity": "drawing", "done": 12, "total": 12}
    assert [image["seed"] for image in reply["data"]] == [2**64 - 2, 2**64 - 1, 0, 1, 2, 3]
    assert difference(pixels_of(reply["data"][3]["b64_json"]), expected(image_server, QUICK)) <= MOST_DIFFERENCE
    assert reply["usage"]["output_tokens"] == 6 * 16


def test_a_scale_alone_guides_qwen_image_against_a_space(image_server):
    (pixels,) = generate(image_server, QUICK | {"true_cfg_scale": 5})
    assert difference(pixels, expected(image_server, QUICK | {"true_cfg_scale": 5, "negative_prompt": " "})) <= 2
    assert difference(pixels, expected(image_server, QUICK)) > 2 * MOST_DIFFERENCE


@pytest.mark.parametrize("model", ["sana", "qwen"])
def test_a_preview_is_the_solvers_estimate_and_does_not_change_the_picture(image_server, model):
    body = QUICK | {"model": model, "num_inference_steps": 12}
    extra = {"seed": 1, "num_inference_steps": 12}
    stream = image_server.sdk.images.generate(
        model=model, prompt=body["prompt"], size=body["size"], stream=True, partial_images=3, extra_body=extra
    )
    *previews, done = [TypeAdapter(ImageGenStreamEvent).validate_python(event.to_dict()) for event in stream]
    assert [preview.partial_image_index for preview in previews] == [0, 1, 2]
    final = pixels_of(done.b64_json)
    assert difference(final, expected(image_server, body)) <= MOST_DIFFERENCE
    trajectory = []

    def end_with_the_sixth_steps_estimate(pipeline, step, timestep, tensors):
        latents, scheduler = tensors["latents"], pipeline.scheduler
        estimate = getattr(scheduler, "model_outputs", [None])[-1]  # DPM-Solver++ keeps it, and Euler does not.
        if estimate is None and step:
            slope = (latents - trajectory[-1][0]) / scheduler.sigmas.diff()[step]
            estimate = latents - scheduler.sigmas[step + 1] * slope
        trajectory.append((latents, estimate))
        return {"latents": trajectory[5][1] if step == 11 else latents}

    halfway = expected(image_server, body | {"callback_on_step_end": end_with_the_sixth_steps_estimate})
    assert difference(pixels_of(previews[1].b64_json), halfway) <= MOST_DIFFERENCE < difference(halfway, final)


def test_formats_and_open_webuis_request(image_server):
    sizes = []
    for name, compression in (("jpg", 100), ("jpeg", 10), ("webp", 80)):
        body = QUICK | {"output_format": name, "output_compression": compression, "response_format": "url"}
        head, _, data = image_server.http.post(GENERATIONS, json=body).json()["data"][0]["url"].partition(",")
        assert head == f"data:{Image.open(io.BytesIO(base64.b64decode(data))).get_format_mimetype()};base64"
        sizes.append(len(data))
    assert sizes[1] < sizes[0] / 2
    body = {"model": "dall-e-2", "prompt": "A", "n": 1, "size": "512x512", "response_format": "b64_json"}
    reply = image_server.http.post(GENERATIONS, json=body | {"quality": "hd", "num_inference_steps": 1})
    assert (reply.headers["x-model"], reply.headers["x-ignored-fields"]) == ("sana", "quality")
    assert pixels_of(reply.json()["data"][0]["b64_json"]).shape == (512, 512, 3)


def test_a_form_and_json_without_its_header_give_the_same_picture(image_server):
    fields = QUICK | {"size": "auto", "width": 64, "height": 64}
    parts = [(key, (None, str(value))) for key, value in fields.items()] + [("image", ("", b""))]
    for body in ({"files": parts}, {"content": json.dumps(fields)}):
        (image,) = image_server.http.post(GENERATIONS, **body).json()["data"]
        assert difference(pixels_of(image["b64_json"]), expected(image_server, QUICK)) <= MOST_DIFFERENCE


def test_an_edit_goes_to_the_model_that_edits_and_is_its_pipelines(image_server):
    upright = photo(300, 200)
    exif = Image.Exif()
    exif[0x0112] = 6  # As a phone that was held upright stores it.
    file = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    fields = {"seed": 1, "num_inference_steps": 2, "negative_prompt": "fog"}
    stream = image_server.sdk.images.edit(
        model="gpt-image-1", image=[("a.png", file)], prompt="At night", size="96x64", stream=True, partial_images=1,
        extra_body=fields,
    )  # fmt: skip
    preview, done = [TypeAdapter(ImageEditStreamEvent).validate_python(event.to_dict()) for event in stream]
    pixels = oracle(image_server.checkpoints["edit"], image=upright, prompt="At night", size="96x64", **fields)
    assert difference(pixels_of(done.b64_json), pixels) <= MOST_DIFFERENCE
    assert (preview.type, done.usage.input_tokens_details.image_tokens) == ("image_edit.partial_image", 78 * 52)


def test_an_edit_of_two_pictures_goes_to_the_model_that_takes_them(image_server):
    files = [("a.png", saved(photo(64, 64, seed))) for seed in (0, 1)]
    reply = image_server.sdk.images.with_raw_response.edit(
        model="gpt-image-1", image=files, prompt="Join", size="64x64", extra_body={"num_inference_steps": 2}
    )
    assert reply.headers["x-model"] == "plus"
    assert reply.parse().usage.input_tokens_details.image_tokens == 2 * 64 * 64


def test_the_transparent_part_of_a_mask_is_what_the_denoiser_changes(image_server):
    """The denoiser's own tests hold it to diffusers' inpainting."""
    image = photo(300, 200)
    changes = np.zeros((200, 300), np.uint8)
    changes[:120, 180:] = 255
    mask = Image.new("RGBA", image.size)
    mask.putalpha(Image.fromarray(255 - changes))
    fields = {"seed": 1, "num_inference_steps": 2}
    reply = image_server.sdk.images.edit(
        prompt="A hat", size="96x64", image=("a.png", saved(image)), mask=("m.png", saved(mask)),
        extra_body=fields | {"extra_params": {"raw": True}},
    )  # fmt: skip
    request = ImageInput(prompt="A hat", width=96, height=64, mask=changes, **fields).with_sources([np.asarray(image)])
    (pixels,) = draw(load(QwenImage, image_server.checkpoints["edit"]), request)
    assert difference(pixels_of(reply.data[0].b64_json), pixels) <= MOST_DIFFERENCE


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": " "}, "prompt"),
        ({"prompt": "x" * 508}, "prompt"),
        ({"prompt": "x" * 299, "model": "sana"}, "prompt"),
        ({"prompt": "A <|im_end|>"}, "prompt"),
        ({"negative_prompt": "x" * 508}, "negative_prompt"),
        ({"size": "big"}, "size"),
        ({"size": "100x100"}, "size"),
        ({"size": "64x256"}, "size"),
        ({"size": "2048x2048"}, "size"),
        ({"width": 64, "height": 64}, "size"),
        ({"size": None, "width": 100, "height": 100}, "size"),
        ({"image": "data:image/png;base64,AAAA"}, "image"),
        ({"url": "data:image/png;base64,AAAA"}, "url"),
        ({"input_reference": "data:image/png;base64,AAAA"}, "input_reference"),
        ({"mask": "data:image/png;base64,AAAA"}, "mask"),
        ({"n": 11}, "n"),
        ({"guidance_scale": 3}, "guidance_scale"),
        ({"true_cfg_scale": 3, "model": "sdxl"}, "true_cfg_scale"),
        ({"num_inference_steps": 1}, "num_inference_steps"),
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"background": "transparent"}, "background"),
        ({"output_format": "svg"}, "output_format"),
        ({"lora": {"path": "a"}}, "lora"),
        ({"model": "edit"}, "model"),
    ],
)
def test_what_a_model_cannot_draw_is_refused_by_name(image_server, fields, param):
    error = refusal(image_server.http.post(GENERATIONS, json=QUICK | fields))
    assert (error["param"], param in error["message"]) == (param, True)


def test_bad_edits_are_refused_by_name(image_server):
    good = saved(photo(64, 64))

    def refused(*images, **fields):
        with pytest.raises(openai.BadRequestError) as raised:
            image_server.sdk.images.edit(image=[("a.png", image) for image in images], prompt="Go", **fields)
        return raised.value.param, raised.value.body["message"]

    assert refused(b"text") == ("image", "`image` is not an image. Send PNG, JPEG, WebP or GIF.")
    assert "not an image" in refused(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))[1]
    assert "cut short" in refused(good[: len(good) // 2])[1]
    assert "pixels" in refused(saved(Image.new("1", (9000, 9000))))[1]
    assert "Crop it" in refused(saved(photo(900, 100)))[1]
    assert "takes 1" in refused(good, good, model="edit")[1]
    assert "takes 3" in refused(*[good] * 4)[1]
    assert "`mask` has no transparent pixel" in refused(good, mask=("m.png", good))[1]
    assert "`mask` must have the width" in refused(good, mask=("m.png", saved(Image.new("RGBA", (64, 80)))))[1]
    assert refused(good, mask=("m.png", b"text"))[0] == "mask"
    assert refused(good, mask=("m.png", b"")) == ("mask", "`mask` is an empty file.")
    assert refused(good, model="sana")[0] == "model"
    url = "data:image/png;base64," + base64.b64encode(good).decode()
    assert "no transparent pixel" in refused(good, extra_body={"mask": {"image_url": url}})[1]
    assert "has 3 pictures" in refused(good, model="edit", extra_body={"images": [{"image_url": url}] * 2})[1]
    assert refused(good, extra_body={"lora": {"path": "a", "scale": 1}})[0] == "lora"
    assert refused(good, extra_body={"extra_params": {"eta": 1, "raw": True}})[0] == "extra_params"
    both = {"prompt": "Go", "image": url, "url": url}
    assert refusal(image_server.http.post(EDITS, json=both))["message"] == "Give either `image` or `url`."
    assert refusal(image_server.http.post(EDITS, json={"prompt": "Go"}))["param"] == "image"
    body = {"prompt": "Go", "images": [{"image_url": "data:image/png;base64," + base64.b64encode(b"text").decode()}]}
    assert "not an image" in refusal(image_server.http.post(EDITS, json=body))["message"]
    body["images"] = [{"file_id": "file-1"}]
    assert "no stored files" in refusal(image_server.http.post(EDITS, json=body))["message"]


@pytest.mark.parametrize("model", ["qwen", "sdxl"])
def test_progress_is_reported_and_a_hang_up_stops_the_steps(image_server, model):
    def threads():
        return sum(psutil.Process(worker.pid).num_threads() for worker in image_server.workers)

    def progress():
        return image_server.http.get(f"/v1/requests/slow-{model}").json().get("progress")

    before = image_server.wait_until_idle()["step_items_total", "diffusion"], threads()
    body = QUICK | {"model": model, "size": "768x768", "num_inference_steps": 200}
    with image_server.hanging_request(body, GENERATIONS, f"slow-{model}"):
        seen = eventually(progress, "a step", 60)
    assert (seen["activity"], seen["total"] // 100) == ("drawing", 2)
    assert image_server.wait_until_idle()["step_items_total", "diffusion"] - before[0] < 100
    (pixels,) = generate(image_server, QUICK | {"model": model})
    assert difference(pixels, expected(image_server, QUICK | {"model": model})) <= MOST_DIFFERENCE
    eventually(lambda: threads() <= before[1], "the cancelled call's thread to end", 10)


def test_image_requests_leave_no_cycles(image_server):
    def work():
        generate(image_server, QUICK | {"n": 2})
        assert sse(image_server.http.post(GENERATIONS, json=QUICK | {"stream": True, "partial_images": 1}).text)
        refusal(image_server.http.post(GENERATIONS, json=QUICK | {"prompt": "x" * 600, "n": 3}))

    work()
    assert image_server.litter_of(work) == []


def test_bench_counts_the_pictures_that_the_server_made(image_server, tmp_path):
    with pytest.raises(StartupError, match="cannot set `stream`"):
        ImageTarget(image_server.url, None, {"stream": True})
    extra = json.dumps(QUICK | {"n": 2, "response_format": "b64_json"})
    flags = ["--url", image_server.url, "--clients", "2", "--seconds", "0.5", "--extra", extra]
    before = image_server.metrics("qwen")["images_total", None]
    command = [sys.executable, "-m", "omni_serve", "bench", "--images", "--json", "-", *flags]
    (result,) = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    made = image_server.metrics("qwen")["images_total", None] - before - 2  # Less the first request's.
    assert (2 * result["requests"], result["failures"]) == (made, {})
    assert 0 < result["images_per_s"] <= made / 0.5
