"""Frames that are only fed back, on the autoregressive engine with a stand-in for vLLM."""

from types import SimpleNamespace
from unittest import mock

import numpy as np

from omni_serve.engines.ar import engine as ar
from omni_serve.engines.ar.request import FrameRequest, Prompt
from omni_serve.engines.ar.step import StepOutput
from omni_serve.pipeline.config import VllmStage
from omni_serve.pipeline.messages import Chunk, Codes, Open
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload


def test_lead_in_frames_are_neither_sent_on_nor_counted_as_progress_or_usage():
    request = FrameRequest(
        prompt=Prompt(np.zeros(1, np.int64)), max_frames=5, num_lead_in_frames=2, seed=0, progress_label="composing"
    )
    network = mock.Mock(frame_size=1, frame_dtype=np.int64, frame_seconds=0.04, num_draws=1, num_sampling_params=0)
    network.least_speed = 1.0
    network.read_request.return_value = request
    network.is_end.return_value = network.is_broken.return_value = np.array([False])
    network.pack_frames = lambda frames: Codes(frames).pack()
    downloads = (SimpleNamespace(done=lambda: True, result=lambda n=n: np.array([[n]])) for n in range(5))
    executor = mock.Mock(network=network)
    executor.run.side_effect = [
        StepOutput(request_ids=["a"], has_frame=np.array([True]), frames=download) for download in downloads
    ]
    stage = VllmStage(name="a", network="a", input="api", model=".", device="cpu", dtype="float32", max_concurrency=1)
    emitted = []
    with mock.patch.object(ar, "FrameExecutor", return_value=executor), mock.patch.object(ar, "Scheduler"):
        engine = ar.AutoregressiveEngine(stage, "a", emitted.append)
    engine.open(Open("a", Playback(0.0, live=False)))
    engine.feed(Chunk("a", Payload()))
    for _ in range(2 * request.max_frames):  # A step is launched by one call, and postprocessed by the next.
        engine.step()

    aside, chunk = emitted
    assert aside.payload.info == {"activity": "composing", "done": 3, "total": 3}
    assert Codes.unpack(chunk.payload).codes.tolist() == [[2], [3], [4]]
    assert chunk.end.output_tokens == 3
