"""Seconds of speech that one core encodes each second, in the chunks of half a second that a busy server sends.

python benchmarks/encoding.py SPEECH_FILE
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from omni_serve.audio.clips import ClipLimits, decode_clip
from omni_serve.audio.encoders import Samples
from omni_serve.audio.formats import AudioFormat, FormatName
from omni_serve.audio.rendering import Renderer

RATE, REPLIES = 24_000, 100


def encode(name: FormatName, samples: Samples) -> None:
    for _ in range(REPLIES):
        renderer = Renderer(RATE, AudioFormat(name, RATE))
        for start in range(0, len(samples), RATE // 2):
            renderer.render(samples[start : start + RATE // 2])
        renderer.render(None)


if __name__ == "__main__":
    speech = (32767 * decode_clip(Path(sys.argv[1]).read_bytes(), ClipLimits(RATE, 1, 60))).astype("int16")
    for name in ("mp3", "opus", "aac", "flac"):
        for threads in (1, 2):
            began = time.monotonic()
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(encode, [name] * threads, [speech] * threads))
            print(
                f"{name}, {threads} threads: {threads * REPLIES * len(speech) / RATE / (time.monotonic() - began):.0f}"
            )
