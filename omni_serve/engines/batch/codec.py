"""A causal codec's decoder as a stage: the new frames of many streams in one batch, with each one's exact state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray

from omni_serve.engines.batch.network import Outcome, Output
from omni_serve.engines.graphs import CudaGraphRunner, Download, side_stream
from omni_serve.errors import GenerationError
from omni_serve.kernels.history import cut_table, frame_table
from omni_serve.layers.streaming import PackedBatch
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Audio, Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_CACHED_REFERENCES = 32
"""For this many reference clips, the decoder's state after the clip is kept, so that it is decoded only once."""
_FRAMES_PER_STREAM = 4
"""A batch has at most this many frames for each slot, so that a server with few slots needs little working memory."""
_GRAPH_FRAMES = 256
"""The largest CUDA graph. This many frames fill the GPU, so a larger batch is decoded in parts to save memory."""
_NOT_FINITE = -32768
"""Marks a sample that was NaN or infinite. Real samples stop at -32767."""


@dataclass(slots=True)
class StreamState:
    """One stream's progress. A cloned voice's stream begins with the reference clip's codes, which are not output."""

    slot: int
    codes: NDArray[np.int64]
    """[frames, groups]: those that have not been decoded yet."""
    restore: "Callable[[StreamState], bool]"
    """If the decoder's state after this stream's reference is cached, loads it, skips those frames and returns True."""
    flush_codes: NDArray[np.int64] | None = None
    """[1, groups]: see `StreamingCodec`."""
    is_flushing: bool = False
    """Whether `flush_codes` has been appended to `codes`."""
    position: int = 0
    """How many frames have been decoded or skipped."""
    reference_frames: int = 0
    reference: bytes = b""
    """The reference's codes, as the key to the cache of states."""

    def feed(self, payload: Payload) -> None:
        chunk = Codes.unpack(payload)
        if chunk.reference_frames:
            self.reference_frames = chunk.reference_frames
            self.reference = chunk.codes[: chunk.reference_frames].tobytes()
        self.codes = np.concatenate([self.codes, chunk.codes]) if len(self.codes) else chunk.codes
        if chunk.reference_frames:
            self.restore(self)  # Before scheduling, so that frames which need no decoding take no room in a batch.

    def close(self) -> None:
        if self.flush_codes is not None and self.position + len(self.codes):
            self.codes = np.concatenate([self.codes, self.flush_codes])
            self.is_flushing = True

    @property
    def in_reference(self) -> bool:
        return self.position < self.reference_frames

    @property
    def pending(self) -> int:
        # A batch stops at the end of the reference, so that the state at exactly that point can be cached.
        return self.reference_frames - self.position if self.in_reference else len(self.codes)

    def take(self, frames: int) -> NDArray[np.int64]:
        taken = self.codes[:frames]
        self.codes = self.codes[frames:]
        self.position += frames
        return taken


def to_pcm(wave: torch.Tensor, limit: float = 1.0) -> torch.Tensor:
    """16-bit samples for a `RunningBatch`, which fails the stream of any that was not finite."""
    return torch.where(wave.isfinite(), (wave.clamp(-limit, limit) * 32767).round(), _NOT_FINITE).to(torch.int16)


@dataclass(frozen=True, slots=True)
class RunningBatch:
    samples: list[Download]
    """[frames, samples] for each part of the batch. Empty if there was nothing to decode."""
    output_slices: list[slice | None]
    """Where each stream's audio lies in the flattened samples. None for a stream that made none to send."""
    sample_rate: int

    def done(self) -> bool:
        return not self.samples or self.samples[-1].done()

    def result(self) -> list[Outcome]:
        if not self.samples:
            return [None] * len(self.output_slices)
        parts = [part.result().ravel() for part in self.samples]
        return [None if span is None else self._outcome(_cut(parts, span)) for span in self.output_slices]

    def _outcome(self, samples: NDArray[np.int16]) -> Outcome:
        if samples.min() == _NOT_FINITE:
            return GenerationError("the audio is not finite; try this stage with dtype=float32")
        return Output(Audio(samples).pack(), seconds=len(samples) / self.sample_rate)


def _cut(parts: list[NDArray[np.int16]], span: slice) -> NDArray[np.int16]:
    """A span of the parts laid end to end. It is a view, unless it lies in more than one."""
    pieces = []
    offset = 0
    for part in parts:
        if span.start < offset + len(part) and span.stop > offset:
            pieces.append(part[max(0, span.start - offset) : span.stop - offset])
        offset += len(part)
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Decoder(Protocol):
    state_size: int
    """How many numbers of state each stream needs."""
    delay: int
    """How many samples to drop from the start of each stream's output."""

    def __call__(self, codes: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """[frames, groups] to [frames, samples] in float32, not yet clamped to [-1, 1]."""


def codec_footprint(*, weights: int, state_per_stream: int, working_per_frame: int) -> Footprint:
    """Each argument is in bytes. `working_per_frame` is for the activations of one frame in a batch."""
    # The frames in a pass grow by `_FRAMES_PER_STREAM` for each stream, but stop at `_GRAPH_FRAMES`. A footprint must
    # be linear, so it counts 64 frames and 2 for each stream. The worker's memory reserve covers the difference.
    return Footprint(
        fixed=weights + _CACHED_REFERENCES * state_per_stream + 64 * working_per_frame,
        per_stream=state_per_stream + 2 * working_per_frame,
    )


class StreamingCodec:
    """A `BatchNetwork` from `Codes` to `Audio`. A subclass passes `load`, which builds its model's decoder.

    A decoder that looks ahead holds back its last `delay` samples, which must be fewer than a frame's. Its subclass
    also passes `flush_codes`: a frame that follows each stream's last, and of which only those samples are output.
    """

    def __init__(
        self,
        setting: StageContext,
        load: Callable[[], Decoder],
        *,
        num_codebooks: int,
        frame_samples: int,
        sample_rate: int,
        flush_codes: NDArray[np.int64] | None = None,
    ) -> None:
        self.max_batch = min(setting.max_batch, _FRAMES_PER_STREAM * setting.max_concurrency)
        self._frame_samples = frame_samples
        self._sample_rate = sample_rate
        self._groups = num_codebooks
        self._flush_codes = flush_codes
        self._reference_states: LRUCache[bytes, torch.Tensor] = LRUCache(_CACHED_REFERENCES)
        self._cuda_stream = side_stream(setting.device)  # Its own CUDA stream, so that it overlaps the talker.
        with self._cuda_stream():
            self._decoder = load()
            scratch_slot = setting.max_concurrency  # One more slot, for the rows that pad a batch to a graph's size.
            dtype = getattr(torch, setting.dtype)
            self._state = torch.zeros(scratch_slot + 1, self._decoder.state_size, dtype=dtype, device=setting.device)
            padding_codes = np.zeros(self._groups, np.int64)
            padding_frame = frame_table([(scratch_slot, 0, 1)])[0]
            padding = [torch.from_numpy(row).to(setting.device) for row in (padding_codes, padding_frame)]
            self._decode = CudaGraphRunner(self._to_pcm, padding, min(self.max_batch, _GRAPH_FRAMES))

    def open(self, slot: int) -> StreamState:
        return StreamState(
            slot=slot,
            codes=np.empty((0, self._groups), np.int64),
            restore=self._restore_reference_state,
            flush_codes=self._flush_codes,
        )

    def launch(self, work: Sequence[tuple[StreamState, int]]) -> RunningBatch:
        chunks = []
        codes = []
        rows = 0
        output_slices: list[slice | None] = []
        with self._cuda_stream():
            for stream, frames in work:
                if stream.in_reference and self._restore_reference_state(stream):  # Cached since this stream was fed.
                    output_slices.append(None)
                    continue
                start = rows * self._frame_samples + (0 if stream.position else self._decoder.delay)
                stop = (rows + frames) * self._frame_samples
                if stream.is_flushing and frames == len(stream.codes):
                    stop -= self._frame_samples - self._decoder.delay
                output_slices.append(None if stream.in_reference else slice(start, stop))
                chunks.append((stream.slot, stream.position, frames))
                codes.append(stream.take(frames))
                rows += frames
            samples = self._decode_in_parts(np.concatenate(codes), frame_table(chunks)) if chunks else []
            for stream, _ in work:
                if stream.position == stream.reference_frames:
                    self._cache_reference_state(stream)
        return RunningBatch(samples, output_slices, self._sample_rate)

    def _decode_in_parts(self, codes: NDArray[np.int64], frames: NDArray[np.int32]) -> list[Download]:
        parts = [slice(start, start + _GRAPH_FRAMES) for start in range(0, len(codes), _GRAPH_FRAMES)]
        return [Download(self._decode(codes[part], cut_table(frames[part]))) for part in parts]

    def _restore_reference_state(self, stream: StreamState) -> bool:
        state = self._reference_states.get(stream.reference)
        if state is not None:
            with self._cuda_stream():
                self._state[stream.slot] = state
            stream.take(stream.pending)
        return state is not None

    def _cache_reference_state(self, stream: StreamState) -> None:
        if self._reference_states.get(stream.reference) is None:  # Unlike `in`, `get` marks it recently used.
            self._reference_states[stream.reference] = self._state[stream.slot].clone()

    def _to_pcm(self, codes: torch.Tensor, frames: torch.Tensor) -> torch.Tensor:
        return to_pcm(self._decoder(codes, PackedBatch(frames, self._state)))
