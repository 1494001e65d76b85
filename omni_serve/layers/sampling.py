"""Nucleus and repetition-aware sampling, from uniform numbers that the caller supplies. All of it fits a CUDA graph.

These differ from `kernels.sampling`, which is transformers' way: here top-p is measured on the whole vocabulary's
probabilities, and not on those that top-k leaves. A row whose logits hold NaN or no finite maximum gets the code -1.
"""

import torch

from omni_serve.kernels.nucleus import MAX_TOP_K as MAX_TOP_K
from omni_serve.kernels.nucleus import fits_kernel, sample_nucleus_kernel
from omni_serve.layers.penalties import RecentCodes


def sample_nucleus(
    logits: torch.Tensor, sampling_params: torch.Tensor, *, top_p_before_temperature: bool = False
) -> torch.Tensor:
    """A code for each row of `logits`. The uniform number picks it among the nucleus, from the likeliest code down.

    `sampling_params` is [rows, 4]: temperature (0 is greedy), top-k (1 to MAX_TOP_K), top-p and a uniform number.

    By default, the nucleus is chosen after the temperature is applied, and includes the code that crosses top-p.
    With `top_p_before_temperature` it is chosen at temperature 1, and excludes that code unless it is the likeliest.
    """
    sample = sample_nucleus_kernel if fits_kernel(logits) else sample_nucleus_ref
    return sample(logits, sampling_params, top_p_before_temperature)


def sample_nucleus_ref(
    logits: torch.Tensor, sampling_params: torch.Tensor, top_p_before_temperature: bool
) -> torch.Tensor:
    logits = logits.float()
    temperature, top_k, top_p, uniform = sampling_params[:, :, None].unbind(1)
    is_greedy = temperature == 0
    temperature = torch.where(is_greedy, 1.0, temperature)
    ranked, codes = logits.topk(min(MAX_TOP_K, logits.shape[1]))
    ranks = torch.arange(ranked.shape[1], device=logits.device)
    if top_p_before_temperature:
        probabilities = (ranked - logits.logsumexp(1, keepdim=True)).exp()
        within_top_p = (probabilities.cumsum(1) <= top_p) | (top_p >= 1)
    else:
        probabilities = (ranked / temperature - (logits / temperature).logsumexp(1, keepdim=True)).exp()
        within_top_p = probabilities.cumsum(1) - probabilities < top_p
    in_nucleus = (ranks == 0) | (within_top_p & (ranks < top_k) & ~is_greedy)
    weights = torch.where(in_nucleus, ((ranked - ranked[:, :1]) / temperature).exp(), 0)
    drawn = codes.gather(1, _inverse_transform(weights, uniform)[:, None])[:, 0]
    return torch.where(logits.amax(1).isfinite(), drawn, -1)


def sample_unfiltered(logits: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """A code for each row from the softmax of all its logits. `uniforms`, [rows], picks it in the codes' order."""
    logits = logits.float()
    max_logit = logits.amax(1, keepdim=True)
    drawn = _inverse_transform((logits - max_logit).exp(), uniforms[:, None])
    return torch.where(max_logit[:, 0].isfinite(), drawn, -1)


def _inverse_transform(weights: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """For each row, the last index with any weight at which the weight before it has not passed the uniform number."""
    before = weights.cumsum(1) - weights
    reached = (weights > 0) & (before <= uniform * weights.sum(1, keepdim=True))
    return torch.where(reached, torch.arange(weights.shape[1], device=weights.device), 0).amax(1)


def redraw_repeats(
    recent: RecentCodes, *, slots: torch.Tensor, frames: torch.Tensor, drawn: torch.Tensor, redrawn: torch.Tensor
) -> torch.Tensor:
    """Repetition-aware sampling, from VALL-E 2: takes `redrawn` wherever `drawn` is one of the sequence's recent codes.

    A CUDA graph cannot branch, so the caller makes both draws, each from a uniform number of its own.
    The result is recorded in `recent`. `frames` is each sequence's length so far.
    """
    codes = torch.where(recent.contains(slots, frames, drawn), redrawn, drawn)
    recent.record(slots, frames, codes)
    return codes
