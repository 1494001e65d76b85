"""SANA's linear attention, in which a query weighs a key by `relu(query) @ relu(key)`."""

import torch
import triton
import triton.language as tl

from omni_serve.kernels.support import accelerated, is_power_of_two

_EPS = 1e-15
_MIN_HEAD_DIM = 16
"""What `tl.dot` needs."""


def linear_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """From contiguous [batch, tokens, heads, head_dim] to the same shape. Sums are in float32."""
    head_dim = query.shape[-1]
    fits = accelerated(query) and is_power_of_two(head_dim) and head_dim >= _MIN_HEAD_DIM
    return (linear_attention_kernel if fits else linear_attention_ref)(query, key, value)


def linear_attention_ref(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Tokens lie last in memory, as in diffusers. The layout decides how the next layer rounds in bfloat16."""
    query, key = (one.relu().float().permute(0, 2, 3, 1) for one in (query, key))
    weighted = value.float().permute(0, 2, 3, 1) @ key.mT @ query
    total = key.sum(3)[:, :, None] @ query
    return (weighted / (total + _EPS)).to(value.dtype).permute(0, 3, 1, 2)


def linear_attention_kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    batch, tokens, heads, head_dim = query.shape
    y = torch.empty_like(query)
    _linear_attention[heads, batch](
        q_ptr=query,
        k_ptr=key,
        v_ptr=value,
        y_ptr=y,
        tokens=tokens,
        EPS=_EPS,
        WIDTH=heads * head_dim,
        HEAD_DIM=head_dim,
        BLOCK=128,
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _linear_attention(
    q_ptr, k_ptr, v_ptr, y_ptr, tokens,
    EPS: tl.constexpr, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    dtype = q_ptr.dtype.element_ty
    head = tl.program_id(1).to(tl.int64) * tokens * WIDTH + tl.program_id(0) * HEAD_DIM
    token = tl.arange(0, BLOCK)[:, None]
    tile = token * WIDTH + tl.arange(0, HEAD_DIM)[None, :]

    state = tl.zeros((HEAD_DIM, HEAD_DIM), tl.float32)
    key_sums = tl.zeros((BLOCK, HEAD_DIM), tl.float32)
    for start in range(0, tokens, BLOCK):
        offsets = head + start * WIDTH + tile
        key = tl.maximum(tl.load(k_ptr + offsets, start + token < tokens, 0.0).to(tl.float32), 0.0)
        value = tl.load(v_ptr + offsets, start + token < tokens, 0.0)
        state = tl.dot(tl.trans(key.to(dtype)), value, state)
        key_sums += key
    key_sum = tl.sum(key_sums, 0)[None, :]

    # Two halves in bfloat16 carry 16 bits of the state through the tensor cores.
    high = state.to(dtype)
    low = (state - high.to(tl.float32)).to(dtype)
    for start in range(0, tokens, BLOCK):
        offsets = head + start * WIDTH + tile
        query = tl.maximum(tl.load(q_ptr + offsets, start + token < tokens, 0.0).to(tl.float32), 0.0)
        weighted = tl.dot(query.to(dtype), high, tl.dot(query.to(dtype), low))
        total = tl.sum(query * key_sum, 1, keep_dims=True)
        tl.store(y_ptr + offsets, weighted / (total + EPS), start + token < tokens)
