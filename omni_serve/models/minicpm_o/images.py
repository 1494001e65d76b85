"""Cuts an image into what the vision tower sees: an overview, and for a large image a grid of slices."""

import math

import numpy as np
import torch
from PIL import Image

from omni_serve.models.minicpm_o.config import ImageConfig


def slice_grid(size: tuple[int, int], config: ImageConfig) -> tuple[int, int]:
    """The columns and rows whose cells are nearest to squares of the tower's size. (0, 0) if the overview is enough."""
    width, height = size
    ideal = min(math.ceil(width * height / config.scale_resolution**2), config.max_slice_nums)
    if ideal <= 1:
        return 0, 0
    counts = range(max(2, ideal - 1), min(ideal + 1, config.max_slice_nums) + 1)
    grids = [(columns, count // columns) for count in counts for columns in range(1, count + 1) if count % columns == 0]
    return min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))


def _nearest_multiple(length: float, step: int) -> int:
    return max(round(length / step), 1) * step


def _tower_size(width: int, height: int, config: ImageConfig) -> tuple[int, int]:
    """About the same shape, with the tower's area, in whole patches."""
    ratio = width / height
    height = int(config.scale_resolution / math.sqrt(ratio))
    return _nearest_multiple(int(height * ratio), config.patch_size), _nearest_multiple(height, config.patch_size)


def image_patches(image: Image.Image, config: ImageConfig) -> tuple[torch.Tensor, torch.Tensor]:
    """All patches side by side, as [3, patch, patches * patch], and each slice's height and width in patches."""
    image = image.convert("RGB")
    slices = [np.array(image.resize(_tower_size(*image.size, config), Image.Resampling.BICUBIC))]
    columns, rows = slice_grid(image.size, config)
    if columns:
        cell = _nearest_multiple(image.width, columns) // columns, _nearest_multiple(image.height, rows) // rows
        width, height = _tower_size(*cell, config)
        whole = np.array(image.resize((width * columns, height * rows), Image.Resampling.BICUBIC))
        slices += [part for row in np.vsplit(whole, rows) for part in np.hsplit(row, columns)]
    side = config.patch_size
    sizes = [(part.shape[0] // side, part.shape[1] // side) for part in slices]
    strips = [np.hstack(np.vsplit(part, len(part) // side)) for part in slices]
    return torch.from_numpy(np.hstack(strips)).permute(2, 0, 1).contiguous() / 127.5 - 1, torch.tensor(sizes)
