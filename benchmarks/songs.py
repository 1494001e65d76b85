"""Times songs of a fixed length, on weights that never end one.

python -m benchmarks.songs PORT FRAMES AT_ONCE
python -m benchmarks.songs PORT 750 1 --stream               also gives first sound and gaps, for Music 3
python -m benchmarks.songs PORT 5400 16 --guidance-scale 1   turns guidance off
"""

import argparse
import json
import random
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from omni_serve.bench.listener import Listener
from omni_serve.media.audio.wav import HEADER_BYTES

LYRICS = "[Verse]\nMorning on the water, light across the bay\nEvery boat is leaving, carry me away\n" * 12
FRAME_SECONDS = 0.04
_BYTE_RATE_OFFSET = 28
_YUE2_BYTE_RATE = 4 * 48_000


def sing(options: argparse.Namespace) -> Listener:
    body = {
        "input": LYRICS,
        "instructions": f"Folk song {random.randrange(10**6)}",  # So that no prompt is cached.
        "max_new_tokens": options.frames,
        "response_format": "wav",
        "stream": options.stream,
        "extra_params": {} if options.guidance_scale is None else {"guidance_scale": options.guidance_scale},
    }
    listener = Listener(time.monotonic())
    with httpx.stream("POST", f"http://127.0.0.1:{options.port}/v1/audio/speech", json=body, timeout=900) as reply:
        if reply.is_error:
            sys.exit(f"The server answered {reply.status_code}: {reply.read().decode()}")
        header = b""
        for piece in reply.iter_bytes():
            header += piece[: HEADER_BYTES - len(header)]
            if (num_bytes := reply.num_bytes_downloaded - HEADER_BYTES) > 0:
                listener.hear(num_bytes / struct.unpack_from("<I", header, _BYTE_RATE_OFFSET)[0], time.monotonic())
    asked_seconds = options.frames * FRAME_SECONDS
    if struct.unpack_from("<I", header, _BYTE_RATE_OFFSET)[0] == _YUE2_BYTE_RATE:
        assert reply.num_bytes_downloaded == HEADER_BYTES + 4 * (1920 * options.frames - 64), listener.seconds
    if abs(listener.seconds - asked_seconds) > 0.01 * asked_seconds + FRAME_SECONDS:
        sys.exit(f"A song has {listener.seconds:.2f} s, and not {asked_seconds:.2f}. Do these weights end songs?")
    return listener


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("port", "frames", "at_once"):
        parser.add_argument(name, type=int)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--guidance-scale", type=float)
    options = parser.parse_args()
    began = time.monotonic()
    with ThreadPoolExecutor(options.at_once) as pool:
        songs = list(pool.map(sing, [options] * options.at_once))
    seconds = time.monotonic() - began
    result = {"frames": options.frames, "songs": len(songs), "seconds": round(seconds, 1)}
    result |= {"a_second": round(len(songs) / seconds, 3), "an_hour": round(3600 * len(songs) / seconds)}
    if options.stream:
        result["latest_first_sound_s"] = round(max(song.first_sound or seconds for song in songs), 2)
        result["with_gaps"] = sum(song.has_gap for song in songs)
    print(json.dumps(result))
