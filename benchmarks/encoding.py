"""Seconds of speech that the encoder processes convert each second, in the half-second chunks of a busy server.

python benchmarks/encoding.py SPEECH_FILE [ENCODERS ...]
"""

import asyncio
import sys
import time
from pathlib import Path

from omni_serve.media.audio.clips import ClipLimits, decode_clip
from omni_serve.media.audio.formats import AudioFormat, Conversion
from omni_serve.pipeline.encoding.pool import EncoderPool
from omni_serve.pipeline.pacing import Playback

RATE = 24_000
STREAMS_PER_ENCODER = 4
SECONDS = 1.5
CASES = {
    "mp3": Conversion(RATE, AudioFormat("mp3", RATE)),
    "opus": Conversion(RATE, AudioFormat("opus", RATE)),
    "aac": Conversion(RATE, AudioFormat("aac", RATE)),
    "flac": Conversion(RATE, AudioFormat("flac", RATE)),
    "speed 0.9": Conversion(RATE, AudioFormat("pcm", RATE), 0.9),
    "48 kHz": Conversion(RATE, AudioFormat("pcm", 48_000)),
}


async def keep_encoding(pool: EncoderPool, conversion: Conversion, speech: bytes, until: float) -> float:
    """Returns the seconds of audio that came back."""
    samples = 0
    while time.monotonic() < until:
        stream = await pool.open(conversion, Playback(time.monotonic()))
        for start in range(0, len(speech), RATE):
            stream.send(speech[start : start + RATE], last=start + RATE >= len(speech))
            while stream.busy:
                samples += (await stream.answer()).samples
        stream.close()
    return samples / conversion.format.rate


async def measure(speech: bytes, encoders: int) -> None:
    pool = EncoderPool(max_queue=None, hang_seconds=5)
    await pool.start(encoders, at_once=encoders)
    for name, conversion in CASES.items():
        began = time.monotonic()
        streams = [
            keep_encoding(pool, conversion, speech, began + SECONDS) for _ in range(STREAMS_PER_ENCODER * encoders)
        ]
        seconds = sum(await asyncio.gather(*streams))
        print(f"{name}, {encoders} encoders: {seconds / (time.monotonic() - began):.0f}")
    await pool.stop()


if __name__ == "__main__":
    wave, _ = decode_clip(Path(sys.argv[1]).read_bytes(), ClipLimits(RATE, 1, 60))
    for count in sys.argv[2:] or ["1"]:
        asyncio.run(measure((32767 * wave).astype("int16").tobytes(), int(count)))
