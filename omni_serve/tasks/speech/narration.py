"""Speaks one text of any length, at most a few segments ahead of its reader.

Its `Production` runs in a task of its own and queues samples. The reader encodes them, and times their words.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from omni_serve.errors import GenerationError
from omni_serve.media.audio.encoders import Samples
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.events import AudioChunk, SegmentEnd, SegmentStart, SpeechUsage, WordTimes
from omni_serve.tasks.speech.production import FindSpeaker, Idle, Production, Untimed, discard
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.tasks.speech.speaker import Slot, Speaker, SpokenWords
from omni_serve.tasks.speech.text.tags import styles_in
from omni_serve.tasks.speech.text_feed import TextFeed
from omni_serve.tasks.speech.word_times import WordTimer

UNFINISHED_SECONDS = 10.0
"""A live segment that gets no more text for this long is ended, because its generation holds a KV cache."""
_MAX_UNTIMED_SEGMENTS = 4
"""Audio may run this far ahead of its word times."""


class Narration:
    def __init__(
        self,
        speaker: Speaker,
        find_speaker: FindSpeaker,
        context: RequestContext,
        options: SpeechOptions,
        text: TextFeed,
        live: bool,
    ) -> None:
        """`live` says that somebody listens while it is being made."""
        self.context = context
        self.text = text
        self.session = speaker.session
        self.output = speaker.speech.audio_output(context, options, live)
        self._production = Production(
            speaker=speaker,
            find_speaker=find_speaker,
            context=context,
            text=text,
            output=self.output,
            max_frames=options.max_new_tokens,
        )
        self._speed = options.speed
        self._timer = None if text.words is None else WordTimer(text.words)
        self._untimed: deque[tuple[Untimed, asyncio.Task[SpokenWords]]] = deque()
        context.seed = speaker.session.seed
        context.words = None if text.words is None else []

    @property
    def usage(self) -> SpeechUsage:
        return self._production.usage

    async def set_whole_text(self, text: str) -> None:
        """Refuses a mistake in its tags, or a voice that is not there, before any audio is made."""
        for style in styles_in(text) if self.text.reads_tags else ():
            await self._production.speaker_for(style)
        self.text.add(text)
        self.text.close()

    async def as_one_file(self, slot: Slot) -> AsyncGenerator[AudioChunk | WordTimes, None]:
        """Closing the generator cancels the work."""
        production = self._production
        with self._producing(slot, in_segments=False):
            pieces: list[Samples] = []
            segments = 0
            while (item := await production.queue.get()) is not None:
                if isinstance(item, np.ndarray):
                    if self.output.tracker.must_share_turns and sum(map(len, pieces)) >= self.output.source_rate:
                        async for chunk in self.output.write(pieces):  # A second or more. The rest can wait again.
                            yield chunk
                        pieces = []
                    if not pieces:
                        await self.output.tracker.wait_for_turn()
                    pieces.append(item)
                elif isinstance(item, Untimed):
                    self._start_timing(item)
                segments += isinstance(item, SegmentEnd)
                # All that is waiting goes to the encoder together, so that a busy server sends fewer messages.
                if production.queue.is_empty:
                    async for chunk in self.output.write(pieces):
                        yield chunk
                    while self._untimed and (self._untimed[0][1].done() or len(self._untimed) > _MAX_UNTIMED_SEGMENTS):
                        yield await self._time_oldest()
                    for _ in range(segments):
                        production.unread_segments.release()
                    pieces = []
                    segments = 0
            # The producer has ended. If it failed, the audio so far is sent, but the file is not finished.
            is_whole = self._producer.exception() is None
            if self._untimed and is_whole:
                async for chunk in self.output.write(pieces):
                    yield chunk
                pieces = []
                while self._untimed:
                    yield await self._time_oldest()
            async for chunk in self.output.write(pieces, last=is_whole):
                yield chunk
            await self._producer

    async def as_segments(self, slot: Slot) -> AsyncGenerator[SegmentStart | AudioChunk | WordTimes | SegmentEnd, None]:
        """As `as_one_file`, with a file for each segment. Between files, it holds nothing while it waits for text."""
        production = self._production
        self.text.unfinished_seconds = UNFINISHED_SECONDS
        with self._producing(slot, in_segments=True):
            while (item := await production.queue.get()) is not None:
                if isinstance(item, SegmentStart):
                    yield item
                elif isinstance(item, Idle):
                    if production.is_idle:
                        self.output.close()
                elif isinstance(item, Untimed):
                    self._start_timing(replace(item, start=0.0))
                elif isinstance(item, SegmentEnd):
                    async for chunk in self.output.write([], last=True):
                        yield chunk
                    if self._untimed:
                        yield await self._time_oldest()
                    yield replace(item, final_header=self.output.final_header)
                    production.unread_segments.release()
                else:
                    async for chunk in self.output.write([item]):
                        yield chunk
            await self._producer

    @contextmanager
    def _producing(self, slot: Slot, in_segments: bool) -> Iterator[None]:
        self._producer = asyncio.create_task(self._production.run(slot, in_segments))
        try:
            yield
        finally:
            discard(self._producer)
            del self._producer  # Its error's traceback refers to this narration, which would make a cycle.
            while self._untimed:
                discard(self._untimed.pop()[1])
            self.output.close()

    def _start_timing(self, segment: Untimed) -> None:
        self._untimed.append((segment, asyncio.create_task(segment.spoken_words(self.output.source_rate))))

    async def _time_oldest(self) -> WordTimes:
        assert self._timer is not None
        assert self.context.words is not None
        spoken = await self._untimed[0][1]
        segment = self._untimed.popleft()[0]
        text = segment.run.text
        if not spoken and any(map(str.isalnum, text)):
            raise GenerationError("The words of a segment could not be timed.")
        timed = [
            (word, (segment.start + start) / self._speed, (segment.start + end) / self._speed)
            for word, start, end in spoken or [(text, 0.0, 0.0)]
        ]
        words = self._timer.add_segment(text, timed)
        self.context.words += words
        return WordTimes(words)
