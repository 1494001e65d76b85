"""Strict checkpoint loading: a missing, misshapen or extra tensor is an error that names it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from omni_serve.errors import StartupError


@dataclass(frozen=True, slots=True)
class Weights:
    """The tensors of one file under a prefix. Networks take what they need, by name and shape."""

    source: str
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], torch.Tensor]
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    taken: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, path: Path, device: str, dtype: str) -> "Weights":
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Cannot read {path}: {error}. Is the download complete?") from None
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        return cls(str(path), shapes, file.get_tensor, torch.device(device), getattr(torch, dtype))

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def nbytes(self) -> int:
        """Of all tensors under the prefix, once loaded."""
        return self.dtype.itemsize * sum(prod(shape) for name, shape in self.shapes.items() if self._holds(name))

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """A tensor in the network's dtype."""
        return self.cast(self._read(name, shape))

    def exact(self, name: str, *shape: int) -> torch.Tensor:
        """A tensor in float32, to derive constants from before they are rounded by `cast`."""
        return self._read(name, shape).float()

    def cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype).contiguous()

    def skip(self, name: str, *shape: int) -> None:
        """Check a tensor that only training uses."""
        name = self.prefix + name
        if name not in self.shapes:
            raise StartupError(f"{self.source} lacks the tensor {name}.")
        if self.shapes[name] != shape:
            found = list(self.shapes[name])
            raise StartupError(f"{self.source}: the tensor {name} has shape {found}, not {list(shape)}.")
        self.taken.add(name)

    def finish(self, *others: str) -> None:
        """Refuse tensors that nothing took, except under the prefixes that `others` load."""
        extra = sorted(n for n in self.shapes if self._holds(n) and n not in self.taken and not n.startswith(others))
        if extra:
            more = f" and {len(extra) - 5} more" if len(extra) > 5 else ""
            raise StartupError(f"{self.source} has tensors that the model does not use: {', '.join(extra[:5])}{more}.")

    def _holds(self, name: str) -> bool:
        return name.startswith(self.prefix)

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        self.skip(name, *shape)
        # A copy even on the CPU, so that nothing depends on the mapped file staying as it is.
        return self.read(self.prefix + name).to(self.device, copy=True)
