"""Qwen-Image's joint attention, in a form that compiles well.

diffusers rotates by complex numbers, which Inductor cannot fuse, and masks padding, which rules out the fastest
kernels. Here a long row leaves its padding out instead.
"""

from typing import Any

import torch
import torch.nn.functional as F

from omni_serve.layers.masks import additive_mask

MIN_UNMASKED_PATCHES = 2048
"""A row this long fills a GPU by itself. Shorter rows share one call, with a mask."""

Rotation = tuple[torch.Tensor, torch.Tensor]
"""Two tables of [tokens, 1, head_dim]: the factor of each channel, and that of the other channel of its pair."""


def real_rotation(turns: torch.Tensor) -> Rotation:
    """From diffusers' complex numbers, [tokens, head_dim / 2]."""
    cos, sin = turns.real[:, None], turns.imag[:, None]
    return torch.stack([cos, cos], -1).flatten(2), torch.stack([-sin, sin], -1).flatten(2)


def padding_arguments(text_mask: torch.Tensor, num_patches: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The `joint_attention_kwargs` of a block. For short rows this does not use the host, so it can be captured."""
    visible = F.pad(text_mask, (0, num_patches), value=True)
    text_lengths = torch.zeros(len(visible), 2, dtype=torch.int64)
    if num_patches >= MIN_UNMASKED_PATCHES:
        text_lengths[:, 0] = text_mask.sum(1).cpu()
        text_lengths[:, 1] = text_mask.shape[1]
    return {"bias": additive_mask(visible, dtype), "text_lengths": text_lengths}


class JointAttention:
    """An attention processor, which stands in for diffusers' `QwenDoubleStreamAttnProcessor2_0`."""

    def __call__(
        self,
        attn: Any,
        image: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        attention_mask: None,
        encoder_hidden_states_mask: None,
        image_rotary_emb: tuple[Rotation, Rotation],
        bias: torch.Tensor,
        text_lengths: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        text = encoder_hidden_states
        image_rotation, text_rotation = image_rotary_emb

        def heads(x: torch.Tensor) -> torch.Tensor:
            return x.unflatten(2, (attn.heads, -1))

        queries = [
            _rotate(attn.norm_added_q(heads(attn.add_q_proj(text))), text_rotation),
            _rotate(attn.norm_q(heads(attn.to_q(image))), image_rotation),
        ]
        keys = [
            _rotate(attn.norm_added_k(heads(attn.add_k_proj(text))), text_rotation),
            _rotate(attn.norm_k(heads(attn.to_k(image))), image_rotation),
        ]
        values = [heads(attn.add_v_proj(text)), heads(attn.to_v(image))]
        attended = _attend(torch.cat(queries, 1), torch.cat(keys, 1), torch.cat(values, 1), bias, text_lengths)
        text, image = attended.flatten(2).split([text.shape[1], image.shape[1]], 1)
        return attn.to_out[0](image.contiguous()), attn.to_add_out(text.contiguous())


def _rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    own, other = rotation
    return (x * own + x.unflatten(3, (-1, 2)).flip(4).flatten(3) * other).to(x.dtype)


@torch.library.custom_op("omni_serve::padded_attention", mutates_args=())
def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor, text_lengths: torch.Tensor
) -> torch.Tensor:
    """Over [rows, tokens, heads, head_dim]. The compiler does not look inside, so one block serves long and short rows.

    `text_lengths` is on the host. It has each long row's length of text without padding and with it, or zeros.
    """
    if not text_lengths.any():
        return _attention(query, key, value, bias[:, None, None]).contiguous()
    rows = []
    for row, (length, padded) in enumerate(text_lengths.tolist()):
        seen = [one[row, None] for one in (key, value)]
        if length < padded:
            seen = [torch.cat([one[:, :length], one[:, padded:]], 1) for one in seen]
        rows.append(_attention(query[row, None], *seen))
    return torch.cat(rows).contiguous()


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    query, key, value = (one.transpose(1, 2) for one in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2)


@_attend.register_fake
def _attended_shape(query: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return query.new_empty(query.shape)
