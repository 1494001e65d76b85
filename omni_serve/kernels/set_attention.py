"""Attention among a few tokens that have no positions and no mask, for a large batch of such sets.

FlashAttention would give each set and head a tile of 128 queries.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated, is_power_of_two, pdl_options, pdl_wait


def set_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Each is [tokens, batch, heads, head_dim], as is the contiguous result, and all are views of one QKV tensor.

    `q` may have fewer tokens than the others, and more heads.
    """
    fits = accelerated(q) and is_power_of_two(q.shape[3]) and is_power_of_two(q.shape[2] // k.shape[2])
    return (set_attention_kernel if fits else set_attention_ref)(q, k, v)


def set_attention_ref(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).permute(2, 0, 1, 3).contiguous()


def set_attention_kernel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    queries, batch, heads, head_dim = q.shape
    keys, _, kv_heads, _ = k.shape
    y = q.new_empty(q.shape)
    _set_attention[batch, kv_heads, queries](
        q_ptr=q,
        k_ptr=k,
        v_ptr=v,
        y_ptr=y,
        token_stride=k.stride(0),
        batch_stride=k.stride(1),
        KEYS=keys,
        HEADS=heads,
        GROUP=heads // kv_heads,
        DIM=head_dim,
        num_warps=1,
        **pdl_options(q),
    )
    return y


@triton.jit
def _set_attention(
    q_ptr, k_ptr, v_ptr, y_ptr, token_stride, batch_stride,
    KEYS: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, USE_PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one token's query heads that share a KV head."""
    pdl_wait(USE_PDL)
    member = tl.program_id(0)
    kv_head = tl.program_id(1)
    token = tl.program_id(2)
    lane = tl.arange(0, DIM)[None, :]
    q_lanes = (kv_head * GROUP + tl.arange(0, GROUP)[:, None]) * DIM + lane
    kv_lanes = member * batch_stride + kv_head * DIM + lane
    q = tl.load(q_ptr + token * token_stride + member * batch_stride + q_lanes).to(tl.float32) * DIM**-0.5
    scores = ()
    max_score = tl.full((GROUP,), -float("inf"), tl.float32)
    for key in tl.static_range(KEYS):
        scores += (tl.sum(q * tl.load(k_ptr + key * token_stride + kv_lanes).to(tl.float32), 1),)
        max_score = tl.maximum(max_score, scores[key])
    total = tl.zeros((GROUP, 1), tl.float32)
    y = tl.zeros((GROUP, DIM), tl.float32)
    for key in tl.static_range(KEYS):
        weight = tl.exp(scores[key] - max_score)[:, None]
        y += weight * tl.load(v_ptr + key * token_stride + kv_lanes).to(tl.float32)
        total += weight
    tl.store(y_ptr + (token * tl.num_programs(0) + member) * HEADS * DIM + q_lanes, y / total)
