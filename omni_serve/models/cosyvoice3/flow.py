"""The flow stage: turns a stream's codes into a mel spectrogram, a few chunks at a time.

Each job solves for the whole segment so far, and sends on only the new frames. Keys and values take 90 MB for each
second, over all layers, steps and sides of the guidance. So only reference clips, which streams share, are cached.

A frame attends only to its own chunk and earlier ones, so the mel does not depend on where the jobs end. In a `raw`
request, the last job attends to everything instead, as in the official implementation.
"""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion import packed_graphs
from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.engines.diffusion.network import Denoiser, Job
from omni_serve.engines.diffusion.packed_graphs import ROUND_STEPS, TILE_ROWS, USUAL_JOB_FRAMES, frame_layout, tiled
from omni_serve.engines.graphs import to_device
from omni_serve.layers.dit import guided_working_bytes
from omni_serve.layers.flow_matching import EulerSchedule, download_mel
from omni_serve.layers.weights import Weights
from omni_serve.models.cosyvoice3.chunks import Chunker
from omni_serve.models.cosyvoice3.clip_cache import CachedClip, ClipCache
from omni_serve.models.cosyvoice3.config import FlowConfig, ModelConfig
from omni_serve.models.cosyvoice3.fields import FlowPrompt, Mel
from omni_serve.models.cosyvoice3.noise import flow_noise
from omni_serve.models.cosyvoice3.velocity import NUM_CONDITIONS, Conditions, Velocity, cache_widths
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_NUM_STEPS = 10
_CACHED_FRAMES_PER_STREAM = 2
"""The cache of clips grows with the stage's concurrency, to 20 s at 512 streams."""
_UNCACHED = np.array([0, 0, -1], np.int32)


class CodeStream:
    """One segment's codes, and how many of them have been turned into a mel."""

    def __init__(self, config: FlowConfig) -> None:
        self._config = config
        self._stops: deque[int] = deque()
        self._is_closed = False
        self.prompt: FlowPrompt
        self._chunker: Chunker | None = None
        self.num_done = 0

    @cached_property
    def clip_key(self) -> bytes:
        digest = hashlib.sha256()
        for array in (self.prompt.reference_codes, self.prompt.reference_mel, self.prompt.speaker_embedding):
            digest.update(array.tobytes())
        return digest.digest()

    def feed(self, payload: Payload) -> None:
        if self._chunker is None:
            self.prompt = FlowPrompt.unpack(payload)
            self._chunker = Chunker(self._config, self.prompt)
            return
        for code in Codes.unpack(payload).codes[:, 0].tolist():
            before = self._chunker.num_final
            if self._chunker.add(code) > before and self.prompt.is_streamed:
                self._stops.append(self._chunker.num_final)

    def close(self) -> None:
        self._is_closed = True
        if self._chunker is not None and self._chunker.codes:
            self._stops.append(len(self._chunker.codes))

    @property
    def has_job(self) -> bool:
        return bool(self._stops)

    def take(self) -> tuple[list[int], int, bool]:
        """All codes so far, how many of them the next job covers, and whether it attends in chunks."""
        assert self._chunker is not None
        # One job covers all that is ready. But a raw stream's last job attends otherwise, so it stays apart.
        while len(self._stops) > 1 + (self.prompt.is_raw and self._is_closed):
            self._stops.popleft()
        stop = self._stops.popleft()
        is_last = self._is_closed and not self._stops
        return self._chunker.codes, stop, not (self.prompt.is_raw and is_last)


@dataclass(kw_only=True, eq=False)
class MelJob(Job):
    mel: torch.Tensor
    """[padded frames, mel bins]: the solver's state, without the frames that the cache has."""
    conditions: torch.Tensor
    layout: NDArray[np.int32]
    clip_tiles: NDArray[np.int32]
    """See `Velocity`."""
    clip: CachedClip | None
    new_frames: slice


class MelDenoiser(Denoiser[CodeStream, MelJob]):
    max_batch_tokens = packed_graphs.GUIDED_BATCH_TOKENS
    job_steps = _NUM_STEPS // ROUND_STEPS

    def __init__(self, setting: StageContext) -> None:
        config = ModelConfig.read(setting.folder)
        self._config = config.flow
        self._frame_seconds = config.hift.frame_samples / config.sample_rate
        weights = Weights.open_pickle(setting.folder / "flow.pt", setting.device, setting.dtype)
        self._device = weights.device
        self._dtype = weights.dtype
        schedule = EulerSchedule.cosine(_NUM_STEPS)
        self._step_sizes = torch.tensor(schedule.step_sizes).to(self._device)
        self._conditions = Conditions(weights, config.flow)
        cached_frames = _CACHED_FRAMES_PER_STREAM * setting.max_concurrency
        self._clips = ClipCache(cached_frames)
        self._velocity = Velocity(weights / "decoder.estimator", config.flow, schedule, cached_frames)
        weights.finish()
        self._noise = flow_noise(config).to(weights.device)
        mel = torch.zeros(TILE_ROWS, self._config.output_size)
        layout = torch.from_numpy(frame_layout(np.array([1]))[0])
        padding = [
            mel,
            mel.repeat(1, NUM_CONDITIONS).to(self._dtype),
            layout,
            torch.from_numpy(_UNCACHED),
            torch.tensor(0),
            torch.tensor(False),
        ]
        self._graphs = packed_graphs.PackedGraphs(self._take_step, [row.to(self._device) for row in padding])

    def open_stream(self, slot: int) -> CodeStream:
        return CodeStream(self._config)

    def prepare(self, stream: CodeStream) -> MelJob:
        prompt = stream.prompt
        codes, stop, attends_in_chunks = stream.take()
        conditions = self._conditions(
            to_device(np.concatenate([prompt.reference_codes[:, 0], codes]), self._device),
            to_device(prompt.reference_mel, self._device),
            to_device(prompt.speaker_embedding, self._device),
        )
        ratio = self._config.token_mel_ratio
        first_new = len(prompt.reference_mel) + ratio * stream.num_done
        length = len(prompt.reference_mel) + ratio * stop
        stream.num_done = stop
        chunk = self._config.decoder.estimator.static_chunk_size if attends_in_chunks else length
        visible_frames = np.minimum((np.arange(length) // chunk + 1) * chunk, length)

        clip = self._find_clip(stream) if attends_in_chunks else None
        skipped = len(clip.frames) if clip and clip.is_filled else 0
        padded = packed_graphs.padded_length(length)
        clip_tiles = np.tile(_UNCACHED, ((padded - skipped) // TILE_ROWS, 1))
        if clip and clip.is_filled:
            clip_tiles[:, :2] = clip.frames.start, skipped
        elif clip:
            clip_tiles[: len(clip.frames) // TILE_ROWS, 2] = clip.frames[::TILE_ROWS]
        job = MelJob(
            num_steps=self.job_steps,
            num_tokens=2 * (padded - skipped),
            mel=self._noise[skipped:padded].clone(),
            conditions=tiled(F.pad(conditions[skipped:length], (0, 0, 0, padded - length)).to(self._dtype)),
            layout=frame_layout(visible_frames[skipped:] - skipped),
            clip_tiles=clip_tiles,
            clip=clip,
            new_frames=slice(first_new - skipped, length - skipped),
        )
        if clip:
            clip.jobs.add(job)
        return job

    def _find_clip(self, stream: CodeStream) -> CachedClip | None:
        """The whole tiles within the clip's chunks that look ahead to none of the generated codes."""
        config = self._config
        chunks = (len(stream.prompt.reference_codes) - config.pre_lookahead_len) // config.chunk_codes
        length = chunks * config.decoder.estimator.static_chunk_size // TILE_ROWS * TILE_ROWS
        return self._clips.find(stream.clip_key, length) if length > 0 else None

    def predict(self, jobs: Sequence[MelJob]) -> list[torch.Tensor]:
        """Each job's `mel` after another round."""
        arguments = []
        for job in jobs:
            steps = np.full(len(job.layout), job.step * ROUND_STEPS)
            is_real = np.ones(len(job.layout), bool)
            arguments.append((tiled(job.mel), job.conditions, job.layout, job.clip_tiles, steps, is_real))
        return self._graphs(arguments, times=ROUND_STEPS)

    def _take_step(
        self,
        mel: torch.Tensor,
        conditions: torch.Tensor,
        layout: torch.Tensor,
        clip_tiles: torch.Tensor,
        steps: torch.Tensor,
        is_real: torch.Tensor,
    ) -> torch.Tensor:
        """Updates `mel` and `steps` in place. Padding stands still, or it would grow from one batch to the next."""
        velocity = self._velocity(mel, conditions, layout, clip_tiles, steps)
        mel.addcmul_(velocity, (self._step_sizes[steps] * is_real)[:, None, None])
        steps.add_(1).remainder_(_NUM_STEPS)
        return mel

    def advance(self, job: MelJob, prediction: torch.Tensor) -> None:
        job.mel.copy_(prediction)

    def decode(self, stream: CodeStream, job: MelJob) -> Output:
        mel = download_mel(job.mel[job.new_frames])
        if job.clip:
            job.clip.is_filled = True
        return Output(Mel(mel).pack(), seconds=len(mel) * self._frame_seconds)


class Flow(DiffusionNetwork):
    def __init__(self, setting: StageContext) -> None:
        super().__init__(setting, lambda: MelDenoiser(setting))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = ModelConfig.read(folder).flow
        dit = config.decoder.estimator
        weights = Weights.open_pickle(folder / "flow.pt", "cpu", dtype)
        blocks = weights / "decoder.estimator.transformer_blocks"
        tabulated = sum((blocks / index / "attn_norm").nbytes for index in range(dit.depth))
        itemsize = weights.dtype.itemsize

        frame = config.output_size * (2 * torch.float32.itemsize + NUM_CONDITIONS * itemsize)
        frames = packed_graphs.BATCH_FRAMES
        modulations = 2 * frames // TILE_ROWS * (6 * dit.depth + 2) * dit.dim * itemsize
        graph_inputs = 2 * frames * frame + modulations
        activations = guided_working_bytes(dit.dim, dit.ff_mult * dit.dim, itemsize, [(1, frames)])
        cache = _CACHED_FRAMES_PER_STREAM * 2 * _NUM_STEPS * sum(cache_widths(config)) * itemsize
        return Footprint(
            fixed=weights.nbytes - tabulated + graph_inputs + activations, per_stream=USUAL_JOB_FRAMES * frame + cache
        )
