"""Norm, rotation, caching and causal attention in one kernel, for sequences of a few positions."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.rotary import Rotary, load_turned, rotary_twin
from omni_serve.kernels.support import accelerated, await_inputs, overlap


def short_attention(rotary: Rotary, qkv: torch.Tensor, cache: torch.Tensor, start: int) -> torch.Tensor:
    """Attend from the new positions in `qkv`, [batch * new, width], which begin at `start`.

    `cache` is [batch, 2, kv_heads, length, head_dim] and gains their keys and values.
    """
    return (short_attention_kernel if accelerated(qkv) else short_attention_twin)(rotary, qkv, cache, start)


def short_attention_twin(rotary: Rotary, qkv: torch.Tensor, cache: torch.Tensor, start: int) -> torch.Tensor:
    batch, new = len(cache), len(qkv) // len(cache)
    positions = torch.arange(start + new, device=qkv.device)
    rotary_twin(rotary, qkv := qkv.clone(), positions[start:].repeat(batch))
    q, k, v = (x.reshape(batch, new, -1, rotary.head_dim).transpose(1, 2) for x in rotary.split(qkv))
    cache[:, 0, :, start : start + new], cache[:, 1, :, start : start + new] = k, v
    keys, values = cache[:, :, :, : start + new].unbind(1)
    y = F.scaled_dot_product_attention(q, keys, values, positions[start:, None] >= positions, enable_gqa=True)
    return y.transpose(1, 2).reshape(len(qkv), -1)


def short_attention_kernel(rotary: Rotary, qkv: torch.Tensor, cache: torch.Tensor, start: int) -> torch.Tensor:
    batch, _, _, length, _ = cache.shape
    y = qkv.new_empty(len(qkv), rotary.heads * rotary.head_dim)
    _short_attention[batch, rotary.heads](
        *(qkv, cache, y, start, rotary.frequencies, rotary.norm_scales, rotary.norm_eps),
        NEW=len(qkv) // batch,
        HEADS=rotary.heads,
        KV_HEADS=rotary.kv_heads,
        DIM=rotary.head_dim,
        LENGTH=length,
        BLOCK=triton.next_power_of_2(length),
        num_warps=1,
        **overlap(qkv),
    )
    return y


@triton.jit(do_not_specialize=["start"])
def _short_attention(
    qkv_ptr, cache_ptr, y_ptr, start, frequencies_ptr, scales_ptr, eps,
    NEW: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    LENGTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    batch, head = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    time, lane, one = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM)[None, :], tl.zeros((1, 1), tl.int32)
    keys_ptr = cache_ptr + (batch * 2 * KV_HEADS + kv_head) * LENGTH * DIM + lane
    values_ptr = keys_ptr + KV_HEADS * LENGTH * DIM
    keys = tl.load(keys_ptr + time * DIM, time < start, 0.0)
    values = tl.load(values_ptr + time * DIM, time < start, 0.0)
    for step in tl.static_range(NEW):
        now, row = start + step, batch * NEW + step
        row_ptr = qkv_ptr + row * (HEADS + 2 * KV_HEADS) * DIM
        q = load_turned(row_ptr, one + head, one == 0, now, frequencies_ptr, scales_ptr, eps, DIM)
        k = load_turned(row_ptr, one + HEADS + kv_head, one == 0, now, frequencies_ptr, scales_ptr, eps, DIM)
        k, v = k.to(keys.dtype), tl.load(row_ptr + (HEADS + KV_HEADS + kv_head) * DIM + lane)
        if head % (HEADS // KV_HEADS) == 0:
            tl.store(keys_ptr + now * DIM, k)
            tl.store(values_ptr + now * DIM, v)
        keys, values = tl.where(time == now, k, keys), tl.where(time == now, v, values)
        scores = tl.where(time <= now, tl.sum(q * keys.to(tl.float32), 1)[:, None] * DIM**-0.5, -float("inf"))
        weights = tl.exp(scores - tl.max(scores))
        y = tl.sum(weights * values.to(tl.float32), 0)[None, :] / tl.sum(weights)
        tl.store(y_ptr + (row * HEADS + head) * DIM + lane, y)
