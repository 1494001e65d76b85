"""Attention over sequences that lie end to end, in which each row sees one span of neighbouring rows.

`spans`, [rows, 2] in int32, has the start and the stop of each row's span, both counted from that row. This expresses
padding, block-causal masks and local windows alike, and the keys that no row of a tile sees are never read.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.online_softmax import add_keys
from omni_serve.kernels.prefix import TILE_ROWS, Prefixes


def span_attention(qkv: torch.Tensor, spans: torch.Tensor, prefixes: Prefixes | None = None) -> torch.Tensor:
    """[rows, 3, heads, head_dim] to [rows, heads * head_dim]. Every tensor is contiguous, and no span is empty."""
    return (span_attention_kernel if qkv.is_cuda else span_attention_ref)(qkv, spans, prefixes)


def span_attention_ref(qkv: torch.Tensor, spans: torch.Tensor, prefixes: Prefixes | None = None) -> torch.Tensor:
    """It reads `spans` on the host, to attend within each run of rows that sees no other."""
    rows = torch.arange(len(qkv), device=qkv.device)
    starts, stops = (spans + rows[:, None]).unbind(1)
    is_cut = (starts.flip(0).cummin(0).values.flip(0)[1:] >= rows[1:]) & (stops.cummax(0).values[:-1] <= rows[1:])
    runs = []
    for first, stop in pairwise([0, *rows[1:][is_cut].tolist(), len(qkv)]):
        run = slice(first, stop)
        is_visible = (rows[run] >= starts[run, None]) & (rows[run] < stops[run, None])
        kv = qkv[run, 1:]
        if prefixes is not None:
            origin, length, _ = prefixes.tiles[first // TILE_ROWS].tolist()
            kv = torch.cat([prefixes.cache[origin : origin + length].unflatten(1, kv.shape[1:]), kv])
            is_visible = F.pad(is_visible, (length, 0), value=True)
        q = qkv[None, run, 0].transpose(1, 2)
        k, v = kv.permute(1, 2, 0, 3)[:, None]
        runs.append(F.scaled_dot_product_attention(q, k, v, is_visible)[0].transpose(0, 1).flatten(1))
    if prefixes is not None:
        prefixes.save(qkv[:, 1:].flatten(1))
    return torch.cat(runs)


def span_attention_kernel(qkv: torch.Tensor, spans: torch.Tensor, prefixes: Prefixes | None = None) -> torch.Tensor:
    rows, _, heads, head_dim = qkv.shape
    y = qkv.new_empty(rows, heads * head_dim)
    is_float32 = qkv.dtype == torch.float32
    _span_attention[triton.cdiv(rows, TILE_ROWS), heads](
        qkv_ptr=qkv,
        spans_ptr=spans,
        cache_ptr=prefixes and prefixes.cache,
        tiles_ptr=prefixes and prefixes.tiles,
        y_ptr=y,
        rows=rows,
        HEADS=heads,
        DIM=head_dim,
        BLOCK_M=TILE_ROWS,
        BLOCK_N=16 if is_float32 else 64,
        BLOCK_D=max(16, triton.next_power_of_2(head_dim)),
        num_warps=4,
        num_stages=1 if is_float32 else 3,
    )
    return y


@triton.jit(do_not_specialize=["rows"])
def _span_attention(
    qkv_ptr, spans_ptr, cache_ptr, tiles_ptr, y_ptr, rows,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = HEADS * DIM
    tile_row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.minimum(tile_row, rows - 1)
    lane = tl.arange(0, BLOCK_D)[None, :]
    column = tl.program_id(1) * DIM + lane
    start = row + tl.load(spans_ptr + 2 * row)
    stop = row + tl.load(spans_ptr + 2 * row + 1)
    tile_stop = tl.max(stop)
    q = tl.load(qkv_ptr + row[:, None] * (3 * WIDTH) + column, lane < DIM, 0.0)
    running_max = tl.full((BLOCK_M,), -1e30, tl.float32)  # Finite, because a row may see none of the first keys.
    total = tl.zeros((BLOCK_M,), tl.float32)
    y = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    SCALE: tl.constexpr = 1.4426950408889634 * DIM**-0.5  # The softmax is in base 2.
    if cache_ptr is not None:
        origin = tl.load(tiles_ptr + 3 * tl.program_id(0))
        length = tl.load(tiles_ptr + 3 * tl.program_id(0) + 1)
        destination = tl.load(tiles_ptr + 3 * tl.program_id(0) + 2)
        if destination >= 0:
            own_ptr = qkv_ptr + row[:, None] * (3 * WIDTH) + WIDTH + column
            saved_ptr = cache_ptr + (destination + tl.arange(0, BLOCK_M))[:, None] * (2 * WIDTH) + column
            tl.store(saved_ptr, tl.load(own_ptr, lane < DIM), lane < DIM)
            tl.store(saved_ptr + WIDTH, tl.load(own_ptr + WIDTH, lane < DIM), lane < DIM)
        for first_row in range(origin, origin + length, BLOCK_N):
            cached_ptr = cache_ptr + (first_row + tl.arange(0, BLOCK_N))[:, None] * (2 * WIDTH) + column
            cached_scores = tl.dot(q, tl.trans(tl.load(cached_ptr, lane < DIM, 0.0)), input_precision="ieee") * SCALE
            cached_values = tl.load(cached_ptr + WIDTH, lane < DIM, 0.0)
            y, total, running_max = add_keys(y, total, running_max, cached_scores, cached_values, BASE_2=True)
    for first_key in range(tl.min(start), tile_stop, BLOCK_N):
        key = first_key + tl.arange(0, BLOCK_N)
        keys_ptr = qkv_ptr + key[:, None] * (3 * WIDTH) + WIDTH + column
        exists = (key[:, None] < tile_stop) & (lane < DIM)
        scores = tl.dot(q, tl.trans(tl.load(keys_ptr, exists, 0.0)), input_precision="ieee") * SCALE
        scores = tl.where((key[None, :] >= start[:, None]) & (key[None, :] < stop[:, None]), scores, -float("inf"))
        values = tl.load(keys_ptr + WIDTH, exists, 0.0)
        y, total, running_max = add_keys(y, total, running_max, scores, values, BASE_2=True)
    tl.store(y_ptr + row[:, None] * WIDTH + column, y / total[:, None], (tile_row[:, None] < rows) & (lane < DIM))
