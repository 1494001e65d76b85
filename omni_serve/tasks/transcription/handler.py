"""Serves transcription requests on one model: recordings of any length, many windows at a time."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.recordings import Findings
from omni_serve.media.audio.silero import load_streaming_model
from omni_serve.media.audio.speech_windows import SpeechWindow, cut_windows
from omni_serve.pipeline.generation import Generate
from omni_serve.pipeline.messages import Progress
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.events import TranscriptionDone
from omni_serve.tasks.languages import match_language
from omni_serve.tasks.transcription.adapter import (
    TRANSCRIPTION_RATE,
    TranscriptionAdapter,
    TranscriptionOptions,
    TranscriptSegment,
    Window,
    Word,
)
from omni_serve.tasks.transcription.recording import Recording, open_recording
from omni_serve.tasks.transcription.request import TranscriptionRequest
from omni_serve.tasks.transcription.segments import split_by_words, whole_window
from omni_serve.tasks.transcription.window_transcriber import HeardWindow, WindowTranscriber
from omni_serve.tasks.transcription.word_times import fit_to_sound
from omni_serve.tasks.uploads import Uploads, Wave

_WINDOWS_AT_ONCE = 32
"""Of all recordings together, not counting each one's first. A window's samples take 2 MB."""
_DOUBTFUL_LANGUAGE_PROB = 0.5
_DOUBTFUL_LANGUAGE_SECONDS = 8.0
"""In less speech than this, a language that is detected with less than that probability is often the wrong one."""

TranscriptionEvent = TranscriptSegment | TranscriptionDone


class TranscriptionHandler:
    def __init__(self, adapter: TranscriptionAdapter, generate: Generate, uploads: Uploads) -> None:
        self._uploads = uploads
        self._adapter = adapter
        self.window_seconds = adapter.window_seconds
        self.languages = adapter.languages
        self.translates = adapter.translates
        self._generate = generate
        self._background = asyncio.Semaphore(_WINDOWS_AT_ONCE)

    async def transcribe(
        self, context: RequestContext, request: TranscriptionRequest
    ) -> AsyncGenerator[TranscriptionEvent, None]:
        """The segments in order, then a TranscriptionDone. Closing the generator cancels the work."""
        options = self.with_own_languages(request.options())
        if options.translate and not self._adapter.translates:
            message = "This model was not trained to translate. Serve one that was, such as openai/whisper-large-v3."
            raise InvalidRequestError("model", message)
        context.ignored_fields = request.ignored_fields()
        seconds = self._adapter.window_seconds
        async with (
            context.slot(),
            open_recording(self._uploads, request.file, "file", seconds, options.find_speech) as recording,
            aclosing(self._transcribe(context, recording, options)) as events,
        ):
            async for event in events:
                yield event

    async def transcribe_wave(
        self, context: RequestContext, wave: Wave, options: TranscriptionOptions
    ) -> AsyncGenerator[TranscriptionEvent, None]:
        """For a caller that holds a slot already."""
        window_seconds = self._adapter.window_seconds
        seconds = len(wave) / TRANSCRIPTION_RATE
        if options.find_speech or seconds > window_seconds:
            windows = await self._uploads.processes.run(cut_windows, wave, window_seconds, options.find_speech)
        else:
            windows = [SpeechWindow(0, len(wave), speech=((0, len(wave)),))]
        async with aclosing(self._transcribe(context, Recording(wave, Findings(windows, seconds)), options)) as events:
            async for event in events:
                yield event

    async def align(self, context: RequestContext, wave: Wave, text: str, language: str) -> list[Word]:
        """Times the words of a text that `wave` is known to say. For a caller that holds a slot already."""
        window = Window(wave)
        if window.seconds > self._adapter.window_seconds:
            raise InvalidRequestError(None, f"At most {self._adapter.window_seconds:g} s can be timed at once.")
        code = match_language(language, self._adapter.languages)
        if code is None:
            raise InvalidRequestError("language", "Timing a text needs its `language`.")
        words = await self._adapter.align(window, text, code, partial(self._run_chain, context))
        return fit_to_sound(words, wave, speech=[(0, len(wave))])

    async def warm_up(self, context: RequestContext) -> None:
        """Loads Silero for uploads and for live calls, and takes the model through detection and timing."""
        await asyncio.to_thread(load_streaming_model)
        hum = np.sin(np.arange(TRANSCRIPTION_RATE // 10, dtype=np.float32) / 20)
        for find_speech in (True, False):
            options = TranscriptionOptions(timed=True, find_speech=find_speech)
            async for _ in self.transcribe_wave(context, hum, options):
                pass

    async def _transcribe(
        self, context: RequestContext, recording: Recording, options: TranscriptionOptions
    ) -> AsyncGenerator[TranscriptionEvent, None]:
        transcriber = WindowTranscriber(self._adapter, partial(self._run_chain, context), recording)
        spoken_seconds: Counter[str] = Counter()
        last_language = None
        async with aclosing(self._hear_in_order(transcriber, recording, options)) as heard_windows:
            async for heard in heard_windows:
                parts = [heard]
                if last_language and _has_doubtful_language(heard, last_language):
                    parts = await transcriber.hear(heard.window, replace(options, language=last_language), True)
                for window, transcript in parts:
                    start = window.start / TRANSCRIPTION_RATE
                    end = window.stop / TRANSCRIPTION_RATE
                    context.truncated |= transcript.truncated
                    context.progress = Progress("transcribing", round(end), round(recording.seconds))
                    last_language = transcript.language
                    spoken_seconds[last_language] += window.stop - window.start
                    if options.timed and transcript.words:
                        for segment in split_by_words(transcript, start):
                            yield segment
                    else:
                        yield whole_window(transcript, start, end)
        if recording.damage:
            context.warnings.append(f"`file` {recording.damage.describe()}")
        languages = tuple(language for language, _ in spoken_seconds.most_common())
        language = languages[0] if languages else options.language
        yield TranscriptionDone(language, recording.seconds, languages, tuple(context.warnings))

    async def _hear_in_order(
        self, transcriber: WindowTranscriber, recording: Recording, options: TranscriptionOptions
    ) -> AsyncGenerator[HeardWindow, None]:
        """Later windows run while an earlier one is awaited, so that the engine always has a batch."""
        started: asyncio.Queue[asyncio.Task[list[HeardWindow]] | None] = asyncio.Queue()
        running: set[asyncio.Task[list[HeardWindow]]] = set()
        room = asyncio.Semaphore(_WINDOWS_AT_ONCE)  # A caller that stops reading stops the work this far ahead.

        async def hear(window: SpeechWindow, background: bool) -> list[HeardWindow]:
            async with self._background if background else nullcontext():
                return await transcriber.hear(window, options, background)

        async def start_all() -> None:
            background = False
            try:
                while await room.acquire() and (window := await recording.next_window()):
                    task = asyncio.create_task(hear(window, background))
                    running.add(task)
                    started.put_nowait(task)
                    background = True
            finally:
                started.put_nowait(None)

        starter = asyncio.create_task(start_all())
        try:
            while task := await started.get():
                await asyncio.wait([task, starter], return_when=asyncio.FIRST_COMPLETED)
                if starter.done():
                    await starter  # If the decoder has failed, the windows before that are not worth waiting for.
                for heard in await task:
                    yield heard
                running.discard(task)
                room.release()
            await starter
        finally:
            for unfinished in (starter, *running):
                unfinished.cancel()
            await asyncio.gather(starter, *running, return_exceptions=True)
            running.clear()
            del starter, unfinished  # An error's traceback holds this frame, which would make a cycle.
            task = None
            while not started.empty():
                started.get_nowait()

    def with_own_languages(self, options: TranscriptionOptions) -> TranscriptionOptions:
        """With the caller's spellings replaced by the model's codes. Raises for a language that the model lacks."""
        language = match_language(options.language, self._adapter.languages)
        return replace(options, language=language, languages=self._known_languages(options.languages))

    def _known_languages(self, given: tuple[str, ...]) -> tuple[str, ...]:
        """The model's codes for those of the caller's `languages` that it has. Empty if one of them is `auto`."""
        known = []
        for spelling in given:
            with suppress(InvalidRequestError):
                code = match_language(spelling, self._adapter.languages)
                if code is None:
                    return ()
                known.append(code)
        if given and not known:
            message = f"This model has none of these `languages`. Use {', '.join(self._adapter.languages)}."
            raise InvalidRequestError("languages", message)
        return tuple(dict.fromkeys(known))

    async def _run_chain(self, context: RequestContext, payload: Payload) -> Payload:
        generation = self._generate(context.next_generation_id(), Playback(context.arrived_at, live=False))
        try:
            generation.feed(payload, last=True)
            (answer,) = [output async for output in generation]
            return answer
        finally:
            generation.close()


def _has_doubtful_language(heard: HeardWindow, language_before: str) -> bool:
    transcript = heard.transcript
    is_unsure = transcript.language_prob is not None and transcript.language_prob < _DOUBTFUL_LANGUAGE_PROB
    is_short = heard.window.speech_seconds < _DOUBTFUL_LANGUAGE_SECONDS
    return transcript.language != language_before and is_unsure and is_short
