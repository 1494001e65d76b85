"""The parts of their configs that both models have."""

from math import prod

import msgspec

from omni_serve.layers.shape import TransformerShape

SAMPLE_RATE = 24_000
FEWEST_FRAMES = 2
# The end code sometimes never comes. No speech is this slow: about a second for each token of text.
_BUDGET_FRAMES, _BUDGET_FRAMES_PER_TOKEN = 192, 12


def frame_budget(tokens: int) -> int:
    return max(_BUDGET_FRAMES, _BUDGET_FRAMES_PER_TOKEN * tokens)


class PredictorConfig(TransformerShape, frozen=True, kw_only=True):
    vocab_size: int


class GenerationConfig(msgspec.Struct, frozen=True):
    do_sample: bool = True
    temperature: float = 0.9
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.05
    subtalker_dosample: bool = True
    subtalker_temperature: float = 0.9
    subtalker_top_k: int = 50
    subtalker_top_p: float = 1.0
    max_new_tokens: int = 2048


class Code2WavConfig(TransformerShape, frozen=True, kw_only=True):
    codebook_size: int
    num_quantizers: int
    decoder_dim: int
    sliding_window: int
    upsampling_ratios: tuple[int, ...]
    upsample_rates: tuple[int, ...]

    @property
    def frame_samples(self) -> int:
        return prod(self.upsampling_ratios + self.upsample_rates)
