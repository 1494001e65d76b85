"""Strict checkpoint loading: a missing, misshapen, quantized or extra tensor is an error that names it."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from omni_serve.checkpoints import read_shard_names
from omni_serve.errors import StartupError

_UNQUANTIZED_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SMALL_TENSOR_BYTES = 2**20
"""PyTorch's CUDA allocator packs tensors up to this size apart from the larger ones."""


def load_pickle(path: Path, allowed: Sequence[Any] = ()) -> object:
    """What `torch.save` wrote, memory-mapped on the CPU. None of the file's code runs.

    Only what PyTorch's `weights_only` allows may be in it: tensors, numbers, strings, and containers of those.
    `allowed` adds to that list, as in `torch.serialization.safe_globals`.
    """
    try:
        with torch.serialization.safe_globals(list(allowed)):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise StartupError(f"{path} holds more than tensors and plain values, so loading it could run code.") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error} Is the download complete?") from None


def _open_safetensors(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except RuntimeError:  # PyTorch maps it as writable, which Linux refuses for a file larger than the host's memory.
        return safe_open(path, "pt", backend="pread")


@dataclass(frozen=True, slots=True)
class Weights:
    """The tensors of a checkpoint whose names begin with `prefix`. A network takes each by its name and shape.

    `/` descends into a submodule, so `(weights / "layers" / 0).take("bias", 64)` loads `layers.0.bias`.
    """

    source: str
    """The checkpoint's path, for error messages."""
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of every tensor in the checkpoint, by its full name."""
    read: Callable[[str], torch.Tensor]
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    taken: set[str] = field(default_factory=set)
    """The full names of the tensors that were loaded or skipped. All views of one checkpoint share this set."""

    @classmethod
    def open(cls, path: Path, device: str, dtype: str) -> "Weights":
        """Opens the safetensors file `path`, or if there is none, the shards that `<path>.index.json` lists."""
        index = path.with_name(f"{path.name}.index.json")
        shards = {path}
        if not path.exists() and index.exists():
            shards = {path.with_name(name) for name in read_shard_names(index)}
        files: dict[str, safe_open] = {}
        for shard in shards:
            try:
                file = _open_safetensors(shard)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read {shard}: {error}. Is the download complete?") from None
            files |= dict.fromkeys(file.keys(), file)
        return cls(
            source=str(path),
            shapes={name: tuple(file.get_slice(name).get_shape()) for name, file in files.items()},
            read=lambda name: files[name].get_tensor(name),
            device=torch.device(device),
            dtype=getattr(torch, dtype),
        )

    @classmethod
    def open_pickle(cls, path: Path, device: str, dtype: str, wrapper: str | None = None) -> "Weights":
        """Opens a state dict that `torch.save` wrote, which may lie under the key `wrapper`. Only its tensors count."""
        state = load_pickle(path)
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
        if not isinstance(state, dict):
            raise StartupError(f"{path} holds a {type(state).__name__}, and not tensors by their names.")
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        return cls(
            source=str(path),
            shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
            read=lambda name: tensors[name].detach(),
            device=torch.device(device),
            dtype=getattr(torch, dtype),
        )

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def renamed(self, names: Mapping[str, str]) -> "Weights":
        """A view with some tensors renamed. `names` maps a name in the checkpoint to the one that the network uses."""
        stored_names = {names.get(name, name): name for name in self.shapes}
        shapes = {name: self.shapes[stored] for name, stored in stored_names.items()}
        return replace(self, shapes=shapes, read=lambda name: self.read(stored_names[name]))

    @property
    def nbytes(self) -> int:
        """The memory that all tensors under the prefix take in the network's dtype."""
        return self.dtype.itemsize * sum(prod(self.shapes[name]) for name in self._names())

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """Loads a tensor in the network's dtype."""
        self._release_temporaries(prod(shape))
        return self._load(name, shape).to(self.dtype).contiguous()

    def take_float32(self, name: str, *shape: int) -> torch.Tensor:
        """Loads a tensor in float32, so that it can be combined with others and then rounded only once, by `cast`."""
        return self._load(name, shape).float()

    def take_mapped(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor as it is stored, memory-mapped on the CPU. Its file must not change while it is in use."""
        self.skip(name, *shape)
        tensor = self.read(self.prefix + name)
        if tensor.dtype not in _UNQUANTIZED_DTYPES:
            raise StartupError(
                f"{self.source}: the tensor {self.prefix}{name} is quantized ({tensor.dtype}), which is not supported."
                " Use a bfloat16, float16 or float32 checkpoint."
            )
        return tensor

    def take_weight_normed(self, *shape: int, dim: int = 0, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Loads this module's `weight` in `dtype`, from the magnitude and direction that weight normalisation stores.

        `dim` is `weight_norm`'s. PyTorch has had two spellings of those tensors, and loads both.
        """
        names = ("weight_g", "weight_v")
        if self.prefix + names[0] not in self.shapes:
            names = ("parametrizations.weight.original0", "parametrizations.weight.original1")
        magnitude = self.take_float32(names[0], *(size if axis == dim else 1 for axis, size in enumerate(shape)))
        direction = self.take_float32(names[1], *shape).to(dtype)
        # What `weight_norm` itself calls, so that it rounds alike. HiFT's phase sums up even the last bit of its pitch.
        return torch._weight_norm(direction.contiguous(), magnitude.to(dtype), dim)

    def cast(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != self.dtype or not tensor.is_contiguous():
            self._release_temporaries(tensor.numel())
        return tensor.to(self.dtype).contiguous()

    def skip(self, name: str, *shape: int) -> None:
        """Checks a tensor's shape and counts it as used, without loading it. For those that only training needs."""
        name = self.prefix + name
        if name not in self.shapes:
            raise StartupError(f"{self.source} lacks the tensor {name}.")
        if self.shapes[name] != shape:
            found = list(self.shapes[name])
            raise StartupError(f"{self.source}: the tensor {name} has shape {found}, not {list(shape)}.")
        self.taken.add(name)

    def finish(self, *other_prefixes: str) -> None:
        """Refuses tensors that were not used, except those under `other_prefixes`, which other stages load."""
        extra = sorted(name for name in self._names() if name not in self.taken and not name.startswith(other_prefixes))
        if extra:
            more = f" and {len(extra) - 5} more" if len(extra) > 5 else ""
            raise StartupError(f"{self.source} has tensors that the model does not use: {', '.join(extra[:5])}{more}.")

    def _names(self) -> list[str]:
        return [name for name in self.shapes if name.startswith(self.prefix)]

    def _release_temporaries(self, weight_elements: int) -> None:
        """Keeps the next weight out of the larger block that a float32 copy has left, all of which it would pin."""
        if self.device.type == "cuda" and weight_elements * self.dtype.itemsize >= _SMALL_TENSOR_BYTES:
            torch.cuda.empty_cache()

    def _load(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        # Copy even on the CPU: the file is memory-mapped, and may be changed while we serve.
        return self.take_mapped(name, *shape).to(self.device, copy=True)
