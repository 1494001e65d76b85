"""Thousands of requests, a fifth abandoned and a tenth malformed. Nothing may be left held, and memory stays flat.

python benchmarks/soak.py PORT SERVER_PID
"""

import asyncio
import json
import random
import subprocess
import sys
from collections import Counter

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

REQUESTS, ROUNDS, CLIENTS = 5000, 5, 128
MOST_GROWTH_MIB = 64
"""From the end of the first round, which fills the allocators' pools, to the end of the last."""
HELD = ("requests_running", "requests_waiting", "requests_in_flight", "kv_cache_usage_ratio")
MALFORMED = [b"{", b"[]", b'{"input": ""}', b'{"input": "a", "voice": "nobody"}', b'{"input": "a", "speed": 9}']


async def ask(http: aiohttp.ClientSession, number: int) -> str:
    chance, frames = random.Random(number), 20 + number % 60
    if number % 10 == 0:
        async with http.post("/v1/audio/speech", data=chance.choice(MALFORMED)) as reply:
            return "refused" if reply.status == 400 else f"wrong: {reply.status}"
    body = {"input": f"This is request {number}.", "response_format": "pcm", "max_new_tokens": frames}
    body["stream"] = chance.random() < 0.8
    if number % 10 in (1, 2):  # Left at any moment: queued, in its prompt, or speaking.
        try:
            async with asyncio.timeout(chance.uniform(0.001, 0.3)):
                async with http.post("/v1/audio/speech", json=body | {"max_new_tokens": 2000}) as reply:
                    await reply.read()
        except TimeoutError:
            return "abandoned"
        return f"wrong: {reply.status} before it was abandoned"
    async with http.post("/v1/audio/speech", json=body) as reply:
        return "whole" if len(await reply.read()) == 3840 * frames else f"wrong: {reply.status}"


def memory_mib(server: psutil.Process) -> dict[str, int]:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    workers = sum(child.memory_info().rss for child in server.children())
    return {
        "api": server.memory_info().rss >> 20,
        "workers": workers >> 20,
        "gpu": int(subprocess.check_output(query).split()[0]),
    }


async def soak(port: int, server: psutil.Process) -> bool:
    outcomes, memory = Counter[str](), []
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0)) as http:

        async def client(numbers: range) -> None:
            for number in numbers:
                outcomes.update([await ask(http, number)])

        for start in range(0, REQUESTS, REQUESTS // ROUNDS):
            await asyncio.gather(
                *(client(range(start + n, start + REQUESTS // ROUNDS, CLIENTS)) for n in range(CLIENTS))
            )
            memory.append(memory_mib(server))
        await asyncio.sleep(1)
        families = text_string_to_metric_families(await (await http.get("/metrics")).text())
    held = {family.name: sum(s.value for s in family.samples) for family in families if family.name.endswith(HELD)}
    print(json.dumps({"outcomes": outcomes, "held": held, "memory_mib": memory}))
    flat = all(memory[-1][part] - memory[0][part] <= MOST_GROWTH_MIB for part in memory[0])
    return flat and list(held.values()) == [0] * len(HELD) and set(outcomes) == {"refused", "abandoned", "whole"}


if __name__ == "__main__":
    sys.exit(not asyncio.run(soak(int(sys.argv[1]), psutil.Process(int(sys.argv[2])))))
