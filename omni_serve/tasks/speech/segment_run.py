"""One segment's way through the stages of its speaker's model."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from omni_serve.media.audio.encoders import Samples
from omni_serve.media.audio.formats import AudioFormat, Conversion
from omni_serve.media.audio.silence import SilenceTrimmer
from omni_serve.pipeline.encoding.process import EncoderStream
from omni_serve.pipeline.generation import Generation
from omni_serve.pipeline.messages import Audio, End, Progress
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.speech.adapter import SpeechSession
from omni_serve.tasks.speech.audio_output import AudioOutput
from omni_serve.tasks.speech.speaker import Speaker, SpokenWords
from omni_serve.tasks.speech.text.splitter import TextSegment
from omni_serve.tasks.speech.text_feed import TextFeed
from omni_serve.tasks.speech.word_times import TimedWords


class SegmentRun:
    def __init__(
        self, speaker: Speaker, session: SpeechSession, rate: float, context: RequestContext, output: AudioOutput
    ) -> None:
        """`session` is the speaker's or a fork of it. `rate` is a change of tempo, on top of the request's `speed`."""
        self.speaker = speaker
        self.session = session
        self.end = End()
        self.has_text_left = False
        """Whether the generation ended before its text did."""
        self.timed_words: SpokenWords = []
        """From a model that times its own words. They count from the start of the samples that it gave."""
        self._rate = rate
        self._context = context
        self._output = output
        self._tracker = output.tracker
        self._model_rate = speaker.speech.capabilities.sample_rate
        self._parts: list[str] = []
        self._is_complete = False
        self._timed_seconds = 0.0

    @property
    def text(self) -> str:
        """As much of it as has been written."""
        return "".join(self._parts).strip()

    async def begin(self, segment: TextSegment, frames_left: int | None, feed: TextFeed) -> None:
        """Returns once the model has enough of the text to start."""
        began = time.monotonic()
        while True:
            self._parts.append(segment.text)
            self._is_complete = segment.last
            if (payload := self.session.say(segment, frames_left)) is not None:
                break
            segment = await feed.more()
        if len(self._parts) > 1:
            self._tracker.waited_for_input(began)
        self._payload = payload

    @property
    def is_complete(self) -> bool:
        """Whether all of its text is there."""
        return self._is_complete

    async def generate(self, feed: TextFeed, emit: Callable[[Samples], None], trims_silence: bool) -> None:
        """`emit` gets samples at the narration's rate and the segment's tempo."""
        trimmer = SilenceTrimmer(self._model_rate) if trims_silence else None
        async with self.speaker.slot():
            converter = await self._open_converter()
            try:
                payload: Payload | None = self._payload
                while payload is not None:
                    await self._run_generation(payload, feed, emit, trimmer, converter)
                    payload = self.session.follow_up(self.end)
                rest = trimmer.held if trimmer else np.zeros(0, np.int16)
                emit(await _convert(converter, rest, last=True) if converter else rest)
            finally:
                if converter:
                    converter.close()
        dropped = trimmer.dropped / self._model_rate if trimmer else 0.0
        self.timed_words = [
            (text, max(0.0, start - dropped) / self._rate, max(0.0, end - dropped) / self._rate)
            for text, start, end in self.timed_words
        ]

    @property
    def _playback(self) -> Playback:
        playback = self._tracker.playback
        return playback if self._rate == 1 else replace(playback, speed=playback.speed * self._rate)

    async def _open_converter(self) -> EncoderStream | None:
        if self._rate == 1 and self._model_rate == self._output.source_rate:
            return None
        conversion = Conversion(self._model_rate, AudioFormat("pcm", self._output.source_rate), self._rate)
        speech = self.speaker.speech
        return await speech.encoders.open(conversion, self._playback, speech.name, is_admitted=True)

    async def _run_generation(
        self,
        payload: Payload,
        feed: TextFeed,
        emit: Callable[[Samples], None],
        trimmer: SilenceTrimmer | None,
        converter: EncoderStream | None,
    ) -> None:
        generation = self.speaker.speech.generate(self._context.next_generation_id(), self._playback)
        generation.on_aside = self._on_aside
        is_live = not self._is_complete

        def samples_of(output: Payload) -> Samples:
            self._tracker.held_up_by_caller |= is_live
            samples = Audio.unpack(output).samples
            return samples if trimmer is None or trimmer.done else self._trim(samples, trimmer, generation)

        if converter is None:
            generation.on_output = lambda output: emit(samples_of(output))
        generation.feed(payload, last=not is_live)
        feeder = asyncio.create_task(self._feed_live_text(generation, feed)) if is_live else None
        try:
            async for output in generation:
                samples = samples_of(output)
                emit(await _convert(converter, samples, last=False) if converter else samples)
            assert generation.end is not None
            self.end = generation.end
            self.has_text_left |= not self._is_complete
        finally:
            generation.close()
            self._is_complete = True
            if feeder is not None:
                feeder.cancel()

    async def _feed_live_text(self, generation: Generation, feed: TextFeed) -> None:
        while not self._is_complete:
            part = await feed.more()
            self._parts.append(part.text)
            self._is_complete = part.last
            generation.feed(self.session.say(part, None), last=part.last)

    def _on_aside(self, aside: Payload) -> None:
        if Progress.matches(aside):
            self._context.progress = Progress.unpack(aside)
        elif TimedWords.matches(aside):
            words = TimedWords.unpack(aside)
            for text, start, end in zip(words.texts, words.starts, words.ends, strict=True):
                self.timed_words.append((text, self._timed_seconds + start, self._timed_seconds + end))
            self._timed_seconds += words.seconds
        else:
            self._context.details |= self.session.note(aside)

    def _trim(self, samples: Samples, trimmer: SilenceTrimmer, generation: Generation) -> Samples:
        before = trimmer.dropped
        samples = trimmer.trim(samples)
        if trimmer.dropped > before:
            generation.skip((trimmer.dropped - before) / self._model_rate)
        return samples


async def _convert(converter: EncoderStream, samples: Samples, last: bool) -> Samples:
    if not (len(samples) or last):
        return samples
    converter.send(samples.tobytes(), last)
    pieces = []
    while converter.busy:
        pieces.append((await converter.answer()).data)
    return np.frombuffer(b"".join(pieces), np.int16)
