"""Silero's voice activity model, on ONNX Runtime: the probability that each 32 ms of audio holds speech."""

from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np
from numpy.typing import NDArray

VAD_RATE = 16_000
FRAME_SAMPLES = 512
CONTEXT_SAMPLES = 64
"""Each frame is given with this many of the samples before it."""
STATE_SHAPE = (2, 128)
"""Of one stream's recurrent state, which starts as zeros."""

Floats = NDArray[np.float32]


@cache
def load_model(file_name: str) -> Any:
    """One of the files in the `silero-vad` package, on a single thread."""
    import onnxruntime  # Only servers that hear need it, and it takes a tenth of a second.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    path = distribution("silero-vad").locate_file(f"silero_vad/data/{file_name}")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def load_streaming_model() -> Any:
    """The one that live calls are scored with."""
    return load_model("silero_vad.onnx")


def score_next_frames(frames: Floats, states: Floats) -> tuple[Floats, Floats]:
    """One frame of each of several streams. Returns their probabilities and their new states.

    `frames` is [streams, CONTEXT_SAMPLES + FRAME_SAMPLES], and `states` is [streams, *STATE_SHAPE].
    """
    inputs = {"input": frames, "state": states.swapaxes(0, 1).copy(), "sr": np.array(VAD_RATE)}
    probabilities, new_states = load_streaming_model().run(None, inputs)
    return probabilities[:, 0], new_states.swapaxes(0, 1)
