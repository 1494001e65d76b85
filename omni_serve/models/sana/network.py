"""The denoisers of SANA and SANA Sprint, which give the pictures of diffusers' pipelines for them."""

import inspect
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.image_processor import PixArtImageProcessor
from diffusers.pipelines.sana import pipeline_sana

from omni_serve.checkpoints import read_json
from omni_serve.engines.diffusion.shape_graphs import Pass, ShapeGraphs
from omni_serve.errors import StartupError
from omni_serve.models.image.denoiser import ImageDenoiser, ImageJob, count_tokens, split_rows
from omni_serve.models.image.fp8 import Fp8Linear
from omni_serve.models.image.loading import pipeline_footprint
from omni_serve.models.image.network import TransformerNetwork
from omni_serve.models.sana import SPRINT
from omni_serve.models.sana.fused import fuse
from omni_serve.models.sana.prompts import POSITIONS, PromptEncoder
from omni_serve.pipeline.config import DEFAULT_OPTIONS, DiffusionOptions
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput

_BINS = {
    16: pipeline_sana.ASPECT_RATIO_512_BIN,
    32: pipeline_sana.ASPECT_RATIO_1024_BIN,
    64: pipeline_sana.ASPECT_RATIO_2048_BIN,
    128: pipeline_sana.ASPECT_RATIO_4096_BIN,
}
_MAX_BATCH_TOKENS = 4 * 1024
"""Two guided pictures of 1024x1024, which fill an H100. In a larger batch, the first would only wait for the rest."""
_GRAPH_RATIOS = ((1, 1), (4, 3), (3, 2), (16, 9))
"""The shapes of picture that have graphs, both lying and standing. OpenAI's sizes snap to the same bins."""
_MAX_PROMPT_TOKENS = POSITIONS - 2
"""The BOS token and the end of the fixed instruction take two."""
ELEMENTS_PER_TOKEN_AND_CHANNEL = 32
"""The transformer's activations, for each token of a batch and each channel of its width."""
ELEMENTS_PER_PIXEL_AND_CHANNEL = 10
"""The VAE's, for each pixel and each channel of its last block."""


@dataclass(kw_only=True, eq=False)
class SanaJob(ImageJob):
    masks: list[torch.Tensor]
    """For each of `prompts`, which positions are not padding."""
    width: int
    height: int


class SanaDenoiser(ImageDenoiser[SanaJob]):
    """What pictures and videos share: the prompts, the sizes, the guidance and the transformer's arguments."""

    bins: ClassVar[dict[int, dict[str, list[float]]]]
    """The sizes that a checkpoint was trained on, by its transformer's `sample_size`."""

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self.config = pipeline.transformer.config
        self._defaults = {name: one.default for name, one in inspect.signature(pipeline.__call__).parameters.items()}
        patch = self.config.patch_size
        self._patch_elements = patch**2 if isinstance(patch, int) else prod(patch)
        if self.config.sample_size not in self.bins:
            raise StartupError(f"SANA's sample_size is one of {list(self.bins)}, and not {self.config.sample_size}.")
        self.graphs: ShapeGraphs[torch.Size] = ShapeGraphs(self._pass_for)
        self._prompts = PromptEncoder(pipeline, self._defaults["complex_human_instruction"])

    def create_job(self, request: ImageInput, scheduler: Any, generator: torch.Generator) -> SanaJob:
        text_tokens = count_tokens(
            self.pipeline.tokenizer, request.prompt.lower().strip(), "prompt", _MAX_PROMPT_TOKENS
        )
        width = request.width or self._defaults["width"]
        height = request.height or self._defaults["height"]
        num_steps = request.num_inference_steps or self._defaults["num_inference_steps"]
        scale = self._defaults["guidance_scale"] if request.guidance_scale is None else request.guidance_scale
        prompts, masks = self._encode_prompts(request, scale)
        self._set_timesteps(scheduler, num_steps)
        binned = PixArtImageProcessor.classify_height_width_bin(height, width, self.bins[self.config.sample_size])
        latents = self.draw_latents(request, binned, generator)
        num_patches = latents[0, 0].numel() // self._patch_elements
        return SanaJob(
            num_steps=num_steps,
            num_tokens=num_patches * len(prompts),
            batch_key=latents.shape,
            request=request,
            scheduler=scheduler,
            generator=generator,
            latents=latents,
            prompts=prompts,
            masks=masks,
            guidance_scale=scale,
            text_tokens=text_tokens,
            output_tokens=num_patches,
            width=width,
            height=height,
        )

    def run_batch(self, jobs: Sequence[SanaJob]) -> Sequence[torch.Tensor]:
        return split_rows(self.graphs(jobs[0].latents.shape, *self.stack_inputs(jobs)), jobs)

    def stack_inputs(self, jobs: Sequence[SanaJob]) -> list[torch.Tensor]:
        """The arguments of `forward`."""
        return [
            torch.cat([job.latents for job in jobs for _ in job.prompts]),
            torch.stack([job.timestep for job in jobs for _ in job.prompts]),
            torch.stack([prompt for job in jobs for prompt in job.prompts]),
            torch.stack([mask for job in jobs for mask in job.masks]),
        ]

    @abstractmethod
    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        """The prediction for each row, in float32."""

    @abstractmethod
    def draw_latents(self, request: ImageInput, size: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
        """Where the solver starts, for a height and a width out of `bins`."""

    def decode_latents(self, job: SanaJob, latents: torch.Tensor) -> torch.Tensor:
        vae = self.pipeline.vae
        image = vae.decode(latents.to(vae.dtype) / vae.config.scaling_factor).sample
        return resize_and_crop(image, job.width, job.height)[0]

    def guide(self, job: SanaJob, prediction: torch.Tensor) -> torch.Tensor:
        velocities = prediction[:, : self.config.in_channels]  # Any further channels are a learned variance.
        if len(velocities) == 1:
            return velocities
        guided, unguided = velocities.split(1)
        return unguided + job.guidance_scale * (guided - unguided)

    def _encode_prompts(self, request: ImageInput, scale: float) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        negative_prompt = request.negative_prompt or ""
        count_tokens(self.pipeline.tokenizer, negative_prompt.lower().strip(), "negative_prompt", _MAX_PROMPT_TOKENS)
        prompt, mask = self._prompts.encode(request.prompt)
        if scale <= 1:
            return [prompt], [mask]
        negative, negative_mask = self._prompts.encode_negative(negative_prompt)
        return [prompt, negative], [mask, negative_mask]

    def _set_timesteps(self, scheduler: Any, num_steps: int) -> None:
        scheduler.set_timesteps(num_steps, device=self.device)
        # Otherwise it looks its place up by the time, and starts a step late if the first two times round alike.
        scheduler.set_begin_index(0)

    def _pass_for(self, shape: torch.Size) -> Pass:
        return self.forward

    def run_transformer(
        self, latents: torch.Tensor, timesteps: torch.Tensor, prompts: torch.Tensor, masks: torch.Tensor, **more: Any
    ) -> torch.Tensor:
        return self.pipeline.transformer(
            latents.to(self.dtype), prompts, timesteps, encoder_attention_mask=masks, **more
        ).sample


class SanaImageDenoiser(SanaDenoiser):
    """Pictures, on fused kernels and in CUDA graphs."""

    max_batch_tokens = _MAX_BATCH_TOKENS
    bins = _BINS

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        latents, timesteps, prompts, masks = inputs
        return self.run_transformer(latents, timesteps * self.config.timestep_scale, prompts, masks).float()

    def compiled_modules(self) -> Iterable[torch.nn.Module]:
        """The blocks have fused kernels, so only rounding to FP8 is left to compile."""
        return [module for module in self.pipeline.transformer.modules() if isinstance(module, Fp8Linear)]

    def run_examples(self) -> None:
        """Also has the VAE's kernels compiled, and cuDNN plan for the default size."""
        super().run_examples()
        job = self.prepare_input(ImageInput(prompt="A", seed=0))
        self.decode_latents(job, job.latents)

    def compile_examples(self) -> list[list[ImageInput]]:
        """PyTorch compiles a batch of one row apart from all larger ones."""
        unguided = ImageInput(prompt="A", seed=0, width=1152, height=896, guidance_scale=1)
        return [[unguided], [unguided] * 3]

    def capture_graphs(self) -> None:
        self._prompts.capture_graph()
        sizes = dict.fromkeys(size for ratio in _GRAPH_RATIOS for size in (ratio, ratio[::-1]))
        requests = [ImageInput(prompt="A", seed=0, width=width, height=height) for width, height in sizes]
        for job in sorted(map(self.prepare_input, requests), key=lambda job: -job.output_tokens):
            row = [argument[0] for argument in self.stack_inputs([job])]
            self.graphs.capture(job.latents.shape, row, max_rows=min(4, _MAX_BATCH_TOKENS // job.output_tokens))

    def advance(self, job: SanaJob, prediction: torch.Tensor) -> None:
        velocity = self.guide(job, prediction)
        if job.request.num_previews:
            job.denoised = job.latents - job.scheduler.sigmas[job.step] * velocity
        job.latents = job.scheduler.step(velocity, job.timestep, job.latents, generator=job.generator).prev_sample

    def draw_latents(self, request: ImageInput, size: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
        return self.pipeline.prepare_latents(1, self.config.in_channels, *size, torch.float32, self.device, generator)


class SprintDenoiser(SanaImageDenoiser):
    """A consistency model on TrigFlow, whose time is an angle. Its guidance is an input, and takes no second row.

    The transformer was trained by flow matching, so its input and its output are converted between the two.
    A job's latents are kept in the transformer's scale: the scheduler's, over `sigma_data`.
    """

    def stack_inputs(self, jobs: Sequence[SanaJob]) -> list[torch.Tensor]:
        scales = torch.tensor([job.guidance_scale for job in jobs]).to(self.device, self.dtype)
        return [*super().stack_inputs(jobs), scales]

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        latents, angles, prompts, masks, scales = inputs
        flow_times = angles.sin() / (angles.cos() + angles.sin())
        t = flow_times[:, None, None, None]
        norm = (t**2 + (1 - t) ** 2).sqrt()
        x = latents * norm
        guidance = scales * self.config.guidance_embeds_scale
        velocity = self.run_transformer(x, flow_times, prompts, masks, guidance=guidance)
        return ((1 - 2 * t) * x + (1 - 2 * t + 2 * t**2) * velocity) / norm

    def advance(self, job: SanaJob, prediction: torch.Tensor) -> None:
        sigma = job.scheduler.config.sigma_data
        result = job.scheduler.step(sigma * prediction, job.timestep, sigma * job.latents, generator=job.generator)
        job.denoised = result.pred_original_sample / sigma
        job.latents = result.prev_sample / sigma if job.step + 1 < job.num_steps else job.denoised

    def _encode_prompts(self, request: ImageInput, scale: float) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        prompt, mask = self._prompts.encode(request.prompt)
        return [prompt], [mask]

    def _set_timesteps(self, scheduler: Any, num_steps: int) -> None:
        """The pipeline's time for the second of two steps was tuned. Other numbers of steps are spaced evenly."""
        scheduler.set_timesteps(
            num_steps,
            device=self.device,
            max_timesteps=self._defaults["max_timesteps"],
            intermediate_timesteps=self._defaults["intermediate_timesteps"] if num_steps == 2 else None,
        )
        scheduler.set_begin_index(0)


def resize_and_crop(image: torch.Tensor, width: int, height: int) -> torch.Tensor:
    """Scales the picture to cover the size, and keeps its middle.

    diffusers' own function can round a side to a pixel short of the size, and then crops that side to one pixel.
    """
    drawn_height, drawn_width = image.shape[2:]
    if (drawn_height, drawn_width) == (height, width):
        return image
    ratio = max(height / drawn_height, width / drawn_width)
    covering = (max(height, int(drawn_height * ratio)), max(width, int(drawn_width * ratio)))
    top = (covering[0] - height) // 2
    left = (covering[1] - width) // 2
    return F.interpolate(image, covering, mode="bilinear")[:, :, top : top + height, left : left + width]


class Sana(TransformerNetwork):
    def create_denoiser(self, pipeline: Any, setting: StageContext) -> SanaDenoiser:
        fuse(pipeline)
        return (SprintDenoiser if type(pipeline).__name__ == SPRINT else SanaImageDenoiser)(pipeline)

    @staticmethod
    def footprint(folder: Path, dtype: str, options: DiffusionOptions = DEFAULT_OPTIONS) -> Footprint:
        transformer = read_json(folder / "transformer/config.json", dict[str, Any])
        channels = read_json(folder / "vae/config.json", dict[str, Any])["decoder_block_out_channels"]
        hidden_size = transformer["num_attention_heads"] * transformer["attention_head_dim"]
        pixels = max(int(height * width) for height, width in _BINS.get(transformer["sample_size"], _BINS[32]).values())
        tokens = max(_MAX_BATCH_TOKENS, 2 * pixels // 4 ** (len(channels) - 1))
        working = (
            tokens * hidden_size * ELEMENTS_PER_TOKEN_AND_CHANNEL
            + pixels * channels[0] * ELEMENTS_PER_PIXEL_AND_CHANNEL
        )
        graphs = _MAX_BATCH_TOKENS * hidden_size * ELEMENTS_PER_TOKEN_AND_CHANNEL
        return pipeline_footprint(
            folder, dtype, options, working_elements=working, graph_elements=graphs, most_streams=16
        )
