"""Serves a video model's checkpoint, and times whole MP4s over HTTP.

python -m benchmarks.videos FOLDER                     the model's default size, length and steps
python -m benchmarks.videos FOLDER --steps 3 6         also gives the time of a step, from the difference
python -m benchmarks.videos FOLDER --extra '{"size": "832x480", "num_frames": 17}' --first-frame

It prints a line for each video. The first has two steps, and warms the server up.
"""

import argparse
import io
import json
import sys
import time
from typing import Any

import av
import httpx
from PIL import Image

from benchmarks.serving import serve
from omni_serve.bench.target import SENTENCES

WARM_UP_STEPS = 2


def first_frame() -> bytes:
    file = io.BytesIO()
    Image.radial_gradient("L").resize((1344, 768)).save(file, "png")
    return file.getvalue()


def describe(mp4: bytes) -> dict[str, Any]:
    """The spread of the last frame's levels is 0 if it is blank, as it is after a NaN."""
    with av.open(io.BytesIO(mp4), "r") as container:
        spreads = [frame.to_ndarray(format="rgb24")[::8, ::8].std() for frame in container.decode(video=0)]
        codec = container.streams.video[0].codec_context
        return {
            "size": f"{codec.width}x{codec.height}",
            "frames": len(spreads),
            "has_sound": bool(container.streams.audio),
            "spread_of_255": round(float(spreads[-1]), 1),
        }


def time_video(http: httpx.Client, options: argparse.Namespace, steps: int | None) -> float:
    fields = {"prompt": SENTENCES[0], "seed": 0} | options.extra | ({"num_inference_steps": steps} if steps else {})
    body = {"data": fields, "files": {"input_reference": first_frame()}} if options.first_frame else {"json": fields}
    began = time.monotonic()
    reply = http.post("/v1/videos/sync", **body)
    seconds = time.monotonic() - began
    if reply.is_error:
        sys.exit(f"The server answered {reply.status_code}: {reply.text}")
    print(json.dumps({"steps": steps or "default", "seconds": round(seconds, 2)} | describe(reply.content)), flush=True)
    return seconds


def main(options: argparse.Namespace) -> None:
    began = time.monotonic()
    with serve(options.folder, cpu=False) as (http, _):
        print(json.dumps({"start_s": round(time.monotonic() - began, 1)}), flush=True)
        time_video(http, options, WARM_UP_STEPS)
        seconds = {steps: time_video(http, options, steps) for steps in options.steps or [None]}
    if len(seconds) > 1:
        fewest, most = min(options.steps), max(options.steps)
        print(json.dumps({"step_s": round((seconds[most] - seconds[fewest]) / (most - fewest), 3)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, nargs="+", help="a video for each")
    parser.add_argument("--extra", type=json.loads, default={}, help="JSON: more fields for every request")
    parser.add_argument("--first-frame", action="store_true", help="start each video from a picture")
    main(parser.parse_args())
