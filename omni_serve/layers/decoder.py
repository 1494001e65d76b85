"""A pre-norm transformer layer with rotary attention and SwiGLU. Its user supplies the attention."""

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


class DecoderLayer:
    """Use as `finish(x, attention(qkv(x)))`. Norm and branch scales are folded into the matrices."""

    def __init__(
        self, weights: Weights, shape: TransformerShape, *, head_norms: bool = False, branch_scales: bool = False
    ) -> None:
        width, inner, dim, eps = shape.hidden_size, shape.intermediate_size, shape.head_dim, shape.rms_norm_eps
        heads = {"q": shape.num_attention_heads, "k": shape.num_key_value_heads, "v": shape.num_key_value_heads}

        qkv = torch.cat([weights.exact(f"self_attn.{n}_proj.weight", heads[n] * dim, width) for n in "qkv"])
        qkv *= weights.exact("input_layernorm.weight", width)
        gate_up = torch.stack([weights.exact(f"mlp.{n}_proj.weight", inner, width) for n in ("gate", "up")], 1)
        gate_up *= weights.exact("post_attention_layernorm.weight", width)
        out = weights.exact("self_attn.o_proj.weight", width, heads["q"] * dim)
        down = weights.exact("mlp.down_proj.weight", width, inner)
        if branch_scales:
            out *= weights.exact("self_attn_layer_scale.scale", width)[:, None]
            down *= weights.exact("mlp_layer_scale.scale", width)[:, None]
        scales = None
        if head_norms:
            scales = torch.cat([weights.take(f"self_attn.{n}_norm.weight", dim).expand(heads[n], dim) for n in "qk"])

        self.qkv = Linear(weights.cast(qkv), norm_eps=eps)
        self.rotary = Rotary(heads["q"], heads["k"], rotary_frequencies(shape, weights.device), scales, eps)
        self._out = Linear(weights.cast(out))
        self._gate_up = Linear(weights.cast(gate_up.flatten(0, 1)), norm_eps=eps, gated=True)
        self._down = Linear(weights.cast(down))

    def finish(self, x: torch.Tensor, attended: torch.Tensor) -> None:
        """Add both branches to `x` in place."""
        self._out(attended, residual=x)
        self._down(self._gate_up(x), residual=x)
