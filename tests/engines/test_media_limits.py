"""vLLM takes all the media that the API process lets through."""

import subprocess
import sys

import pytest

from omni_serve.tasks.chat.history import MAX_MEDIA_BYTES, MAX_PIXELS

pytestmark = pytest.mark.engine

AS_A_CHAT_STAGE = f"""
import io, wave
from omni_serve.engines.start import import_engine
from omni_serve.pipeline.config import TextStage

import_engine(TextStage(name="chat", network="chat.writer", input="request", device="cpu"))
from vllm.multimodal.media.audio import AudioMediaIO
from vllm.multimodal.media.base import MediaDecodedBudget

budget = MediaDecodedBudget()
budget.charge(4 * {MAX_PIXELS})  # vLLM counts four bytes for each pixel.
with wave.open(file := io.BytesIO(), "wb") as clip:
    clip.setparams((1, 2, 16_000, 0, "NONE", ""))
    clip.writeframes(bytes(3200))
largest_file = file.getvalue().ljust({MAX_MEDIA_BYTES}, bytes(1))  # As a video is, from which it takes the sound.
samples, _ = AudioMediaIO(decoded_budget=budget, audio_backend="pyav").load_bytes(largest_file)
print(len(samples))
"""


def test_the_most_pixels_and_the_largest_video_are_within_vllms_limits():
    result = subprocess.run([sys.executable, "-c", AS_A_CHAT_STAGE], capture_output=True, text=True, check=False)
    assert result.stdout.split()[-1:] == ["1600"], result.stderr
