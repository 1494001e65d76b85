"""The autoregressive engine's loop: schedule a step, run it on vLLM, and postprocess its frames into chunks."""

import time
from collections import deque
from dataclasses import asdict, dataclass, replace

import numpy as np

from omni_serve.engines.ar.blocks import BLOCK_SIZE
from omni_serve.engines.ar.executor import FrameExecutor
from omni_serve.engines.ar.launch_timer import LaunchTimer
from omni_serve.engines.ar.request import FrameRequest
from omni_serve.engines.ar.scheduler import Scheduler
from omni_serve.engines.ar.sequence import Sequence
from omni_serve.engines.ar.step import Schedule, StepOutput
from omni_serve.engines.failure import failure
from omni_serve.engines.graphs import nvtx_range
from omni_serve.errors import GenerationError, InvalidRequestError
from omni_serve.pipeline.config import VllmStage
from omni_serve.pipeline.messages import Aside, Chunk, End, Open, Progress, StageStats
from omni_serve.pipeline.pacing import Capacity, Playback, admit
from omni_serve.pipeline.stage import Emit, StageContext

_MAX_STEPS_IN_FLIGHT = 2
"""The host prepares one step while the GPU runs the one before."""


@dataclass(slots=True)
class _Counters:
    """The fields of StageStats that become Prometheus counters, so neither preemption nor cancellation lowers them."""

    steps: int = 0
    step_items: int = 0
    step_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class AutoregressiveEngine:
    """A request is opened, is queued once its first payload arrives, and is then admitted to the scheduler."""

    def __init__(self, stage: VllmStage, network: str, emit: Emit) -> None:
        self._stage = stage
        self._emit = emit
        self._max_num_seqs = StageContext.of(stage).max_concurrency
        self._executor = FrameExecutor(stage, network)
        self._network = self._executor.network
        self._scheduler = Scheduler(
            self._executor.kv_cache,
            max_batch=stage.max_batch,
            max_num_batched_tokens=self._executor.max_num_batched_tokens,
        )
        self._opened: dict[str, Playback] = {}
        self._queued: dict[str, Sequence] = {}
        self._admitted: dict[str, Sequence] = {}
        # Requests with `ends_with_input` whose input has not ended, each with its held-back End once it has one.
        self._held_ends: dict[str, End | None] = {}
        self._in_flight: deque[StepOutput] = deque()
        self._step_started_at = 0.0  # When the GPU began the oldest step in flight.
        self._launch_timer = LaunchTimer()
        self._capacity = Capacity()
        self._counters = _Counters()

    def open(self, message: Open) -> None:
        self._opened[message.request_id] = message.playback

    def feed(self, chunk: Chunk) -> None:
        request_id = chunk.request_id
        if chunk.end and (held_end := self._held_ends.pop(request_id, None)):
            self._emit(Chunk(request_id, None, held_end))
        if chunk.payload is None:
            if chunk.end and self._opened.pop(request_id, None):  # The input was empty, so the output is too.
                self._emit(chunk)
            return
        try:
            sequence = self._find(request_id)
            if sequence and sequence.request.continuation:
                sequence.request.continuation.feed(chunk.payload)
                self._start_next_round(sequence)
            elif sequence:
                self._scheduler.append_text(sequence, self._network.read_text(chunk.payload))
            elif playback := self._opened.pop(request_id, None):
                sequence = self._create_sequence(request_id, self._network.read_request(chunk.payload), playback)
                self._queued[request_id] = sequence
                if sequence.request.ends_with_input and not chunk.end:
                    self._held_ends[request_id] = None
        except Exception as error:  # A bad payload fails its own request, and not the engine.
            self._fail(request_id, error)

    def skip(self, request_id: str, seconds: float) -> None:
        if sequence := self._find(request_id):
            sequence.playback = sequence.playback.after_skipping(seconds)

    def cancel(self, request_id: str) -> None:
        self._opened.pop(request_id, None)
        self._held_ends.pop(request_id, None)
        self._queued.pop(request_id, None)
        if sequence := self._admitted.pop(request_id, None):
            self._scheduler.remove(sequence)

    def step(self) -> bool:
        """Postprocess the oldest step if the GPU has finished it. Otherwise schedule and run the next, if it is due."""
        if self._in_flight and self._in_flight[0].frames.done():
            with nvtx_range("postprocess"):
                self._postprocess(self._in_flight.popleft())
            return True

        now = time.monotonic()
        if not self._in_flight:
            self._step_started_at = now
        elif not self._is_next_step_due(now):
            return False
        with nvtx_range("schedule"):
            schedule = self._schedule()
        if schedule is None:
            return False
        with nvtx_range("run"):
            self._in_flight.append(self._executor.run(schedule))
        self._launch_timer.record_launch(time.monotonic() - now)
        return True

    @property
    def busy(self) -> bool:
        return bool(self._in_flight) or not all(sequence.awaits_text for sequence in self._admitted.values())

    def stats(self) -> StageStats:
        return StageStats(
            running=len(self._admitted),
            waiting=len(self._opened) + len(self._queued),
            kv_cache_usage=self._scheduler.kv_cache_usage,
            preemptions=self._scheduler.num_preemptions,
            **asdict(self._counters),
        )

    def _find(self, request_id: str) -> Sequence | None:
        return self._admitted.get(request_id, self._queued.get(request_id))

    def _fail(self, request_id: str, error: Exception) -> None:
        self.cancel(request_id)
        self._emit(failure(self._stage.name, request_id, error))

    def _create_sequence(self, request_id: str, request: FrameRequest, playback: Playback) -> Sequence:
        """Whatever is wrong with a request must show here: inside a step, it would stop the whole engine."""
        network = self._network
        prompt_lens = [len(request.prompt.ids)]
        if request.guidance is not None:
            if not network.supports_guidance or request.text is not None:
                raise GenerationError("read_request may give guidance only with supports_guidance, and without text")
            prompt_lens.append(len(request.guidance.prompt.ids))
        prompt_len = max(prompt_lens)
        max_model_len = self._stage.max_context
        if prompt_len >= max_model_len:
            raise GenerationError(
                f"the prompt is longer than the context of {max_model_len} allows: it has {prompt_len} positions. "
                "Shorten the input, or raise the stage's max_model_len"
            )
        if min(prompt_lens) < 1 or request.max_frames < 1:
            raise GenerationError("read_request must give a prompt that is not empty, and a max_frames of at least 1")
        params_shape = (network.num_draws, 0) if request.sampling_params is None else request.sampling_params.shape
        if params_shape != (expected := (network.num_draws, network.num_sampling_params)):
            raise GenerationError(f"read_request must give sampling_params of the shape {expected}")
        # A sequence that fills the context is reported as truncated, like one that reaches its own limit.
        request = replace(request, max_frames=min(request.max_frames, max_model_len - prompt_len))
        frames = np.empty((request.max_frames, network.frame_size), network.frame_dtype)
        sequence = Sequence(request_id, request, playback, frames=frames, prefix_caching=self._stage.prefix_caching)
        # The KV cache holds at least one whole context, so only a pair can outgrow it.
        if sequence.negative is not None and sequence.max_blocks > self._scheduler.num_blocks:
            message = (
                f"With guidance this request needs up to {sequence.max_blocks * BLOCK_SIZE} positions of the KV cache, "
                f"which has {self._scheduler.num_blocks * BLOCK_SIZE}. "
                "Lower `max_new_tokens`, or raise the stage's kv_cache_tokens."
            )
            raise InvalidRequestError("max_new_tokens", message, "context_length_exceeded")
        return sequence

    def _is_next_step_due(self, now: float) -> bool:
        """With a step on the GPU, the next is put off so that a new request can join it, unless one has come."""
        if len(self._in_flight) >= _MAX_STEPS_IN_FLIGHT:
            return False
        return bool(self._queued) or now >= self._step_started_at + self._launch_timer.delay

    def _schedule(self) -> Schedule | None:
        if self._queued:
            self._admit()
        schedule = self._scheduler.schedule(time.monotonic())
        if schedule is not None:
            for new_request in schedule.scheduler_output.scheduled_new_reqs:
                sequence = self._admitted.get(new_request.req_id)  # None for the negative sequence of a pair.
                if sequence is not None and not sequence.num_preemptions:
                    self._counters.prompt_tokens += new_request.prompt_len
                    self._counters.cached_tokens += new_request.num_computed_tokens
        return schedule

    def _admit(self) -> None:
        """Hand the scheduler as many queued sequences as can start without starving those that are being heard."""
        listeners = sum(sequence.playback.demand for sequence in self._admitted.values() if not sequence.awaits_text)
        free_slots = self._max_num_seqs - len(self._admitted)
        for sequence in admit(list(self._queued.values()), free_slots, listeners, self._capacity):
            self._admitted[sequence.request_id] = self._queued.pop(sequence.request_id)
            self._scheduler.add(sequence, time.monotonic())
            if sequence.request.header is not None:
                self._emit(Chunk(sequence.request_id, sequence.request.header))

    def _postprocess(self, output: StepOutput) -> None:
        frames = output.frames.result()
        now = time.monotonic()
        is_end = self._network.is_end(frames).tolist()
        is_broken = self._network.is_broken(frames).tolist()
        num_generated = 0
        for row in np.flatnonzero(output.has_frame).tolist():
            sequence = self._admitted.get(output.request_ids[row])
            if sequence is None:  # It ended or was cancelled while this step was in flight.
                continue
            if sequence.is_between_rounds:  # Its round ended while this step was in flight.
                self._start_next_round(sequence)
                continue
            if is_broken[row]:
                self._fail(sequence.request_id, GenerationError("the network's output is not finite (NaN or infinity)"))
                continue
            if not is_end[row] or self._network.sends_end_frame:
                sequence.append_frame(frames[row])
                num_generated += 1
            self._send_if_due(sequence, is_end[row], now)
            if sequence.is_between_rounds:
                self._start_next_round(sequence)
        self._record_step(num_sequences=len(frames), num_generated=num_generated, now=now)

    def _send_if_due(self, sequence: Sequence, ended: bool, now: float) -> None:
        """Pass a sequence's unsent frames on as one chunk, if it has finished or its listener needs them."""
        seconds = (sequence.num_playable_frames - sequence.num_sent_playable_frames) * self._network.frame_seconds
        end = None
        if ended and sequence.request.continuation:
            sequence.is_between_rounds = True
        elif ended or sequence.num_frames >= sequence.max_frames:
            end = self._finish(sequence, truncated=not ended)
        elif not ((seconds and sequence.playback.wants_chunk(seconds, now)) or sequence.must_flush):
            return
        request = sequence.request
        payload = None
        if sequence.num_frames > sequence.num_sent_frames and not request.is_draft:
            payload = self._network.pack_frames(sequence.frames[sequence.num_sent_frames : sequence.num_frames])
        if request.progress_label:
            total = sequence.max_frames - request.num_lead_in_frames
            progress = Progress(activity=request.progress_label, done=len(sequence.output_frames), total=total)
            self._emit(Aside(sequence.request_id, progress.pack()))
        sequence.num_sent_frames = sequence.num_frames
        sequence.num_sent_playable_frames = sequence.num_playable_frames
        sequence.playback = sequence.playback.after_sending(seconds, now)
        self._emit(Chunk(sequence.request_id, payload, end))

    def _start_next_round(self, ended: Sequence) -> None:
        """Replace a sequence whose round has ended, once its next text has come and no step in flight holds it."""
        request_id = ended.request_id
        if not ended.is_between_rounds or any(request_id in step.request_ids for step in self._in_flight):
            return
        assert ended.request.continuation is not None
        try:
            request = ended.request.continuation.next_request(ended.output_frames)
            if request is None:
                return
            if len(request.prompt.ids) >= self._stage.max_context:
                self._emit(Chunk(request_id, None, self._finish(ended, truncated=True)))
                return
            sequence = self._create_sequence(request_id, request, ended.playback)
        except Exception as error:  # It fails its own request, and not the engine.
            self._fail(request_id, error)
            return
        sequence.num_earlier_frames = ended.num_earlier_frames + len(ended.output_frames)
        sequence.num_playable_frames = sequence.num_sent_playable_frames = ended.num_playable_frames
        self._scheduler.remove(ended)
        self._admitted[request_id] = sequence
        self._scheduler.add(sequence, time.monotonic())

    def _finish(self, sequence: Sequence, *, truncated: bool) -> End | None:
        """Free a finished sequence. Returns the End for its last chunk, or None if that waits for its input's end."""
        request_id = sequence.request_id
        frames = sequence.output_frames
        earlier = sequence.num_earlier_frames
        num_read = sequence.num_prompt_tokens - earlier
        end = End(truncated=truncated, input_tokens=num_read, output_tokens=earlier + len(frames))
        self._scheduler.remove(self._admitted.pop(request_id))
        if sequence.request.returns_frames:
            self._emit(Aside(request_id, self._network.pack_frames(frames)))
        if request_id in self._held_ends:
            self._held_ends[request_id] = end
            return None
        return end

    def _record_step(self, *, num_sequences: int, num_generated: int, now: float) -> None:
        seconds = now - self._step_started_at
        self._step_started_at = now
        self._launch_timer.record_step(seconds)
        if num_generated:
            audio_seconds = num_generated * self._network.frame_seconds / self._network.least_speed
            self._capacity = self._capacity.after_step(audio_seconds, seconds)
        self._counters.generated_tokens += num_generated
        self._counters.steps += 1
        self._counters.step_items += num_sequences
        self._counters.step_seconds += seconds
