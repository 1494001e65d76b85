import asyncio
import base64
import io

import numpy as np
import pytest
from PIL import Image

from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.clips import ClipLimits
from omni_serve.media.audio.wav import wav_header
from omni_serve.tasks import uploads as module
from omni_serve.tasks.chat.history import History
from omni_serve.tasks.chat.request import ChatRequest
from omni_serve.tasks.recent_store import RecentStore
from omni_serve.tasks.settings import Settings
from omni_serve.tasks.uploads import Uploads
from tests.support.audio import silent_flac

LIMITS = ClipLimits(4_000, 0.05, 200)


def with_uploads(work):
    async def run():
        uploads = Uploads(Settings())
        try:
            return await asyncio.wait_for(work(uploads), 120)
        finally:
            uploads.processes.stop()

    return asyncio.run(run())


def wav(seconds):
    samples = np.zeros(4_000 * seconds, "<i2").tobytes()
    return wav_header(4_000, len(samples)) + samples


def test_long_recordings_wait_for_the_budget_and_short_ones_do_not(monkeypatch):
    monkeypatch.setattr(module, "MAX_HELD_SECONDS", 300)

    async def work(uploads):
        async def length(seconds):
            async with uploads.recording(wav(seconds), "file", LIMITS) as (wave, _):
                return len(wave) / 4_000

        async with uploads.recording(wav(90), "file", LIMITS):
            assert await length(70) == 70  # The 90 s that are held leave room for the longest that it could be.
        async with uploads.recording(wav(150), "file", LIMITS):
            waiting = asyncio.create_task(length(70))
            assert [await length(5) for _ in range(20)] == [5] * 20
            assert not waiting.done()
        assert await waiting == 70
        with pytest.raises(InvalidRequestError, match="`file` is longer than 200 seconds"):
            await length(201)
        assert await length(200) == 200

    with_uploads(work)


def test_a_small_file_of_very_many_samples_is_refused_by_its_header():
    async def work(uploads):
        with pytest.raises(InvalidRequestError, match="over 600,000,000 samples, in 8 channels at 384000 Hz"):
            async with uploads.recording(silent_flac(28 * 60, 384_000, 8), "file", ClipLimits(16_000, 0.05, 1800)):
                pass

    with_uploads(work)


class Perceiver:
    hears = True
    sees = True
    max_aspect_ratio = 200
    video = None
    max_audio_seconds = 10


def prepare(parts):
    request = ChatRequest.model_validate({"messages": [{"role": "user", "content": parts}]})
    history = lambda uploads: History(Perceiver(), None, RecentStore("", 1), uploads)  # noqa: E731
    return with_uploads(lambda uploads: history(uploads).prepare(None, request.messages))[0]["content"]


def picture(side):
    file = io.BytesIO()
    Image.new("1", (side, side)).save(file, "PNG")
    return {"type": "image_url", "image_url": {"url": "data:;base64," + base64.b64encode(file.getvalue()).decode()}}


def clip(seconds):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav(seconds)).decode(), "format": "wav"}}


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        (lambda: [picture(8001)], r"content\[0\]` has over 64,000,000 pixels"),
        (lambda: [picture(8000)] * 5, r"content\[4\]`, the messages hold over 256,000,000 pixels"),
        (lambda: [clip(4)] * 3, r"content\[2\]`, the messages hold over 10 s of audio"),
        (lambda: [{"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}}], "is not an image"),
    ],
)
def test_a_chats_media_is_limited_one_by_one_and_together(parts, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        prepare(parts())


@pytest.mark.parametrize(("name", "samples"), [("mulaw", 48_000), ("g711_alaw", 48_000), ("pcm16", 8_000)])
def test_a_chats_audio_may_have_no_header(name, samples):
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(bytes(24_000)).decode(), "format": name}}
    assert len(base64.b64decode(prepare([part])[0]["input_audio"]["data"])) == 44 + 2 * samples


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": ["x" * 100] * 100},
        {"logit_bias": dict.fromkeys(map(str, range(20_000)), 1)},
        {"response_format": {"json_schema": "x" * 2**18}},
        {"tools": ["x" * 2**20]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "x" * 2**21}] * 2}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_chats_fields_are_limited(fields):
    request = ChatRequest.model_validate({"messages": [{"role": "user", "content": "Hi"}]} | fields)
    with pytest.raises(InvalidRequestError, match="KiB of text") as refused:
        request.for_vllm()
    assert (refused.value.param, refused.value.status) == (next(iter(fields)), 413)
