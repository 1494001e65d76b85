"""The flow stage: turns a stream's codes into a mel spectrogram, a block at a time or in one piece.

Each job solves for the whole segment so far, the reference clip included. For the frames that an earlier block has
settled, every step starts from that block's state, so that the speech carries on as it began.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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
from omni_serve.models.glm_tts import files
from omni_serve.models.glm_tts.blocks import Block, count_frames, visible_frames
from omni_serve.models.glm_tts.config import (
    FRAME_SAMPLES,
    MAX_FRAMES,
    MEL_BINS,
    SAMPLE_RATE,
    SPEAKER_DIM,
    FlowConfig,
    SpeechTokenizerConfig,
)
from omni_serve.models.glm_tts.fields import FlowPrompt, MelSpan
from omni_serve.models.glm_tts.velocity import CodeEmbedding, Velocity, read_dit_shape
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_NUM_STEPS = 10


def draw_noise(seed: int, num_frames: int) -> NDArray[np.float32]:
    """Where the solver starts. A frame has the same noise in every block, and on every device."""
    return np.random.default_rng(seed).standard_normal((num_frames, MEL_BINS), np.float32)


class CodeStream:
    """One segment's codes, and what each of its blocks hands on to the next."""

    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.prompt: FlowPrompt | None = None
        self.codes: list[int] = []
        self._block: Block | None = None
        """The next one to make, if the stream has blocks."""
        self.settled_states: torch.Tensor | None = None
        """[frames, steps, mel bins]."""
        self.sent_samples = 0
        self._is_closed = False
        self._is_done = False

    def feed(self, payload: Payload) -> None:
        if self.prompt is None:
            self.prompt = FlowPrompt.unpack(payload)
            self._block = Block(self.prompt.block_sizes) if self.prompt.block_sizes else None
        else:
            self.codes += Codes.unpack(payload).codes[:, 0].tolist()

    def close(self) -> None:
        self._is_closed = True

    @property
    def has_job(self) -> bool:
        return self._has_whole_block or (self._is_closed and not self._is_done and bool(self.codes))

    def take(self) -> tuple[list[int], Block | None]:
        """The codes that the next job covers, and its block unless it is the last."""
        block = self._block
        if block is None or not self._has_whole_block:
            self._is_done = True
            return self.codes, None
        self._block = block.next()
        return self.codes[: block.stop], block

    @property
    def _has_whole_block(self) -> bool:
        return self._block is not None and len(self.codes) > self._block.stop


@dataclass(kw_only=True, eq=False)
class MelJob(Job):
    states: torch.Tensor
    """[padded frames, steps + 1, mel bins]: the solver's state before each step, and then its result."""
    is_settled: NDArray[np.bool_]
    """[tiles, frames]. For these frames, the state before each step is the last block's."""
    conditions: torch.Tensor
    layout: NDArray[np.int32]
    slot: int
    speech_frames: slice
    """Those after the reference clip."""
    block: Block | None


class MelDenoiser(Denoiser[CodeStream, MelJob]):
    max_batch_tokens = packed_graphs.GUIDED_BATCH_TOKENS
    job_steps = _NUM_STEPS // ROUND_STEPS

    def __init__(self, setting: StageContext) -> None:
        config = FlowConfig.read(setting.folder)
        num_codes = SpeechTokenizerConfig.read(setting.folder).quantize_vocab_size
        weights = _open_weights(setting.folder, setting.device, setting.dtype)
        self._device = weights.device
        self._dtype = weights.dtype
        schedule = EulerSchedule.cosine(_NUM_STEPS)
        self._step_sizes = torch.tensor(schedule.step_sizes).to(self._device)
        self._embed_codes = CodeEmbedding(weights / "estimator.text_emb_layer", config, num_codes)
        self._velocity = Velocity(weights / "estimator", config, schedule)
        weights.finish()
        modulations = self._velocity.modulations(torch.zeros(SPEAKER_DIM, device=self._device))
        self._modulations = modulations.new_zeros(setting.max_concurrency, *modulations.shape)  # Each slot's speaker's.
        states = torch.zeros(TILE_ROWS, _NUM_STEPS + 1, MEL_BINS)
        is_settled = torch.zeros(TILE_ROWS, dtype=torch.bool)
        conditions = torch.zeros(TILE_ROWS, MEL_BINS + config.speech_token_dim, dtype=self._dtype)
        layout = torch.from_numpy(frame_layout(np.array([1]))[0])
        padding = [states, is_settled, conditions, layout, torch.tensor(0), torch.tensor(0)]
        self._graphs = packed_graphs.PackedGraphs(self._take_step, [row.to(self._device) for row in padding])

    def open_stream(self, slot: int) -> CodeStream:
        return CodeStream(slot)

    def prepare(self, stream: CodeStream) -> MelJob:
        prompt = stream.prompt
        assert prompt is not None
        new_codes, block = stream.take()
        codes = np.concatenate([prompt.reference_codes[:, 0], new_codes])
        length = count_frames(len(codes))
        padded = packed_graphs.padded_length(length)
        reference_mel = to_device(prompt.reference_mel, self._device)
        embedded = self._embed_codes(codes, length)
        conditions = torch.cat([F.pad(reference_mel, (0, 0, 0, length - len(reference_mel))), embedded], 1)
        visible = np.full(length, length)
        if prompt.block_sizes:
            visible = visible_frames(length, len(prompt.reference_codes), prompt.block_sizes)

        states = torch.zeros(padded, _NUM_STEPS + 1, MEL_BINS, device=self._device)
        states[:length, 0] = to_device(draw_noise(prompt.seed, length), self._device)
        settled_frames = 0
        if stream.settled_states is None:  # Its first job.
            speaker_embedding = to_device(prompt.speaker_embedding, self._device)
            self._modulations[stream.slot] = self._velocity.modulations(speaker_embedding)
        else:
            settled_frames = len(stream.settled_states)
            states[:settled_frames, :-1] = stream.settled_states
            stream.settled_states = None
        return MelJob(
            num_steps=self.job_steps,
            num_tokens=2 * padded,
            states=states,
            is_settled=np.arange(padded).reshape(-1, TILE_ROWS) < settled_frames,
            conditions=tiled(F.pad(conditions.to(self._dtype), (0, 0, 0, padded - length))),
            layout=frame_layout(visible),
            slot=stream.slot,
            speech_frames=slice(len(reference_mel), length),
            block=block,
        )

    def predict(self, jobs: Sequence[MelJob]) -> list[torch.Tensor]:
        """Each job's `states` after another round."""
        arguments = []
        for job in jobs:
            slots = np.full(len(job.layout), job.slot)
            steps = np.full(len(job.layout), job.step * ROUND_STEPS)
            arguments.append((tiled(job.states), job.is_settled, job.conditions, job.layout, slots, steps))
        return self._graphs(arguments, times=ROUND_STEPS)

    def _take_step(
        self,
        states: torch.Tensor,
        is_settled: torch.Tensor,
        conditions: torch.Tensor,
        layout: torch.Tensor,
        slots: torch.Tensor,
        steps: torch.Tensor,
    ) -> torch.Tensor:
        """Updates `states` and `steps` in place."""
        tiles = torch.arange(len(states), device=states.device)
        mel = states[tiles, :, steps]
        velocity = self._velocity(mel, conditions, layout, self._modulations[slots, steps], steps)
        mel.addcmul_(velocity, self._step_sizes[steps][:, None, None])
        following = steps + 1
        is_kept = is_settled & (following < _NUM_STEPS)[:, None]
        states[tiles, :, following] = torch.where(is_kept[..., None], states[tiles, :, following], mel)
        steps.copy_(following % _NUM_STEPS)
        return states

    def advance(self, job: MelJob, prediction: torch.Tensor) -> None:
        job.states.copy_(prediction)

    def decode(self, stream: CodeStream, job: MelJob) -> Output:
        mel = download_mel(job.states[job.speech_frames, -1].contiguous())
        stop = len(mel) * FRAME_SAMPLES
        fade = 0
        if job.block is not None:
            stream.settled_states = job.states[: job.speech_frames.start + job.block.settled_frames(len(mel)), :-1]
            stop -= job.block.held_samples
            fade = job.block.fade_samples
        span = MelSpan(mel=mel, start=stream.sent_samples, stop=stop, fade=fade)
        stream.sent_samples = stop
        return Output(span.pack(), seconds=(span.stop - span.start) / SAMPLE_RATE)


class Flow(DiffusionNetwork):
    def __init__(self, setting: StageContext) -> None:
        super().__init__(setting, lambda: MelDenoiser(setting))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        code_dim = FlowConfig.read(folder).speech_token_dim
        num_codes = SpeechTokenizerConfig.read(folder).quantize_vocab_size
        estimator = _open_weights(folder, "cpu", dtype) / "estimator"
        shape = read_dit_shape(estimator)
        itemsize = estimator.dtype.itemsize
        float32 = torch.float32.itemsize
        embedding = estimator / "text_emb_layer"
        tables = (num_codes + MAX_FRAMES) * code_dim * float32
        weights = (
            estimator.nbytes - embedding.nbytes + tables + (embedding / "text_blocks").nbytes * float32 // itemsize
        )

        frame = (_NUM_STEPS + 1) * MEL_BINS * float32 + (MEL_BINS + code_dim) * itemsize
        modulation = (6 * shape.depth + 2) * shape.dim * itemsize
        frames = packed_graphs.BATCH_FRAMES
        graph_inputs = 2 * frames * frame + 4 * frames // TILE_ROWS * modulation
        activations = guided_working_bytes(shape.dim, shape.ff_dim, itemsize, [(1, frames)])
        activations += 12 * MAX_FRAMES * code_dim * float32  # Those of the codes' embedding.
        job = USUAL_JOB_FRAMES * frame + _NUM_STEPS * modulation
        return Footprint(fixed=weights + graph_inputs + activations, per_stream=job)


def _open_weights(folder: Path, device: str, dtype: str) -> Weights:
    return Weights.open_pickle(folder / files.FLOW_WEIGHTS, device, dtype, wrapper="model")
