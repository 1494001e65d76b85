"""Attention of a chunk of frames to itself and to a cache whose rows have no order, as in Token2wav's DiT.

A job runs on both sides of a guidance. Queries and keys get a LayerNorm for each head, and no position.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.online_softmax import add_keys
from omni_serve.kernels.support import accelerated, is_power_of_two

_NORM_EPS = 1e-5
_TILE_FRAMES = 64
_TILE_KEYS = 64


@dataclass(frozen=True, slots=True)
class CachePlaces:
    """Where each job's keys and values lie. Every tensor is contiguous."""

    entries: torch.Tensor
    """[jobs]: its index in the cache."""
    rows: torch.Tensor
    """[jobs, frames]: the row for each frame of its chunk."""
    is_visible: torch.Tensor
    """[jobs, rows]: those that the chunk attends to. The others must hold finite numbers."""


def chunk_attention(qkv: torch.Tensor, norms: torch.Tensor, cache: torch.Tensor, places: CachePlaces) -> torch.Tensor:
    """Writes the chunk's keys and values to the cache, and returns [jobs, sides, frames, heads * head_dim].

    `qkv` is [jobs, sides, frames, 3, heads, head_dim], and `cache` [entries, rows, 2, sides, heads, head_dim].
    `norms`, [4, head_dim], is the weight and the bias of the queries' norm, and then those of the keys'.
    """
    head_dim = qkv.shape[-1]
    fits = accelerated(qkv) and is_power_of_two(head_dim) and head_dim >= 16
    return (chunk_attention_kernel if fits else chunk_attention_ref)(qkv, norms, cache, places)


def chunk_attention_ref(
    qkv: torch.Tensor, norms: torch.Tensor, cache: torch.Tensor, places: CachePlaces
) -> torch.Tensor:
    q, k, v = qkv.unbind(3)
    q = F.layer_norm(q, q.shape[-1:], norms[0], norms[1], _NORM_EPS)
    k = F.layer_norm(k, k.shape[-1:], norms[2], norms[3], _NORM_EPS)
    cache[places.entries[:, None], places.rows] = torch.stack([k, v], 1).permute(0, 3, 1, 2, 4, 5)
    k, v = cache[places.entries].flatten(3, 4).permute(2, 0, 3, 1, 4)  # The sides count as heads of one job.
    attended = F.scaled_dot_product_attention(q.transpose(2, 3).flatten(1, 2), k, v, places.is_visible[:, None, None])
    return attended.unflatten(1, (qkv.shape[1], -1)).transpose(2, 3).flatten(3)


def chunk_attention_kernel(
    qkv: torch.Tensor, norms: torch.Tensor, cache: torch.Tensor, places: CachePlaces
) -> torch.Tensor:
    jobs, sides, frames, _, heads, head_dim = qkv.shape
    y = qkv.new_empty(jobs, sides, frames, heads * head_dim)
    grid = triton.cdiv(frames, _TILE_FRAMES), sides * heads, jobs
    common = {
        "qkv_ptr": qkv,
        "norms_ptr": norms,
        "cache_ptr": cache,
        "entry_stride": cache.stride(0),
        "entries_ptr": places.entries,
        "frames": frames,
        "eps": _NORM_EPS,
        "SIDES": sides,
        "HEADS": heads,
        "DIM": head_dim,
        "FRAMES": _TILE_FRAMES,
    }
    _cache_chunk[grid](rows_ptr=places.rows, **common)
    _attend_to_cache[grid](
        visible_ptr=places.is_visible,
        y_ptr=y,
        ROWS=cache.shape[1],
        ROWS_BLOCK=triton.next_power_of_2(cache.shape[1]),
        KEYS=_TILE_KEYS,
        num_stages=3,
        **common,
    )
    return y


@triton.jit
def _load_normed(x_ptr, inside, norm_ptr, eps, DIM: tl.constexpr):
    lane = tl.arange(0, DIM)[None, :]
    x = tl.load(x_ptr, inside, 0.0).to(tl.float32)
    x -= tl.sum(x, 1)[:, None] / DIM
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps)
    return x * tl.load(norm_ptr + lane).to(tl.float32) + tl.load(norm_ptr + DIM + lane).to(tl.float32)


@triton.jit(do_not_specialize=["frames"])
def _cache_chunk(
    qkv_ptr, norms_ptr, cache_ptr, entry_stride, entries_ptr, rows_ptr, frames, eps,
    SIDES: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, FRAMES: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = HEADS * DIM
    job = tl.program_id(2)
    frame = tl.program_id(0) * FRAMES + tl.arange(0, FRAMES)[:, None]
    inside = frame < frames
    lane = tl.arange(0, DIM)[None, :]
    token = (job * SIDES + tl.program_id(1) // HEADS) * frames + frame
    source = qkv_ptr + token * 3 * WIDTH + tl.program_id(1) % HEADS * DIM + lane
    row = tl.load(rows_ptr + job * frames + frame, inside, 0)
    target = cache_ptr + tl.load(entries_ptr + job) * entry_stride + row * 2 * SIDES * WIDTH
    target += tl.program_id(1) * DIM + lane
    tl.store(target, _load_normed(source + WIDTH, inside, norms_ptr + 2 * DIM, eps, DIM), inside)
    tl.store(target + SIDES * WIDTH, tl.load(source + 2 * WIDTH, inside), inside)


@triton.jit(do_not_specialize=["frames"])
def _attend_to_cache(
    qkv_ptr, norms_ptr, cache_ptr, entry_stride, entries_ptr, visible_ptr, y_ptr, frames, eps,
    SIDES: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, FRAMES: tl.constexpr,
    ROWS: tl.constexpr, ROWS_BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """An online softmax, as in FlashAttention, that stops at the last visible row."""
    WIDTH: tl.constexpr = HEADS * DIM
    job = tl.program_id(2)
    frame = tl.program_id(0) * FRAMES + tl.arange(0, FRAMES)[:, None]
    lane = tl.arange(0, DIM)[None, :]
    token = (job * SIDES + tl.program_id(1) // HEADS) * frames + frame
    column = tl.program_id(1) % HEADS * DIM + lane
    q = _load_normed(qkv_ptr + token * 3 * WIDTH + column, frame < frames, norms_ptr, eps, DIM)
    q = q.to(qkv_ptr.dtype.element_ty)
    visible_ptr += job * ROWS
    all_rows = tl.arange(0, ROWS_BLOCK)
    stop = tl.max(tl.where(tl.load(visible_ptr + all_rows, all_rows < ROWS, 0) != 0, all_rows + 1, 0))
    cache_ptr += tl.load(entries_ptr + job) * entry_stride + tl.program_id(1) * DIM

    running_max = tl.full((FRAMES,), -1e30, tl.float32)  # Finite, since a tile may have no visible row.
    total = tl.zeros((FRAMES,), tl.float32)
    y = tl.zeros((FRAMES, DIM), tl.float32)
    for start in range(0, stop, KEYS):
        row = start + tl.arange(0, KEYS)
        keys_ptr = cache_ptr + row[:, None] * 2 * SIDES * WIDTH + lane
        keys = tl.load(keys_ptr, row[:, None] < ROWS, 0.0)
        values = tl.load(keys_ptr + SIDES * WIDTH, row[:, None] < ROWS, 0.0)
        is_visible = tl.load(visible_ptr + row, row < ROWS, 0) != 0
        scores = tl.where(is_visible[None, :], tl.dot(q, tl.trans(keys)) * DIM**-0.5, -float("inf"))
        y, total, running_max = add_keys(y, total, running_max, scores, values, BASE_2=False)
    tl.store(y_ptr + token * WIDTH + column, y / total[:, None], frame < frames)
