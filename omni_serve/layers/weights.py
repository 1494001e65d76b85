"""Strict checkpoint loading: a missing, misshapen or extra tensor is an error that names it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from omni_serve.checkpoints import read_json
from omni_serve.errors import StartupError


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True, slots=True)
class Weights:
    """The tensors of a checkpoint under a prefix. Networks take what they need, by name and shape."""

    source: str
    shapes: Mapping[str, tuple[int, ...]]
    read: Callable[[str], torch.Tensor]
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    taken: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, path: Path, device: str, dtype: str) -> "Weights":
        """`path` is a safetensors file. If it is missing, its index names the shards."""
        index, paths = path.with_name(f"{path.name}.index.json"), {path}
        if not path.exists() and index.exists():
            paths = {path.with_name(name) for name in read_json(index, _Index).weight_map.values()}
        files: dict[str, safe_open] = {}
        for shard in paths:
            try:
                file = safe_open(shard, "pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read {shard}: {error}. Is the download complete?") from None
            files |= dict.fromkeys(file.keys(), file)
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name, file in files.items()}
        return cls(
            str(path), shapes, lambda name: files[name].get_tensor(name), torch.device(device), getattr(torch, dtype)
        )

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def renamed(self, names: Mapping[str, str]) -> "Weights":
        """With each tensor that has one of the keys' names known by that value."""
        stored = {names.get(name, name): name for name in self.shapes}
        shapes = {name: self.shapes[original] for name, original in stored.items()}
        return replace(self, shapes=shapes, read=lambda name: self.read(stored[name]))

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
