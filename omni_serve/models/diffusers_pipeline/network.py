"""Runs a pipeline's own loop one step at a time, so that it reports its progress and can be cancelled."""

import copy
import inspect
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from omni_serve.checkpoints import read_json
from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.engines.diffusion.network import Denoiser, Job, PayloadQueue
from omni_serve.errors import InvalidRequestError, StartupError
from omni_serve.models.diffusers_pipeline import MAX_PIXELS
from omni_serve.models.diffusers_pipeline.stepped_call import CALLBACKS, SteppedCall
from omni_serve.models.image.denoiser import PROGRESS_LABEL, to_pixels
from omni_serve.models.image.loading import load_pipeline, pipeline_footprint
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.image.adapter import ImageInput, Picture

_OPTIONAL_ARGUMENTS = ("width", "height", "negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale")
_NEEDED_ARGUMENTS = {"prompt", "generator", "output_type"}
ELEMENTS_PER_PIXEL_AND_CHANNEL = 12
"""For the activations of the VAE that Stable Diffusion and FLUX have, which outweigh those of their denoisers."""
_USUAL_CHANNELS = 128
"""In that VAE's last block. It is assumed for a pipeline with another kind."""


@dataclass(kw_only=True, eq=False)
class PipelineJob(Job):
    pipeline: Any
    call: SteppedCall
    progress_label: str | None = PROGRESS_LABEL


class PipelineDenoiser(Denoiser[PayloadQueue, PipelineJob]):
    max_batch_tokens = 1

    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._name = type(pipeline).__name__
        self._arguments = set(inspect.signature(pipeline.__call__).parameters)
        draws_from_text = self._arguments >= _NEEDED_ARGUMENTS and "num_frames" not in self._arguments
        if not draws_from_text or self._arguments.isdisjoint(CALLBACKS):
            raise StartupError(f"{self._name} is not a text-to-image pipeline that reports its steps.")

    def open_stream(self, slot: int) -> PayloadQueue:
        return PayloadQueue()

    def prepare(self, stream: PayloadQueue) -> PipelineJob:
        request = ImageInput.unpack(stream.payloads.popleft())
        given = {name: value for name in _OPTIONAL_ARGUMENTS if (value := getattr(request, name)) is not None}
        for name in sorted(given.keys() - self._arguments):
            param = "size" if name in ("width", "height") else name
            raise InvalidRequestError(param, f"`{param}` is not supported by {self._name}.", "unsupported_parameter")
        # A pipeline keeps a call's settings on itself, and its scheduler the solver's state. The networks are shared.
        pipeline = copy.copy(self._pipeline)
        pipeline.scheduler = copy.deepcopy(pipeline.scheduler)
        generator = torch.Generator().manual_seed(request.seed)
        call = SteppedCall(pipeline, prompt=request.prompt, generator=generator, output_type="np", **given)
        job = PipelineJob(num_steps=1, num_tokens=1, pipeline=pipeline, call=call)
        weakref.finalize(job, call.abandon)  # The engine cancels a job by dropping it.
        return job

    def predict(self, jobs: Sequence[PipelineJob]) -> Sequence[Any]:
        (job,) = jobs
        try:
            job.call.step()
        except ValueError as error:
            if job.step:
                raise
            raise InvalidRequestError(None, f"{self._name} refuses this request: {error}") from None
        return [None]

    def advance(self, job: PipelineJob, prediction: Any) -> None:
        """The pipeline has stepped itself. Only it knows how many steps it takes, and its decoding is one more."""
        total = _count_steps(job.pipeline) + 1
        job.num_steps = job.step + 1 if job.call.result is not None else max(total, job.step + 2)

    def decode(self, stream: PayloadQueue, job: PipelineJob) -> Output:
        image = torch.from_numpy(job.call.result.images[0]).permute(2, 0, 1)[:3]
        return Output(Picture(pixels=to_pixels(2 * image - 1)).pack())


def _count_steps(pipeline: Any) -> int:
    """Those of its current call, or 0 if it does not tell, as one that runs other pipelines in turn does not."""
    if hasattr(pipeline, "num_timesteps"):
        return pipeline.num_timesteps
    return 0 if hasattr(pipeline, "prior_pipe") else len(pipeline.scheduler.timesteps)


class Pipeline(DiffusionNetwork):
    def __init__(self, setting: StageContext) -> None:
        super().__init__(setting, lambda: PipelineDenoiser(load_pipeline(setting)))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        path = folder / "vae/config.json"
        vae = read_json(path, dict[str, Any]) if path.exists() else {}
        channels = vae["block_out_channels"][0] if vae.get("_class_name") == "AutoencoderKL" else _USUAL_CHANNELS
        working = MAX_PIXELS * channels * ELEMENTS_PER_PIXEL_AND_CHANNEL
        return pipeline_footprint(folder, dtype, working_elements=working, most_streams=1)
