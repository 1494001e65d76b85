"""Times songs of a fixed length, on weights that never end one.

python benchmarks/songs.py PORT FRAMES AT_ONCE
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

LYRICS = "[Verse]\nMorning on the water, light across the bay\nEvery boat is leaving, carry me away\n" * 12


def sing(port: int, frames: int, number: int) -> None:
    body = {"input": LYRICS, "instructions": f"Folk, {80 + number} BPM", "max_new_tokens": frames}
    reply = httpx.post(f"http://127.0.0.1:{port}/v1/audio/speech", json=body | {"response_format": "wav"}, timeout=900)
    assert len(reply.content) == 44 + 4 * (1920 * frames - 64), reply.content[:300]


if __name__ == "__main__":
    port, frames, count = map(int, sys.argv[1:])
    began = time.monotonic()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda number: sing(port, frames, number), range(count)))
    seconds = time.monotonic() - began
    print(
        json.dumps(
            {"frames": frames, "songs": count, "seconds": round(seconds, 1), "an_hour": round(3600 * count / seconds)}
        )
    )
