"""Turns the caller's audio into turns: when the client commits it, or when voice activity detection finds one."""

import asyncio
from dataclasses import dataclass, field

from omni_serve.entrypoints.realtime.call import Call
from omni_serve.entrypoints.realtime.config import MAX_PREFIX_MS, SemanticVad, TurnDetection
from omni_serve.entrypoints.realtime.input_audio import (
    MAX_BUFFER_SECONDS,
    RATE,
    SAMPLES_PER_MS,
    Decoder,
    InputBuffer,
    as_floats,
)
from omni_serve.entrypoints.realtime.items import Item, Part
from omni_serve.entrypoints.realtime.outbox import new_id
from omni_serve.entrypoints.realtime.prompt import SILENT_TURN
from omni_serve.entrypoints.realtime.responder import Responder
from omni_serve.entrypoints.realtime.transcriber import Transcriber
from omni_serve.entrypoints.realtime.turn_policy import (
    MAX_TURN_MS,
    ONSET_MS,
    Change,
    SpeechTracker,
    silence_range_ms,
    sounds_finished,
)
from omni_serve.entrypoints.realtime.voice_activity import MAX_FRAMES, VadScorer, VadState
from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.silero import FRAME_SAMPLES

MIN_COMMIT_MS = 100
_MAX_UNSCORED = 60 * RATE
"""A caller who sends audio faster than it is listened to is made to wait."""
_KEPT_BETWEEN_TURNS = (MAX_PREFIX_MS + ONSET_MS) * SAMPLES_PER_MS


@dataclass(slots=True)
class _Turn:
    start: int
    """Its position in the buffer, with the padding."""
    item_id: str = field(default_factory=lambda: new_id("item"))
    item: Item | None = None
    """Set while the caller pauses: the turn so far, which is being transcribed."""


class Listener:
    def __init__(self, call: Call, scorer: VadScorer, transcriber: Transcriber, responder: Responder) -> None:
        self.buffer = InputBuffer()
        self._call = call
        self._scorer = scorer
        self._transcriber = transcriber
        self._responder = responder
        self._decoder = Decoder(call.config.audio.input.format)
        self._detecting: asyncio.Task[None] | None = None
        self._tracker = SpeechTracker()
        self._turn: _Turn | None = None
        self._position = 0  # How far voice activity detection has come.
        self._quiet_since = 0  # The position at which the caller or the assistant last spoke.
        self._responses_at_timeout = 0
        self._appended = asyncio.Event()
        self._scored = asyncio.Event()
        self._restart_detection()

    def reconfigure(self) -> None:
        """After the session's settings have changed. Audio that came before keeps its format."""
        settings = self._call.config.audio.input
        if settings.format.type != self._decoder.format.type:
            self.buffer.add(self._decoder.flush())
            self._decoder = Decoder(settings.format)
        if (settings.turn_detection is None) != (self._detecting is None):
            self._restart_detection()

    async def append(self, data: bytes) -> None:
        self._transcriber.check_can_hear("audio")
        seconds = len(data) / self._decoder.format.bytes_per_second
        if self._detecting is None and (self.buffer.end - self.buffer.start) / RATE + seconds > MAX_BUFFER_SECONDS:
            message = f"The input buffer holds at most {MAX_BUFFER_SECONDS} s. Commit or clear it, and send this again."
            raise InvalidRequestError("audio", message, "input_audio_buffer_full")
        async for samples in self._decoder.decode(data):
            self.buffer.add(samples)
            if self.buffer.end - self._position >= FRAME_SAMPLES:
                self._appended.set()
            while self._detecting and not self._detecting.done() and self.buffer.end - self._position > _MAX_UNSCORED:
                self._scored.clear()
                await self._scored.wait()

    async def commit(self) -> None:
        await self._transcriber.wait_for_room()
        buffer = self.buffer
        buffer.add(self._decoder.flush())
        turn = self._turn or _Turn(buffer.start)
        length_ms = (buffer.end - turn.start) // SAMPLES_PER_MS
        if length_ms < MIN_COMMIT_MS:
            message = f"The input buffer holds {length_ms} ms of audio, and a turn needs {MIN_COMMIT_MS}."
            raise InvalidRequestError(None, message, "input_audio_buffer_commit_empty")
        part = self._transcriber.start(buffer.read(turn.start, buffer.end), is_speech=False)
        self._start_afresh()
        self._add_turn(Item(type="message", id=turn.item_id, role="user", content=[part]))

    def clear(self) -> None:
        self.buffer.add(self._decoder.flush())
        self._start_afresh()
        self._call.outbox.emit("input_audio_buffer.cleared")

    def reserves(self, item_id: str | None) -> bool:
        """Whether the client has been told that the turn in progress will have this id."""
        return self._turn is not None and self._turn.item_id == item_id

    def close(self) -> None:
        """So that a transcript that is just arriving drafts no reply."""
        self._turn = None

    def _start_afresh(self) -> None:
        self.buffer.discard_before(self.buffer.end)
        self._restart_detection()

    def _restart_detection(self) -> None:
        if self._detecting is not None:
            self._detecting.cancel()
        if self._turn is not None:  # Clients wait for the end of speech that has started.
            self._drop_guess(self._turn)
            self._announce_stop(self._turn, self.buffer.end)
        self._turn = None
        self._tracker = SpeechTracker()
        self._position = self.buffer.start
        self._quiet_since = self.buffer.start
        self._detecting = self._call.spawn(self._detect()) if self._call.config.audio.input.turn_detection else None

    async def _detect(self) -> None:
        """Time here is that of the audio, so a file that is sent at once has the same turns as a live caller."""
        state = VadState()
        try:
            while True:
                while self.buffer.end - self._position < FRAME_SAMPLES:
                    self._appended.clear()
                    await self._appended.wait()
                frames = min(MAX_FRAMES, (self.buffer.end - self._position) // FRAME_SAMPLES)
                samples = self.buffer.read(self._position, self._position + frames * FRAME_SAMPLES)
                for probability in await self._scorer.score(state, as_floats(samples)):
                    self._position += FRAME_SAMPLES
                    await self._step(probability)
                self._scored.set()
        finally:
            self._scored.set()

    async def _step(self, probability: float) -> None:
        detection = self._call.config.audio.input.turn_detection
        assert detection is not None
        change = self._tracker.step(probability, detection.threshold)
        if change is Change.STARTED:
            self._begin_turn(detection)
        turn = self._turn
        if turn is None:
            self.buffer.discard_before(self._position - _KEPT_BETWEEN_TURNS)
            self._watch_for_idleness(detection)
            return
        if change is Change.RESUMED:
            self._drop_guess(turn)
        elif change is Change.PAUSED:
            await self._guess(turn)
        if await self._is_over(turn, detection):
            await self._end_turn(turn, detection)

    def _begin_turn(self, detection: TurnDetection) -> None:
        onset = self._position - self._tracker.length_ms * SAMPLES_PER_MS
        turn = _Turn(max(self.buffer.start, onset - detection.prefix_padding_ms * SAMPLES_PER_MS))
        self._turn = turn
        start_ms = turn.start // SAMPLES_PER_MS
        self._call.outbox.emit("input_audio_buffer.speech_started", item_id=turn.item_id, audio_start_ms=start_ms)
        if detection.interrupt_response:
            self._responder.interrupt()

    async def _guess(self, turn: _Turn) -> Item:
        """Takes the turn to be over: transcribes it, and drafts the reply, while the silence confirms that."""
        await self._transcriber.wait_for_room()
        part = self._transcriber.start(self.buffer.read(turn.start, self._position), is_speech=True)
        turn.item = Item(type="message", id=turn.item_id, role="user", content=[part])
        assert part.transcription is not None
        part.transcription.add_done_callback(lambda _: self._draft_reply(turn))
        if part.samples is not None:
            self._draft_reply(turn)
        return turn.item

    def _draft_reply(self, turn: _Turn) -> None:
        detection = self._call.config.audio.input.turn_detection
        if turn is not self._turn or turn.item is None or not (detection and self._answers(detection)):
            return
        part = turn.item.content[0]
        is_doubtful = isinstance(detection, SemanticVad) and not _sounds_finished(part)
        if (part.samples is not None or part.words) and not is_doubtful:
            self._responder.draft(turn.item)

    def _drop_guess(self, turn: _Turn) -> None:
        if turn.item is not None:
            transcription = turn.item.content[0].transcription
            assert transcription is not None
            transcription.cancel()
            turn.item = None
            self._responder.drop_draft()

    async def _is_over(self, turn: _Turn, detection: TurnDetection) -> bool:
        shortest, longest = silence_range_ms(detection)
        if self._tracker.silence_ms >= longest or self._tracker.length_ms >= MAX_TURN_MS:
            return True
        if self._tracker.silence_ms < shortest:
            return False
        assert turn.item is not None  # Only semantic_vad has a range, and it begins after the pause.
        part = turn.item.content[0]
        assert part.transcription is not None
        if not part.transcription.done():
            await asyncio.wait([part.transcription])
        return _sounds_finished(part)

    async def _end_turn(self, turn: _Turn, detection: TurnDetection) -> None:
        item = turn.item or await self._guess(turn)
        self._turn = None
        self._tracker = SpeechTracker()
        self._quiet_since = self._position
        self.buffer.discard_before(self._position)
        self._announce_stop(turn, self._position)
        self._add_turn(item)
        if self._answers(detection):
            self._responder.answer(item)

    def _watch_for_idleness(self, detection: TurnDetection) -> None:
        """Once for each response that the caller does not answer."""
        if detection.idle_timeout_ms is None or self._responder.is_busy:
            self._quiet_since = self._position
            return
        is_due = self._position - self._quiet_since >= detection.idle_timeout_ms * SAMPLES_PER_MS
        if is_due and self._responder.num_finished > self._responses_at_timeout:
            self._responses_at_timeout = self._responder.num_finished
            item = Item(type="message", role="user", content=[Part("input_audio", text=SILENT_TURN)])
            self._call.outbox.emit(
                "input_audio_buffer.timeout_triggered",
                item_id=item.id,
                audio_start_ms=self._quiet_since // SAMPLES_PER_MS,
                audio_end_ms=self._position // SAMPLES_PER_MS,
            )
            self._add_turn(item)
            if self._answers(detection):
                self._responder.answer(item)

    def _answers(self, detection: TurnDetection) -> bool:
        return detection.create_response and self._call.chat is not None

    def _announce_stop(self, turn: _Turn, position: int) -> None:
        end_ms = position // SAMPLES_PER_MS
        self._call.outbox.emit("input_audio_buffer.speech_stopped", item_id=turn.item_id, audio_end_ms=end_ms)

    def _add_turn(self, item: Item) -> None:
        conversation = self._call.conversation
        previous_id = conversation.items[-1].id if conversation.items else None
        self._call.outbox.emit("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_id)
        conversation.add(item)
        self._transcriber.report_when_done(item)


def _sounds_finished(part: Part) -> bool:
    """True also while there is no transcript to say otherwise."""
    return sounds_finished(part.words, part.transcript.language if part.transcript else None)
