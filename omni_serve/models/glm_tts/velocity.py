"""The flow's networks: the embedding of the codes, and the DiT's guided velocity."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.engines.graphs import CudaGraphRunner
from omni_serve.errors import StartupError
from omni_serve.layers.dit import ConvPositionEmbedding, Dense, DitBackbone, DitShape, Modulation, embed_times
from omni_serve.layers.flow_matching import EulerSchedule, guided
from omni_serve.layers.weights import Weights
from omni_serve.models.glm_tts.config import FRAMES_PER_CODE, MAX_FRAMES, MEL_BINS, SPEAKER_DIM, FlowConfig

_GUIDANCE = 0.7
_CONVNEXT_BLOCKS = 4
_CONVNEXT_TAPS = 7
EMBEDDING_GRAPH_FRAMES = (256, 384, 512, 640, 768, 1024, 1536, 2048, 3072, MAX_FRAMES)


def read_dit_shape(estimator: Weights) -> DitShape:
    """The official code has two sizes of DiT, which no file states. This reads the size off the tensors."""
    try:
        dim = estimator.shapes[f"{estimator.prefix}proj_out.weight"][-1]
        dim_head = 2 * estimator.shapes[f"{estimator.prefix}rotary_embed.inv_freq"][0]
    except KeyError as error:
        raise StartupError(f"{estimator.source} lacks the tensor {error.args[0]}.") from None
    depth = sum(name.endswith(".attn.to_q.weight") for name in estimator.shapes)
    return DitShape(dim=dim, depth=depth, heads=dim // dim_head, dim_head=dim_head, ff_dim=2 * dim, mel_dim=MEL_BINS)


class _ConvNeXtV2Block:
    def __init__(self, weights: Weights, dim: int) -> None:
        self._dwconv_weight = weights.take("dwconv.weight", dim, 1, _CONVNEXT_TAPS)[:, 0]
        self._dwconv_bias = weights.take("dwconv.bias", dim)
        self._norm = (weights.take("norm.weight", dim), weights.take("norm.bias", dim))
        self._pwconv1 = Dense(weights / "pwconv1", outputs=2 * dim, inputs=dim)
        self._gamma = weights.take("grn.gamma", 1, 1, 2 * dim).flatten()
        self._beta = weights.take("grn.beta", 1, 1, 2 * dim).flatten()
        self._pwconv2 = Dense(weights / "pwconv2", outputs=dim, inputs=2 * dim)

    def __call__(self, x: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        x = x * is_real
        # Not `conv1d`, for which cuDNN would make a new plan for each new number of frames.
        windows = F.pad(x, (0, 0, _CONVNEXT_TAPS // 2, _CONVNEXT_TAPS // 2)).unfold(0, _CONVNEXT_TAPS, 1)
        y = (windows * self._dwconv_weight).sum(2) + self._dwconv_bias
        y = F.gelu(self._pwconv1(F.layer_norm(y, y.shape[1:], *self._norm, eps=1e-6)))
        # Global response normalisation: each channel's norm over all frames, relative to the others'.
        response = torch.linalg.vector_norm(y * is_real, dim=0)
        y = torch.addcmul(self._beta, y, 1 + self._gamma * response / (response.mean() + 1e-6))
        return x + self._pwconv2(y)


class CodeEmbedding:
    """The module `text_emb_layer`. It does not depend on the solver's step, so it runs once a job, in float32."""

    def __init__(self, weights: Weights, config: FlowConfig, num_codes: int) -> None:
        weights = replace(weights, dtype=torch.float32)
        dim = config.speech_token_dim
        # Two thirds of the rows stand for no code.
        self._text_embed = weights.take("text_embed.weight", config.vocab_size + 1, dim)[:num_codes].clone()
        frequencies = 1 / 10_000 ** (torch.arange(0, dim, 2) / dim)
        angles = torch.arange(MAX_FRAMES)[:, None] * frequencies
        self._positions = torch.cat([angles.cos(), angles.sin()], 1).to(weights.device)
        self._text_blocks = [
            _ConvNeXtV2Block(weights / "text_blocks" / index, dim) for index in range(_CONVNEXT_BLOCKS)
        ]
        padding = [torch.tensor(-1, device=weights.device)]
        self._graphs = CudaGraphRunner(self._embed, padding, MAX_FRAMES, sizes=EMBEDDING_GRAPH_FRAMES)

    def __call__(self, codes: NDArray[np.int64], num_frames: int) -> torch.Tensor:
        """[frames, dim], valid until the next call."""
        return self._graphs(codes.repeat(FRAMES_PER_CODE)[:num_frames])

    def _embed(self, codes: torch.Tensor) -> torch.Tensor:
        """`codes` has one for each frame, and then -1 as padding."""
        is_real = codes[:, None] >= 0
        x = self._text_embed[codes] + self._positions[: len(codes)]
        for block in self._text_blocks:
            x = block(x, is_real)
        return x


class Velocity:
    """The speaker conditions the DiT together with the time, through its adaptive layer norms."""

    def __init__(self, weights: Weights, config: FlowConfig, schedule: EulerSchedule) -> None:
        shape = read_dit_shape(weights)
        self._dtype = weights.dtype
        self._times = embed_times(weights / "time_embed", shape.dim, schedule.times)
        self._modulation = Modulation(weights, shape, shape.dim + SPEAKER_DIM)
        self._no_speaker = self._modulate(torch.zeros(SPEAKER_DIM, device=weights.device))
        """The modulations of the unconditional side of the guidance."""
        inputs = 2 * MEL_BINS + config.speech_token_dim
        self._proj = Dense(weights / "emb_concator.proj", outputs=shape.dim, inputs=inputs)
        convs = [weights / "emb_concator.conv_pos_embed.conv1d" / index for index in (0, 2)]
        self._conv_pos_embed = ConvPositionEmbedding(convs, shape.dim, causal=False)
        self._backbone = DitBackbone(weights, shape)

    def modulations(self, speaker_embedding: torch.Tensor) -> torch.Tensor:
        """[steps, modulations, dim]: all that the DiT needs of a speaker, for each of the solver's steps."""
        return self._modulate(F.normalize(speaker_embedding, dim=0))

    def _modulate(self, speaker: torch.Tensor) -> torch.Tensor:
        return self._modulation(torch.cat([self._times, speaker.expand(len(self._times), -1)], 1).to(self._dtype))

    def __call__(
        self,
        mel: torch.Tensor,
        conditions: torch.Tensor,
        layout: torch.Tensor,
        modulation: torch.Tensor,
        steps: torch.Tensor,
    ) -> torch.Tensor:
        """[tiles, frames, mel bins] in float32, for the jobs of a `frame_layout`.

        `conditions` is the clip's mel, and then the codes' embedding.
        Each job runs twice. The unconditional side has neither the clip's mel nor the speaker, but keeps the codes.
        """
        x = torch.cat([mel.to(self._dtype), conditions], 2).repeat(2, 1, 1)
        x[len(mel) :, :, MEL_BINS : 2 * MEL_BINS].zero_()
        x = self._proj(x)
        x = x + self._conv_pos_embed(x, layout[..., ::2].repeat(2, 1, 1))
        spans = layout[..., :2].repeat(2, 1, 1)
        modulation = torch.cat([modulation, self._no_speaker[steps]])
        conditional, unconditional = self._backbone(x, modulation, -spans[..., 0], spans).chunk(2)
        return guided(conditional, unconditional, _GUIDANCE)
