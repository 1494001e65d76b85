"""Attention masks."""

import torch


def additive_mask(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What to add to the scores. Each query must see at least one key."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
