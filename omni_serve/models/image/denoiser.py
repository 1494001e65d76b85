"""Bases for the denoisers that draw pictures: any of them, and those that are built on a diffusers pipeline."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion.network import Denoiser, Job, PayloadQueue
from omni_serve.errors import GenerationError, InvalidRequestError
from omni_serve.media.images import Pixels
from omni_serve.models.image.attention import without_cudnn_attention
from omni_serve.models.image.compilation import compiling
from omni_serve.models.image.step_cache import StepCache
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.image.adapter import ImageInput, Picture

PROGRESS_LABEL = "drawing"


@dataclass(kw_only=True, eq=False)
class PictureJob(Job):
    request: ImageInput
    latents: torch.Tensor
    text_tokens: int
    source_tokens: int = 0
    output_tokens: int
    denoised: torch.Tensor | None = None
    """The last step's estimate of the finished latents, for a preview."""
    progress_label: str | None = PROGRESS_LABEL


@dataclass(kw_only=True, eq=False)
class ImageJob(PictureJob):
    """Its latents have a batch dimension of one."""

    scheduler: Any
    """Its own, because a scheduler holds the solver's state."""
    generator: torch.Generator
    prompts: list[torch.Tensor]
    """The prompt's embeddings, [tokens, width], and then the negative prompt's if it is guided. Each takes a row."""
    guidance_scale: float
    cache: StepCache | None = None

    @property
    def timestep(self) -> torch.Tensor:
        return self.scheduler.timesteps[self.step]


P = TypeVar("P", bound=PictureJob)
J = TypeVar("J", bound=ImageJob)


class PictureDenoiser(Denoiser[PayloadQueue, P]):
    """Takes the image task's requests, and sends it previews and pictures."""

    input_schema: type[ImageInput] = ImageInput

    @abstractmethod
    def prepare_input(self, request: ImageInput) -> P: ...

    @abstractmethod
    def decode_latents(self, job: P, latents: torch.Tensor) -> torch.Tensor:
        """The picture, [3, height, width], from -1 to 1."""

    def open_stream(self, slot: int) -> PayloadQueue:
        return PayloadQueue()

    def prepare(self, stream: PayloadQueue) -> P:
        with without_cudnn_attention():  # The encoders run once for each length of prompt and each shape of source.
            return self.prepare_input(self.input_schema.unpack(stream.payloads.popleft()))

    def preview(self, job: P) -> Payload | None:
        """Previews are spread evenly over the steps."""
        parts = job.request.num_previews + 1
        if job.denoised is None or job.step not in (job.num_steps * part // parts for part in range(1, parts)):
            return None
        return Picture(pixels=to_pixels(self.decode_latents(job, job.denoised)), is_preview=True).pack()

    def decode(self, stream: PayloadQueue, job: P) -> Output:
        picture = Picture(
            pixels=to_pixels(self.decode_latents(job, job.latents)),
            text_tokens=job.text_tokens,
            source_tokens=job.source_tokens,
            output_tokens=job.output_tokens,
        )
        return Output(picture.pack())


class ImageDenoiser(PictureDenoiser[J]):
    """Steps the networks of a diffusers pipeline itself, so that pictures of one size share a batch."""

    input_layers: ClassVar[Sequence[str]] = ()
    """Those of the transformer that hand the first block a view. It would be compiled apart, so it gets a copy."""
    cache_threshold = 0.0
    """That of each job's `StepCache`. With 0 it has none."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.device = pipeline.transformer.device
        self.dtype = pipeline.transformer.dtype

    @abstractmethod
    def create_job(self, request: ImageInput, scheduler: Any, generator: torch.Generator) -> J:
        """Encodes the prompts, sets the scheduler's timesteps and draws the noise."""

    @abstractmethod
    def run_batch(self, jobs: Sequence[J]) -> Sequence[torch.Tensor]:
        """Each job's prediction, with a row for each of its `prompts`."""

    @abstractmethod
    def compile_examples(self) -> list[list[ImageInput]]:
        """A batch of each kind that PyTorch compiles apart."""

    def prepare_input(self, request: ImageInput) -> J:
        scheduler = type(self.pipeline.scheduler).from_config(self.pipeline.scheduler.config)
        job = self.create_job(request, scheduler, torch.Generator().manual_seed(request.seed))
        if self.cache_threshold and not request.raw:
            job.cache = StepCache(self.cache_threshold, job.num_steps)
        return job

    def predict(self, jobs: Sequence[J]) -> Sequence[torch.Tensor]:
        """A job whose cache has a prediction sits this pass out."""
        predictions = {}
        for job in jobs:
            if job.cache and (cached := job.cache.lookup(job.step, job.latents)) is not None:
                predictions[job] = cached
        if running := [job for job in jobs if job not in predictions]:
            for job, prediction in zip(running, self.run_batch(running), strict=True):
                predictions[job] = prediction
                if job.cache:
                    job.cache.store(job.latents, prediction)
        return [predictions[job] for job in jobs]

    def compile(self, cuda_graphs: bool, backend: str = "inductor") -> None:
        """Compiles `compiled_modules` for any size, by running the examples, and captures the CUDA graphs.

        Nothing compiles after that: a batch that fits none of the compiled graphs runs uncompiled, and stalls nobody.
        """
        transformer = self.pipeline.transformer
        for layer in map(transformer.get_submodule, self.input_layers):
            layer.register_forward_hook(lambda _, __, tokens: tokens.clone(memory_format=torch.contiguous_format))
        for module in self.compiled_modules():
            module.compile(dynamic=True, backend=backend)
        with compiling():
            self.run_examples()
            if cuda_graphs:
                self.capture_graphs()

    def compiled_modules(self) -> Iterable[torch.nn.Module]:
        """Modules of one class share their compiled code."""
        return self.pipeline.transformer.transformer_blocks

    def run_examples(self) -> None:
        for batch in self.compile_examples():
            self.run_batch([self.prepare_input(request) for request in batch])

    def capture_graphs(self) -> None:
        """Captures CUDA graphs of the passes that are so short that the GPU would wait for their launches."""


def check_prompt_length(num_tokens: int, param: str, limit: int) -> None:
    if num_tokens > limit:
        message = f"`{param}` has {num_tokens} tokens, and this model reads {limit}. Shorten it."
        raise InvalidRequestError(param, message, "context_length_exceeded")


def count_tokens(tokenizer: Any, text: str, param: str, limit: int, allowed: Collection[str] = ()) -> int:
    """Refuses what the pipeline would silently cut off, and text that its tokenizer would take for a command."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    check_prompt_length(len(ids), param, limit)
    for token in tokenizer.added_tokens_decoder.values():
        if token.special and token.content in text and token.content not in allowed:
            raise InvalidRequestError(param, f"`{param}` holds {token.content}, which is reserved. Remove it.")
    return len(ids)


def split_rows(predictions: torch.Tensor, jobs: Sequence[ImageJob]) -> Sequence[torch.Tensor]:
    """Each job's rows of a batch, in which it has one for each of its `prompts`."""
    return predictions.split([len(job.prompts) for job in jobs])


def to_pixels(image: torch.Tensor) -> Pixels:
    """Rounds as diffusers does."""
    if not image.isfinite().all():
        raise GenerationError("the picture is not finite; try --set diffusion.dtype=float32")
    levels = ((image * 0.5 + 0.5).clamp(0, 1).float() * 255).round()
    return np.ascontiguousarray(levels.to(torch.uint8).permute(1, 2, 0).cpu().numpy())
