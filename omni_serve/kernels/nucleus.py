"""Nucleus sampling in one kernel, in place of a top-k, a sort and some thirty small ones.

`layers.sampling` defines the draw, and has the PyTorch code.
"""

import torch
import triton
import triton.language as tl

from omni_serve.kernels.support import capability, pdl_options, pdl_wait

MAX_TOP_K = 128
"""Only this many of the likeliest codes are ranked, which is far quicker than sorting a whole codebook."""
_MAX_CODES = 8192
"""A program holds a row's logits in registers."""


def fits_kernel(logits: torch.Tensor) -> bool:
    return capability(logits.device) >= (8, 0) and logits.shape[1] <= _MAX_CODES and logits.stride(1) == 1


def sample_nucleus_kernel(
    logits: torch.Tensor, sampling_params: torch.Tensor, top_p_before_temperature: bool
) -> torch.Tensor:
    """Of codes with equal logits, the lowest ranks first."""
    rows, size = logits.shape
    codes = logits.new_empty(rows, dtype=torch.int64)
    block = triton.next_power_of_2(size)
    _sample_nucleus[(rows,)](
        logits_ptr=logits,
        logits_stride=logits.stride(0),
        params_ptr=sampling_params,
        params_stride=sampling_params.stride(0),
        param_stride=sampling_params.stride(1),
        codes_ptr=codes,
        SIZE=size,
        BLOCK=block,
        RANKS=MAX_TOP_K,
        TOP_P_FIRST=top_p_before_temperature,
        num_warps=8 if block >= 4096 else 4,
        **pdl_options(logits),
    )
    return codes


@triton.jit(do_not_specialize=["params_ptr", "params_stride", "param_stride"])
def _sample_nucleus(
    logits_ptr, logits_stride, params_ptr, params_stride, param_stride, codes_ptr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, RANKS: tl.constexpr, TOP_P_FIRST: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """Takes out the likeliest remaining code until the nucleus is complete."""
    pdl_wait(USE_PDL)
    row = tl.program_id(0)
    params_ptr += row * params_stride
    temperature = tl.load(params_ptr)
    top_k = tl.minimum(tl.load(params_ptr + param_stride), RANKS)
    top_p = tl.load(params_ptr + 2 * param_stride)
    uniform = tl.load(params_ptr + 3 * param_stride)
    top_k = tl.where(temperature == 0, 1.0, top_k)
    temperature = tl.where(temperature == 0, 1.0, temperature)
    index = tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + row * logits_stride + index, index < SIZE, -float("inf")).to(tl.float32)
    logits = tl.where(logits == logits, logits, float("inf"))  # NaN counts as infinite.
    max_logit = tl.max(logits)
    top_p_temperature = 1.0 if TOP_P_FIRST else temperature
    total = tl.sum(tl.exp((logits - max_logit) / top_p_temperature))

    ranks = tl.arange(0, RANKS)
    ranked_codes = tl.zeros((RANKS,), tl.int32)
    weights = tl.zeros((RANKS,), tl.float32)
    rank = tl.zeros((), tl.int32)
    mass = 0.0
    is_open = tl.abs(max_logit) < float("inf")
    while is_open:
        logit = tl.max(logits)
        code = tl.min(tl.where(logits == logit, index, BLOCK))
        logits = tl.where(index == code, -float("inf"), logits)
        mass += tl.exp((logit - max_logit) / top_p_temperature) / total
        weight = tl.exp((logit - max_logit) / temperature)
        if TOP_P_FIRST:
            is_open = (mass <= top_p) | (top_p >= 1)
            weight = tl.where(is_open | (rank == 0), weight, 0.0)
        else:
            is_open = mass < top_p
        ranked_codes = tl.where(ranks == rank, code, ranked_codes)
        weights = tl.where(ranks == rank, weight, weights)
        rank += 1
        is_open &= rank < top_k

    reached = (weights > 0) & (tl.cumsum(weights, 0) - weights <= uniform * tl.sum(weights))
    drawn = tl.sum(tl.where(ranks == tl.max(tl.where(reached, ranks, 0)), ranked_codes, 0))
    tl.store(codes_ptr + row, tl.where(rank > 0, drawn, -1))
