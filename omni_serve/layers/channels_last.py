"""cuDNN's one-dimensional convolutions over [batch, time, channels].

That is the layout of its tensor-core kernels. `F.conv1d` would transpose the input, weight and output each time.
"""

import torch
import torch.nn.functional as F


def _as_image(x: torch.Tensor) -> torch.Tensor:
    return x[:, None].permute(0, 3, 1, 2)


def _as_rows(image: torch.Tensor) -> torch.Tensor:
    return image[:, :, 0].mT.contiguous()


def conv1d(x: torch.Tensor, weight: torch.Tensor, dilation: int = 1) -> torch.Tensor:
    """`weight` is [out, taps, in], with an odd number of taps. Zeros pad both ends, so the length stays.

    On a GPU, float32 runs as TF32. That is PyTorch's default, which another stage of the process may have turned off.
    """
    tensors = _as_image(x), _as_image(weight)
    padding = 0, weight.shape[1] // 2 * dilation
    if not x.is_cuda:
        return _as_rows(F.conv2d(*tensors, padding=padding, dilation=(1, dilation)))
    convolved = torch.cudnn_convolution(
        *tensors, padding, (1, 1), (1, dilation), groups=1, benchmark=False, deterministic=False, allow_tf32=True
    )
    return _as_rows(convolved)


def conv_transpose1d(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, stride: int) -> torch.Tensor:
    """`weight` is [in, taps, out]. Both ends are trimmed alike, so that the result is `stride` times as long."""
    padding = (weight.shape[1] - stride) // 2
    return _as_rows(F.conv_transpose2d(_as_image(x), _as_image(weight), bias, (1, stride), (0, padding)))
