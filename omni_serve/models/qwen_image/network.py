"""Qwen-Image's denoiser, which gives the pictures of diffusers' three pipelines for it.

The transformer reads patches of 2x2 latents. In an edit, the clean patches of the sources follow the noisy ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod, sqrt
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift
from msgspec import structs
from PIL import Image

from omni_serve.checkpoints import read_json
from omni_serve.engines.diffusion.shape_graphs import Pass, ShapeGraphs
from omni_serve.errors import InvalidRequestError, StartupError
from omni_serve.models.image.attention import fastest_attention
from omni_serve.models.image.denoiser import ImageDenoiser, ImageJob, count_tokens, split_rows
from omni_serve.models.image.gelu import fuse_gelu
from omni_serve.models.image.loading import pipeline_footprint
from omni_serve.models.image.network import TransformerNetwork
from omni_serve.models.qwen_image import EDIT_PLUS, MAX_PIXELS, MAX_SOURCES
from omni_serve.models.qwen_image.attention import JointAttention, Rotation, padding_arguments, real_rotation
from omni_serve.models.qwen_image.modulation import STEPS_AT_ONCE, VECTORS_PER_BLOCK, Modulations
from omni_serve.pipeline.config import DEFAULT_OPTIONS, DiffusionOptions
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput

_DEFAULT_STEPS = 50
_DEFAULT_SCALE = 4.0
_DEFAULT_SIDE = 1024
"""Also that of the square as large as which the VAE sees an edit's sources."""
_PLUS_ENCODER_SIDE = 384
"""The same for the text encoder of the Plus pipeline. The first edit pipeline shows it what the VAE sees."""
_MAX_PROMPT_TOKENS = 507
"""The transformer is given 512 positions, of which the end of the chat template takes five."""
_MAX_BATCH_TOKENS = 8 * 1024
"""One guided picture of 1024x1024, which fills an H100 by itself, or four of 512x512."""
_GRAPH_SIDE = 512
"""The one size that has CUDA graphs, which is Open WebUI's default. A larger pass keeps the GPU busy without one."""
_GRAPH_ROWS = 2
_GRAPH_TEXT_LENGTHS = (32, 64, 128, 192, 256)
"""For a graph, prompts are padded to the next of these."""
_CACHED_GRIDS = 128
"""diffusers keeps the rotary angles of this many grids on the device, as complex64."""
ELEMENTS_PER_TOKEN_AND_CHANNEL = 24
"""The transformer's activations, for each token of a batch and each channel of its width."""
ELEMENTS_PER_PIXEL_AND_CHANNEL = 24
"""The VAE's, for each pixel and each channel of its last block."""

Grid = tuple[int, int, int]
"""One frame, and a picture's height and width in patches."""
Layout = tuple[tuple[Grid, ...], int]
"""What a row holds: its grids, and so many positions of text."""


@dataclass(frozen=True, slots=True)
class Inpainting:
    """After each step, what the mask keeps is put back, with as much noise as the rest has."""

    original: torch.Tensor
    noise: torch.Tensor
    changes: torch.Tensor

    def restore(self, latents: torch.Tensor, sigma: torch.Tensor | float) -> torch.Tensor:
        return torch.where(self.changes, latents, sigma * self.noise + (1 - sigma) * self.original)


@dataclass(kw_only=True, eq=False)
class QwenImageJob(ImageJob):
    source_latents: torch.Tensor
    """[1, patches, channels]. Empty unless it is an edit."""
    grids: tuple[Grid, ...]
    """The picture's, and then each source's."""
    inpainting: Inpainting | None
    modulations: dict[int, torch.Tensor] = field(default_factory=dict)
    """Those of its next few steps, by the step."""


class QwenImageDenoiser(ImageDenoiser[QwenImageJob]):
    max_batch_tokens = _MAX_BATCH_TOKENS
    input_layers = ("img_in", "txt_in")

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self._is_plus = type(pipeline).__name__ == EDIT_PLUS
        self._patch_pixels = 2 * pipeline.vae_scale_factor
        if pipeline.transformer.config.guidance_embeds:
            raise StartupError("The transformer's guidance_embeds is true. Serve it by the stage config `diffusers`.")
        self._is_edit = MAX_SOURCES[type(pipeline).__name__] > 0
        pipeline.transformer.set_attn_processor(JointAttention())
        for block in pipeline.transformer.transformer_blocks:
            fuse_gelu(block.img_mlp)
        self._modulations = Modulations(pipeline.transformer)
        self._source_modulations = None
        if pipeline.transformer.zero_cond_t:  # The sources are modulated as at the time 0.
            with torch.no_grad():
                self._source_modulations = self._modulations(torch.zeros(1, device=self.device))
        self.graphs: ShapeGraphs[Layout] = ShapeGraphs(self._pass_for)

    def create_job(self, request: ImageInput, scheduler: Any, generator: torch.Generator) -> QwenImageJob:
        # Guidance needs a negative prompt. Where only its scale is given, that is a space, as in the maker's examples.
        negative_prompt = request.negative_prompt
        if negative_prompt is None and request.true_cfg_scale is not None:
            negative_prompt = " "
        scale = _DEFAULT_SCALE if request.true_cfg_scale is None else request.true_cfg_scale
        text_tokens = count_tokens(self.pipeline.tokenizer, request.prompt, "prompt", _MAX_PROMPT_TOKENS)
        count_tokens(self.pipeline.tokenizer, negative_prompt or "", "negative_prompt", _MAX_PROMPT_TOKENS)
        texts = [request.prompt, negative_prompt] if negative_prompt is not None and scale > 1 else [request.prompt]

        sources = [Image.fromarray(pixels) for pixels in request.sources]
        source_sizes = [_fit(source, _DEFAULT_SIDE) for source in sources]
        shaping = -1 if request.mask is None else 0
        default_height, default_width = source_sizes[shaping] if sources else (_DEFAULT_SIDE, _DEFAULT_SIDE)
        size = (request.height or default_height, request.width or default_width)
        prompts = self._encode_prompts(texts, sources)
        # As in diffusers' inpainting pipeline, a masked picture's latents are sampled, and before the noise is.
        original = None if request.mask is None else self._sample_latents(sources[0], size, generator)
        latents, source_latents = self._prepare_latents(size, sources, generator)
        inpainting = None
        if request.mask is not None and original is not None:
            inpainting = Inpainting(original, latents, self._changed_latents(Image.fromarray(request.mask), size))
            if size == source_sizes[0]:
                source_latents[:, : original.shape[1]] = original
        grids = tuple(
            (1, height // self._patch_pixels, width // self._patch_pixels) for height, width in [size, *source_sizes]
        )
        num_steps = request.num_inference_steps or _DEFAULT_STEPS
        self._set_timesteps(scheduler, num_steps, num_patches=latents.shape[1])
        return QwenImageJob(
            num_steps=num_steps,
            num_tokens=(latents.shape[1] + source_latents.shape[1]) * len(prompts),
            batch_key=grids,  # The transformer would give every row the first one's positions.
            request=request,
            scheduler=scheduler,
            generator=generator,
            latents=latents,
            source_latents=source_latents,
            grids=grids,
            inpainting=inpainting,
            prompts=prompts,
            guidance_scale=scale,
            text_tokens=text_tokens,
            source_tokens=source_latents.shape[1],
            output_tokens=latents.shape[1],
        )

    def run_batch(self, jobs: Sequence[QwenImageJob]) -> Sequence[torch.Tensor]:
        grids = jobs[0].grids
        lengths = [len(prompt) for job in jobs for prompt in job.prompts]
        padded = next((length for length in _GRAPH_TEXT_LENGTHS if length >= max(lengths)), 0)
        has_graph = self.graphs.has((grids, padded), len(lengths))
        text_length = padded if has_graph else max(lengths)
        inputs = self._stack_inputs(jobs, text_length)
        with fastest_attention(self.device, inputs[0].shape[1]):
            return split_rows(self.graphs((grids, text_length), *inputs).to(self.dtype), jobs)

    def compile_examples(self) -> list[list[ImageInput]]:
        """PyTorch compiles a batch of one row apart from all larger ones, and tunes its kernels for their sizes."""
        unguided = ImageInput(prompt="A red circle.", seed=0, width=1024, height=768)
        if self._is_edit:
            unguided = unguided.with_sources([np.zeros((64, 96, 3), np.uint8)])
        return [[unguided], [structs.replace(unguided, true_cfg_scale=4)]]

    def capture_graphs(self) -> None:
        if self._is_edit:  # Its sources alone make a pass long.
            return
        job = self.prepare_input(ImageInput(prompt="A", seed=0, width=_GRAPH_SIDE, height=_GRAPH_SIDE))
        for text_length in reversed(_GRAPH_TEXT_LENGTHS):
            row = [argument[0] for argument in self._stack_inputs([job], text_length)]
            self.graphs.capture((job.grids, text_length), row, _GRAPH_ROWS)

    def advance(self, job: QwenImageJob, prediction: torch.Tensor) -> None:
        velocity = prediction[:1]
        if len(prediction) == 2:
            guided = prediction[1:] + job.guidance_scale * (velocity - prediction[1:])
            # Each patch keeps the length that it has without guidance.
            velocity = guided * (velocity.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))
        if job.request.num_previews:
            job.denoised = job.latents - job.scheduler.sigmas[job.step] * velocity
        job.latents = job.scheduler.step(velocity, job.timestep, job.latents, generator=job.generator).prev_sample
        if job.inpainting:
            job.latents = job.inpainting.restore(job.latents, job.scheduler.sigmas[job.step + 1])
            if job.denoised is not None:
                job.denoised = job.inpainting.restore(job.denoised, 0)

    def decode_latents(self, job: QwenImageJob, latents: torch.Tensor) -> torch.Tensor:
        vae = self.pipeline.vae
        _, height, width = job.grids[0]
        patches = latents.to(vae.dtype).view(height, width, -1, 2, 2)
        frame = patches.permute(2, 0, 3, 1, 4).reshape(1, -1, 1, 2 * height, 2 * width)
        mean, std = frame.new_tensor([vae.config.latents_mean, vae.config.latents_std])[:, :, None, None, None]
        return vae.decode(frame / (1 / std) + mean).sample[0, :, 0]  # Dividing rounds in bfloat16 as diffusers does.

    def _stack_inputs(self, jobs: Sequence[QwenImageJob], text_length: int) -> list[torch.Tensor]:
        prompts = [prompt for job in jobs for prompt in job.prompts]
        positions = torch.arange(text_length, device=self.device)
        return [
            torch.cat([torch.cat([job.latents, job.source_latents], 1) for job in jobs for _ in job.prompts]),
            torch.stack([job.timestep for job in jobs for _ in job.prompts]),
            torch.stack([self._modulations_of(job) for job in jobs for _ in job.prompts]),
            torch.stack([F.pad(prompt, (0, 0, 0, text_length - len(prompt))) for prompt in prompts]),
            torch.stack([positions < len(prompt) for prompt in prompts]),
        ]

    def _modulations_of(self, job: QwenImageJob) -> torch.Tensor:
        if job.step not in job.modulations:
            timesteps = job.scheduler.timesteps[job.step : job.step + STEPS_AT_ONCE]
            job.modulations = dict(enumerate(self._modulations(timesteps), job.step))
        return job.modulations[job.step]

    def _pass_for(self, layout: Layout) -> Pass:
        grids, text_length = layout
        rotary = self.pipeline.transformer.pos_embed([list(grids)], max_txt_seq_len=text_length, device=self.device)
        return partial(self._forward, prod(grids[0]), tuple(map(real_rotation, rotary)))

    def _forward(
        self,
        num_patches: int,
        rotary: tuple[Rotation, ...],
        latents: torch.Tensor,
        timesteps: torch.Tensor,
        modulations: torch.Tensor,
        prompts: torch.Tensor,
        mask: torch.Tensor,
    ) -> torch.Tensor:
        """The velocities of the first `num_patches`, which are the picture's.

        The transformer's own `forward` cannot be captured, because it uploads values from the host.
        """
        model = self.pipeline.transformer
        rows, length, _ = latents.shape
        is_source = None
        if self._source_modulations is not None:
            modulations = torch.cat([modulations, self._source_modulations.expand_as(modulations)])
            is_source = (torch.arange(length, device=self.device) >= num_patches).repeat(rows, 1).int()
        image = model.img_in(latents)
        text = model.txt_in(model.txt_norm(prompts))
        padding = padding_arguments(mask, length, self.dtype)
        for block, view in zip(model.transformer_blocks, modulations.unbind(1), strict=True):
            own = view.clone(memory_format=torch.contiguous_format)  # The compiled blocks must all see one layout.
            text, image = block(image, text, None, own, rotary, padding, modulate_index=is_source)
        return model.proj_out(model.norm_out(image[:, :num_patches], self._modulations.embed_times(timesteps))).float()

    def _encode_prompts(self, texts: list[str], sources: list[Image.Image]) -> list[torch.Tensor]:
        shown: dict[str, Any] = {}
        if sources:
            side = _PLUS_ENCODER_SIDE if self._is_plus else _DEFAULT_SIDE
            resized = [self.pipeline.image_processor.resize(source, *_fit(source, side)) for source in sources]
            shown["image"] = resized if self._is_plus else resized[0]
        return [self.pipeline.encode_prompt(prompt=text, **shown)[0][0] for text in texts]

    def _prepare_latents(
        self, size: tuple[int, int], sources: list[Image.Image], generator: torch.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The noise, and the sources' latents."""
        arguments = (1, self.pipeline.transformer.config.in_channels // 4, *size, self.dtype, self.device, generator)
        if not sources:
            latents = self.pipeline.prepare_latents(*arguments)
            return latents, latents[:, :0]
        preprocess = self.pipeline.image_processor.preprocess
        frames = [preprocess(source, *_fit(source, _DEFAULT_SIDE)).unsqueeze(2) for source in sources]
        return self.pipeline.prepare_latents(frames if self._is_plus else frames[0], *arguments)

    def _sample_latents(self, image: Image.Image, size: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
        vae = self.pipeline.vae
        frame = self.pipeline.image_processor.preprocess(image, *size).unsqueeze(2).to(self.device, self.dtype)
        latents = vae.encode(frame).latent_dist.sample(generator)[:, :, 0]
        mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std])[:, :, None, None]
        return _to_patches((latents - mean) * (1 / std))

    def _changed_latents(self, mask: Image.Image, size: tuple[int, int]) -> torch.Tensor:
        step = self.pipeline.vae_scale_factor
        levels = np.array(self.pipeline.image_processor.resize(mask, *size))[::step, ::step]
        changes = torch.from_numpy(levels >= 128).to(self.device)
        return _to_patches(changes.expand(1, self.pipeline.vae.config.z_dim, -1, -1))

    def _set_timesteps(self, scheduler: Any, num_steps: int, num_patches: int) -> None:
        """A larger picture spends more of its steps at high noise."""
        config = scheduler.config
        if num_steps == 1 and config.shift_terminal:  # Its one time would have to be both the first and the last.
            raise InvalidRequestError("num_inference_steps", "With this model, `num_inference_steps` is 2 or more.")
        shift = calculate_shift(
            num_patches, config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift
        )
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / num_steps, num_steps), mu=shift, device=self.device)
        scheduler.set_begin_index(0)


def _to_patches(latents: torch.Tensor) -> torch.Tensor:
    """From [1, channels, height, width] to [1, patches, 4 * channels]."""
    return F.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def _fit(image: Image.Image, side: int) -> tuple[int, int]:
    """The height and the width, in multiples of 32, at which the picture is as large as a square of this side."""
    ratio = image.width / image.height
    width = sqrt(side * side * ratio)
    return round(width / ratio / 32) * 32, round(width / 32) * 32


class QwenImage(TransformerNetwork):
    def create_denoiser(self, pipeline: Any, setting: StageContext) -> QwenImageDenoiser:
        return QwenImageDenoiser(pipeline)

    @staticmethod
    def footprint(folder: Path, dtype: str, options: DiffusionOptions = DEFAULT_OPTIONS) -> Footprint:
        transformer = read_json(folder / "transformer/config.json", dict[str, Any])
        vae_channels = read_json(folder / "vae/config.json", dict[str, Any])["base_dim"]
        hidden_size = transformer["num_attention_heads"] * transformer["attention_head_dim"]
        tokens = 2 * (MAX_PIXELS + max(MAX_SOURCES.values()) * _DEFAULT_SIDE**2) // 16**2
        # The transformer and the VAE never run at once.
        working = max(
            tokens * hidden_size * ELEMENTS_PER_TOKEN_AND_CHANNEL,
            MAX_PIXELS * vae_channels * ELEMENTS_PER_PIXEL_AND_CHANNEL,
        )
        graph_tokens = _GRAPH_ROWS * ((_GRAPH_SIDE // 16) ** 2 + _GRAPH_TEXT_LENGTHS[-1])
        graphs = graph_tokens * hidden_size * ELEMENTS_PER_TOKEN_AND_CHANNEL
        footprint = pipeline_footprint(
            folder, dtype, options, working_elements=working, graph_elements=graphs, most_streams=8
        )
        modulations = STEPS_AT_ONCE * transformer["num_layers"] * VECTORS_PER_BLOCK * hidden_size
        per_stream = footprint.per_stream + modulations * getattr(torch, dtype).itemsize
        rotary = rotary_cache_bytes(transformer["attention_head_dim"])
        return replace(footprint, fixed=footprint.fixed + rotary, per_stream=per_stream)


def rotary_cache_bytes(head_size: int) -> int:
    return _CACHED_GRIDS * (MAX_PIXELS // 16**2) * (head_size // 2) * torch.complex64.itemsize
