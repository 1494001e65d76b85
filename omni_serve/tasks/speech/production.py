"""Makes the samples of one text, segment by segment, and queues them in order for its narration to encode."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from omni_serve.errors import GenerationError
from omni_serve.media.audio.encoders import Samples
from omni_serve.pipeline.channel import Channel
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.events import SegmentEnd, SegmentStart, SpeechUsage
from omni_serve.tasks.speech.audio_output import AudioOutput
from omni_serve.tasks.speech.segment_run import SegmentRun
from omni_serve.tasks.speech.speaker import Slot, Speaker, SpokenWords
from omni_serve.tasks.speech.text.splitter import TextSegment
from omni_serve.tasks.speech.text.tags import Pause, Style, mistake_at
from omni_serve.tasks.speech.text_feed import TextFeed

IDLE_SECONDS = 2.0
"""Live text that gives no new segment for this long gives up its admission slot and its encoder until one comes."""
MAX_VOICES = 16
MAX_PARALLEL_SEGMENTS = 32
_UNREAD_SEGMENTS = 2
"""The one being read, and the next."""

FindSpeaker = Callable[[Style], Awaitable[Speaker]]


class Idle:
    """Queued when the slot has been given up, for the reader to give up the encoder."""


@dataclass(frozen=True, slots=True)
class Untimed:
    """A segment whose words are to be timed. It is queued before the segment's end."""

    run: SegmentRun
    start: float
    """In the seconds of all the samples."""
    pieces: list[Samples]

    async def spoken_words(self, rate: int) -> SpokenWords:
        """Their times count from the segment's start."""
        align = self.run.speaker.align
        if align is None or not self.pieces:
            return self.run.timed_words
        return await align(np.concatenate(self.pieces), rate, self.run.text)


Produced = SegmentStart | Samples | Untimed | SegmentEnd | Idle | None


class Production:
    def __init__(
        self,
        *,
        speaker: Speaker,
        find_speaker: FindSpeaker,
        context: RequestContext,
        text: TextFeed,
        output: AudioOutput,
        max_frames: int | None,
    ) -> None:
        self.queue: Channel[Produced] = Channel()
        self.unread_segments = asyncio.Semaphore(_UNREAD_SEGMENTS)
        """The reader releases it for each segment that it has sent."""
        self.is_idle = False
        self._speakers: dict[str | None, Speaker] = {None: speaker}
        self._speaker = speaker
        self._rate = 1.0
        self._in_segments = False
        self._find_speaker = find_speaker
        self._context = context
        self._text = text
        self._output = output
        self._tracker = output.tracker
        self._max_frames = max_frames
        self._frames = 0
        self._forks_text_tokens = 0
        self._trims_silence = speaker.session.trims_silence  # Only the first segment is trimmed.
        self._ahead: deque[tuple[SegmentRun, list[Samples], asyncio.Task[None]]] = deque()

    @property
    def usage(self) -> SpeechUsage:
        sessions = [speaker.session for speaker in self._speakers.values()]
        text_tokens = self._forks_text_tokens + sum(session.text_tokens for session in sessions)
        return SpeechUsage(text_tokens, sum(session.audio_tokens for session in sessions), self._frames)

    async def speaker_for(self, style: Style) -> Speaker:
        """A voice keeps its session through the text, so that it sounds the same in all its lines."""
        name = style.voice and style.voice.lower()
        if name not in self._speakers:
            if len(self._speakers) > MAX_VOICES:
                raise mistake_at(style.position, f"a text may name {MAX_VOICES} voices.")
            self._speakers[name] = await self._find_speaker(style)
        return self._speakers[name]

    async def run(self, slot: Slot, in_segments: bool) -> None:
        """With `in_segments`, each segment's start is queued, and the slot is given up while no text comes."""
        self._in_segments = in_segments
        try:
            while True:
                if in_segments:
                    await self._wait_for_text(None)
                self.is_idle = False
                async with slot():
                    await self._output.open()
                    if await self._speak_while_text_comes(IDLE_SECONDS if in_segments else None):
                        return
                self.is_idle = True
                self.queue.put(Idle())
        finally:
            self.queue.put(None)
            while self._ahead:
                discard(self._ahead.pop()[2])

    async def _speak_while_text_comes(self, patience: float | None) -> bool:
        """True when the narration is over, and False when its text has stopped coming."""
        while await self._wait_for_text(patience):
            piece = self._text.take()
            if isinstance(piece, TextSegment) and await self._start_ahead(piece):
                continue
            while self._ahead:
                await self._emit_oldest()
            if piece is None:
                return True
            if isinstance(piece, Style):
                self._speaker = await self.speaker_for(piece)
                self._rate = piece.rate
                self._text.read_as(self._speaker.longest_segment, self._speaker.reading)
                continue
            await self._wait_for_reader()
            if isinstance(piece, Pause):
                self._pause(piece.seconds)
            elif not await self._speak_segment(piece):
                self._context.truncated = True
                return True
        return False

    async def _wait_for_text(self, seconds: float | None) -> bool:
        began = time.monotonic()
        came = await self._text.wait(seconds)
        self._tracker.waited_for_input(began)
        return came

    async def _wait_for_reader(self) -> None:
        began = time.monotonic()
        await self.unread_segments.acquire()
        self._tracker.waited_for_input(began)

    def _announce(self, text: str) -> None:
        if self._in_segments:  # Any other reader would wake for nothing.
            self.queue.put(SegmentStart(text))

    def _pause(self, seconds: float) -> None:
        self._announce("")
        self._emit(np.zeros(round(seconds * self._output.source_rate), np.int16))
        self.queue.put(SegmentEnd(""))

    async def _speak_segment(self, segment: TextSegment) -> bool:
        """Returns False if the rest of the text must be dropped, because a limit on frames was reached."""
        frames_left = None if self._max_frames is None else self._max_frames - self._frames
        if frames_left is not None and frames_left <= 0:
            return False
        run = SegmentRun(self._speaker, self._speaker.session, self._rate, self._context, self._output)
        await run.begin(segment, frames_left, self._text)
        began = time.monotonic()
        start = self._context.audio_seconds
        was_complete = run.is_complete
        pieces: list[Samples] = []

        def emit_and_keep(samples: Samples) -> None:
            pieces.append(samples)
            self._emit(samples)

        self._announce(run.text)
        await run.generate(self._text, emit_and_keep if run.speaker.align else self._emit, self._trims_silence)
        self._trims_silence = False
        if was_complete and (seconds := self._context.audio_seconds - start):
            self._context.metrics.real_time_factor.observe((time.monotonic() - began) / seconds)
        self._finish(run, start, pieces)
        return not run.has_text_left

    async def _start_ahead(self, segment: TextSegment) -> bool:
        """Starts a segment beside those before it, if nobody is listening and its voice no longer depends on them."""
        admission = self._context.admission
        if self._tracker.playback.live or self._max_frames or self._trims_silence or admission is None:
            return False
        # Half of the free slots stay free, so that a listener who arrives never waits for a segment to end.
        width = min(MAX_PARALLEL_SEGMENTS, (admission.slots - admission.in_flight) // (2 * admission.in_flight or 1))
        if width < 2 or self._speaker is not self._speakers[None] or (session := self._speaker.session.fork()) is None:
            return False
        while len(self._ahead) >= width:
            await self._emit_oldest()
        run = SegmentRun(self._speaker, session, self._rate, self._context, self._output)
        await run.begin(segment, None, self._text)
        pieces: list[Samples] = []
        self._ahead.append((run, pieces, asyncio.create_task(run.generate(self._text, pieces.append, False))))
        return True

    async def _emit_oldest(self) -> None:
        await self._wait_for_reader()
        await self._ahead[0][2]
        run, pieces = self._ahead.popleft()[:2]
        start = self._context.audio_seconds
        self._announce(run.text)
        for samples in pieces:
            self._emit(samples)
        self._forks_text_tokens += run.session.text_tokens
        self._finish(run, start, pieces)

    def _finish(self, run: SegmentRun, start: float, pieces: list[Samples]) -> None:
        context = self._context
        if not context.audio_seconds:
            raise GenerationError("The model made no audio.")
        context.spoken_segments.append((self._text.written_form(run.text), context.audio_seconds - start))
        context.progress = self._text.progress
        self._frames += run.end.output_tokens
        truncated = run.end.truncated or run.session.ended_early(run.end)
        context.truncated |= truncated
        if self._text.words is not None:
            self.queue.put(Untimed(run, start, [piece for piece in pieces if len(piece)]))
        self.queue.put(SegmentEnd(run.text, truncated))

    def _emit(self, samples: Samples) -> None:
        if len(samples):
            self._tracker.generated(len(samples) / self._output.source_rate)
            self.queue.put(samples)


def discard(task: asyncio.Task[object]) -> None:
    """Cancels a task or, if it has failed, marks its error as seen: nobody has a use for it any more."""
    if not task.cancel() and not task.cancelled():
        task.exception()
