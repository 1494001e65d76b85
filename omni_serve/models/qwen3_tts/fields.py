"""What Qwen3-TTS's stages send each other."""

import numpy as np
from numpy.typing import NDArray

from omni_serve.pipeline.payload import Fields


class Script(Fields, frozen=True, kw_only=True):
    """What to say and how: the talker's input."""

    instruction_ids: NDArray[np.int64]
    role_ids: NDArray[np.int64]
    text_ids: NDArray[np.int64]  # When cloning in context, the reference's transcript comes first.
    language_id: int | None
    speaker_id: int | None
    text_up_front: bool  # `non_streaming_mode`
    max_frames: int
    seed: int
    sampling: NDArray[np.float32]  # [groups, 3]: temperature, top-k, top-p
    repetition_penalty: float

    # To clone, the adapter sets these three. The reference stage replaces the clip with the last two.
    clip: NDArray[np.float32] | None = None  # mono, 24 kHz
    clip_digest: bytes = b""
    in_context: bool = False
    x_vector: NDArray[np.float32] | None = None
    reference_codes: NDArray[np.int64] | None = None  # [frames, groups]


class Codes(Fields, frozen=True):
    """Code2Wav's input."""

    codes: NDArray[np.int64]  # [frames, groups]
    reference_frames: int = 0
    """How many of them, at the start of a stream, only prime the decoder and are not heard."""
