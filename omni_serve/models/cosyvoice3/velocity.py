"""The flow's networks: the conditions that it makes from codes and a voice, and the DiT's guided velocity."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from omni_serve.kernels.prefix import Prefixes
from omni_serve.layers.dit import ConvPositionEmbedding, Dense, DitBackbone, DitShape, Modulation, embed_times
from omni_serve.layers.flow_matching import EulerSchedule, guided
from omni_serve.layers.weights import Weights
from omni_serve.models.cosyvoice3.config import FlowConfig

NUM_CONDITIONS = 3
"""The clip's mel, the codes' embedding and the speaker's. Each is as wide as a mel frame."""
_LOOKBACK_TAPS = 3


class Conditions:
    """In float32, which costs nothing at this size."""

    def __init__(self, weights: Weights, config: FlowConfig) -> None:
        weights = replace(weights, dtype=torch.float32)
        self._config = config
        width = config.output_size
        channels = config.pre_lookahead_layer.channels
        lookahead = weights / "pre_lookahead_layer"
        self._input_embedding = weights.take("input_embedding.weight", config.vocab_size, width)
        self._speaker_layer = Dense(weights / "spk_embed_affine_layer", outputs=width, inputs=config.spk_embed_dim)
        self._conv1_weight = lookahead.take("conv1.weight", channels, width, config.pre_lookahead_len + 1)
        self._conv1_bias = lookahead.take("conv1.bias", channels)
        self._conv2_weight = lookahead.take("conv2.weight", width, channels, _LOOKBACK_TAPS)
        self._conv2_bias = lookahead.take("conv2.bias", width)

    def __call__(self, codes: torch.Tensor, reference_mel: torch.Tensor, speaker: torch.Tensor) -> torch.Tensor:
        """[mel frames, NUM_CONDITIONS * mel bins]. `codes` begin with the reference clip's."""
        x = self._input_embedding[codes]
        y = F.leaky_relu(
            _conv(F.pad(x, (0, 0, 0, self._config.pre_lookahead_len)), self._conv1_weight, self._conv1_bias)
        )
        y = _conv(F.pad(y, (0, 0, _LOOKBACK_TAPS - 1, 0)), self._conv2_weight, self._conv2_bias)
        mu = (x + y).repeat_interleave(self._config.token_mel_ratio, dim=0)
        known_mel = F.pad(reference_mel, (0, 0, 0, len(mu) - len(reference_mel)))
        return torch.cat([known_mel, mu, self._speaker_layer(F.normalize(speaker, dim=0)).expand_as(mu)], 1)


def _conv(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Over [rows, channels], as a matrix product: cuDNN would make a new plan for each new number of rows."""
    return F.linear(x.unfold(0, weight.shape[2], 1).flatten(1), weight.flatten(1), bias)


def cache_widths(config: FlowConfig) -> list[int]:
    """What is kept of a clip's frame in one pass: the two convolutions' inputs, and each block's keys and values."""
    dit = config.decoder.estimator
    return [dit.dim] * 2 + [2 * dit.heads * dit.dim_head] * dit.depth


class Velocity:
    def __init__(self, weights: Weights, config: FlowConfig, schedule: EulerSchedule, cached_frames: int) -> None:
        dit = config.decoder.estimator
        mel_dim = config.output_size
        shape = DitShape(
            dim=dit.dim,
            depth=dit.depth,
            heads=dit.heads,
            dim_head=dit.dim_head,
            ff_dim=dit.ff_mult * dit.dim,
            mel_dim=mel_dim,
        )
        self._guidance = config.decoder.cfm_params.inference_cfg_rate
        on_host = replace(weights, device=torch.device("cpu"), dtype=torch.float32)
        modulations = Modulation(on_host, shape, dit.dim)(embed_times(on_host / "time_embed", dit.dim, schedule.times))
        self._modulations = weights.cast(modulations.to(weights.device))  # For each of the solver's steps.
        self._proj = Dense(weights / "input_embed.proj", outputs=dit.dim, inputs=(1 + NUM_CONDITIONS) * mel_dim)
        convs = [weights / "input_embed.conv_pos_embed" / name for name in ("conv1.0", "conv2.0")]
        self._conv_pos_embed = ConvPositionEmbedding(convs, dit.dim, causal=True)
        self._backbone = DitBackbone(weights, shape)
        self._cached_frames = cached_frames
        # The frames of each side of the guidance, for each step. The spare row gives an empty cache an address.
        rows = 2 * len(schedule.step_sizes) * cached_frames + 1
        self._caches = [self._modulations.new_empty(rows, width) for width in cache_widths(config)]

    def __call__(
        self,
        mel: torch.Tensor,
        conditions: torch.Tensor,
        layout: torch.Tensor,
        clips: torch.Tensor,
        steps: torch.Tensor,
    ) -> torch.Tensor:
        """[tiles, frames, mel bins] in float32, for the jobs of a `frame_layout`.

        Each job runs twice: with its conditions, and with zeros for them. `clips` are the `Prefixes.tiles` in
        frames of the cache, whatever the step and the side.
        """
        conditions = torch.cat([conditions, torch.zeros_like(conditions)])
        x = self._proj(torch.cat([mel.to(conditions.dtype).repeat(2, 1, 1), conditions], 2))
        spans = layout[..., :2].repeat(2, 1, 1)
        first_rows = (torch.cat([2 * steps, 2 * steps + 1]) * self._cached_frames).int()
        origins, lengths, destinations = clips.repeat(2, 1).unbind(1)
        destinations = torch.where(destinations < 0, -1, first_rows + destinations)
        tiles = torch.stack([first_rows + origins, lengths, destinations], 1)
        prefixes = [Prefixes(cache, tiles) for cache in self._caches]
        x = x + self._conv_pos_embed(x, spans, prefixes[:2])
        positions = lengths[:, None] - spans[..., 0]
        velocities = self._backbone(x, self._modulations[steps.repeat(2)], positions, spans, prefixes[2:])
        conditional, unconditional = velocities.chunk(2)
        return guided(conditional, unconditional, self._guidance)
