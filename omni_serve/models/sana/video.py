"""SANA-Video's denoiser, which gives the frames of diffusers' two pipelines for it: from text, and from a picture."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import numpy as np
import torch
from diffusers.pipelines.sana_video.pipeline_sana_video import ASPECT_RATIO_480_BIN
from msgspec.structs import replace
from PIL import Image

from omni_serve.checkpoints import read_json
from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion.network import PayloadQueue
from omni_serve.errors import StartupError
from omni_serve.models.image.loading import pipeline_footprint, send_heartbeats
from omni_serve.models.image.network import TransformerNetwork
from omni_serve.models.image.videos import video_output
from omni_serve.models.sana.adapter import SanaVideoAdapter
from omni_serve.models.sana.network import SanaDenoiser, SanaJob, resize_and_crop
from omni_serve.pipeline.config import DEFAULT_OPTIONS, DiffusionOptions
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput
from omni_serve.tasks.video.adapter import VideoInput

_CAPABILITIES = SanaVideoAdapter.capabilities
_MAX_PIXELS = int(max(height * width for height, width in ASPECT_RATIO_480_BIN.values()))
_PATCH_PIXELS = 16 * 16
_FRAMES_PER_LATENT = 4
ELEMENTS_PER_TOKEN_AND_CHANNEL = 48
"""The transformer's activations, for each token of a batch and each channel of its width."""
ELEMENTS_PER_PIXEL_AND_CHANNEL = 128
"""The VAE's, for each pixel of one frame and each channel of its last block."""
ELEMENTS_PER_FRAME_PIXEL = 16
"""The finished frames, which the VAE copies as it joins them."""


class _Copy(torch.nn.Module):
    """Goes before the first block, which would get a transposed view, and be compiled apart from the others."""

    def forward(self, tokens: torch.Tensor, *_: object) -> torch.Tensor:
        return tokens.clone(memory_format=torch.contiguous_format)


class SanaVideoDenoiser(SanaDenoiser):
    """With a first frame, the first latent frame is that picture's. It has the time 0, and is never stepped.

    It has no CUDA graphs, since even the shortest video keeps the GPU busy.
    """

    input_schema = VideoInput
    max_batch_tokens = 64 * 1024
    """One guided video of the default size and length."""
    bins: ClassVar = {30: ASPECT_RATIO_480_BIN}

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        if not isinstance(pipeline.vae, diffusers.AutoencoderKLWan):
            raise StartupError(f"SANA-Video is served with Wan's VAE, and not with {type(pipeline.vae).__name__}.")
        statistics = torch.tensor([pipeline.vae.config.latents_mean, pipeline.vae.config.latents_std])
        self._mean, self._std = statistics[:, :, None, None, None].to(self.device)
        self._blocks = list(pipeline.transformer.transformer_blocks)
        pipeline.transformer.transformer_blocks.insert(0, _Copy())

    def create_job(self, request: ImageInput, scheduler: Any, generator: torch.Generator) -> SanaJob:
        job = super().create_job(request, scheduler, generator)
        job.batch_key = job.batch_key, bool(request.source_shapes)
        return job

    def stack_inputs(self, jobs: Sequence[SanaJob]) -> list[torch.Tensor]:
        latents, timesteps, prompts, masks = super().stack_inputs(jobs)
        if jobs[0].request.source_shapes:
            patches = [size // patch for size, patch in zip(latents.shape[2:], self.config.patch_size, strict=True)]
            timesteps = timesteps.float().view(-1, 1, 1, 1, 1).repeat(1, 1, *patches)
            timesteps[:, :, 0] = 0
        return [latents, timesteps, prompts, masks]

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.run_transformer(*inputs).float()

    def compiled_modules(self) -> Iterable[torch.nn.Module]:
        return self._blocks

    def compile_examples(self) -> list[list[ImageInput]]:
        """From text and from a picture, guided and not. PyTorch tunes for their size, so that is the default one."""
        from_text = VideoInput(prompt="A", seed=0, num_frames=_CAPABILITIES.default_frames, fps=_CAPABILITIES.fps)
        from_picture = from_text.with_sources([np.zeros((64, 96, 3), np.uint8)])
        return [[replace(video, guidance_scale=scale)] for video in (from_text, from_picture) for scale in (1, 2)]

    def advance(self, job: SanaJob, prediction: torch.Tensor) -> None:
        given = len(job.request.source_shapes)
        velocity = self.guide(job, prediction)[:, :, given:]
        stepped = job.scheduler.step(velocity, job.timestep, job.latents[:, :, given:], generator=job.generator)
        job.latents = torch.cat([job.latents[:, :, :given], stepped.prev_sample], 2)

    def decode(self, stream: PayloadQueue, job: SanaJob) -> Output:
        assert isinstance(job.request, VideoInput)
        return video_output(self.decode_frames(job), job.request.fps)

    def decode_frames(self, job: SanaJob) -> Iterator[torch.Tensor]:
        frames = self.pipeline.vae.decode(job.latents * self._std + self._mean).sample
        return (resize_and_crop(frame, job.width, job.height)[0] for frame in frames.unbind(2))

    def draw_latents(self, request: ImageInput, size: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
        assert isinstance(request, VideoInput)
        latents = self.pipeline.prepare_latents(
            1, self.config.in_channels, *size, request.num_frames, torch.float32, self.device, generator
        )
        for pixels in request.sources:
            frame = self.pipeline.video_processor.preprocess(Image.fromarray(pixels), *size).to(self.device)
            latents[:, :, :1] = (
                self.pipeline.vae.encode(frame[:, :, None]).latent_dist.mode() - self._mean
            ) / self._std
        return latents


class SanaVideo(TransformerNetwork):
    in_float32 = ("vae",)  # As its maker runs it.

    def create_denoiser(self, pipeline: Any, setting: StageContext) -> SanaVideoDenoiser:
        denoiser = SanaVideoDenoiser(pipeline)
        send_heartbeats([pipeline.vae.decoder], setting)  # It runs once for each latent frame.
        return denoiser

    @staticmethod
    def footprint(folder: Path, dtype: str, options: DiffusionOptions = DEFAULT_OPTIONS) -> Footprint:
        transformer = read_json(folder / "transformer/config.json", dict[str, Any])
        vae_channels = read_json(folder / "vae/config.json", dict[str, Any]).get("base_dim", 0)
        hidden_size = transformer["num_attention_heads"] * transformer["attention_head_dim"]
        max_frames = _CAPABILITIES.frame_counts[-1]
        tokens = 2 * (max_frames // _FRAMES_PER_LATENT + 1) * _MAX_PIXELS // _PATCH_PIXELS
        # The transformer and the VAE never run at once.
        working = max(
            tokens * hidden_size * ELEMENTS_PER_TOKEN_AND_CHANNEL,
            _MAX_PIXELS * (vae_channels * ELEMENTS_PER_PIXEL_AND_CHANNEL + max_frames * ELEMENTS_PER_FRAME_PIXEL),
        )
        return pipeline_footprint(
            folder, dtype, options, working_elements=working, most_streams=4, in_float32=SanaVideo.in_float32
        )
