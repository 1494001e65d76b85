"""Compiles every kernel for a GPU that is not here, and prints their names.

python -m tests.kernels.compile_offline 89
"""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from omni_serve.kernels import support
from omni_serve.kernels.adaptive_norm import adaptive_norm
from omni_serve.kernels.alias_free_snake import AliasFreeSnake, alias_free_snake
from omni_serve.kernels.causal_conv import Conv, causal_conv, residual_unit
from omni_serve.kernels.centred_conv import centred_conv_kernel
from omni_serve.kernels.centred_snake import CentredSnake, centred_snake_kernel
from omni_serve.kernels.chunk_attention import CachePlaces, chunk_attention
from omni_serve.kernels.conv_glu import conv_glu
from omni_serve.kernels.conv_windows import conv_windows
from omni_serve.kernels.depthwise_conv import depthwise_conv
from omni_serve.kernels.experts import Experts
from omni_serve.kernels.first_head_rotary import rotate_first_head
from omni_serve.kernels.frame_embedding import sum_table_rows
from omni_serve.kernels.gated_add import gated_add
from omni_serve.kernels.grouped_conv import grouped_conv_mish_kernel
from omni_serve.kernels.history import update_ring
from omni_serve.kernels.linear import Linear
from omni_serve.kernels.linear_attention import linear_attention
from omni_serve.kernels.lstm import lstm_kernel
from omni_serve.kernels.nucleus import sample_nucleus_kernel
from omni_serve.kernels.paged_attention import PagedBatch, paged_attention_kernel, split_counters
from omni_serve.kernels.penalties import Restrictions, restrict_logits
from omni_serve.kernels.prefix import Prefixes
from omni_serve.kernels.rms_norm import rms_norm
from omni_serve.kernels.rotary import Rotary, rotary_kernel
from omni_serve.kernels.sampling import sample
from omni_serve.kernels.set_attention import set_attention
from omni_serve.kernels.short_attention import short_attention
from omni_serve.kernels.span_attention import span_attention_kernel
from omni_serve.kernels.window_attention import window_attention

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_dit():
    spans = empty(128, 2, dtype=torch.int32)
    tiles = empty(2, 3, dtype=torch.int32)
    span_attention_kernel(empty(128, 3, 16, 64), spans, Prefixes(empty(256, 2048), tiles))
    grouped_conv_mish_kernel(
        empty(128, 768), empty(16, 31, 48, 48), empty(768), spans, 30, Prefixes(empty(256, 768), tiles)
    )
    rotate_first_head(empty(128, 3, 16, 64), empty(128, 32, 2).float())
    adaptive_norm(empty(2, 64, 768), empty(2, 64, 768), empty(2, 8, 768), 3, 1e-6)


def launch_all():
    launch_dit()
    for rows in (1, 16, 64):
        Linear(empty(1024, 3072))(empty(rows, 3072), residual=empty(rows, 1024))
        Linear(empty(2048, 2048))(empty(rows, 2048), residual=empty(rows, 2048))
        Linear(empty(12288, 2048), norm_eps=1e-6, gated=True)(empty(rows, 2048))
    for rows in (8, 256):
        Linear(empty(6144, 1024), norm_eps=1e-6, gated=True)(empty(rows, 1024))
    experts = Experts(empty(130, 768, 1024), empty(1024, 130, 384), 128, 6, True, 1e-6)
    for rows in (1, 32, 1024):
        experts(empty(rows, 1024), empty(rows, 256)[:, :129])
    rotary = Rotary(16, 8, empty(64, dtype=torch.float32), empty(24, 128), 1e-6)
    rotary(empty(2, 4096), empty(2, dtype=torch.int64))
    short_attention(rotary, empty(2, 4096), empty(2, 2, 8, 16, 128), 3)
    short_attention(rotary, empty(32, 4096), empty(32, 2, 8, 16, 128), 15)
    indices = empty(2, dtype=torch.int64)
    cache = empty(4, 8, 16, 256)
    rotary_kernel(rotary, empty(2, 4096), indices, cache, indices)
    batch = PagedBatch(empty(3, dtype=torch.int32), empty(2, dtype=torch.int32), empty(2, 16, dtype=torch.int32))
    for tokens in (2, 64):
        paged_attention_kernel(empty(tokens, 16, 128), cache, batch, split_counters("meta"))
    with_tail = replace(batch, bidirectional_tail=5)
    for dtype in (torch.bfloat16, torch.float32):  # dots.tts's DiT has no other attention on a GPU.
        pages = empty(4, 16, 80, 128, dtype=dtype)
        paged_attention_kernel(empty(20, 16, 64, dtype=dtype), pages, with_tail, split_counters("meta"))
    rules = Restrictions(indices, indices, empty(2).float(), empty(2).bool(), 2048, 2150)
    restrict_logits(empty(2, 3072), empty(4, 3072).bool(), rules)
    sum_table_rows(empty(100, 2048), empty(2, 18).long(), empty(4, 16).long(), empty(2, 2048))
    sample(empty(2, 2048), empty(2, 4, dtype=torch.float32), empty(2, dtype=torch.int64), empty(2048, 1024))
    for top_p_first in (False, True):
        sample_nucleus_kernel(empty(2, 4097), empty(2, 4).float(), top_p_first)
    set_attention(*empty(3, 2, 48, 128).split([32, 8, 8], 2))
    frames = empty(4, 4, dtype=torch.int32)
    for rate, inputs, outputs in [
        (4, 1024, 1536),
        (160, 768, 768),
        (1920, 192, 192),
        (7680, 96, 96),
        (240, 768, 8),
        (1280, 768, 768),
        (1920, 192, 288),
    ]:
        conv = Conv(empty(outputs, 7, inputs), empty(outputs, dtype=torch.float32), 1, empty(2, outputs).float())
        causal_conv(conv, empty(4 * rate, inputs), empty(3, 6, inputs), frames)
    for channels in (96, 192):
        wide, mix = (
            Conv(empty(channels, taps, channels), empty(channels).float(), 1, empty(2, channels).float())
            for taps in (7, 1)
        )
        x = empty(4 * 7680, channels)
        residual_unit(wide, mix, x, empty(3, 6, channels), frames, x)
    wide = Conv(empty(512, 7, 512).float(), empty(512).float(), 3, empty(2, 512).float())
    centred_conv_kernel(wide, empty(100, 512).float(), empty(100, 512).float())
    update_ring(empty(8, 1024), empty(3, 6, 1024), frames)
    depthwise_conv(empty(8, 1024), empty(3, 6, 1024), frames, empty(7, 1024), empty(1024))
    snake = AliasFreeSnake(empty(12, 96).float(), empty(2, 96).float(), empty(12, 96).float())
    for dtype in (torch.bfloat16, torch.float32):
        alias_free_snake(snake, empty(4 * 480, 96, dtype=dtype), empty(3, 11, 96, dtype=dtype), frames)
    centred_snake_kernel(
        CentredSnake(empty(12).float(), empty(2, 24).float(), empty(24).float()), empty(1, 9, 24).float()
    )
    places = CachePlaces(indices, empty(2, 54).long(), empty(2, 960).bool())
    chunk_attention(empty(2, 2, 54, 3, 8, 64), empty(4, 64), empty(3, 960, 2, 2, 8, 64), places)
    history = empty(2, 2, 2, 512)
    conv_windows(empty(2, 512), empty(2, 2, 54, 512), history, history, indices)
    lstm_kernel(empty(4, 2048), empty(2048, 512), empty(3, 2, 512).float(), frames)
    window_attention(empty(4, 16, 64), empty(4, 2048), empty(3, 71, 2048), frames)
    adaptive_norm(empty(2, 1024, 2240), None, empty(2, 6, 2240), 3, 1e-6)
    rms_norm(empty(1, 64, 64, 128), empty(128), empty(128), 1e-5)
    gated_add(empty(2, 1024, 2240), empty(2, 1, 2240), empty(2, 1024, 2240))
    linear_attention(*empty(3, 2, 1024, 70, 32))
    conv_glu(empty(2, 32, 32, 11200), empty(3, 3, 11200), empty(11200))


def pretend(architecture):
    """From now on, a launch compiles its kernel for that architecture and runs nothing."""
    target, run = GPUTarget("cuda", architecture, 32), triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY[architecture], (kernel.name, options)
        print(kernel.name)

    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    triton.JITFunction.run = compile_only
    support.capability = lambda device: divmod(architecture, 10)


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    launch_all()
