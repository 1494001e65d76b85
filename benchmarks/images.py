"""Times diffusers' own pipeline on a checkpoint, and then a server of it over HTTP, with the same prompt and seed.

python -m benchmarks.images FOLDER --sizes 1024x1024 --clients 8
python -m benchmarks.images FOLDER --sizes 1024x1024 512x512 --extra '{"negative_prompt": " "}'     guided Qwen-Image
python -m benchmarks.images FOLDER --sources 3 --only-server                                       an edit

The two take turns, because a GPU may hold only one of them. Our time includes making the PNG, and the pipeline's does
not. GLM-Image's pictures differ from the pipeline's, because each side samples its own plan. A folder that
diffusers has no pipeline for, such as Bagel's, is only served. `new_prompt_s` is how much longer a prompt of a new
length takes the first time than the second, which other callers would wait for too.
"""

import argparse
import asyncio
import base64
import io
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.serving import serve
from omni_serve.bench import images
from omni_serve.bench.load import Load
from omni_serve.bench.target import SENTENCES

SEED = 0
WARM_UP = {"num_inference_steps": 2}
Timed = tuple[float, NDArray[np.uint8]]
"""The median time in seconds, and the picture."""


def timed(draw: Callable[[], Any], rounds: int) -> tuple[float, Any]:
    times = []
    for _ in range(rounds):
        began = time.monotonic()
        result = draw()
        times.append(time.monotonic() - began)
    return statistics.median(times), result


def sources(count: int) -> list[Image.Image]:
    return [Image.radial_gradient("L").resize((1024, 1024)).convert("RGB")] * count


def data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def time_pipeline(options: argparse.Namespace) -> dict[str, Timed]:
    """In a process of its own, whose end frees the GPU."""
    import diffusers
    import torch
    from torch.nn.attention import sdpa_kernel

    from omni_serve.models.image.attention import BACKENDS_WITHOUT_CUDNN

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(options.folder, dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)
    if isinstance(pipeline, diffusers.GlmImagePipeline):
        # cuDNN's attention would plan anew for each code, and make the first picture's time mostly that.
        without_cudnn = sdpa_kernel(BACKENDS_WITHOUT_CUDNN)
        pipeline.vision_language_encoder.generate = without_cudnn(pipeline.vision_language_encoder.generate)

    def draw(**arguments: Any) -> Image.Image:
        return pipeline(prompt=SENTENCES[0], generator=torch.Generator().manual_seed(SEED), **arguments).images[0]

    results = {}
    for size in options.sizes:
        width, height = map(int, size.split("x"))
        arguments = options.extra | {"width": width, "height": height}
        if options.sources:
            arguments["image"] = sources(options.sources)
        warm_up = arguments | WARM_UP
        if isinstance(pipeline, diffusers.GlmImagePipeline):  # Its plan takes most of a minute, whatever the steps.
            warm_up["prior_token_ids"] = torch.zeros(1, width * height // 16**2, dtype=torch.int64, device=device)
        draw(**warm_up)
        seconds, picture = timed(partial(draw, **arguments), options.rounds)
        results[size] = seconds, np.asarray(picture)
    return results


def request_picture(http: httpx.Client, fields: dict[str, Any]) -> str:
    route = "/v1/images/edits" if "images" in fields else images.ROUTE
    reply = http.post(route, json={"prompt": SENTENCES[0], "seed": SEED} | fields)
    if reply.is_error:
        sys.exit(f"The server answered {reply.status_code}: {reply.text}")
    return reply.json()["data"][0]["b64_json"]


def time_server(http: httpx.Client, fields: dict[str, Any], rounds: int) -> Timed:
    request_picture(http, fields | WARM_UP)
    seconds, png = timed(partial(request_picture, http, fields), rounds)
    return seconds, np.asarray(Image.open(io.BytesIO(base64.b64decode(png))))


def time_new_prompt(http: httpx.Client, fields: dict[str, Any]) -> float:
    """It has a quote, since GLM-Image's denoiser reads nothing else."""
    draw = partial(request_picture, http, fields | WARM_UP | {"prompt": f'{SENTENCES[0]} A sign says "Open".'})
    (first, _), (second, _) = timed(draw, 1), timed(draw, 1)
    return first - second


def main(options: argparse.Namespace) -> None:
    stock: dict[str, Timed] = {}
    if Path(options.folder, "model_index.json").exists() and not options.only_server:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            stock = pool.submit(time_pipeline, options).result()
        times = {size: round(seconds, 3) for size, (seconds, _) in stock.items()}
        print(json.dumps({"diffusers_s": times}), flush=True)
    with serve(options.folder, cpu=False) as (http, _):
        for size in options.sizes:
            fields = options.extra | {"size": size}
            if options.sources:
                fields["images"] = [{"image_url": data_url(source)} for source in sources(options.sources)]
            seconds, pixels = time_server(http, fields, options.rounds)
            result = {"size": size, "ours_s": round(seconds, 3), "spread_of_255": round(pixels.std(), 1)}
            result["new_prompt_s"] = round(time_new_prompt(http, fields), 3)
            if stock:
                stock_seconds, stock_pixels = stock[size]
                differences = np.abs(pixels.astype(int) - stock_pixels)
                result["times_as_fast"] = round(stock_seconds / seconds, 2)
                result["difference_of_255"] = {"mean": round(differences.mean(), 2), "max": int(differences.max())}
            print(json.dumps(result), flush=True)
            for clients in options.clients:
                target = images.ImageTarget(str(http.base_url), None, fields)
                load = images.measure(target, Load(clients=clients), options.seconds)
                print(json.dumps({"size": size} | asdict(asyncio.run(load))), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--sizes", nargs="+", default=["1024x1024"], metavar="WxH")
    parser.add_argument("--extra", type=json.loads, default={}, help="JSON: more fields for both sides")
    parser.add_argument("--rounds", type=int, default=1, help="the pictures to time on each side")
    parser.add_argument("--only-server", action="store_true", help="leave diffusers' pipeline out")
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--sources", type=int, default=0, help="edit this many pictures")
    work.add_argument("--clients", type=int, nargs="+", default=[], help="loads to put on the server afterwards")
    parser.add_argument("--seconds", type=float, default=10, help="of each load")
    main(parser.parse_args())
