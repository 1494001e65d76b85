import pytest
import torch

from omni_serve.kernels.centred_snake import CentredSnake, centred_snake_kernel, centred_snake_ref


@pytest.mark.parametrize(("length", "channels"), [(1, 3), (8, 24), (23, 24)])
def test_the_kernel_matches_its_reference_up_to_both_ends(backend, length, channels):
    tensors = backend.noise(12, scale=0.3), backend.noise(2, channels), backend.noise(channels)
    x = backend.noise(2, length, channels)
    expected = centred_snake_ref(CentredSnake(*(tensor.cpu() for tensor in tensors)), x.cpu())
    actual = centred_snake_kernel(CentredSnake(*tensors), x)  # The vocoder runs in float32 on a GPU too.
    torch.testing.assert_close(actual.cpu(), expected, rtol=2e-5, atol=2e-5)
