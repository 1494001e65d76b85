"""What the thinkers' stages of Qwen3-Omni and Qwen2.5-Omni share."""

from pathlib import Path
from typing import Any

from omni_serve.engines.llm.network import attention_graph_bytes
from omni_serve.layers.weights import Weights
from omni_serve.models.chat.adapter import text_config
from omni_serve.models.chat.writer import kv_elements_per_token
from omni_serve.pipeline.measurement import Footprint

_WORKING_BYTES = 3 * 2**30
"""For the activations of a step, and of the audio and vision towers on the longest clip and the largest image."""


def thinker_footprint(folder: Path, dtype: str, row_size: int) -> Footprint:
    weights = Weights.open(folder / "model.safetensors", "cpu", dtype) / "thinker"
    # Besides its keys and values, each token has one row kept for the talker.
    per_token = (kv_elements_per_token(text_config(folder)) + row_size) * weights.dtype.itemsize
    fixed = weights.nbytes + _WORKING_BYTES + attention_graph_bytes(text_config(folder))
    return Footprint(fixed=fixed, per_token=per_token, tokens_per_stream=1024, most_streams=64)


def thinker_arguments(architecture: str, subclass: str, patch_side: int) -> dict[str, Any]:
    """For vLLM's engine. `subclass` names our replacement for its `architecture`, in `engines/llm/thinker.py`."""
    return {
        "model_class_overrides": {architecture: f"omni_serve.engines.llm.thinker:{subclass}"},
        # vLLM guesses this from the template. Guessing "string", it would put a turn's media before all its text.
        "content_format": "openai",
        # A video arrives with only the frames to watch.
        "media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": -1}},
        # An image then takes at most 1,280 positions, which bounds the vision tower's memory.
        "mm_processor_kwargs": {"max_pixels": 1280 * patch_side**2},
        "skip_mm_profiling": True,
        "prefill_graphs": True,
    }
