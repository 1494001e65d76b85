"""The vocoder stage: turns many streams' mel chunks into audio in one batch.

Each chunk is decoded with the last frames of the one before it, and with their source. The audio of those frames is
held back, and crossfaded with their second decoding.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from omni_serve.engines.batch.network import Outcome, Output, Running
from omni_serve.engines.graphs import CudaGraphRunner, Download, batch_sizes, side_stream
from omni_serve.errors import GenerationError
from omni_serve.layers.packed_hift import FRAME_SAMPLES, GAP_FRAMES, Hift, Pitch, hift_bytes, read_hift_config
from omni_serve.layers.weights import Weights
from omni_serve.models.token2wav.config import HIFT_WEIGHTS, MAX_CHUNK_FRAMES, MEL_BINS, MEL_RATE, SAMPLE_RATE
from omni_serve.models.token2wav.fields import MelChunk
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Audio
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext

_OVERLAP_FRAMES = 8
_MAX_BATCH = 4
_ROW_FRAMES = GAP_FRAMES + _OVERLAP_FRAMES + MAX_CHUNK_FRAMES + GAP_FRAMES
"""Each chunk has this many frames of the batch, so that cuDNN and the graphs see few shapes."""
_GRAPH_FRAMES = _MAX_BATCH * _ROW_FRAMES
_FADE_IN, _FADE_OUT = np.hamming(2 * _OVERLAP_FRAMES * FRAME_SAMPLES).reshape(2, _OVERLAP_FRAMES, FRAME_SAMPLES)


def _open_weights(folder: Path, device: str, dtype: str) -> Weights:
    weights = Weights.open_pickle(folder / HIFT_WEIGHTS, device, dtype)
    return weights.renamed({name: name.removeprefix("generator.") for name in weights.shapes})


class MelStream:
    def __init__(self) -> None:
        self.chunks: deque[MelChunk] = deque()
        self.frames_sent = 0
        # Of the frames that are held back:
        self.mel = np.empty((0, MEL_BINS), np.float32)
        self.source = np.empty((0, FRAME_SAMPLES), np.float32)
        self.wave = np.empty((0, FRAME_SAMPLES), np.float32)

    def feed(self, payload: Payload) -> None:
        self.chunks.append(MelChunk.unpack(payload))

    def close(self) -> None:
        pass

    @property
    def pending(self) -> int:
        """A chunk needs the end of the one before it, so a batch takes one from each stream."""
        return min(len(self.chunks), 1)


class Vocoder:
    """A `BatchNetwork` from `MelChunk` to `Audio`."""

    max_batch = _MAX_BATCH

    def __init__(self, setting: StageContext) -> None:
        weights = _open_weights(setting.folder, setting.device, setting.dtype)
        config = read_hift_config(weights)
        self._audio_limit = config.audio_limit
        self._thread = ThreadPoolExecutor(1)
        self._cuda_stream = side_stream(setting.device)
        with self._cuda_stream():
            self._pitch = Pitch(weights / "f0_predictor", config)
            self._hift = Hift(weights, config, allow_tf32=True)
            weights.finish()
            # The last three are a frame's position in its chunk and in its stream, and whether its source is given.
            gap = [torch.zeros(MEL_BINS), torch.zeros(FRAME_SAMPLES), torch.tensor([-1, 0, 0])]
            padding = [frame.to(weights.device).repeat(_ROW_FRAMES, 1) for frame in gap]
            if padding[0].is_cuda:  # cuDNN sets itself up on first use, which it cannot do during a capture.
                for size in batch_sizes(_MAX_BATCH):
                    self._decode(*(row.repeat(size, 1, 1) for row in padding))
            self._graphs = CudaGraphRunner(self._decode, padding, _MAX_BATCH)

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        return Footprint(fixed=hift_bytes(_open_weights(folder, "cpu", dtype), _GRAPH_FRAMES, _GRAPH_FRAMES))

    def open(self, slot: int) -> MelStream:
        return MelStream()

    def launch(self, work: Sequence[tuple[MelStream, int]]) -> Running:
        return self._thread.submit(self._run, [(stream, stream.chunks.popleft()) for stream, _ in work])

    def _decode(self, mel: torch.Tensor, given_source: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        """[chunks, frames, 2, samples]: the audio and its source."""
        mel = mel.flatten(0, 1)
        positions, stream_positions, has_source = table.flatten(0, 1).unbind(1)
        pitch = self._pitch(mel, positions >= 0)
        summed = pitch.double().cumsum(0) / MEL_RATE
        gap_before = torch.arange(len(mel), device=mel.device) - positions - 1
        cycles = (summed - summed[gap_before]) % 1  # The official phase starts anew in each chunk.
        source = self._hift.source(pitch, cycles.float(), positions, noise_rows=stream_positions)
        source = torch.where(has_source[:, None] > 0, given_source.flatten(0, 1), source)
        return torch.stack([self._hift.decode(mel, source, positions), source], 1).unflatten(0, (-1, _ROW_FRAMES))

    def _run(self, work: list[tuple[MelStream, MelChunk]]) -> list[Outcome]:
        mel = np.zeros((len(work), _ROW_FRAMES, MEL_BINS), np.float32)
        source = np.zeros((len(work), _ROW_FRAMES, FRAME_SAMPLES), np.float32)
        table = np.tile([-1, 0, 0], (len(work), _ROW_FRAMES, 1))
        spans = []
        for row, (stream, chunk) in enumerate(work):
            positions = np.arange(len(stream.mel) + len(chunk.mel))
            span = row, slice(GAP_FRAMES, GAP_FRAMES + len(positions))
            mel[span] = np.concatenate([stream.mel, chunk.mel])
            source[span][: len(stream.source)] = stream.source
            table[span] = np.stack([positions, stream.frames_sent + positions, positions < len(stream.source)], 1)
            spans.append(span)
        try:
            with self._cuda_stream():
                decoded = Download(self._graphs(mel, source, table)).result()
        except Exception as error:  # The engine logs it, and fails only the requests of this batch.
            return [error] * len(work)
        return [
            self._join(stream, chunk, decoded[span][:, 0], decoded[span][:, 1])
            for (stream, chunk), span in zip(work, spans, strict=True)
        ]

    def _join(
        self, stream: MelStream, chunk: MelChunk, wave: NDArray[np.float32], source: NDArray[np.float32]
    ) -> Outcome:
        if not np.isfinite(wave).all():
            return GenerationError("the audio is not finite; try --set vocoder.dtype=float32")
        wave = wave.clip(-self._audio_limit, self._audio_limit)
        if len(stream.wave):
            wave[:_OVERLAP_FRAMES] = wave[:_OVERLAP_FRAMES] * _FADE_IN + stream.wave * _FADE_OUT
        if not chunk.is_last:
            stream.mel = chunk.mel[-_OVERLAP_FRAMES:]
            stream.source = source[-_OVERLAP_FRAMES:].copy()
            wave, stream.wave = np.split(wave, [-_OVERLAP_FRAMES])
        stream.frames_sent += len(wave)
        samples = (wave.ravel().clip(-1, 1) * 32767).round().astype(np.int16)  # The two fades sum to 1.08.
        return Output(Audio(samples).pack(), seconds=len(samples) / SAMPLE_RATE)
