import pytest
import torch
import torch.nn.functional as F

from omni_serve.layers.channels_last import conv1d, conv_transpose1d


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_equal_pytorchs_channels_first_convolutions(device):
    generator = torch.Generator().manual_seed(0)
    # Small whole numbers, whose products TF32 holds exactly.
    x, weight, bias = (torch.randint(-4, 5, s, generator=generator).float() for s in [(2, 30, 24), (24, 7, 24), (24,)])
    expected = F.conv1d(x.mT, weight.mT, padding="same", dilation=3).mT
    torch.testing.assert_close(conv1d(x.to(device), weight.to(device), dilation=3).cpu(), expected)
    expected = F.conv_transpose1d(x.mT, weight.mT, bias, stride=3, padding=2).mT
    actual = conv_transpose1d(x.to(device), weight.to(device), bias.to(device), stride=3)
    torch.testing.assert_close(actual.cpu(), expected)
