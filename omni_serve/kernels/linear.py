"""A matrix product with RMS normalisation before it and a gate, bias or residual after it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated, await_inputs, overlap

MOST_ROWS = 64
"""Beyond this the product itself dominates, and cuBLAS is better at it."""


@dataclass(frozen=True, slots=True)
class Linear:
    weight: torch.Tensor  # [out, in]
    bias: torch.Tensor | None = None
    norm_eps: float | None = None
    """If set, the input is RMS-normalised. The norm's scale is folded into `weight`."""
    gated: bool = False
    """If set, the rows of `weight` alternate gate and up, and the result is silu(gate) * up."""

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """[rows, in] to [rows, out]. With a `residual`, the result is added to it in place."""
        fits = len(x) <= MOST_ROWS and self.weight.shape[0] % 64 == 0 and self.weight.shape[1] % 512 == 0
        return (linear_kernel if fits and accelerated(x) else linear_twin)(self, x, residual)


def linear_twin(layer: Linear, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    if layer.norm_eps is not None:
        x = F.rms_norm(x, x.shape[1:], eps=layer.norm_eps)
    if residual is not None and layer.bias is None and not layer.gated:
        return residual.addmm_(x, layer.weight.T)
    y = F.linear(x, layer.weight, layer.bias)
    if layer.gated:
        y = F.silu(y[:, 0::2]) * y[:, 1::2]
    return y if residual is None else residual.add_(y)


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def choose_tile(rows: int, outputs: int) -> Tile:
    """Narrow tiles for narrow layers, so that every multiprocessor helps to read the weights."""
    if rows <= 16:
        return Tile(16, 16, 256, 2, 5) if outputs <= 2048 else Tile(16, 32, 256, 4, 3)
    return Tile(32, 16, 256, 4, 4) if outputs <= 2048 else Tile(32, 64, 128, 4, 4)


def linear_kernel(layer: Linear, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    rows, (outputs, inputs) = len(x), layer.weight.shape
    y = x.new_empty(rows, outputs // (1 + layer.gated)) if residual is None else residual
    tile = choose_tile(rows, outputs)
    _linear[outputs // tile.columns, triton.cdiv(rows, tile.rows)](
        *(x, layer.weight, layer.bias, y, rows, inputs, x.stride(0), y.stride(0), layer.norm_eps or 0.0),
        NORM=layer.norm_eps is not None,
        GATED=layer.gated,
        ADD=residual is not None,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        THREADS=32 * tile.warps,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap(x),
    )
    return y


@triton.jit
def _prefetch(start, elements, THREADS: tl.constexpr):
    """Ask for contiguous 16-bit values to be brought into the L2 cache, a share for each thread."""
    share = elements // THREADS
    addresses = (start + tl.arange(0, THREADS) * share).to(tl.int64)
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [addresses, 2 * share], tl.int32, is_pure=False, pack=1)


@triton.jit(do_not_specialize=["rows"])
def _linear(
    x_ptr, weight_ptr, bias_ptr, y_ptr, rows, inputs, x_stride, y_stride, eps,
    NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * COLUMNS
    if OVERLAP:
        _prefetch(weight_ptr + first * inputs, COLUMNS * inputs, THREADS)
    await_inputs(OVERLAP)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = first + tl.arange(0, COLUMNS)[None, :]
    depth = tl.arange(0, DEPTH)
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(0, inputs, DEPTH):
        x = tl.load(x_ptr + row * x_stride + start + depth[None, :], row < rows, 0.0)
        y = tl.dot(x, tl.load(weight_ptr + column * inputs + start + depth[:, None]), y)
        if NORM:
            squares += x.to(tl.float32) * x.to(tl.float32)
    if NORM:
        y *= tl.rsqrt(tl.sum(squares, 1) / inputs + eps)[:, None]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + column).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
        y = gate * tl.sigmoid(gate) * up
        column = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
    target = y_ptr + row * y_stride + column
    if ADD:
        y += tl.load(target, row < rows).to(tl.float32)
    tl.store(target, y, row < rows)
