"""GLM-Image's denoiser, which gives the picture of diffusers' pipeline for the prior's codes.

Each patch gets the embedding of its code. The only text is the prompt's quotes. In an edit, attention also covers the
sources' keys and values, which are computed once. Guidance is against a pass with no codes, quotes or sources.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from diffusers.pipelines.glm_image.pipeline_glm_image import calculate_shift
from numpy.typing import NDArray
from PIL import Image

from omni_serve.checkpoints import read_json
from omni_serve.engines.diffusion.network import PayloadQueue
from omni_serve.errors import InvalidRequestError
from omni_serve.models.glm_image.config import CODE_SIDE, MAX_PIXELS, MAX_SOURCE_CODES, MOST_STREAMS, PRIOR_FOLDER
from omni_serve.models.glm_image.fields import Codes, EncodedImage
from omni_serve.models.glm_image.transformer import Cache, PackedTransformer, Row
from omni_serve.models.image.denoiser import ImageDenoiser, ImageJob, split_rows
from omni_serve.models.image.loading import pipeline_footprint
from omni_serve.models.image.network import TransformerNetwork
from omni_serve.pipeline.config import DEFAULT_OPTIONS, DiffusionOptions
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput

_DEFAULT_STEPS = 50
_DEFAULT_SCALE = 1.5
_PATCHES_PER_CODE = 4
_MAX_BATCH_TOKENS = 9 * 1024
"""One guided picture of 1024x1024, which fills an H100 by itself, or four of 512x512, with their quotes."""
ELEMENTS_PER_TOKEN_AND_CHANNEL = 24
"""The transformer's activations, for each token of a batch and each channel of its width."""
ELEMENTS_PER_PIXEL_AND_CHANNEL = 5
"""The VAE's, for each pixel and each channel of its second block, which is the widest at full resolution.

Its tensors take three. The rest is for the copies that cuDNN may make to transpose its largest convolution.
"""


class CodeStream(PayloadQueue):
    """A request and then its codes, in pieces. They become one job at their end."""

    def __init__(self) -> None:
        super().__init__()
        self._received: list[Payload] = []

    def feed(self, payload: Payload) -> None:
        self._received.append(payload)

    def close(self) -> None:
        request = EncodedImage.unpack(self._received[0])
        codes = np.concatenate([Codes.unpack(piece).codes for piece in self._received[1:]])
        if len(codes) < request.num_codes:
            message = (
                f"This picture and its prompt need {len(request.prompt_ids) + request.num_codes} positions, more than"
                " the max_model_len of the stage `prior`. Lower `size`, or shorten the prompt."
            )
            raise InvalidRequestError("size", message, "context_length_exceeded")
        self.payloads.append(msgspec.structs.replace(request, codes=codes).pack())


@dataclass(kw_only=True, eq=False)
class GlmImageJob(ImageJob):
    codes: torch.Tensor
    """[1, patches]"""
    size: torch.Tensor
    """[1, 2]: the height and the width, in pixels."""
    rotary: tuple[torch.Tensor, ...]
    sources: list[Cache]


class GlmImageDenoiser(ImageDenoiser[GlmImageJob]):
    input_schema = EncodedImage
    max_batch_tokens = _MAX_BATCH_TOKENS

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self._transformer = PackedTransformer(pipeline.transformer)
        statistics = [pipeline.vae.config.latents_mean, pipeline.vae.config.latents_std]
        self._mean, self._std = torch.tensor(statistics).to(self.device, self.dtype)[:, :, None, None]
        with torch.no_grad():
            self._no_text = self._encode_quotes("")

    def open_stream(self, slot: int) -> CodeStream:
        return CodeStream()

    def create_job(self, request: ImageInput, scheduler: Any, generator: torch.Generator) -> GlmImageJob:
        assert isinstance(request, EncodedImage)
        assert request.codes is not None
        rows, columns = request.grids[-1]
        size = (rows * CODE_SIDE, columns * CODE_SIDE)
        codes = self._for_each_patch(request.codes[-rows * columns :], rows)
        num_patches = codes.shape[1]
        scale = _DEFAULT_SCALE if request.guidance_scale is None else request.guidance_scale
        prompts = [self._encode_quotes(request.prompt), *([self._no_text] if scale > 1 else [])]
        transformer = self.pipeline.transformer
        latents = self.pipeline.prepare_latents(
            1, transformer.config.in_channels, *size, self.dtype, self.device, generator
        )
        num_steps = request.num_inference_steps or _DEFAULT_STEPS
        self._set_timesteps(scheduler, num_steps, num_patches)
        return GlmImageJob(
            num_steps=num_steps,
            num_tokens=sum(num_patches + len(prompt) for prompt in prompts),
            batch_key=size,
            request=request,
            scheduler=scheduler,
            generator=generator,
            latents=latents,
            prompts=prompts,
            guidance_scale=scale,
            codes=codes,
            size=latents.new_tensor([size]),
            rotary=self._transformer.rotary(latents),
            sources=list(self._read_sources(request)),
            text_tokens=request.text_tokens,
            source_tokens=_PATCHES_PER_CODE * sum(height * width for height, width in request.source_grids),
            output_tokens=num_patches,
        )

    def run_batch(self, jobs: Sequence[GlmImageJob]) -> Sequence[torch.Tensor]:
        rows = []
        for job in jobs:
            row = Row(job.latents, job.prompts[0], job.codes, job.timestep - 1, job.size, job.rotary, job.sources)
            rows += [row, *(replace(row, text=text, codes=None, sources=()) for text in job.prompts[1:])]
        return split_rows(self._transformer.velocities(rows), jobs)

    def compiled_modules(self) -> Iterable[torch.nn.Module]:
        return [half for halves in self._transformer.halves for half in halves]

    def compile_examples(self) -> list[list[ImageInput]]:
        """PyTorch tunes its kernels for the example's size, so that is the default one."""
        zeros = np.zeros(32 * 32, np.int64)
        return [[EncodedImage(prompt="A red circle.", seed=0, grids=[[32, 32]], prompt_ids=zeros, codes=zeros)]]

    def advance(self, job: GlmImageJob, prediction: torch.Tensor) -> None:
        velocity = prediction[:1]
        if len(prediction) == 2:
            velocity = prediction[1:] + job.guidance_scale * (velocity - prediction[1:])
        if job.request.num_previews:
            job.denoised = job.latents - job.scheduler.sigmas[job.step] * velocity
        job.latents = job.scheduler.step(velocity, job.timestep, job.latents).prev_sample

    def decode_latents(self, job: GlmImageJob, latents: torch.Tensor) -> torch.Tensor:
        return self.pipeline.vae.decode(latents.to(self.dtype) * self._std + self._mean).sample[0]

    def _read_sources(self, request: EncodedImage) -> Iterator[Cache]:
        """Each source goes through the transformer alone, without noise or text."""
        sources = zip(request.sources, request.source_starts, request.source_grids, strict=True)
        for pixels, start, (rows, columns) in sources:
            size = (rows * CODE_SIDE, columns * CODE_SIDE)
            image = self.pipeline.image_processor.preprocess(Image.fromarray(pixels), *size).to(self.device, self.dtype)
            latents = (self.pipeline.vae.encode(image).latent_dist.mode() - self._mean) / self._std
            codes = self._for_each_patch(request.prompt_ids[start : start + rows * columns], rows)
            rotary = self._transformer.rotary(latents)
            row = Row(latents, self._no_text[:0], codes, latents.new_zeros(()), latents.new_tensor([size]), rotary)
            yield self._transformer.read_source(row)

    def _encode_quotes(self, prompt: str) -> torch.Tensor:
        return self.pipeline.encode_prompt(prompt, do_classifier_free_guidance=False, device=self.device)[0][0]

    def _for_each_patch(self, codes: NDArray[np.int64], rows: int) -> torch.Tensor:
        return torch.from_numpy(codes.reshape(rows, -1).repeat(2, 0).repeat(2, 1).reshape(1, -1)).to(self.device)

    def _set_timesteps(self, scheduler: Any, num_steps: int, num_patches: int) -> None:
        """The network is told evenly spaced whole times, while the noise levels shift with the picture's size."""
        config = scheduler.config
        timesteps = np.linspace(config.num_train_timesteps, 1, num_steps + 1)[:-1].astype(np.int64).astype(np.float32)
        shift = calculate_shift(num_patches, config.base_image_seq_len, config.base_shift, config.max_shift)
        sigmas = timesteps / config.num_train_timesteps
        scheduler.set_timesteps(timesteps=timesteps, sigmas=sigmas, mu=shift, device=self.device)
        scheduler.set_begin_index(0)


class GlmImage(TransformerNetwork):
    without = (PRIOR_FOLDER, "processor")

    def create_denoiser(self, pipeline: Any, setting: StageContext) -> GlmImageDenoiser:
        return GlmImageDenoiser(pipeline)

    @staticmethod
    def footprint(folder: Path, dtype: str, options: DiffusionOptions = DEFAULT_OPTIONS) -> Footprint:
        transformer = read_json(folder / "transformer/config.json", dict[str, Any])
        vae_channels = read_json(folder / "vae/config.json", dict[str, Any])["block_out_channels"][1]
        hidden_size = transformer["num_attention_heads"] * transformer["attention_head_dim"]
        tokens = 2 * _PATCHES_PER_CODE * MAX_PIXELS // CODE_SIDE**2
        working = max(
            tokens * hidden_size * ELEMENTS_PER_TOKEN_AND_CHANNEL,
            MAX_PIXELS * vae_channels * ELEMENTS_PER_PIXEL_AND_CHANNEL,
        )
        footprint = pipeline_footprint(
            folder, dtype, options, working_elements=working, most_streams=MOST_STREAMS, without=GlmImage.without
        )
        source_cache = 2 * transformer["num_layers"] * hidden_size * _PATCHES_PER_CODE * MAX_SOURCE_CODES
        return replace(footprint, per_stream=footprint.per_stream + source_cache * getattr(torch, dtype).itemsize)
