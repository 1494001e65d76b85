"""Attention without a causal mask within each of several sequences that are packed end to end."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from omni_serve.kernels.support import accelerated


def varlen_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int
) -> torch.Tensor:
    """`q` and the result are [tokens, heads, head_dim]. `k` and `v` may have fewer heads.

    `cu_seqlens`, in int32, has each sequence's first row and then the last one's end. A sequence may be empty. The
    result is undefined in any later rows.
    """
    if accelerated(q):
        return varlen_attention_flash(q, k, v, cu_seqlens, max_seqlen)
    return varlen_attention_ref(q, k, v, cu_seqlens)


def varlen_attention_ref(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
    """It reads `cu_seqlens` on the host, so it cannot be captured in a CUDA graph."""
    y = q.new_zeros(q.shape)
    for start, stop in pairwise(sorted(set(cu_seqlens.tolist()))):
        sequence = [x[None, start:stop].transpose(1, 2) for x in (q, k, v)]
        attended = F.scaled_dot_product_attention(sequence[0], sequence[1], sequence[2], enable_gqa=True)
        y[start:stop] = attended[0].transpose(0, 1)
    return y


def varlen_attention_flash(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, max_seqlen: int
) -> torch.Tensor:
    """PyTorch's FlashAttention. The arguments of its wrapper, `varlen_attn`, change between releases."""
    max_seqlen = max(max_seqlen, 2)  # Given 1, it assumes that every sequence has exactly one query.
    return torch.ops.aten._flash_attention_forward(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p=0.0, is_causal=False, return_debug_mask=False
    )[0]
