"""The network of a stage with `engine: diffusion`: a diffusers pipeline whose transformer we step ourselves."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.models.image.denoiser import ImageDenoiser
from omni_serve.models.image.loading import load_pipeline
from omni_serve.pipeline.config import DiffusionOptions
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.stage import StageContext

_TURN_SECONDS = 1.0
"""For how long one shape runs while others wait. A quick picture, such as SANA's, is finished within its first turn."""


class TransformerNetwork(DiffusionNetwork, ABC):
    takes_diffusion_options = True
    in_float32: ClassVar[Collection[str]] = ()
    """The components that run in float32, whatever the stage's dtype."""
    without: ClassVar[Collection[str]] = ()
    """The components that other stages load."""

    def __init__(self, setting: StageContext) -> None:
        def load() -> ImageDenoiser[Any]:
            denoiser = self.create_denoiser(load_pipeline(setting, self.in_float32, self.without), setting)
            denoiser.cache_threshold = setting.diffusion.step_cache
            denoiser.turn_seconds = _TURN_SECONDS
            if setting.device == "cuda":
                denoiser.compile(setting.diffusion.cuda_graphs)
            return denoiser

        super().__init__(setting, load)

    @abstractmethod
    def create_denoiser(self, pipeline: Any, setting: StageContext) -> ImageDenoiser[Any]: ...

    @staticmethod
    @abstractmethod
    def footprint(folder: Path, dtype: str, options: DiffusionOptions = ...) -> Footprint: ...
