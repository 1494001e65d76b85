"""What the autoregressive engine expects of a network. Nothing here needs vLLM.

A network is a decoder-only transformer that generates a frame, a vector of codes or of floats, where a language model
generates a token. It embeds its prompt and its last frame, draws the next frame, and says which frame ends a sequence.
The engine does the rest: batching, the paged KV cache, CUDA graphs, seeds and preemption.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from omni_serve.engines.ar.request import FrameRequest, StreamedText
from omni_serve.engines.graphs import to_device
from omni_serve.kernels.rotary import Rotary
from omni_serve.layers.shape import TransformerShape
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.payload import Payload

Attend = Callable[[int, torch.Tensor, Rotary, torch.Tensor], torch.Tensor]
"""`attend(layer_index, qkv, rotary, positions)`: rotary embedding, then causal attention over the paged KV cache.

It takes the fused projection, [tokens, (heads + 2 kv_heads) * head_dim], and returns [tokens, heads * head_dim].
"""


@dataclass(frozen=True, slots=True)
class PromptChunk:
    """The part of one sequence's prompt that a step prefills."""

    rows: slice
    """Where it lies among the step's tokens."""
    ids: NDArray[Any]


@dataclass(frozen=True, slots=True)
class FrameChunk:
    """Frames that a sequence generated before it was preempted, which a step prefills like a prompt."""

    rows: slice
    """Where they lie among the step's tokens."""
    frames: NDArray[Any]
    text_ids: NDArray[np.int32]


@dataclass(frozen=True, slots=True, kw_only=True)
class StepInputs:
    """Everything that one step embeds. Each token belongs to one chunk, or to one decoding sequence."""

    prompt_chunks: list[PromptChunk]
    frame_chunks: list[FrameChunk]
    decode_rows: NDArray[np.int32]
    """For each decoding sequence, where its one token lies among the step's tokens."""
    decode_slots: NDArray[np.int64]
    """For each decoding sequence, its row of `last_frames`."""
    decode_text_ids: NDArray[np.int32]
    last_frames: torch.Tensor
    """Each slot's latest frame, on the device: the host may not have seen it yet. The last row is always zero."""


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """The sequences that draw a frame in one step. Every tensor is on the device, with a row for each sequence."""

    slots: torch.Tensor
    """An index for state that the network keeps. Rows whose frame is discarded have the slot `max_concurrency`."""
    frame_indices: torch.Tensor
    """How many frames each sequence has already. At 0, its slot still holds another sequence's state."""
    may_end: torch.Tensor
    """False where the sequence is still too short to end."""
    repetition_penalty: torch.Tensor
    sampling_params: torch.Tensor
    """[batch, num_draws, num_sampling_params + 1]: the request's own parameters, and then `uniforms`."""
    negative_hidden: torch.Tensor | None = None
    """With `supports_guidance`, the last hidden state of each row's negative sequence. An unguided row gets its own."""
    guidance_scale: torch.Tensor | None = None
    """With `supports_guidance`, each row's `Guidance.scale`. An unguided row gets 1."""

    @property
    def uniforms(self) -> torch.Tensor:
        """[batch, num_draws] random numbers in [0, 1), which depend only on the seed and the frame's index."""
        return self.sampling_params[:, :, -1]


class FrameNetwork(ABC):
    """Built in a worker as `Network(stage_context)`, where it loads its own weights.

    On a GPU, `forward` and `sample` are captured in CUDA graphs, so they must not read a tensor on the host or
    branch on its values.
    """

    frame_size: int
    """How many numbers make one frame."""
    frame_dtype: type[np.generic]
    """`np.int64` for codes, or `np.float32`."""
    frame_seconds: float
    """The audio that one frame stands for."""
    least_speed: float = 1.0
    """How many times real time each stream must be made at, because its early chunks need frames well ahead."""
    num_draws: int = 1
    """How many random numbers `sample` needs for one frame."""
    num_sampling_params: int = 0
    """How many parameters, such as a temperature, a request gives for each of those draws."""
    num_sampling_modes: int = 1
    """How many ways of drawing a frame `sample` has. Each gets its own CUDA graphs."""
    sends_end_frame: bool = False
    """Whether the frame that ends a sequence has audio too, and is sent on like the others."""
    uses_mrope: bool = False
    """If set, `forward` gets positions of [tokens, 3]."""
    supports_guidance: ClassVar[bool] = False
    """Whether a request may have `guidance`. Each may then take two slots, so `max_concurrency` arrives doubled."""

    @staticmethod
    @abstractmethod
    def shape(folder: Path) -> TransformerShape:
        """The sizes of the checkpoint's transformer, from which vLLM lays out the KV cache."""

    @staticmethod
    @abstractmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        """The memory that the network will need. `per_token` must count the KV cache's bytes for one position."""

    @abstractmethod
    def read_request(self, payload: Payload) -> FrameRequest:
        """Interpret a request's first payload. An exception fails that request alone."""

    def read_text(self, payload: Payload) -> StreamedText:
        """Interpret a later payload of a request whose text is streamed."""
        raise ValueError(f"{type(self).__name__} takes its whole input in one payload, but was sent a second")

    @abstractmethod
    def embed_prompt(self, ids: torch.Tensor) -> torch.Tensor:
        """[positions, hidden size] for any run of a prompt's `ids`. Each position depends on its own id alone."""

    @abstractmethod
    def embed_frames(self, frames: torch.Tensor, text_ids: torch.Tensor) -> torch.Tensor:
        """[rows, hidden size] for [rows, frame_size] frames. `text_ids` is zero for a request without streamed text."""

    def embed_step(self, inputs: StepInputs, out: torch.Tensor) -> None:
        """Write a step's embeddings to `out`, [tokens, hidden size]. Override this only to fuse its launches."""
        device = out.device
        for prompt in inputs.prompt_chunks:
            out[prompt.rows] = self.embed_prompt(to_device(prompt.ids, device))
        for chunk in inputs.frame_chunks:
            out[chunk.rows] = self.embed_frames(to_device(chunk.frames, device), to_device(chunk.text_ids, device))
        if len(inputs.decode_rows):
            indices = np.stack([inputs.decode_rows, inputs.decode_slots, inputs.decode_text_ids], dtype=np.int64)
            rows, slots, text_ids = to_device(indices, device)
            out[rows] = self.embed_frames(inputs.last_frames[slots], text_ids).to(out.dtype)

    @abstractmethod
    def forward(self, x: torch.Tensor, positions: torch.Tensor, attend: Attend) -> torch.Tensor:
        """The final hidden states for the embeddings `x`, [tokens, hidden size], which it may overwrite."""

    @abstractmethod
    def sample(self, hidden: torch.Tensor, batch: SamplingBatch, mode: int) -> torch.Tensor:
        """Draw [batch, frame_size] frames of `frame_dtype`, from each sequence's last hidden state."""

    @abstractmethod
    def is_end(self, frames: NDArray[Any]) -> NDArray[np.bool_]:
        """For each of a step's frames, whether it ends its sequence. See `sends_end_frame`."""

    def is_broken(self, frames: NDArray[Any]) -> NDArray[np.bool_]:
        """For each of a step's frames, whether it came from numbers that are not finite. That request then fails."""
        return ~np.isfinite(frames).all(axis=1)

    def resume(self, slot: int, request: FrameRequest, frames: NDArray[Any]) -> None:  # noqa: B027
        """Rebuild any state that `sample` keeps by slot, for a sequence that was preempted after these frames."""

    @abstractmethod
    def pack_frames(self, frames: NDArray[Any]) -> Payload:
        """The next stage's input for consecutive frames of one sequence, [frames, frame_size]."""
