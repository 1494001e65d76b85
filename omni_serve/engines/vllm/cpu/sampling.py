"""PyTorch twins of the two sampling kernels that Triton's interpreter cannot run, or takes too long over."""

from typing import Any

import torch
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch


def register() -> None:
    register_kernels(
        {
            "vllm.v1.sample.ops.topk_topp_triton._topk_topp_kernel": _top_k_top_p,
            "vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel": _gumbel_sample,
        }
    )


def _top_k_top_p(*arguments: Any) -> None:
    logits, (k, p), (has_k, has_p) = arguments[0], arguments[5:7], arguments[12:14]
    logits.copy_(apply_top_k_top_p_pytorch(logits, k if has_k else None, p if has_p else None))


def _gumbel_sample(*arguments: Any) -> None:
    """The kernel finds the best of each block of the vocabulary. Here every block is given the best of all."""
    best_ids, best_scores, logits = arguments[0], arguments[2], arguments[11]
    (requests, seeds, positions, temperatures), divides = arguments[15:19], arguments[22]
    for row, (request, position) in enumerate(zip(requests.tolist(), positions.tolist(), strict=False)):
        scores, temperature = logits[row].float(), float(temperatures[request])
        if temperature:
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), position)))
            noise = torch.empty_like(scores).exponential_(generator=generator).log()
            scores = scores / (temperature if divides else 1) - noise
        best_scores[row], best_ids[row] = scores.max(0)
