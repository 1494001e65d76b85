import pytest
import torch

from omni_serve.kernels.causal_conv import Conv
from omni_serve.kernels.centred_conv import centred_conv_kernel, centred_conv_ref


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "taps", "dilation", "has_snake", "has_residual"),
    [(70, 48, 80, 7, 9, True, False), (64, 64, 96, 2, 1, True, False), (5, 32, 32, 1, 1, True, True),
     (70, 32, 1, 7, 1, False, False)],
)  # fmt: skip
def test_the_kernel_keeps_float32s_precision(backend, rows, inputs, outputs, taps, dilation, has_snake, has_residual):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias, snake, residual = (
        torch.randn(shape, generator=generator)
        for shape in [(rows, inputs), (outputs, taps, inputs), (outputs,), (2, outputs), (rows, outputs)]
    )
    weight /= (taps * inputs) ** 0.5

    def run(function, device):
        conv = Conv(weight.to(device), bias.to(device), dilation, snake.to(device) if has_snake else None)
        return [y.cpu() for y in function(conv, x.to(device), residual.to(device) if has_residual else None)]

    expected = run(centred_conv_ref, "cpu")
    assert len(expected[0]) == rows + (taps == 2)
    torch.testing.assert_close(run(centred_conv_kernel, backend.device), expected, rtol=5e-5, atol=5e-5)
