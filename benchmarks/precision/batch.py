"""Runs a network of the batch or the diffusion engine on one stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from benchmarks.precision.recording import Recording
from omni_serve.engines.batch.network import BatchNetwork
from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.engines.diffusion.network import Denoiser, Job
from omni_serve.models.image.denoiser import ImageJob, PictureJob
from omni_serve.pipeline.payload import Payload


def run_batches(network: BatchNetwork[Any], payloads: Sequence[Payload], recording: Recording) -> list[Payload]:
    if isinstance(network, DiffusionNetwork):
        _record_steps(network.denoiser, recording)
    session = network.open(0)
    for payload in payloads:
        session.feed(payload)
    session.close()
    outputs = []
    while session.pending:
        (outcome,) = network.launch([(session, min(session.pending, network.max_batch))]).result()
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is not None and outcome.payload is not None:
            outputs.append(outcome.payload)
            for name, array in outcome.payload.tensors.items():
                tensor = torch.from_numpy(array.copy())
                recording.add(name, tensor - 127.5 if tensor.dtype == torch.uint8 else tensor)  # Grey is no signal.
    return outputs


def _record_steps(denoiser: Denoiser[Any, Any], recording: Recording) -> None:
    """A flow runs free. A picture gets the leader's latents, and a masked language model the leader's choices."""
    prepare = denoiser.prepare
    advance = denoiser.advance

    def follow_latents(job: Job) -> Job:
        if isinstance(job, PictureJob):  # Its noise too, which a seed draws differently in each dtype.
            job.latents = recording.follow("latents", job.latents)
        return job

    def prepare_and_record(stream: Any) -> Job:
        job = prepare(stream)
        if isinstance(job, ImageJob):
            recording.add("prompt embeddings", job.prompts[0].float())
        return follow_latents(job)

    def record_and_advance(job: Job, prediction: Any) -> None:
        if isinstance(prediction, tuple):
            for index, part in enumerate(prediction):
                recording.add(f"predictions[{index}]", part)
            prediction = tuple(recording.follow("predictions", part) for part in prediction)
        elif isinstance(prediction, Mapping):  # The frames and the sound.
            for name, part in prediction.items():
                recording.add(f"prediction of the {name}", part.float())
        elif prediction is not None:
            branches = torch.stack(prediction) if isinstance(prediction, list) else prediction
            recording.add("later predictions" if job.step else "first prediction", branches.float())
        advance(job, prediction)
        follow_latents(job)

    denoiser.prepare = prepare_and_record
    denoiser.advance = record_and_advance
