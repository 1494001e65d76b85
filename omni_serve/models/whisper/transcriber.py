"""The stage that runs vLLM's Whisper on one window of audio, of up to 30 seconds."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.checkpoints import Checkpoint
from omni_serve.engines.llm.network import WORKING_BYTES, Llm
from omni_serve.errors import GenerationError, StartupError
from omni_serve.layers.weights import Weights
from omni_serve.models.whisper.adapter import TranscriberInput, TranscriberOutput, decoder_context
from omni_serve.models.whisper.alignment import FRAME_SECONDS, first_frames
from omni_serve.models.whisper.generation_config import GenerationConfig
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.measurement import Footprint
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.transcription.adapter import TRANSCRIPTION_RATE

_ENGINE = "omni_serve.engines.llm"
_MAX_BACKGROUND_ON_CPU = 4
"""More windows at once would be no faster there, and would make each step longer for everyone."""


class Transcriber:
    def __init__(self, stage: TextStage) -> None:
        self._stage = stage
        self._generation = GenerationConfig.read(Path(str(stage.model)))
        # vLLM serves in order of arrival, so a quarter of its sequences is kept from long recordings.
        share = max(1, 3 * (stage.max_concurrency or 1) // 4)
        self._background = asyncio.Semaphore(min(share, _MAX_BACKGROUND_ON_CPU) if stage.device == "cpu" else share)

    @staticmethod
    def footprint(folder: Path, dtype: str) -> Footprint:
        config = Checkpoint(str(folder)).config()
        weights = Weights.open(folder / "model.safetensors", "cpu", dtype)
        per_token = 2 * config["decoder_layers"] * config["d_model"] * weights.dtype.itemsize
        # The KV cache holds the encoder's output, for cross-attention, as well as the decoder's tokens.
        positions = config["max_source_positions"] + config["max_target_positions"]
        return Footprint(fixed=weights.nbytes + WORKING_BYTES, per_token=per_token, tokens_per_stream=positions)

    def engine_arguments(self) -> dict[str, Any]:
        """vLLM starts only if its KV cache holds a whole step's tokens as cross-attention, besides one context.

        So a small cache shortens the step, down to one window of audio, which cannot be split over steps.
        """
        stage = self._stage
        context = decoder_context(stage)
        config = Checkpoint(str(stage.model)).config()
        window: int = config["max_source_positions"]
        room = (stage.kv_cache_tokens or 0) - context
        if room < window:
            raise StartupError(
                f"The stage '{stage.name}' needs kv_cache_tokens of at least {window + context}:"
                f" {window} for a window of audio, and {context} for its text."
            )
        step_tokens = max(window, stage.max_concurrency or 1, min(stage.max_step_tokens, room))
        generation = self._generation
        return {
            "max_model_len": context,
            "max_num_batched_tokens": step_tokens,
            "skip_mm_profiling": True,
            "mm_processor_cache_gb": 0,  # No window comes twice, and a long recording would fill it.
            "generation_config": "vllm",  # The checkpoint's limit on length counts its prompt too.
            "model_class_overrides": {"WhisperForConditionalGeneration": f"{_ENGINE}.whisper:AlignedWhisper"},
            "worker_extension_cls": f"{_ENGINE}.whisper.AttentionCalls",
            "logits_processors": [f"{_ENGINE}.whisper_rules:WhisperRules"],
            "additional_config": {
                "alignment_heads": generation.heads_for_alignment(
                    config["decoder_layers"], config["decoder_attention_heads"]
                ),
                "suppress_tokens": generation.suppress_tokens or [],
                "begin_suppress_tokens": generation.begin_suppress_tokens or [],
                "eos_token_id": generation.eos_token_id,
            },
        }

    async def warm_up(self, llm: Llm) -> None:
        generation = self._generation
        silence = np.zeros(TRANSCRIPTION_RATE, np.float32)
        await llm.warm_up(
            [generation.decoder_start_token_id], silence, logprob_token_ids=[generation.no_speech_token_id]
        )

    async def serve(
        self, llm: Llm, payload: Payload, onward: Callable[[Payload], None], aside: Callable[[Payload], None]
    ) -> None:
        request = TranscriberInput.unpack(payload)
        ticket = None if request.align_from is None else uuid.uuid4().hex
        no_speech = self._generation.no_speech_token_id
        rules = {"text_start": len(request.prompt) + len(request.opening), "opening": request.opening}
        async with self._background if request.background else nullcontext():
            decoded = await llm.decode(
                request.audio,
                request.prompt,
                max_tokens=request.max_tokens,
                temperature=request.temperature,
                logprob_token_ids=[no_speech] if request.scored else None,
                extra_args=rules | {"ticket": ticket},
            )
        output = TranscriberOutput(
            tokens=decoded.tokens,
            logprobs=[step[token] for token, step in zip(decoded.tokens, decoded.logprobs, strict=False)],
            no_speech_logprob=decoded.logprobs[0][no_speech] if request.scored else None,
            first_frames=await _align(llm, ticket, request, len(decoded.tokens)) if ticket else [],
        )
        onward(output.pack())


async def _align(llm: Llm, ticket: str, request: TranscriberInput, num_output_tokens: int) -> list[int]:
    """The decoder attends to a token's speech while it predicts that token, which is one position before it."""
    assert request.align_from is not None
    start = request.align_from - 1
    stop = len(request.prompt) + num_output_tokens - 1
    frames = max(1, round(len(request.audio) / TRANSCRIPTION_RATE / FRAME_SECONDS))
    scores = await llm.ask_worker("take_attention", ticket, start, stop, frames)
    if scores is None:
        raise GenerationError("vLLM's worker did not return Whisper's cross-attention")
    return first_frames(np.frombuffer(scores, np.float32).reshape(stop - start, frames))
