"""What Bagel can do."""

from omni_serve.models.bagel.config import MAX_SIDE, PATCH_PIXELS
from omni_serve.pipeline.config import PipelineConfig
from omni_serve.tasks.image.adapter import ImageAdapter, ImageCapabilities


class BagelAdapter(ImageAdapter):
    def __init__(self, pipeline: PipelineConfig) -> None:
        self.capabilities = ImageCapabilities(
            summary="Bagel is guided by `guidance_scale`, against no prompt at all, and edits a whole picture.",
            fields=frozenset({"num_inference_steps", "guidance_scale"}),
            size_multiple=PATCH_PIXELS,
            max_pixels=MAX_SIDE**2,
            max_side=MAX_SIDE,
            min_steps=2,
            max_sources=1,
        )
