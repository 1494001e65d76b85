"""A pre-norm transformer layer with rotary attention and SwiGLU. Its user supplies the attention."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from omni_serve.kernels.linear import Linear
from omni_serve.kernels.rotary import Rotary
from omni_serve.layers.shape import TransformerShape
from omni_serve.layers.weights import Weights


def rotary_frequencies(shape: TransformerShape, device: torch.device) -> torch.Tensor:
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device="cpu") / shape.head_dim
    return (1.0 / shape.rope_theta**exponents).to(device)


def biased_linear(weights: Weights, outputs: int, inputs: int) -> Linear:
    return Linear(weights.take("weight", outputs, inputs), weights.take("bias", outputs))


@dataclass(frozen=True, slots=True)
class LayerNames:
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"


Mlp = Callable[[torch.Tensor], object]
"""Adds its branch to its argument, in place."""


class SwiGlu:
    def __init__(
        self, weights: Weights, inner: int, norm: torch.Tensor, eps: float, scale: torch.Tensor | None
    ) -> None:
        gate_up = torch.stack([weights.exact(f"{n}_proj.weight", inner, len(norm)) for n in ("gate", "up")], 1)
        down = weights.exact("down_proj.weight", len(norm), inner)
        self.gate_up = Linear(weights.cast((gate_up * norm).flatten(0, 1)), norm_eps=eps, gated=True)
        self.down = Linear(weights.cast(down if scale is None else down * scale[:, None]))

    def __call__(self, x: torch.Tensor) -> None:
        self.down(self.gate_up(x), residual=x)


class DecoderLayer:
    """Use as `finish(x, attention(qkv(x)))`. Norm and branch scales are folded into the matrices."""

    def __init__(
        self,
        weights: Weights,
        shape: TransformerShape,
        *,
        head_norms: bool = False,
        branch_scales: bool = False,
        names: LayerNames | None = None,
        mlp: Mlp | None = None,
    ) -> None:
        width, dim, eps, names = shape.hidden_size, shape.head_dim, shape.rms_norm_eps, names or LayerNames()
        heads = {"q": shape.num_attention_heads, "k": shape.num_key_value_heads, "v": shape.num_key_value_heads}
        attention = weights / names.attention

        qkv = torch.cat([attention.exact(f"{n}_proj.weight", heads[n] * dim, width) for n in "qkv"])
        qkv *= weights.exact(f"{names.attention_norm}.weight", width)
        out, mlp_scale = attention.exact("o_proj.weight", width, heads["q"] * dim), None
        if branch_scales:
            out *= weights.exact("self_attn_layer_scale.scale", width)[:, None]
            mlp_scale = weights.exact("mlp_layer_scale.scale", width)
        scales = None
        if head_norms:
            scales = torch.cat([attention.take(f"{n}_norm.weight", dim).expand(heads[n], dim) for n in "qk"])

        self.qkv = Linear(weights.cast(qkv), norm_eps=eps)
        self.rotary = Rotary(heads["q"], heads["k"], rotary_frequencies(shape, weights.device), scales, eps)
        self._out = Linear(weights.cast(out))
        norm = weights.exact(f"{names.mlp_norm}.weight", width)
        self._mlp = mlp or SwiGlu(weights / names.mlp, shape.intermediate_size, norm, eps, mlp_scale)

    def project(self, x: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Queries and keys, both turned, and values: [tokens, heads * head_dim]."""
        qkv = self.qkv(x)
        self.rotary(qkv, positions)
        return self.rotary.split(qkv)

    def finish(self, x: torch.Tensor, attended: torch.Tensor) -> None:
        """Add both branches to `x` in place."""
        self._out(attended, residual=x)
        self._mlp(x)
