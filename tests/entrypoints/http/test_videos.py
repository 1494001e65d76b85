"""The video routes, through the OpenAI SDK."""

import asyncio
import base64
import io
import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from PIL import Image

from omni_serve.entrypoints.http.video_jobs import VideoJobs
from omni_serve.errors import InvalidRequestError, OverloadedError
from omni_serve.media.videos import encode_video
from omni_serve.tasks.video.adapter import VideoFiles, VideoInput
from tests.support.diffusion import frames_of, photo, saved, video_oracle
from tests.support.server import eventually
from tests.support.wire import refusal

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")
QUICK = {"num_frames": 5, "num_inference_steps": 2, "seed": 1}


def ended(server, video):
    def look():
        return (now := server.sdk.videos.retrieve(video.id)).status in ("completed", "failed") and now

    return eventually(look, "the job to end", 120)


def distance(frames, other):
    return np.abs(frames.astype(int) - other).mean()


def test_a_job_gives_the_pipelines_video_and_is_listed_and_deleted(image_server):
    videos = image_server.sdk.videos
    job = videos.create(model="sora-2", prompt="A fox", size="208x120", extra_body=QUICK)
    assert (job.status, job.progress, job.size, job.model, job.expires_at) == ("queued", 0, "208x120", "video", None)
    failing = videos.create(prompt="x" * 299, seconds="8")
    assert (failing.seconds, failing.num_frames, failing.size) == ("8", 129, "832x480")
    job = ended(image_server, job)
    assert (job.status, job.progress, job.expires_at - job.completed_at) == ("completed", 100, 3600)
    assert image_server.http.get(f"/v1/requests/{job.id}").json()["progress"]["done"] == 2
    assert ended(image_server, failing).error.code == "context_length_exceeded"

    frames = frames_of(videos.download_content(job.id).content)
    folder = image_server.checkpoints["video"]
    expected = video_oracle(folder, 1, prompt="A fox", width=208, height=120, frames=5, num_inference_steps=2)
    encoded = frames_of(encode_video(expected, 16))
    assert distance(frames, encoded) < distance(encoded, expected) < distance(frames[1:], encoded[:-1])
    thumbnail = np.asarray(Image.open(io.BytesIO(videos.download_content(job.id, variant="thumbnail").content)))
    assert np.argmin([distance(thumbnail, frame) for frame in expected]) == 0

    path = f"/v1/videos/{job.id}/content"
    whole = image_server.http.get(path)
    part = image_server.http.get(path, headers={"range": "bytes=4-7", "if-range": whole.headers["etag"]})
    assert (whole.headers["accept-ranges"], part.status_code, part.content) == ("bytes", 206, b"ftyp")

    assert [video.id for video in videos.list(limit=1)] == [failing.id, job.id]  # The SDK follows the pages.
    assert [video.id for video in videos.list(order="asc", after=job.id)] == [failing.id]
    with pytest.raises(openai.ConflictError, match="its status is failed"):
        videos.download_content(failing.id)
    assert [videos.delete(video.id).id for video in videos.list(limit=1)] == [failing.id, job.id]
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(job.id)


def test_deleting_a_job_stops_its_steps(image_server):
    videos = image_server.sdk.videos
    before = image_server.metrics("video")["step_items_total", "diffusion"]
    job = videos.create(prompt="A fox", extra_body={"num_frames": 33, "num_inference_steps": 200})
    eventually(lambda: videos.retrieve(job.id).status == "in_progress", "a step", 60)
    videos.delete(job.id)
    image_server.wait_until_idle()
    assert image_server.metrics("video")["step_items_total", "diffusion"] - before < 100
    assert list(videos.list()) == []


def test_a_first_frame_is_cropped_to_the_size_however_it_is_sent(image_server):
    wide = photo(300, 100)
    middle = saved(wide.crop((100, 0, 200, 100)))
    url = "data:image/png;base64," + base64.b64encode(middle).decode()
    fields = QUICK | {"prompt": "A fox", "num_inference_steps": 1}
    job = image_server.sdk.videos.create(
        prompt="A fox", size="64x64", input_reference=("a.png", saved(wide)), extra_body=fields
    )
    form = fields | {"width": 64, "height": 64, "image_reference": json.dumps({"image_url": url})}
    reply = image_server.http.post("/v1/videos/sync", files={key: (None, str(value)) for key, value in form.items()})
    assert (reply.headers["content-type"], reply.headers["x-seed"]) == ("video/mp4", "1")
    assert image_server.sdk.videos.download_content(ended(image_server, job).id).content == reply.content
    assert image_server.http.post("/v1/videos/sync", json=fields | {"size": "64x64"}).content != reply.content
    image_server.sdk.videos.delete(job.id)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"seconds": "12"}, "seconds"),
        ({"seconds": 1, "num_frames": 17}, "num_frames"),
        ({"num_frames": 80}, "num_frames"),
        ({"size": "833x480"}, "size"),
        ({"size": "3840x2160"}, "size"),
        ({"width": 832}, "size"),
        ({"generate_sound": True}, "generate_sound"),
        ({"true_cfg_scale": 2}, "true_cfg_scale"),
        ({"video_reference": {"video_url": "a"}}, "video_reference"),
        ({"input_reference": {"file_id": "a"}}, "input_reference"),
        ({"input_reference": "data:image/png;base64,AAAA"}, "input_reference"),
        ({"image": "data:image/png;base64,AAAA"}, "image"),
        ({"n": 2}, "n"),
        ({"model": "sana"}, "model"),
    ],
)
def test_what_cannot_be_made_is_refused_before_a_job_exists(image_server, fields, param):
    error = refusal(image_server.http.post("/v1/videos", json={"prompt": "A fox"} | fields))
    assert (error["param"].split(".")[0], param in error["message"]) == (param, True)


def test_a_form_loses_no_first_frame(image_server):
    """A frame that is too wide shows that it was read, and makes no job."""
    wide = saved(photo(400, 100))
    reference = {"image_url": "data:image/png;base64," + base64.b64encode(wide).decode()}

    def refused(**fields):
        with pytest.raises(openai.BadRequestError) as raised:
            image_server.sdk.videos.create(prompt="A fox", **fields)
        return raised.value.body["message"]

    assert "Crop it" in refused(extra_body={"image_reference": reference})
    assert "Crop it" in refused(extra_body={"image_reference": [reference]})
    assert "must be one file" in refused(extra_body={"image_reference": [reference] * 2})
    assert "no stored files" in refused(extra_body={"image_reference": {"file_id": "a"}})
    assert "offers `video_reference`" in refused(extra_body={"video_reference": {"video_url": "a"}})
    assert "empty file" in refused(input_reference=("a.png", b""))
    assert "Give either" in refused(input_reference=("a.png", wide), extra_body={"image_reference": reference})
    twice = image_server.http.post("/v1/videos", data={"prompt": "A"}, files=[("input_reference", ("a.png", wide))] * 2)
    assert "more than once" in refusal(twice)["message"]
    untyped = image_server.http.post("/v1/videos", content=json.dumps({"prompt": "A", "input_reference": reference}))
    assert "Crop it" in refusal(untyped)["message"]


def test_kept_videos_are_bounded_and_a_refused_job_is_not_kept():
    async def make(context, video_input):
        if video_input.seed == 9:
            raise OverloadedError("Full.")
        return VideoFiles(video=bytes(2**20), thumbnail=b"")

    manager = SimpleNamespace(
        open_request=lambda *_: nullcontext(), video_handler=lambda *_: SimpleNamespace(make=make)
    )

    async def run():
        jobs = VideoJobs(manager, max_kept_bytes=3 * 2**20)
        started = [await jobs.start("m", VideoInput(prompt="A", seed=seed, num_frames=5, fps=16)) for seed in range(3)]
        with pytest.raises(OverloadedError):
            await jobs.start("m", VideoInput(prompt="A", seed=9, num_frames=5, fps=16))
        assert jobs.listed() == started[1:]
        with pytest.raises(InvalidRequestError, match="at most 60 minutes"):
            jobs.find(started[0].id)
        started[1].ended_at -= 3600
        started[2].ended_at -= 3500
        assert jobs.listed() == started[2:]

    asyncio.run(run())
