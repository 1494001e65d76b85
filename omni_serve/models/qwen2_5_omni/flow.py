"""The flow stage: turns a reply's codes into a mel spectrogram, window by window.

A frame starts from the same noise in every window that has it, so neighbouring windows nearly agree where they overlap.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.engines.diffusion.network import Denoiser, Job
from omni_serve.engines.graphs import CudaGraphRunner, to_device
from omni_serve.layers.dit import guided_working_bytes
from omni_serve.layers.flow_matching import download_mel
from omni_serve.layers.weights import Weights
from omni_serve.models.qwen2_5_omni.config import MAX_CODES, DitConfig, ModelConfig
from omni_serve.models.qwen2_5_omni.fields import FlowParams, MelFrames
from omni_serve.models.qwen2_5_omni.speakers import load_speakers
from omni_serve.models.qwen2_5_omni.velocity import Velocity
from omni_serve.models.qwen2_5_omni.windows import Window, longest_window, window
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_PREFIX = "token2wav.code2wav_dit_model"
_NUM_INTERVALS = 9
_RUNGE_KUTTA = ((1 / 3,), (-1 / 3, 1.0), (1.0, -1.0, 1.0), (1 / 8, 3 / 8, 3 / 8, 1 / 8))
"""The 3/8 rule: after each of an interval's four slopes, the weights of all so far that give the next point."""
_MAX_BATCH_WINDOWS = 8
"""Enough to keep a GPU busy. A reply's second window must be solved while its first third of a second plays."""


def starting_noise(seed: int, start: int, stop: int, config: DitConfig) -> NDArray[np.float32]:
    """[frames, mel bins], from a `start` at which a block begins."""
    shape = (config.block_size, config.mel_dim)
    firsts = range(start, stop, config.block_size)
    blocks = [np.random.default_rng([seed, first]).standard_normal(shape, np.float32) for first in firsts]
    return np.concatenate(blocks)[: stop - start]


class CodeStream:
    def __init__(self, config: DitConfig) -> None:
        self._config = config
        self.params: FlowParams
        self.codes: list[int] = []
        """One for each mel frame."""
        self._is_closed = False
        self._num_windows = 0
        self._num_done = 0

    def feed(self, payload: Payload) -> None:
        if FlowParams.matches(payload):
            self.params = FlowParams.unpack(payload)
        else:
            self.codes += Codes.unpack(payload).codes[:, 0].repeat(self._config.repeats).tolist()

    def close(self) -> None:
        self._is_closed = True

    @property
    def has_job(self) -> bool:
        if self._is_closed:
            return self._num_done < len(self.codes)
        return len(self.codes) >= window(self._num_windows, self._config).stop and not self.params.is_raw

    def take(self) -> Window:
        length = len(self.codes)
        taken = window(self._num_windows, self._config)
        if self.params.is_raw or length < taken.stop:
            taken = Window(taken.start, taken.new_start, length, length)
        self._num_windows += 1
        self._num_done = taken.new_stop
        return taken


@dataclass(kw_only=True, eq=False)
class MelJob(Job):
    """A step is one interval of the solver, so the host is waited for once in four passes of the DiT."""

    mel: torch.Tensor
    """[padded frames, mel bins]: the solver's state."""
    codes: torch.Tensor
    voice: int
    window: Window


class MelDenoiser(Denoiser[CodeStream, MelJob]):
    def __init__(self, setting: StageContext) -> None:
        config = ModelConfig.read(setting.folder).token2wav_config
        self._config = config.dit_config
        self._frame_seconds = config.frame_seconds
        self._vocoder_reach = config.bigvgan_config.reach
        weights = Weights.open(setting.folder / "model.safetensors", setting.device, setting.dtype) / _PREFIX
        self._device = weights.device
        even = torch.linspace(0, 1, _NUM_INTERVALS + 1)
        bounds = even - (torch.cos(torch.pi / 2 * even) - 1 + even)  # The shortest intervals come first.
        starts = bounds[:-1]
        sizes = bounds.diff()
        self._interval_sizes = sizes.to(self._device)
        times = torch.stack([starts, starts + sizes * (1 / 3), starts + sizes * (2 / 3), bounds[1:]], 1).flatten()
        self._velocity = Velocity(weights, self._config, load_speakers(setting.folder, self._config), times)

        self._graph_frames = longest_window(self._config)
        max_jobs = min(_MAX_BATCH_WINDOWS, setting.max_concurrency)
        self.max_batch_tokens = 2 * self._graph_frames * max_jobs
        mel = torch.zeros(self._graph_frames, self._config.mel_dim, device=self._device)
        codes = torch.zeros(self._graph_frames, dtype=torch.int64, device=self._device)
        indices = torch.zeros(3, dtype=torch.int64, device=self._device)
        full = CudaGraphRunner(self._change, [mel, codes, indices], max_jobs)
        first_frames = window(0, self._config).stop
        first_padding = [mel[:first_frames], codes[:first_frames], indices]
        first = CudaGraphRunner(self._change, first_padding, max_jobs, shares_memory_with=full)
        self._graphs = {first_frames: first, self._graph_frames: full}

    def open_stream(self, slot: int) -> CodeStream:
        return CodeStream(self._config)

    def prepare(self, stream: CodeStream) -> MelJob:
        taken = stream.take()
        length = taken.stop - taken.start
        padding = -length % self._graph_frames
        noise = starting_noise(stream.params.seed, taken.start, taken.stop, self._config)
        mel = to_device(np.pad(noise, ((0, padding), (0, 0))), self._device)
        return MelJob(
            num_steps=_NUM_INTERVALS,
            num_tokens=2 * len(mel),
            batch_key=len(mel),
            mel=mel,
            codes=to_device(np.pad(stream.codes[taken.start : taken.stop], (0, padding)), self._device),
            voice=stream.params.voice,
            window=taken,
        )

    def predict(self, jobs: Sequence[MelJob]) -> Sequence[torch.Tensor]:
        mel = torch.stack([job.mel for job in jobs])
        codes = torch.stack([job.codes for job in jobs])
        indices = np.array([(job.voice, job.step, job.window.stop - job.window.start) for job in jobs])
        longest = indices[:, 2].max()
        for length, graphs in self._graphs.items():
            if longest <= length:
                return graphs(mel[:, :length], codes[:, :length], indices).clone().unbind()
        return self._change(mel, codes, to_device(indices, self._device)).unbind()

    def _change(self, mel: torch.Tensor, codes: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """How each mel changes over an interval. `indices` are as for `Velocity`, but with the interval's number."""
        voices, intervals, lengths = indices.unbind(1)
        sizes = self._interval_sizes[intervals, None, None]
        change = torch.zeros_like(mel)
        slopes = []
        for stage, weights in enumerate(_RUNGE_KUTTA):
            times = intervals * len(_RUNGE_KUTTA) + stage
            slopes.append(self._velocity(mel + change, codes, torch.stack([voices, times, lengths], 1)))
            change = sizes * sum(weight * slope for weight, slope in zip(weights, slopes, strict=True))
        return change

    def advance(self, job: MelJob, prediction: torch.Tensor) -> None:
        job.mel[: len(prediction)].add_(prediction)

    def decode(self, stream: CodeStream, job: MelJob) -> Output:
        mel = download_mel(job.mel[job.window.new_start - job.window.start : job.window.new_stop - job.window.start])
        held_back = 0 if job.window.new_start else min(len(mel), self._vocoder_reach)
        return Output(MelFrames(mel).pack(), seconds=(len(mel) - held_back) * self._frame_seconds)


class Flow(DiffusionNetwork):
    def __init__(self, setting: StageContext) -> None:
        super().__init__(setting, lambda: MelDenoiser(setting))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = ModelConfig.read(folder).token2wav_config.dit_config
        weights = Weights.open(folder / "model.safetensors", "cpu", dtype) / _PREFIX
        blocks = weights / "transformer_blocks"
        tabulated = sum((blocks / index / "attn_norm").nbytes for index in range(config.num_hidden_layers))
        itemsize = weights.dtype.itemsize
        code_table = config.num_codes * config.hidden_size * torch.float32.itemsize
        raw_frames = MAX_CODES * config.repeats + longest_window(config)
        batches = [(_MAX_BATCH_WINDOWS, longest_window(config)), (1, raw_frames)]
        activations = guided_working_bytes(config.hidden_size, config.ff_mult * config.hidden_size, itemsize, batches)
        solver_state = 2 * longest_window(config) * config.mel_dim * torch.float32.itemsize
        return Footprint(fixed=weights.nbytes - tabulated + code_table + activations, per_stream=solver_state)
