"""Whisper's log-mel features, equal to transformers' but faster, because one thread makes them for all requests."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_BLOCK_FRAMES = 128
"""The spectra of this many frames fit in a core's cache."""
_LEAST_POWER = 1e-10
_DYNAMIC_RANGE = 8.0


def log_mel(samples: NDArray[np.float32], extractor: Any) -> torch.Tensor:
    """[mel bins, frames], by a `WhisperFeatureExtractor`'s settings. Frames of nothing but padding are not computed."""
    size = extractor.n_fft
    hop = extractor.hop_length
    samples = samples[: extractor.n_samples]
    wave = np.pad(samples, (0, min(size + hop, extractor.n_samples - len(samples))))
    num_heard = min(extractor.nb_max_frames, -(-(len(samples) + size // 2) // hop))
    frames = torch.from_numpy(np.pad(wave, size // 2, "reflect")).unfold(0, size, hop)[:num_heard]
    window = torch.hann_window(size, dtype=torch.float32)
    filters = torch.from_numpy(extractor.mel_filters).float().T
    mel = torch.zeros(len(filters), extractor.nb_max_frames, dtype=torch.float32)
    for start in range(0, num_heard, _BLOCK_FRAMES):
        spectra = torch.fft.rfft(frames[start : start + _BLOCK_FRAMES] * window)
        mel[:, start : start + len(spectra)] = filters @ (spectra.real.square() + spectra.imag.square()).T
    mel.clamp_(min=_LEAST_POWER).log10_()
    return mel.clamp_(min=mel.max() - _DYNAMIC_RANGE).add_(4).div_(4)
