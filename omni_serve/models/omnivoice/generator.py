"""The generator stage: a masked language model over all the codes of a segment.

Every code starts masked. Each step predicts them all, and keeps those that the model is most sure of. Guidance
compares the prediction that sees the prompt with one that sees only the segment's own codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from omni_serve.engines.ar.seeds import uniforms
from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.engines.diffusion.network import Denoiser, Job, PayloadQueue
from omni_serve.engines.graphs import batch_sizes, to_device
from omni_serve.errors import GenerationError
from omni_serve.kernels.support import accelerated
from omni_serve.layers.weights import Weights
from omni_serve.models.omnivoice.backbone import MAX_GRAPH_TOKENS, Backbone
from omni_serve.models.omnivoice.config import CodecConfig, ModelConfig
from omni_serve.models.omnivoice.duration import count_frames, speaking_pace
from omni_serve.models.omnivoice.fields import MAX_CONTEXT, MAX_FRAMES, MAX_STEPS, DecoderInput, GeneratorInput
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.stage import StageContext

_MAX_BATCH_TOKENS = 16384
"""Enough that the host's work between two steps is a small share of one."""
_MAX_HEAD_FRAMES = 4096
"""The head takes a batch in parts of this size, because its logits are the largest activations."""

Prediction = tuple[torch.Tensor, torch.Tensor]
"""For each code, the log-probability of its likeliest value, and that value. Both are [frames, codebooks]."""


@dataclass(kw_only=True, eq=False)
class Segment(Job):
    request: GeneratorInput
    prompt: torch.Tensor
    """[positions, hidden]: the embeddings of the text and of the reference's codes."""
    codes: torch.Tensor  # [frames, codebooks]
    schedule: list[int]
    """How many codes each step unmasks."""
    rank_offsets: torch.Tensor
    """[steps, frames, codebooks]: what is added to each code's confidence, to choose which are unmasked."""


def unmasking_schedule(num_codes: int, num_steps: int, t_shift: float) -> list[int]:
    """Each step's share is rounded up, so a short segment may be done in fewer steps."""
    times = torch.linspace(0, 1, num_steps + 1)
    shares = (t_shift * times / (1 + (t_shift - 1) * times)).double().diff().tolist()
    schedule = []
    left = num_codes
    for share in shares[:-1]:
        schedule.append(min(ceil(num_codes * share), left))
        left -= schedule[-1]
    return [count for count in (*schedule, left) if count]


def _rank_offsets(request: GeneratorInput, num_steps: int, frames: int, codebooks: int) -> NDArray[np.float32]:
    """Gumbel noise, less a penalty that puts the coarser codebooks first."""
    draws = uniforms(np.array([request.seed], np.uint64), np.arange(num_steps), frames * codebooks)
    gumbel = -np.log(-np.log(draws + 1e-10)).reshape(num_steps, frames, codebooks)
    penalty = request.layer_penalty_factor * np.arange(codebooks, dtype=np.float32)
    return request.position_temperature * gumbel - penalty


class Unmasker(Denoiser[PayloadQueue, Segment]):
    max_batch_tokens = _MAX_BATCH_TOKENS

    def __init__(self, weights: Weights, config: ModelConfig, frame_seconds: float) -> None:
        llm = config.llm_config
        audio_rows = config.num_audio_codebook * config.audio_vocab_size
        self._config = config
        self._frame_seconds = frame_seconds
        self._device = weights.device
        self._embed_tokens = weights.take("llm.embed_tokens.weight", llm.vocab_size, llm.hidden_size)
        self._audio_embeddings = weights.take("audio_embeddings.weight", audio_rows, llm.hidden_size)
        self._audio_heads = weights.take("audio_heads.weight", audio_rows, llm.hidden_size)
        weights.skip("codebook_layer_offsets", config.num_audio_codebook)
        self._codebook_offsets = torch.arange(0, audio_rows, config.audio_vocab_size, device=weights.device)
        self._backbone = Backbone(weights / "llm", llm)
        weights.finish()

    def open_stream(self, slot: int) -> PayloadQueue:
        return PayloadQueue()

    def prepare(self, stream: PayloadQueue) -> Segment:
        request = GeneratorInput.unpack(stream.payloads.popleft())
        codebooks = self._config.num_audio_codebook
        reference = np.empty((0, codebooks), np.int64) if request.reference_codes is None else request.reference_codes
        pace = speaking_pace(request.transcript_weight, len(reference))
        frames = count_frames(request.text_weight, pace, request.speed)
        schedule = unmasking_schedule(frames * codebooks, request.num_steps, request.t_shift)
        text = self._embed_tokens[to_device(request.prompt_ids, self._device)]
        prompt = torch.cat([text, self._embed_codes(to_device(reference, self._device))])
        return Segment(
            num_steps=len(schedule),
            num_tokens=len(prompt) + frames * (2 if request.guidance_scale else 1),
            request=request,
            prompt=prompt,
            codes=torch.full((frames, codebooks), self._config.audio_mask_id, device=self._device),
            schedule=schedule,
            rank_offsets=to_device(_rank_offsets(request, len(schedule), frames, codebooks), self._device),
        )

    def predict(self, jobs: Sequence[Segment]) -> list[Prediction]:
        frames = [len(job.codes) for job in jobs]
        targets = self._embed_codes(torch.cat([job.codes for job in jobs])).split(frames)
        parts = []
        lengths = []
        rows = []  # For each frame, its row in the sequence with the prompt and in the one without.
        start = 0
        for job, target in zip(jobs, targets, strict=True):
            parts += [job.prompt, target]
            lengths.append(len(job.prompt) + len(target))
            if job.request.guidance_scale:
                parts.append(target)
                lengths.append(len(target))
            first_rows = np.array([len(job.prompt), job.num_tokens - len(target)]) + start
            rows.append(first_rows[:, None] + np.arange(len(target)))
            start += job.num_tokens
        hidden = self._backbone(torch.cat(parts), lengths)
        conditional, unconditional = hidden[to_device(np.concatenate(rows, 1), self._device)]

        # The head is linear and a softmax ignores constants, so guiding the hidden states guides the log-probabilities.
        scales = np.repeat(np.array([job.request.guidance_scale for job in jobs], np.float32), frames)
        guided = conditional + to_device(scales, self._device)[:, None] * (conditional - unconditional)
        likeliest = [self._likeliest(part) for part in guided.split(_MAX_HEAD_FRAMES)]
        confidence, best = map(torch.cat, zip(*likeliest, strict=True))
        return list(zip(confidence.split(frames), best.split(frames), strict=True))

    def advance(self, job: Segment, prediction: Prediction) -> None:
        confidence, best = prediction
        if job.step == job.num_steps - 1 and not confidence.isfinite().all():
            raise GenerationError("the model's predictions are not finite")
        is_masked = job.codes == self._config.audio_mask_id
        ranks = torch.where(is_masked, confidence + job.rank_offsets[job.step], -torch.inf)
        chosen = ranks.flatten().topk(job.schedule[job.step], sorted=False).indices
        job.codes.view(-1).scatter_(0, chosen, best.take(chosen))

    def decode(self, stream: PayloadQueue, job: Segment) -> Output:
        request = job.request
        codes = job.codes.cpu().numpy()
        return Output(
            DecoderInput(codes=codes, reference_rms=request.reference_rms, fade_seconds=request.fade_seconds).pack(),
            seconds=len(codes) * self._frame_seconds,
            aside=Codes(codes).pack() if request.returns_frames else None,
            tokens=len(codes),
        )

    def _likeliest(self, hidden: torch.Tensor) -> Prediction:
        """The logits are in float32, because in bfloat16 they are too coarse to tell the likeliest codes apart."""
        hidden = hidden.to(self._audio_heads.dtype)
        if accelerated(hidden):
            logits = torch.mm(hidden, self._audio_heads.T, out_dtype=torch.float32)
        else:
            logits = F.linear(hidden.float(), self._audio_heads.float())
        log_probabilities = logits.unflatten(1, (-1, self._config.audio_vocab_size)).log_softmax(2)
        return log_probabilities[..., : self._config.audio_mask_id].max(2)

    def _embed_codes(self, codes: torch.Tensor) -> torch.Tensor:
        return F.embedding(codes + self._codebook_offsets, self._audio_embeddings).sum(1)


class Generator(DiffusionNetwork):
    def __init__(self, setting: StageContext) -> None:
        config = ModelConfig.read(setting.folder)
        frame_seconds = CodecConfig.read(setting.folder).frame_seconds
        weights = Weights.open(setting.folder / "model.safetensors", setting.device, setting.dtype)
        super().__init__(setting, lambda: Unmasker(weights, config, frame_seconds))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = ModelConfig.read(folder)
        weights = Weights.open(folder / "model.safetensors", "cpu", dtype)
        itemsize = weights.dtype.itemsize
        hidden_size = config.llm_config.hidden_size
        audio_rows = config.num_audio_codebook * config.audio_vocab_size
        # In float32: the logits and their log-softmax for one part of the batch, and a few hidden states for all of it.
        activations = 4 * (_MAX_HEAD_FRAMES * 2 * audio_rows + _MAX_BATCH_TOKENS * 6 * hidden_size)
        graphs = 4 * hidden_size * (sum(batch_sizes(MAX_GRAPH_TOKENS)) + 12 * MAX_GRAPH_TOKENS)
        return Footprint(
            fixed=weights.nbytes + activations + graphs,
            per_stream=MAX_CONTEXT * hidden_size * itemsize + 4 * MAX_STEPS * MAX_FRAMES * config.num_audio_codebook,
            most_streams=256,
        )
