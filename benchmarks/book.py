"""Times `omni-serve say` making an audiobook through a running server, and gives the command's peak memory.

python -m benchmarks.book URL CHARACTERS [OPTIONS OF SAY]

Ten hours of real speech are about 540,000 characters. For random weights, write Qwen3-TTS with `--frames 240`, the
length of a usual segment. Weights that never end a segment fix no voice, so their segments are not made in parallel.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import av

from omni_serve.bench.target import SENTENCES

CHAPTER_CHARACTERS = 20_000


def write_book(path: Path, characters: int) -> None:
    with path.open("w") as book:
        chapters = 0
        for number in count(1):
            if book.tell() >= characters:
                return
            if book.tell() >= chapters * CHAPTER_CHARACTERS:
                chapters += 1
                book.write(f"# Chapter {chapters}\n\n")
            book.write(f"This is paragraph {number}. {' '.join(SENTENCES)}\n\n")  # Equal passages would be made once.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "book.md")
        audiobook = Path(folder, "book.m4b")
        write_book(text, int(sys.argv[2]))
        began = time.monotonic()
        say = [sys.executable, "-m", "omni_serve", "say", "--url", sys.argv[1], "--file", text, "-o", audiobook]
        subprocess.run([*say, *sys.argv[3:]], check=True)
        seconds = time.monotonic() - began
        with av.open(str(audiobook)) as made:
            hours = (made.duration or 0) / av.time_base / 3600
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024
    print(json.dumps({"hours": round(hours, 2), "seconds": round(seconds, 1), "peak_mib": peak_mib}))
