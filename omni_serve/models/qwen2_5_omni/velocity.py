"""The flow's network: a DiT that attends within blocks of frames, and its guided velocity."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from omni_serve.layers.dit import DitBackbone, DitShape, Modulation, embed_times
from omni_serve.layers.ecapa import Ecapa
from omni_serve.layers.flow_matching import guided
from omni_serve.layers.weights import Weights
from omni_serve.models.qwen2_5_omni.config import DitConfig
from omni_serve.models.qwen2_5_omni.speakers import Speaker

_GUIDANCE = 0.5
_INV_FREQ = "rotary_embed.inv_freq"
"""The published checkpoints have this tensor. transformers computes it instead, and does not save it."""


def _with_f5_names(weights: Weights) -> Weights:
    """`DitBlock` knows the layers of the feed-forward network by F5-TTS's names."""
    names = [name for name in weights.shapes if ".ff.ff." in name]
    return weights.renamed({name: name.replace("ff.0.", "ff.0.0.").replace("ff.3.", "ff.2.") for name in names})


class Velocity:
    def __init__(self, weights: Weights, config: DitConfig, speakers: Sequence[Speaker], times: torch.Tensor) -> None:
        """`times` are those at which the solver asks for a velocity. This takes all of `weights`."""
        weights = _with_f5_names(weights)
        self._config = config
        dim = config.hidden_size
        shape = DitShape(
            dim=dim,
            depth=config.num_hidden_layers,
            heads=config.num_attention_heads,
            dim_head=config.head_dim,
            ff_dim=config.ff_mult * dim,
            mel_dim=config.mel_dim,
        )
        on_host = replace(weights, device=torch.device("cpu"), dtype=torch.float32)
        modulations = Modulation(on_host, shape, dim)(embed_times(on_host / "time_embed", dim, times))
        self._modulations = weights.cast(modulations.to(weights.device))

        # The input is one projection of four things side by side. Only the mel's part is not known in advance.
        sizes = [config.mel_dim, config.enc_dim, config.emb_dim, config.enc_emb_dim]
        of_mel, of_clip, of_code, of_cond = on_host.take("input_embed.proj.weight", dim, sum(sizes)).split(sizes, 1)
        bias = on_host.take("input_embed.proj.bias", dim)
        codes = on_host.take("text_embed.codec_embed.weight", config.num_codes, config.emb_dim) @ of_code.T
        encoder = Ecapa(on_host / "input_embed.spk_encoder", config)
        voiced = [bias + of_clip @ encoder(speaker.ref_mel.T) + of_cond @ speaker.cond for speaker in speakers]
        # The unconditional side has the code 0, and zeros for the voice.
        blank = [bias + of_clip @ encoder(torch.zeros_like(speaker.ref_mel.T)) + codes[0] for speaker in speakers]
        self._of_mel = of_mel.contiguous().to(weights.device)
        self._of_code = codes.to(weights.device)
        self._of_voice = torch.stack(voiced).to(weights.device)
        self._unconditional = torch.stack(blank).to(weights.device)

        if weights.prefix + _INV_FREQ in weights.shapes:
            weights.skip(_INV_FREQ, config.head_dim // 2)
        inv_freq = 1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2) / config.head_dim)
        self._backbone = DitBackbone(weights, shape, inv_freq.to(weights.device))
        weights.finish()
        self._reaches = [
            (int(layer in config.look_backward_layers), int(layer in config.look_ahead_layers))
            for layer in range(config.num_hidden_layers)
        ]

    def __call__(self, mel: torch.Tensor, codes: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """[jobs, frames, mel bins] in float32. `codes` has one for each frame.

        `indices`, [jobs, 3], are each job's voice, the number of its time, and how many of its frames are not padding.
        """
        voices, times, lengths = indices.unbind(1)
        x = F.linear(mel, self._of_mel)
        conditional = x + self._of_code[codes] + self._of_voice[voices][:, None]
        x = torch.cat([conditional, x + self._unconditional[voices][:, None]]).to(self._modulations.dtype)

        frames = torch.arange(mel.shape[1], device=mel.device)
        blocks = frames // self._config.block_size
        lengths = lengths.repeat(2)[:, None]
        ends = torch.where(frames < lengths, lengths, len(frames))  # Padding sees padding, so that no span is empty.
        spans = {}
        for back, ahead in set(self._reaches):
            starts = ((blocks - back) * self._config.block_size).clamp(min=0).expand_as(ends)
            stops = torch.minimum((blocks + ahead + 1) * self._config.block_size, ends)
            spans[back, ahead] = (torch.stack([starts, stops], 2) - frames[:, None]).int()
        modulation = self._modulations[times.repeat(2)]
        velocities = self._backbone(x, modulation, frames.expand_as(ends), [spans[reach] for reach in self._reaches])
        return guided(velocities[: len(mel)], velocities[len(mel) :], _GUIDANCE)
