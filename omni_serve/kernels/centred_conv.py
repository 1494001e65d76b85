"""A channels-last convolution over one whole clip, padded with zeros at both ends, with bias, residual and Snake fused.

It is for float32. Each product is three TF32 products on tensor cores, which together keep float32's precision.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from omni_serve.kernels.causal_conv import Conv, ConvOutputs
from omni_serve.kernels.support import capability


def centred_conv(conv: Conv, x: torch.Tensor, residual: torch.Tensor | None = None) -> ConvOutputs:
    """[rows, in] to [rows, out]. Each end is padded by half of `conv.reach`, rounded up, so an odd one adds a row."""
    return (centred_conv_kernel if capability(x.device) >= (8, 0) else centred_conv_ref)(conv, x, residual)


def centred_conv_ref(conv: Conv, x: torch.Tensor, residual: torch.Tensor | None) -> ConvOutputs:
    y = F.conv1d(x.T, conv.weight.mT, padding=(conv.reach + 1) // 2, dilation=conv.dilation).T.contiguous()
    y, activated = conv_epilogue(conv, y.float(), residual)
    return y.to(x.dtype), activated.to(x.dtype)


def conv_epilogue(conv: Conv, y: torch.Tensor, residual: torch.Tensor | None) -> ConvOutputs:
    """The bias, the residual and the Snake that follow a convolution in float32. It overwrites `y`."""
    y += conv.bias
    if residual is not None:
        y += residual
    activated = y if conv.snake is None else torch.addcmul(y, (conv.snake[0] * y).sin_().square_(), conv.snake[1])
    return y if conv.keep_pre_activation else activated, activated


def centred_conv_kernel(conv: Conv, x: torch.Tensor, residual: torch.Tensor | None) -> ConvOutputs:
    """`x` and `residual` are contiguous."""
    outputs, taps, inputs = conv.weight.shape
    rows = len(x) + conv.reach % 2
    activated = x.new_empty(rows, outputs)
    y = torch.empty_like(activated) if conv.snake is not None and conv.keep_pre_activation else None
    tile_rows = 64
    columns = 64 if outputs >= 64 else 32
    _centred_conv[triton.cdiv(rows, tile_rows), triton.cdiv(outputs, columns)](
        x_ptr=x,
        weight_ptr=conv.weight,
        bias_ptr=conv.bias,
        snake_ptr=conv.snake,
        residual_ptr=residual,
        y_ptr=y,
        activated_ptr=activated,
        input_rows=len(x),
        rows=rows,
        taps=taps,
        dilation=conv.dilation,
        inputs=inputs,
        outputs=outputs,
        ROWS=tile_rows,
        COLUMNS=columns,
        DEPTH=32,
        num_warps=4,
        num_stages=3,
    )
    return activated if y is None else y, activated


@triton.jit(do_not_specialize=["input_rows", "rows", "taps", "dilation"])
def _centred_conv(
    x_ptr, weight_ptr, bias_ptr, snake_ptr, residual_ptr, y_ptr, activated_ptr,
    input_rows, rows, taps, dilation, inputs, outputs,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = column < outputs
    first_source = row - ((taps - 1) * dilation + 1) // 2
    parts = tl.cdiv(inputs, DEPTH)
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(taps * parts):
        tap = step // parts
        channel = step % parts * DEPTH + tl.arange(0, DEPTH)
        source = first_source + tap * dilation
        exists = (source >= 0) & (source < input_rows)
        x = tl.load(x_ptr + source * inputs + channel[None, :], exists & (channel < inputs)[None, :], 0.0)
        weights_ptr = weight_ptr + (column * taps + tap) * inputs + channel[:, None]
        y = tl.dot(x, tl.load(weights_ptr, inside & (channel < inputs)[:, None], 0.0), y, input_precision="tf32x3")
    y += tl.load(bias_ptr + column, inside, 0.0)
    offsets = row * outputs + column
    valid = (row < rows) & inside
    if residual_ptr is not None:
        y += tl.load(residual_ptr + offsets, valid, 0.0).to(tl.float32)
    if y_ptr is not None:
        tl.store(y_ptr + offsets, y, valid)
    if snake_ptr is not None:
        sine = tl.sin(tl.load(snake_ptr + column, inside, 0.0) * y)
        y += tl.load(snake_ptr + outputs + column, inside, 0.0) * sine * sine
    tl.store(activated_ptr + offsets, y, valid)
