"""The vocoder stage: turns the new spans of many streams' mels into audio in one batch, and crossfades them.

The official code decodes a stream's whole mel again for every block. Here only the pitch is predicted for all of it,
because the source's phase sums it up. The rest runs on the new frames and their context, which gives the same samples.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from omni_serve.engines.batch.network import Outcome, Output, Running
from omni_serve.engines.graphs import CudaGraphRunner, Download, side_stream, to_device
from omni_serve.errors import GenerationError
from omni_serve.layers.packed_hift import CONTEXT_FRAMES, GAP_FRAMES, Hift, Pitch, hift_bytes, read_hift_config
from omni_serve.layers.weights import Weights
from omni_serve.models.glm_tts import files
from omni_serve.models.glm_tts.config import FRAME_SAMPLES, MAX_FRAMES, MEL_BINS, MEL_RATE, SAMPLE_RATE
from omni_serve.models.glm_tts.fields import MelSpan
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Audio
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_GRAPH_FRAMES = 256
"""The largest CUDA graph. It holds a span of `_SPAN_SAMPLES` with its fade, its context and its gaps."""
_SPAN_SAMPLES = 205 * FRAME_SAMPLES
_PITCH_FRAMES = 4 * MAX_FRAMES
"""The most frames whose pitch is predicted at once."""
PITCH_GRAPH_FRAMES = (128, 256, 512, 768, 1024, 2048, 4096, 8192, _PITCH_FRAMES)


class SpanStream:
    def __init__(self) -> None:
        self.spans: deque[MelSpan] = deque()
        self.fading_out = np.empty(0, np.float32)

    def feed(self, payload: Payload) -> None:
        span = MelSpan.unpack(payload)
        for start in range(span.start, span.stop, _SPAN_SAMPLES):
            stop = min(start + _SPAN_SAMPLES, span.stop)
            self.spans.append(replace(span, start=start, stop=stop, fade=span.fade if stop == span.stop else 0))

    def close(self) -> None:
        pass

    @property
    def pending(self) -> int:
        """A span needs the fade of the one before it, so a batch takes one from each stream."""
        return min(len(self.spans), 1)


@dataclass(frozen=True, slots=True)
class _Window:
    """The frames that a span's samples depend on."""

    span: MelSpan
    frames: range

    @classmethod
    def around(cls, span: MelSpan) -> "_Window":
        start = span.start // FRAME_SAMPLES - CONTEXT_FRAMES
        stop = -(-(span.stop + span.fade) // FRAME_SAMPLES) + CONTEXT_FRAMES
        return cls(span, range(max(start, 0), min(stop, len(span.mel))))


class Vocoder:
    """A `BatchNetwork` from `MelSpan` to `Audio`."""

    def __init__(self, setting: StageContext) -> None:
        self.max_batch = setting.max_batch
        self._thread = ThreadPoolExecutor(1)
        self._cuda_stream = side_stream(setting.device)  # Its own CUDA stream, so that it overlaps the other stages.
        weights = Weights.open_pickle(setting.folder / files.HIFT_WEIGHTS, setting.device, setting.dtype)
        config = read_hift_config(weights)
        self._device = weights.device
        self._audio_limit = config.audio_limit
        with self._cuda_stream():
            pitch = Pitch(weights / "f0_predictor", config)
            hift = Hift(weights, config)
            weights.finish()
            padding = [row.to(self._device) for row in (torch.zeros(MEL_BINS), torch.tensor(False))]
            self._pitch = CudaGraphRunner(pitch, padding, _PITCH_FRAMES, sizes=PITCH_GRAPH_FRAMES)
            padding = [torch.zeros(MEL_BINS), torch.zeros(()), torch.zeros(()), torch.tensor(-1)]
            padding = [row.to(self._device) for row in padding]
            self._hift = CudaGraphRunner(hift, padding, _GRAPH_FRAMES, shares_memory_with=self._pitch)

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        weights = Weights.open_pickle(folder / files.HIFT_WEIGHTS, "cpu", dtype)
        return Footprint(fixed=hift_bytes(weights, _GRAPH_FRAMES, _PITCH_FRAMES))

    def open(self, slot: int) -> SpanStream:
        return SpanStream()

    def launch(self, work: Sequence[tuple[SpanStream, int]]) -> Running:
        streams = [stream for stream, _ in work]
        return self._thread.submit(self._run, streams, [stream.spans.popleft() for stream in streams])

    def _run(self, streams: list[SpanStream], spans: list[MelSpan]) -> list[Outcome]:
        try:
            waves = self.decode(spans)
        except Exception as error:  # The engine logs it, and fails only the requests of this batch.
            return [error] * len(streams)
        return [self._join(stream, span, wave) for stream, span, wave in zip(streams, spans, waves, strict=True)]

    def decode(self, spans: Sequence[MelSpan]) -> list[NDArray[np.float32]]:
        """The samples of each span and of its fade, not yet limited in range."""
        batches: list[list[_Window]] = [[]]
        for window in map(_Window.around, spans):
            joined = [*batches[-1], window]
            frames = GAP_FRAMES + sum(len(each.frames) + GAP_FRAMES for each in joined)
            if frames > _GRAPH_FRAMES or sum(len(each.span.mel) + 1 for each in joined) > _PITCH_FRAMES:
                batches.append([])
            batches[-1].append(window)
        with self._cuda_stream():
            downloads = [self._launch_batch(batch) for batch in batches]
        waves = []
        for batch, download in zip(batches, downloads, strict=True):
            samples = download.result().ravel()
            row = GAP_FRAMES
            for window in batch:
                span = window.span
                origin = (row - window.frames.start) * FRAME_SAMPLES
                waves.append(samples[origin + span.start : origin + span.stop + span.fade])
                row += len(window.frames) + GAP_FRAMES
        return waves

    def _launch_batch(self, windows: list[_Window]) -> Download:
        # The whole mels lie end to end, with a zero frame before each. Row 0 also fills the gaps between the windows.
        mels = np.concatenate([np.pad(window.span.mel, ((1, 0), (0, 0))) for window in windows])
        is_real = np.ones(len(mels), bool)
        gap = np.tile([[0], [-1]], GAP_FRAMES)
        table = [gap]  # For each frame of the batch: its row of `mels`, and its position in its stream.
        row = 0
        for window in windows:
            is_real[row] = False
            positions = np.array(window.frames)
            table += [np.stack([row + 1 + positions, positions]), gap]
            row += 1 + len(window.span.mel)
        rows, positions = np.concatenate(table, axis=1)
        own_rows, rows_before_mel = to_device(np.stack([rows, rows - positions - 1]), self._device)

        pitch = self._pitch(mels, is_real)
        summed = pitch.cumsum(0, dtype=torch.float64) / MEL_RATE
        cycles = (summed[own_rows] - summed[rows_before_mel]) % 1
        return Download(self._hift(mels[rows], pitch[own_rows], cycles, positions))

    def _join(self, stream: SpanStream, span: MelSpan, wave: NDArray[np.float32]) -> Outcome:
        if not np.isfinite(wave).all():
            return GenerationError("the audio is not finite; try --set vocoder.dtype=float32")
        wave = wave.clip(-self._audio_limit, self._audio_limit)
        fade_in = np.linspace(0, 1, len(stream.fading_out))
        wave[: len(fade_in)] = stream.fading_out * (1 - fade_in) + wave[: len(fade_in)] * fade_in
        samples, stream.fading_out = np.split(wave, [span.stop - span.start])
        return Output(Audio((samples * 32767).round().astype(np.int16)).pack(), seconds=len(samples) / SAMPLE_RATE)
