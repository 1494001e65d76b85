"""Runs the weights of diffusers' SANA modules with fused kernels, which serve any size without compiling again."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.autoencoder_dc import ResBlock
from diffusers.models.normalization import RMSNorm
from torch import nn

from omni_serve.errors import StartupError
from omni_serve.kernels.adaptive_norm import adaptive_norm
from omni_serve.kernels.conv_glu import conv_glu
from omni_serve.kernels.gated_add import gated_add
from omni_serve.kernels.linear_attention import linear_attention
from omni_serve.kernels.rms_norm import rms_norm


def fuse(pipeline: Any) -> None:
    """Replaces the transformer's blocks, and the RMSNorms of those and of the VAE's decoder."""
    transformer, decoder = pipeline.transformer, pipeline.vae.decoder
    if transformer.config.norm_elementwise_affine:
        raise StartupError(
            "The transformer's norm_elementwise_affine is true. Serve it by the stage config `diffusers`."
        )
    transformer.transformer_blocks = nn.ModuleList(map(FusedBlock, transformer.transformer_blocks))
    for network in (transformer.transformer_blocks, decoder):
        for name, module in list(network.named_modules()):
            if isinstance(module, RMSNorm):
                network.set_submodule(name, FusedRmsNorm(module))
            elif isinstance(module, ResBlock):  # The layout that both cuDNN and the norm would otherwise copy to.
                module.to(memory_format=torch.channels_last)


class FusedRmsNorm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = norm.weight, norm.bias, norm.eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, self.weight, self.bias, self.eps)


class FusedBlock(nn.Module):
    """A `SanaTransformerBlock`. Channels stay last throughout, so its 1x1 convolutions are matrix products."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.scale_shift_table, self.eps = block.scale_shift_table, block.norm1.eps
        self.attn1, self.attn2 = block.attn1, block.attn2
        self.conv_inverted, self.conv_point = block.ff.conv_inverted, block.ff.conv_point
        self.depth_weight = nn.Parameter(block.ff.conv_depth.weight[:, 0].permute(1, 2, 0).contiguous())
        self.depth_bias = block.ff.conv_depth.bias

    def forward(
        self,
        x: torch.Tensor,
        _: None,
        text: torch.Tensor,
        text_bias: torch.Tensor,
        time: torch.Tensor,
        height: int,
        width: int,
    ) -> torch.Tensor:
        """`x` is [rows, tokens, channels]. `text_bias`, [rows, 1, positions], hides the text's padding."""
        # A shift, a scale and a gate for the attention, and then the same for the MLP.
        modulation = self.scale_shift_table + time.view(len(x), 6, -1)
        modulation[:, 1::3].add_(1)
        gate, mlp_gate = modulation[:, 2::3].chunk(2, 1)
        x = x.contiguous()

        normed = adaptive_norm(x, None, modulation, 0, self.eps)
        attended = linear_attention(*_project(self.attn1, normed, normed))
        x = gated_add(x, gate, self.attn1.to_out[0](attended.flatten(2)))

        query, key, value = (heads.transpose(1, 2) for heads in _project(self.attn2, x, text))
        attended = F.scaled_dot_product_attention(query, key, value, text_bias[:, None])
        x += self.attn2.to_out[0](attended.transpose(1, 2).flatten(2))

        normed = adaptive_norm(x, None, modulation, 3, self.eps)
        wide = F.silu(F.linear(normed, self.conv_inverted.weight.flatten(1), self.conv_inverted.bias), inplace=True)
        gated = conv_glu(wide.unflatten(1, (height, width)), self.depth_weight, self.depth_bias)
        return gated_add(x, mlp_gate, F.linear(gated.flatten(1, 2), self.conv_point.weight.flatten(1)))


def _project(attention: Any, x: torch.Tensor, context: torch.Tensor) -> list[torch.Tensor]:
    """The queries, keys and values, each [rows, tokens, heads, head_dim]."""
    query, key, value = attention.to_q(x), attention.to_k(context), attention.to_v(context)
    if attention.norm_q is not None:
        query, key = attention.norm_q(query), attention.norm_k(key)
    return [one.unflatten(2, (attention.heads, -1)) for one in (query, key, value)]
