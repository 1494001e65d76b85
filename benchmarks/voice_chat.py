"""From a typed question to the first sound of its answer: the arrival of the second 80 ms frame.

python benchmarks/voice_chat.py PORT REQUESTS_A_SECOND SECONDS
"""

import asyncio
import json
import random
import sys
import time

import aiohttp
import numpy as np

FIRST_FRAME_BYTES = 3840


async def ask(http: aiohttp.ClientSession, number: int, delay: float) -> float:
    await asyncio.sleep(delay)
    body = {
        "messages": [{"role": "user", "content": f"Question {number}: what should I see on a first visit to Lisbon?"}],
        "modalities": ["text", "audio"],
        "audio": {"voice": "ryan", "format": "pcm16", "max_new_tokens": 70},
        "max_tokens": 24,
        "stream": True,
    }
    began, received, first_sound = time.monotonic(), 0, None
    async with http.post("/v1/chat/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                received += len(json.loads(line[6:])["choices"][0]["delta"].get("audio", {}).get("data", "")) * 3 // 4
                if first_sound is None and received > FIRST_FRAME_BYTES:
                    first_sound = time.monotonic() - began
    assert first_sound is not None
    return first_sound


async def measure(port: int, rate: float, seconds: float) -> None:
    chance = random.Random(0)
    delays = [chance.uniform(0, seconds) for _ in range(round(rate * seconds))]  # Poisson, given their number.
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", read_bufsize=2**20) as http:
        times = await asyncio.gather(*(ask(http, number, delay) for number, delay in enumerate(delays)))
    percentiles = (1000 * np.percentile(times, [50, 95, 100])).round(1).tolist()
    print(json.dumps({"requests": len(times), "first_sound_ms_p50_p95_max": percentiles}))


if __name__ == "__main__":
    asyncio.run(measure(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])))
