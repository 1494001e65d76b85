"""The second stage, which denoises the frames and the sound together, as diffusers' MiniMaxH3ModularPipeline does.

That pipeline's own blocks lay out the sequence, draw the noise and unpack the result. The loop between them is here.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights
from diffusers.modular_pipelines import PipelineState
from diffusers.modular_pipelines.minimax_h3 import before_denoise, decoders, encoders
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import (
    MINIMAX_H3_AUDIO_CHANNELS,
    audio_latent_num_frames,
    video_latent_num_frames,
)

from omni_serve.checkpoints import read_json
from omni_serve.engines.batch.network import Output
from omni_serve.engines.diffusion.engine import DiffusionNetwork
from omni_serve.engines.diffusion.network import Denoiser, Job, PayloadQueue
from omni_serve.errors import GenerationError
from omni_serve.layers.weights import Weights
from omni_serve.media.videos import Sound
from omni_serve.models.image.attention import fastest_attention
from omni_serve.models.image.compilation import compiling
from omni_serve.models.image.denoiser import PROGRESS_LABEL
from omni_serve.models.image.loading import load_network, loading, send_heartbeats
from omni_serve.models.image.videos import video_output
from omni_serve.models.minimax_h3 import encoder
from omni_serve.models.minimax_h3.adapter import MAX_FRAME_TOKENS, MiniMaxH3Adapter
from omni_serve.models.minimax_h3.encoder import EncodedInput
from omni_serve.models.minimax_h3.loading import load_weights, weight_bytes
from omni_serve.models.minimax_h3.modulation import Modulations, projections_of
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.stage import StageContext

_DEFAULT_STEPS = 50
_FROM_TEXT = (
    before_denoise.MiniMaxH3PrepareLayoutStep(),
    before_denoise.MiniMaxH3PrepareLatentsStep(),
    before_denoise.MiniMaxH3SetTimestepsStep(),
)
_FROM_A_FRAME = (
    encoders.MiniMaxH3KeyframeVaeEncoderStep(),
    before_denoise.MiniMaxH3PrepareLayoutStep(),
    before_denoise.MiniMaxH3PrepareConditionLatentsStep(),
    before_denoise.MiniMaxH3PrepareLatentsStep(),
    before_denoise.MiniMaxH3FL2VAPrepareLatentsStep(),
    before_denoise.MiniMaxH3SetTimestepsStep(),
)
_LAYOUT = ("token_tags", "position_ids", "video_indices", "audio_indices", "text_indices")
ELEMENTS_PER_TOKEN_AND_CHANNEL = 21
"""The transformer's activations, for each token and each channel of its width. The VAEs need less, and run after it."""
_BYTES_PER_WAITING_TOKEN = 3072
"""A job's latents, its prompt's embeddings, its positions, and each token's time at each of up to 200 steps."""


@dataclass(kw_only=True, eq=False)
class H3Job(Job):
    request: EncodedInput
    state: Any
    """The pipeline's, with `latents` and `audio_latents`. Each has a row for a token, and a first frame's go first."""
    scheduler: Any
    audio_scheduler: Any
    modulations: torch.Tensor
    modulation_rows: list[list[int]]
    """For each step, the row of `modulations` for each of its times."""
    progress_label: str | None = PROGRESS_LABEL


class H3Denoiser(Denoiser[PayloadQueue, H3Job]):
    max_batch_tokens = 0
    """Each video runs alone. The rows of a batch would have to share their times, and one video fills a GPU."""

    def __init__(self, setting: StageContext) -> None:
        folder = setting.folder
        self._device = torch.device(setting.device)
        with loading(folder):
            transformer = build(diffusers.MiniMaxH3Transformer3DModel, folder / "transformer")
            path = folder / "transformer/diffusion_pytorch_model.safetensors"
            weights = Weights.open(path, setting.device, setting.dtype)
            load_weights(transformer, weights, projections_of(transformer))
            weights.finish("rope.")  # Its frequencies follow from the config.
            vae: Any = load_network(diffusers.AutoencoderKLMiniMaxH3, folder / "vae", setting.dtype)
            audio_vae: Any = load_network(diffusers.AutoencoderKLMiniMaxH3Audio, folder / "audio_vae", "float32")
            self.pipeline = diffusers.MiniMaxH3ModularPipeline()
            self.pipeline.register_components(
                transformer=transformer,
                vae=vae.to(setting.device),
                audio_vae=audio_vae.to(setting.device),
                scheduler=diffusers.MiniMaxH3Scheduler.from_pretrained(folder / "scheduler"),
                audio_scheduler=diffusers.MiniMaxH3Scheduler.from_pretrained(folder / "audio_scheduler"),
            )
        slow_parts = [*transformer.transformer_blocks, *projections_of(transformer), vae.encoder, vae.decoder]
        send_heartbeats([*slow_parts, *audio_vae.decoder.resblocks], setting)
        self._heartbeat = setting.heartbeat
        self._modulations = Modulations(transformer, setting.device, setting.dtype)
        if setting.device == "cuda":
            self.compile(max_tokens(vae))

    def compile(self, num_tokens: int, backend: str = "inductor") -> None:
        """Compiles the blocks for any length, by running one on so many tokens.

        Kernels that are compiled for a short video have indices of 32 bits, and could not serve the longest.
        """
        transformer = self.pipeline.transformer
        for block in transformer.transformer_blocks:  # The whole module would include its heartbeat.
            block.forward = torch.compile(block.forward, dynamic=True, backend=backend)
        first = transformer.transformer_blocks[0]
        self._modulations.select(self._modulations.blank_table(1), [0])
        hidden = first.norm1.weight.new_zeros(1, num_tokens, transformer.config.hidden_size)
        modulation_indices = torch.zeros(num_tokens, dtype=torch.int64, device=self._device)
        rotary = transformer.rope(torch.zeros(num_tokens, 3, device=self._device))
        with compiling(), fastest_attention(self._device, num_tokens):
            first(hidden, None, modulation_indices, rotary)

    def open_stream(self, slot: int) -> PayloadQueue:
        return PayloadQueue()

    def prepare(self, stream: PayloadQueue) -> H3Job:
        request = EncodedInput.unpack(stream.payloads.popleft())
        state = PipelineState(
            values={
                "prompt_embeds": torch.tensor(request.prompt_embeds, device=self._device),
                "text_token_tags": torch.tensor(request.token_tags),
                "keyframes": request.sources,
                "keyframe_anchors": ("first",) * len(request.sources),
                "width": request.width,
                "height": request.height,
                "num_frames": request.num_frames,
                "num_inference_steps": request.num_inference_steps or _DEFAULT_STEPS,
                "generator": torch.Generator().manual_seed(request.seed),
            }
        )
        for block in _FROM_A_FRAME if request.sources else _FROM_TEXT:
            block(self.pipeline, state)
        step_times = [times.tolist() for times, _ in state.row_timestep_plan]
        # With a first frame's time always among them, videos with and without one share a table.
        frame_time = torch.tensor(self.pipeline.keyframe_noise_aug).item()
        all_times = tuple(sorted({frame_time}.union(*step_times)))
        scheduler, audio_scheduler = deepcopy((self.pipeline.scheduler, self.pipeline.audio_scheduler))
        return H3Job(
            num_steps=len(step_times),
            num_tokens=len(state.token_tags),
            request=request,
            state=state,
            scheduler=scheduler,
            audio_scheduler=audio_scheduler,
            modulations=self._modulations.table(all_times),
            modulation_rows=[[all_times.index(time) for time in times] for times in step_times],
        )

    def predict(self, jobs: Sequence[H3Job]) -> Sequence[Any]:
        (job,) = jobs
        state = job.state
        times, time_indices = state.row_timestep_plan[job.step]
        self._modulations.select(job.modulations, job.modulation_rows[job.step])
        with fastest_attention(self._device, job.num_tokens):
            prediction = self.pipeline.transformer(
                hidden_states=state.latents[None],
                audio_hidden_states=state.audio_latents[None],
                encoder_hidden_states=state.prompt_embeds[None],
                timestep=times,
                timestep_indices=time_indices,
                **{name: state.get(name) for name in _LAYOUT},
            )
        return [prediction]

    def advance(self, job: H3Job, prediction: Any) -> None:
        state = job.state
        given = state.num_condition_video_rows
        for scheduler, velocity, latents in (
            (job.scheduler, prediction.sample[0, given:], state.latents[given:]),
            (job.audio_scheduler, prediction.audio_sample[0], state.audio_latents),
        ):
            timestep = scheduler.timesteps[job.step]
            latents.copy_(scheduler.step(velocity.float(), timestep, latents, state.generator).prev_sample)

    def decode(self, stream: PayloadQueue, job: H3Job) -> Output:
        decoders.MiniMaxH3AfterDenoiseStep()(self.pipeline, job.state)
        sound = self._decode_sound(job.state) if job.request.with_sound else None
        return video_output(self._decode_frames(job.state.latents), job.request.fps, sound)

    def _decode_sound(self, state: Any) -> Sound:
        decoders.MiniMaxH3AudioDecodeStep()(self.pipeline, state)
        if not state.audio.isfinite().all():
            raise GenerationError("the sound is not finite")
        return Sound(state.audio[0].cpu().numpy(), state.sampling_rate)

    def _decode_frames(self, latents: torch.Tensor) -> Iterator[torch.Tensor]:
        """The pipeline's block would hold the whole video in float32, several times over."""
        vae = self.pipeline.vae
        mean, std = latents.new_tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]
        pixel_mean, pixel_std = latents.new_tensor([self.pipeline.pixel_mean, self.pipeline.pixel_std])[..., None, None]
        for frame in vae.decode(latents * std + mean).sample[0].unbind(1):
            self._heartbeat()
            yield (frame.float() * pixel_std + pixel_mean) * 2 - 1


class MiniMaxH3(DiffusionNetwork):
    def __init__(self, setting: StageContext) -> None:
        super().__init__(setting, lambda: H3Denoiser(setting))

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        transformer = build(diffusers.MiniMaxH3Transformer3DModel, folder / "transformer")
        vae = build(diffusers.AutoencoderKLMiniMaxH3, folder / "vae")
        audio_vae = build(diffusers.AutoencoderKLMiniMaxH3Audio, folder / "audio_vae")
        weights = weight_bytes(transformer, dtype, projections_of(transformer))
        weights += weight_bytes(vae, dtype) + weight_bytes(audio_vae, "float32")
        tokens = max_tokens(vae)
        working = tokens * transformer.config.hidden_size * ELEMENTS_PER_TOKEN_AND_CHANNEL
        return Footprint(
            fixed=weights + working * getattr(torch, dtype).itemsize,
            per_stream=tokens * _BYTES_PER_WAITING_TOKEN,
            most_streams=4,
        )


def build(network_class: Any, folder: Path) -> Any:
    """Without weights."""
    with init_empty_weights(include_buffers=False):
        return network_class.from_config(read_json(folder / "config.json", dict[str, Any]))


def max_tokens(vae: Any) -> int:
    """Of the longest and largest video, with a first frame and the longest prompt."""
    num_frames = MiniMaxH3Adapter.capabilities.frame_counts[-1]
    latent_frames = video_latent_num_frames(num_frames, vae.config.clip_length, vae.tokens_chunk_size)
    audio_tokens = MINIMAX_H3_AUDIO_CHANNELS * audio_latent_num_frames(num_frames)
    return encoder.MAX_TOKENS + (1 + latent_frames) * MAX_FRAME_TOKENS + audio_tokens
