"""Spoken replies of /v1/chat/completions under load: first sound, audio seconds a second and gaps.

python -m benchmarks.spoken_chat PORT --clients 1 32 --frames 70
python -m benchmarks.spoken_chat PORT --rates 5 --frames 70 --audio-in speech.wav
python -m benchmarks.spoken_chat PORT --clients 8 --frames 70 --long-prompts

It prints a line for each load, and exits with 1 if a request failed. No two questions are the same, so only the system
prompt is cached. With one client, audio seconds a second is how many times faster than real time a reply is.
"""

import argparse
import asyncio
import base64
import json
import random
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from numpy.typing import NDArray

from omni_serve.bench.listener import Listener
from omni_serve.bench.load import Load, apply_load, shuffled_sentence
from omni_serve.bench.results import percentiles
from omni_serve.media.audio.clips import decode_clip
from omni_serve.media.audio.wav import wav_header
from omni_serve.tasks.transcription.adapter import TRANSCRIPTION_RATE
from omni_serve.tasks.transcription.recording import RECORDING_LIMITS

REPLY_BYTES_PER_SECOND = 2 * 24_000
QUESTION_SECONDS = 3
READ_TIMEOUT_SECONDS = 300
LONG_PROMPT_SENTENCES = range(32, 288)
LONG_PROMPT_PAUSE_SECONDS = 0.25


@cache
def read_question(path: Path) -> NDArray[np.float32]:
    samples, _ = decode_clip(path.read_bytes(), RECORDING_LIMITS)
    return samples[: QUESTION_SECONDS * TRANSCRIPTION_RATE]


def request_body(options: argparse.Namespace, rng: random.Random) -> dict[str, Any]:
    content: Any = shuffled_sentence(rng)
    if options.audio_in:
        # The gain defeats the caches of clips, and the number the prefix cache, which would know their transcript.
        pcm = (read_question(options.audio_in).clip(-1, 1) * rng.uniform(16_000, 32_000)).astype("<i2").tobytes()
        wav = base64.b64encode(wav_header(TRANSCRIPTION_RATE, len(pcm)) + pcm).decode()
        content = [
            {"type": "text", "text": f"{rng.randrange(10**6)}."},
            {"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}},
        ]
    length = {"max_new_tokens": options.frames} if options.frames else {}
    return {
        "messages": [{"role": "user", "content": content}],
        "modalities": ["text", "audio"],
        "audio": {"voice": options.voice, "format": "pcm16"} | length,
        "max_tokens": options.max_tokens,
        "stream": True,
    }


async def hear(http: aiohttp.ClientSession, body: dict[str, Any], listener: Listener) -> str | None:
    """Returns why the reply failed, if it did."""
    num_bytes = 0
    try:
        async with http.post("/v1/chat/completions", json=body) as reply:
            if reply.status != 200:
                return f"HTTP {reply.status}: {await reply.text()}"
            async for line in reply.content:
                chunk = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: {") else {}
                if "error" in chunk:
                    return chunk["error"]["message"]
                for choice in chunk.get("choices", []):
                    if data := choice["delta"].get("audio", {}).get("data"):
                        num_bytes += len(base64.b64decode(data))
                        listener.hear(num_bytes / REPLY_BYTES_PER_SECOND, time.monotonic())
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__
    return "no sound" if listener.first_sound is None else None


async def send_long_prompts(http: aiohttp.ClientSession, until: float, failures: Counter[str]) -> None:
    """One at a time, each for a short reply in text."""
    rng = random.Random()
    while time.monotonic() < until:
        await asyncio.sleep(LONG_PROMPT_PAUSE_SECONDS)
        text = " ".join(shuffled_sentence(rng) for _ in range(rng.choice(LONG_PROMPT_SENTENCES)))
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4}
        try:
            async with http.post("/v1/chat/completions", json=body) as reply:
                if reply.status != 200:
                    failures[f"long prompt: HTTP {reply.status}: {await reply.text()}"] += 1
        except (aiohttp.ClientError, TimeoutError) as error:
            failures[f"long prompt: {type(error).__name__}"] += 1


async def measure(options: argparse.Namespace, load: Load) -> dict[str, Any]:
    """Throughput runs from the first request to the last reply."""
    rng = random.Random()
    replies: list[Listener] = []
    failures: Counter[str] = Counter()
    delays = [rng.uniform(0, options.stagger) for _ in range(load.clients - 1)]

    async def send(due_at: float) -> bool:
        if delays:
            await asyncio.sleep(delays.pop())
        body = request_body(options, rng)
        listener = Listener(due_at if load.rate else time.monotonic())
        if failure := await hear(http, body, listener):
            failures[failure] += 1
        else:
            replies.append(listener)
        return failure is None

    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{options.port}",
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=READ_TIMEOUT_SECONDS),
        read_bufsize=2**22,
    ) as http:
        began = time.monotonic()
        until = began + options.seconds
        beside = [send_long_prompts(http, until, failures)] if options.long_prompts else []
        await asyncio.gather(apply_load(load, send, until, rng), *beside)
    audio_seconds = sum(reply.seconds for reply in replies)
    return {
        "load": load.label,
        "replies": len(replies),
        "failures": failures,
        "reply_seconds": round(audio_seconds / len(replies), 2) if replies else None,
        "audio_per_s": round(audio_seconds / max(options.seconds, time.monotonic() - began), 2),
        "first_sound_ms": percentiles([reply.first_sound for reply in replies]),
        "share_with_gaps": round(sum(reply.has_gap for reply in replies) / len(replies), 4) if replies else None,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("port", type=int)
    parser.add_argument("--clients", type=int, nargs="+", default=[], help="callers who each ask again at once")
    parser.add_argument("--rates", type=float, nargs="+", default=[], help="requests a second")
    parser.add_argument("--seconds", type=float, default=10, help="for how long each load starts requests")
    parser.add_argument("--stagger", type=float, default=1, help="clients start within so many seconds")
    parser.add_argument("--audio-in", type=Path, help=f"ask with the first {QUESTION_SECONDS} s of this speech")
    parser.add_argument("--long-prompts", action="store_true", help="one more caller sends thousands of tokens")
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--frames", type=int, help="max_new_tokens, for a talker that never stops")
    parser.add_argument("--voice", default="default")
    options = parser.parse_args()
    loads = [Load(clients=n) for n in options.clients] + [Load(rate=n) for n in options.rates]
    if options.audio_in:
        read_question(options.audio_in)  # Before any clock runs.
    has_failed = False
    for load in loads or [Load(clients=1)]:
        result = asyncio.run(measure(options, load))
        print(json.dumps(result), flush=True)
        has_failed |= bool(result["failures"])
    sys.exit(has_failed)
