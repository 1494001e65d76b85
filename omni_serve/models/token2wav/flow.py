"""The flow stage: turns a stream's codes into a mel spectrogram, a second at a time, as the official stream does.

A stream's first job is its reference clip, which only fills the caches. The last voices' caches are kept, so that a
reply in one of them starts with a copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from cachetools import LRUCache
from numpy.typing import NDArray

from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.engines.diffusion.network import Denoiser, Job
from omni_serve.engines.graphs import CudaGraphRunner, to_device
from omni_serve.layers.dit import Dense
from omni_serve.layers.flow_matching import EulerSchedule, download_mel
from omni_serve.layers.weights import Weights
from omni_serve.models.token2wav.config import (
    CHUNK_CODES,
    FLOW_WEIGHTS,
    FRAMES_PER_CODE,
    HISTORY_FRAMES,
    LOOKAHEAD_CODES,
    MAX_CHUNK_FRAMES,
    MEL_BINS,
    MEL_RATE,
    FlowConfig,
)
from omni_serve.models.token2wav.conformer import Conformer, ConformerState
from omni_serve.models.token2wav.fields import FlowVoice, MelChunk
from omni_serve.models.token2wav.velocity import CACHE_ROWS, NUM_CONDITIONS, SPARE_ROW, Velocity, cache_elements
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_NUM_STEPS = 10
_MAX_JOBS = 16
_CACHED_VOICES = 2


def flow_noise() -> torch.Tensor:
    """[frames, mel bins]. The official code draws it once in each process."""
    return torch.randn(CACHE_ROWS, MEL_BINS, generator=torch.Generator().manual_seed(0))


class CodeStream:
    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.voice: FlowVoice | None = None
        self._codes: list[int] = []
        self._is_closed = False
        self.num_chunks = 0
        """How many have been solved, counting the clip as one."""
        self.conformer_state: ConformerState
        self.speaker: torch.Tensor
        self.rows: NDArray[np.int64] = np.empty(0, np.int64)
        """The rows of the DiT's cache that are in use, with the newest chunk's first."""

    def feed(self, payload: Payload) -> None:
        if self.voice is None:
            self.voice = FlowVoice.unpack(payload)
            self._codes += self.voice.first_codes
        else:
            self._codes += Codes.unpack(payload).codes[:, 0].tolist()

    def close(self) -> None:
        self._is_closed = True

    @property
    def has_job(self) -> bool:
        if self.voice is not None and not self.num_chunks:
            return True
        return len(self._codes) >= (1 if self._is_closed else CHUNK_CODES + LOOKAHEAD_CODES)

    def take_codes(self) -> tuple[list[int], bool]:
        """The next chunk with its look-ahead, and whether it is the last, which has none."""
        codes = self._codes[: CHUNK_CODES + LOOKAHEAD_CODES]
        is_last = len(codes) < CHUNK_CODES + LOOKAHEAD_CODES
        del self._codes[: len(codes) if is_last else CHUNK_CODES]
        return codes, is_last


@dataclass(kw_only=True, eq=False)
class ChunkJob(Job):
    """Its one step is the whole solver, which is too short to be worth interrupting."""

    num_steps: int = 1
    stream: CodeStream
    mel: torch.Tensor
    """[padded frames, mel bins]: the noise, and then the result."""
    conditions: torch.Tensor
    length: int
    rows: NDArray[np.int64]
    is_visible: NDArray[np.bool_]
    is_last: bool


@dataclass(kw_only=True, eq=False)
class CopiedClip(Job):
    """The job of a clip whose caches were kept. Nothing is left to do."""

    num_steps: int = 1
    num_tokens: int = 0
    batch_key: str = "copied"


class MelDenoiser(Denoiser[CodeStream, Job]):
    max_batch_tokens = _MAX_JOBS * 2 * MAX_CHUNK_FRAMES

    def __init__(self, setting: StageContext) -> None:
        # In the conformer, cuDNN's attention would plan anew for each length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        config = FlowConfig.read(setting.folder)
        weights = Weights.open_pickle(setting.folder / FLOW_WEIGHTS, setting.device, setting.dtype)
        self._device = weights.device
        self._schedule = EulerSchedule.cosine(_NUM_STEPS)
        self._conformer = Conformer(weights, config, CACHE_ROWS)
        affine = replace(weights, dtype=torch.float32) / "spk_embed_affine_layer"
        self._project_speaker = Dense(affine, outputs=MEL_BINS, inputs=config.spk_embed_dim)
        estimator = weights / "decoder.estimator"
        self._velocity = Velocity(estimator, config.decoder, self._schedule, setting.max_concurrency)
        weights.finish()
        self._noise = flow_noise().to(weights.device)
        self._voices: LRUCache[bytes, tuple[ConformerState, list[torch.Tensor]]] = LRUCache(_CACHED_VOICES)
        padding = [
            torch.zeros(MAX_CHUNK_FRAMES, MEL_BINS),
            torch.zeros(MAX_CHUNK_FRAMES, NUM_CONDITIONS * MEL_BINS, dtype=weights.dtype),
            torch.full([MAX_CHUNK_FRAMES], SPARE_ROW),
            torch.ones(CACHE_ROWS, dtype=torch.bool),
            torch.tensor(self._velocity.spare_entry),
            torch.tensor(0),
        ]
        largest = min(_MAX_JOBS, setting.max_concurrency)
        self._graphs = CudaGraphRunner(self._solve, [row.to(self._device) for row in padding], largest)

    def open_stream(self, slot: int) -> CodeStream:
        return CodeStream(slot)

    def prepare(self, stream: CodeStream) -> Job:
        if stream.num_chunks:
            codes, is_last = stream.take_codes()
            return self._create_job(stream, np.array(codes), None, is_last=is_last)
        voice = stream.voice
        assert voice is not None
        stream.speaker = self._project_speaker(F.normalize(to_device(voice.speaker_embedding, self._device), dim=0))
        if kept := self._voices.get(voice.clip_digest):
            stream.conformer_state, tensors = kept
            for target, source in zip(self._velocity.state(stream.slot), tensors, strict=True):
                target.copy_(source)
            stream.rows = np.arange(len(voice.reference_mel))
            return CopiedClip()
        stream.conformer_state = self._conformer.initial_state
        for tensor in self._velocity.state(stream.slot):
            tensor.zero_()  # The keys too: a mask does not hide a NaN that the slot's last stream left.
        # The clip's own start stands in for the codes that would follow it.
        clip_codes = np.concatenate([voice.reference_codes[:, 0], voice.reference_codes[:LOOKAHEAD_CODES, 0]])
        return self._create_job(stream, clip_codes, to_device(voice.reference_mel, self._device), is_last=False)

    def _create_job(
        self, stream: CodeStream, codes: NDArray[np.int64], clip_mel: torch.Tensor | None, *, is_last: bool
    ) -> ChunkJob:
        encoded, stream.conformer_state = self._conformer(
            to_device(codes, self._device), stream.conformer_state, is_last=is_last
        )
        length = len(encoded)
        padded = MAX_CHUNK_FRAMES if clip_mel is None else length
        known_mel = torch.zeros_like(encoded) if clip_mel is None else clip_mel
        conditions = torch.cat([encoded, stream.speaker.expand(length, -1), known_mel], 1).to(encoded.dtype)
        noise = self._noise[len(stream.rows) :][:padded]

        is_visible = np.zeros(CACHE_ROWS, bool)
        is_visible[stream.rows] = True
        rows = np.flatnonzero(~is_visible)[:length]
        is_visible[rows] = True
        stream.rows = np.concatenate([rows, stream.rows])
        return ChunkJob(
            num_tokens=2 * padded,
            batch_key=None if clip_mel is None else stream,  # A clip runs alone.
            stream=stream,
            mel=noise,
            conditions=F.pad(conditions, (0, 0, 0, padded - length)),
            length=length,
            rows=np.pad(rows, (0, padded - length), constant_values=SPARE_ROW),
            is_visible=is_visible,
            is_last=is_last,
        )

    def predict(self, jobs: Sequence[Job]) -> Sequence[torch.Tensor | None]:
        chunks = [job for job in jobs if isinstance(job, ChunkJob)]
        if not chunks:
            return [None] * len(jobs)
        mel = torch.stack([job.mel for job in chunks])
        conditions = torch.stack([job.conditions for job in chunks])
        # As arrays, so that a graph's unused rows are padding, and not the jobs of an earlier step.
        places = [
            np.stack([job.rows for job in chunks]),
            np.stack([job.is_visible for job in chunks]),
            np.array([job.stream.slot * _NUM_STEPS for job in chunks]),
            np.array([job.stream.num_chunks % 2 for job in chunks]),
        ]
        if chunks[0].stream.num_chunks:
            return list(self._graphs(mel, conditions, *places).clone())
        return list(self._solve(mel, conditions, *(to_device(array, self._device) for array in places)))

    def _solve(
        self,
        mel: torch.Tensor,
        conditions: torch.Tensor,
        rows: torch.Tensor,
        is_visible: torch.Tensor,
        first_entries: torch.Tensor,
        parity: torch.Tensor,
    ) -> torch.Tensor:
        is_real = first_entries != self._velocity.spare_entry
        for step, size in enumerate(self._schedule.step_sizes):
            entries = first_entries.add(is_real, alpha=step)
            mel = mel.add(self._velocity(mel, conditions, rows, is_visible, entries, parity), alpha=size)
        return mel

    def advance(self, job: Job, prediction: torch.Tensor) -> None:
        if isinstance(job, ChunkJob):
            job.mel = prediction

    def decode(self, stream: CodeStream, job: Job) -> Output:
        assert stream.voice is not None
        stream.num_chunks += 1
        if not isinstance(job, ChunkJob):
            return Output(None)
        mel = download_mel(job.mel[: job.length])
        if stream.num_chunks == 1:
            if len(self._voices) == _CACHED_VOICES:
                self._voices.popitem()  # Before the copy, which then takes its memory.
            tensors = [tensor.clone() for tensor in self._velocity.state(stream.slot)]
            self._voices[stream.voice.clip_digest] = stream.conformer_state, tensors
            return Output(None)
        # As the official code does, keep as many of the newest frames as the clip has, and the end of the clip.
        clip_frames = len(stream.voice.reference_mel)
        if len(stream.rows) > clip_frames + HISTORY_FRAMES:
            stream.rows = np.concatenate([stream.rows[:clip_frames], stream.rows[-HISTORY_FRAMES:]])
        chunk = MelChunk(mel, job.is_last).pack()
        return Output(chunk, seconds=job.length / MEL_RATE, tokens=job.length // FRAMES_PER_CODE)


class Flow(DiffusionNetwork):
    def __init__(self, setting: StageContext) -> None:
        super().__init__(setting, lambda: MelDenoiser(setting))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = FlowConfig.read(folder)
        weights = Weights.open_pickle(folder / FLOW_WEIGHTS, "cpu", dtype)
        itemsize = weights.dtype.itemsize
        encoder = config.encoder
        dit = config.decoder.estimator
        # The conformer's table of distances is as large as one stream's keys and values.
        conformer = (encoder.num_blocks + 2 * encoder.num_up_blocks) * CACHE_ROWS * encoder.output_size * itemsize
        one_step = cache_elements(dit) * itemsize
        stream = _NUM_STEPS * one_step + conformer
        scores = 8 * encoder.attention_heads * CACHE_ROWS**2 * torch.float32.itemsize
        activations = 2 * _MAX_JOBS * one_step // dit.depth + 2 * 2 * CACHE_ROWS * 24 * dit.hidden_size * itemsize
        fixed = weights.nbytes + conformer + one_step + _CACHED_VOICES * stream + scores + activations
        return Footprint(fixed=fixed, per_stream=stream, most_streams=64)
