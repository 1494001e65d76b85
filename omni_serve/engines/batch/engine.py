"""The engine for networks that are not autoregressive: batches many streams' pending items, earliest deadline first."""

import dataclasses
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from msgspec.structs import replace

from omni_serve.engines.batch.admission import Admission, FrameAdmission, JobAdmission
from omni_serve.engines.batch.network import BatchNetwork, Bypassable, Iterative, Outcome, Output, Running, Session
from omni_serve.engines.failure import failure
from omni_serve.pipeline.config import BatchStage
from omni_serve.pipeline.messages import Aside, Chunk, End, Open, StageStats
from omni_serve.pipeline.pacing import Playback, by_urgency
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import Emit, StageContext

_SMALL_BATCH_SHARE = 1 / 8
_SMALL_BATCH_ITEMS = 32
"""A batch is small if it has at most this many items, and at most that share of `max_batch`."""
_BUSY_WAIT_SECONDS = 0.003
"""The longest busy-wait for a small batch that holds a request's first audio.

If the engine returned instead, that audio would wait while another stage on the same thread launches its next step.
"""


@dataclass(slots=True, eq=False)
class _Stream:
    request_id: str
    playback: Playback
    inputs: list[Payload] = field(default_factory=list)
    """Payloads that have not been fed to the session yet."""
    end: End | None = None
    """Set once the previous stage has ended."""
    closed: bool = False
    """Whether the session has been told of that end."""
    output_tokens: int = 0
    chunk_seconds: float = 0.0
    slot: int | None = None
    session: Session | None = None


@dataclass(frozen=True, slots=True)
class _Batch:
    streams: list[_Stream]
    running: Running
    started_at: float
    busy_wait: bool
    is_full: bool

    def done(self) -> bool:
        while not self.running.done():
            if not self.busy_wait or time.monotonic() > self.started_at + _BUSY_WAIT_SECONDS:
                return False
            time.sleep(0)
        return True


class BatchEngine:
    def __init__(self, stage: BatchStage, network: str, emit: Emit) -> None:
        self._heartbeat = threading.Event()
        context = dataclasses.replace(StageContext.of(stage), heartbeat=self._heartbeat.set)
        self._name = stage.name
        self._emit = emit
        self._network: BatchNetwork[Any] = resolve_name(network)(context)
        self._needs_work = self._network.needs_work if isinstance(self._network, Bypassable) else lambda payload: True
        self._free_slots = list(range(context.max_concurrency))
        self._streams: dict[str, _Stream] = {}
        self._active: dict[str, _Stream] = {}  # Streams with new input, pending items or an end to pass on.
        self._batch: _Batch | None = None
        self._steps = 0
        self._step_items = 0
        self._step_seconds = 0.0
        self._admission: Admission = (
            JobAdmission(self._network.job_steps) if isinstance(self._network, Iterative) else FrameAdmission()
        )

    def open(self, message: Open) -> None:
        self._streams[message.request_id] = _Stream(message.request_id, message.playback)

    def feed(self, chunk: Chunk) -> None:
        stream = self._streams.get(chunk.request_id)
        if stream is None:
            return
        # A chunk that needs no work skips the queue, unless that would overtake an earlier chunk of its own request.
        if stream.session is None and not stream.inputs and chunk.payload and not self._needs_work(chunk.payload):
            self._emit(chunk)
            if chunk.end:
                self.cancel(chunk.request_id)
            return
        if chunk.payload is not None:
            stream.inputs.append(chunk.payload)
        stream.end = chunk.end
        self._active[chunk.request_id] = stream

    def skip(self, request_id: str, seconds: float) -> None:
        if stream := self._streams.get(request_id):
            stream.playback = stream.playback.after_skipping(seconds)

    def cancel(self, request_id: str) -> None:
        self._active.pop(request_id, None)
        stream = self._streams.pop(request_id, None)
        if stream and stream.slot is not None:
            self._free_slots.append(stream.slot)

    def step(self) -> bool:
        worked = self._batch is None and self._launch()
        if self._heartbeat.is_set():
            self._heartbeat.clear()
            worked = True
        if self._batch is None or not self._batch.done():
            return worked
        batch = self._batch
        self._batch = None
        now = time.monotonic()
        self._step_seconds += now - batch.started_at
        chunks = []
        for stream, outcome in zip(batch.streams, batch.running.result(), strict=True):
            if stream.request_id in self._streams:
                self._postprocess(stream, outcome, now)
            if isinstance(outcome, Output) and outcome.seconds:
                chunks.append((outcome.seconds, stream.request_id not in self._streams))
        self._admission.record(now - batch.started_at, chunks, was_full=batch.is_full)
        return True

    @property
    def busy(self) -> bool:
        return self._batch is not None

    def stats(self) -> StageStats:
        running = sum(stream.slot is not None for stream in self._streams.values())
        return StageStats(
            running=running,
            waiting=len(self._streams) - running,
            steps=self._steps,
            step_items=self._step_items,
            step_seconds=self._step_seconds,
        )

    def _launch(self) -> bool:
        """Fill a batch and start it. Returns whether any stream made progress, which one can without a batch."""
        now = time.monotonic()
        room = self._network.max_batch
        num_active = len(self._active)
        streams: list[_Stream] = []
        work = []
        newcomers: float | None = None
        max_streams = math.inf
        for stream in by_urgency(self._active.values(), now, self._admission.lead):
            session = self._feed_session(stream)
            if session is None:
                continue
            if not session.pending:
                self._postprocess(stream, None, now)
            elif room and len(streams) < max_streams:
                if stream.playback.awaits_first_sound:
                    if newcomers is None:
                        newcomers = self._admission.newcomers(self._listeners(now))
                    if newcomers <= 0:
                        continue
                    newcomers -= stream.playback.demand
                if stream.playback.live:
                    max_streams = self._admission.max_streams
                items = min(room, session.pending)
                streams.append(stream)
                work.append((session, items))
                room -= items
        if work:
            size = self._network.max_batch - room
            small = size <= min(_SMALL_BATCH_ITEMS, _SMALL_BATCH_SHARE * self._network.max_batch)
            busy_wait = small and any(stream.playback.awaits_first_sound for stream in streams)
            self._batch = _Batch(
                streams=streams,
                running=self._network.launch(work),
                started_at=now,
                busy_wait=busy_wait,
                is_full=not room,
            )
            self._steps += 1
            self._step_items += size
        return bool(work) or len(self._active) < num_active

    def _listeners(self, now: float) -> Iterator[_Stream]:
        """Those who are being heard. One that has run dry for want of input, such as live text, takes no capacity."""
        for stream in self._streams.values():
            runs_out_at = stream.playback.runs_out_at
            has_work = stream.slot is not None and stream.request_id in self._active
            if runs_out_at is not None and (runs_out_at > now or has_work):
                yield stream

    def _feed_session(self, stream: _Stream) -> Session | None:
        """Give a stream's new input to its session, and return that. None if it awaits a slot, or has just failed."""
        if stream.slot is None and not self._free_slots:
            return None
        try:
            if stream.session is None:
                stream.slot = self._free_slots.pop()
                stream.session = self._network.open(stream.slot)
            while stream.inputs:
                stream.session.feed(stream.inputs.pop(0))
            if stream.end and not stream.closed:
                stream.closed = True
                stream.session.close()
        except Exception as error:  # A bad payload fails its own request, and not the engine.
            self._fail(stream, error)
            return None
        return stream.session

    def _postprocess(self, stream: _Stream, outcome: Outcome, now: float) -> None:
        """Send on what a batch made for a stream, and the stream's end once nothing of it is left to run."""
        if isinstance(outcome, Exception):
            self._fail(stream, outcome)
            return
        has_new_input = stream.inputs or (stream.end and not stream.closed)
        drained = not (has_new_input or (stream.session and stream.session.pending))
        end = stream.end if drained else None
        if drained:
            del self._active[stream.request_id]
        outcome = outcome or Output(None)
        stream.output_tokens += outcome.tokens
        if end and stream.output_tokens:
            end = replace(end, output_tokens=stream.output_tokens)
        if outcome.seconds:
            stream.playback = stream.playback.after_sending(outcome.seconds, now)
            stream.chunk_seconds = outcome.seconds
        if outcome.aside is not None:
            self._emit(Aside(stream.request_id, outcome.aside))
        if outcome.payload is not None or end:
            self._emit(Chunk(stream.request_id, outcome.payload, end))
        if end:
            self.cancel(stream.request_id)

    def _fail(self, stream: _Stream, error: Exception) -> None:
        self.cancel(stream.request_id)
        self._emit(failure(self._name, stream.request_id, error))
        error.__traceback__ = None  # Its frames hold the error and the batch's tensors, in a cycle.
