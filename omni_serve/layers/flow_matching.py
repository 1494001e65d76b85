"""The Euler solver's schedule and the guidance of a flow-matching network, whose time runs from noise at 0 to 1."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from omni_serve.errors import GenerationError


@dataclass(frozen=True, slots=True)
class EulerSchedule:
    """Step n is `x += step_sizes[n] * velocity(x, times[n])`."""

    times: torch.Tensor
    """[steps], in float32 on the CPU."""
    step_sizes: list[float]

    @classmethod
    def uniform(cls, steps: int) -> "EulerSchedule":
        return cls(times=torch.arange(steps, dtype=torch.float32, device="cpu") / steps, step_sizes=[1 / steps] * steps)

    @classmethod
    def cosine(cls, steps: int) -> "EulerSchedule":
        """Takes its shortest steps first, near the noise."""
        bounds = 1 - torch.cos(torch.linspace(0, 1, steps + 1) * 0.5 * torch.pi)
        return cls(times=bounds[:-1], step_sizes=bounds.diff().tolist())


def guided(conditional: torch.Tensor, unconditional: torch.Tensor, rate: float | torch.Tensor) -> torch.Tensor:
    """Classifier-free guidance, in float32. A `rate` of 0 gives the conditional velocity."""
    return (1 + rate) * conditional.float() - rate * unconditional.float()


def download_mel(mel: torch.Tensor) -> NDArray[np.float32]:
    """The solver's result on the host. One that is not finite fails its request here, before it joins others' batch."""
    host = mel.to("cpu", non_blocking=True)  # Into pinned memory, so that the wait is not inside the copy.
    if mel.is_cuda:
        torch.cuda.current_stream().synchronize()
    array = host.numpy()
    if not np.isfinite(array).all():
        raise GenerationError("the mel spectrogram is not finite; try --set flow.dtype=float32")
    return array


def gaussian_noise(uniforms: torch.Tensor) -> torch.Tensor:
    """[batch, 2 n] uniform numbers in [0, 1) to [batch, n] standard normal ones, by the Box-Muller transform."""
    radial, angular = uniforms.chunk(2, 1)
    return (-2 * torch.log1p(-radial)).sqrt() * torch.cos(2 * torch.pi * angular)
