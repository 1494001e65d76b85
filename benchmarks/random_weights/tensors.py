"""Draws a listing's tensors on a device, and saves them one shard at a time."""

import json
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path

import joblib
import torch
from safetensors.torch import save_file

Listing = Mapping[str, tuple[int, ...]]
ToWeight = Callable[[str, torch.Tensor], torch.Tensor]
"""From a tensor's name, and standard normal noise of its shape, to its values."""

TURN_MARK = 32
"""Far above any random weight. See `in_turns`."""
_SHARD_BYTES = 2**31
_SHARDS_AT_ONCE = min(8, joblib.cpu_count())
"""A shard keeps one core busy: with drawing it or, if a GPU does that, with copying it."""


class TensorWriter:
    def __init__(self, device: str) -> None:
        self.device = device

    def safetensors(self, path: Path, listing: Listing, to_weight: ToWeight, dtype: torch.dtype) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(self._draw_all(listing, to_weight, dtype), path, {"format": "pt"})

    def shards(self, path: Path, listing: Listing, to_weight: ToWeight, dtype: torch.dtype) -> None:
        """Numbered files with an index, in place of the one file `path`."""
        shards: list[dict[str, tuple[int, ...]]] = []
        free_bytes = 0
        for name, shape in listing.items():
            size = prod(shape) * dtype.itemsize
            if size > free_bytes:
                shards.append({})
                free_bytes = _SHARD_BYTES
            shards[-1][name] = shape
            free_bytes -= size
        files = {f"{path.stem}-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
        with ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:
            list(pool.map(lambda file: self.safetensors(path.with_name(file), files[file], to_weight, dtype), files))
        index = {
            "metadata": {"total_size": dtype.itemsize * sum(map(prod, listing.values()))},
            "weight_map": {name: file for file, shard in files.items() for name in shard},
        }
        path.with_name(f"{path.name}.index.json").write_text(json.dumps(index))

    def pickle(self, path: Path, listing: Listing, to_weight: ToWeight) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(self._draw_all(listing, to_weight, torch.float32), path)

    def draw(self, name: str, shape: tuple[int, ...], to_weight: ToWeight, dtype: torch.dtype) -> torch.Tensor:
        """On the host."""
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        with torch.device(self.device):
            weight = to_weight(name, torch.randn(shape, generator=generator))
        return (weight.to(dtype) if weight.is_floating_point() else weight).cpu().contiguous()

    def _draw_all(self, listing: Listing, to_weight: ToWeight, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        return {name: self.draw(name, shape, to_weight, dtype) for name, shape in listing.items()}


def scaled(to_weight: ToWeight, name: str, gain: float, rows: int | slice | list[int] = slice(None)) -> ToWeight:
    """The same weights, with some rows of the tensor `name` multiplied by `gain`.

    A head's row of zeros has a logit of 0. Among thousands of random logits, top-k and argmax never choose that.
    """

    def to_scaled_weight(tensor_name: str, noise: torch.Tensor) -> torch.Tensor:
        weight = to_weight(tensor_name, noise)
        if tensor_name == name:
            weight[rows] *= gain
        return weight

    return to_scaled_weight


def in_turns(to_weight: ToWeight, *, layers: str, turns: Mapping[str, torch.Tensor], head: str) -> ToWeight:
    """The same decoder, but its tokens come in a fixed cycle of turns, and are random only within a turn.

    `turns` has each row's turn, for the embedding tables and for `head`. A row of turn -1 is never drawn, and is
    followed by turn 0. An embedding marks its turn in one of the first channels, which no layer under the prefix
    `layers` writes to, and the head's rows of the next turn read that channel.
    """
    count = int(turns[head].max()) + 1

    def to_ordered_weight(name: str, noise: torch.Tensor) -> torch.Tensor:
        weight = to_weight(name, noise)
        if name in turns:
            turn = turns[name].to(weight.device)[:, None]
            channels = torch.arange(count, device=weight.device)
            is_marked = (channels + 1) % count == turn if name == head else channels == turn % count
            weight[:, :count] = TURN_MARK * is_marked
        elif name.startswith(layers) and name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:count] = 0
        return weight

    return to_ordered_weight
