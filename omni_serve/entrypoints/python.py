"""The Python API: the same workers as the server's, without HTTP."""

import asyncio
import base64
import io
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import aclosing, closing
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO, Self, TypedDict, TypeVar, Unpack

import numpy as np

from omni_serve.entrypoints.output_files import replacing
from omni_serve.entrypoints.python_pictures import (
    ImageFields,
    ImageFile,
    Picture,
    Video,
    VideoFields,
    make_image_request,
    make_video_request,
)
from omni_serve.errors import InvalidRequestError, StartupError, UnavailableError
from omni_serve.media.audio.decoding import AudioFile
from omni_serve.media.audio.encoders import Samples
from omni_serve.media.audio.formats import AudioFormat, FormatName, format_of
from omni_serve.media.audio.headerless import HEAD_BYTES, raw_format, with_header
from omni_serve.serving.deployment import deploy
from omni_serve.serving.manager import ModelManager
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.events import AudioChunk, AudioStart, ImageDone, SpeechDone, TranscriptionDone, WordTime
from omni_serve.tasks.settings import Settings, default_voices_dir
from omni_serve.tasks.speech.handler import SpeechEvent
from omni_serve.tasks.speech.request import SpeechRequest
from omni_serve.tasks.transcription.adapter import TranscriptSegment
from omni_serve.tasks.transcription.formats import render
from omni_serve.tasks.transcription.request import ResponseFormat, TranscriptionRequest, TranslationRequest
from omni_serve.validation import refuse_unknown, validate

T = TypeVar("T")
OnProgress = Callable[[str, int, int], None]
"""Gets what is being done, how much of it is done, and of how much."""


class Options(TypedDict, total=False):
    """The fields of POST /v1/audio/speech. `ref_audio` may also be a file, or its bytes."""

    model: str
    voice: str
    instructions: str
    language: str
    task_type: str
    speed: float
    sample_rate: int
    ref_audio: str | Path | bytes
    ref_text: str
    x_vector_only_mode: bool
    speaker_embedding: list[float]
    non_streaming_mode: bool
    max_new_tokens: int
    initial_codec_chunk_frames: int
    seed: int
    extra_params: dict[str, Any]
    normalize: bool
    pronunciations: dict[str, str]
    word_timestamps: bool
    loudness: float
    keep_voice: bool
    voice_state: dict[str, Any]


class TranscriptionFields(TypedDict, total=False):
    """Those of POST /v1/audio/transcriptions. `response_format` is text unless it is given."""

    model: str
    language: str
    languages: list[str]
    prompt: str
    keywords: list[str]
    temperature: float
    response_format: ResponseFormat
    timestamp_granularities: list[str]
    vad_filter: bool


@dataclass(frozen=True, slots=True)
class Transcript:
    content: str
    """In the `response_format`, as the server would send it."""
    seconds: float
    languages: tuple[str, ...]
    truncated: bool
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Report:
    sample_rate: int
    seconds: float
    truncated: bool
    seed: int | None
    details: Mapping[str, str]
    """A song's `abc` score."""
    words: Sequence[WordTime] = field(default=(), kw_only=True)
    """With `word_timestamps`: each has its `word`, `start_ms` and `end_ms`."""
    voice_state: dict[str, Any] | None = field(default=None, kw_only=True)
    """With `keep_voice`."""


@dataclass(frozen=True, slots=True)
class Speech(Report):
    samples: Samples


def load(
    model: str | Path | None = None,
    *more_models: str | Path,
    stage_config: str | Path | None = None,
    overrides: Mapping[str, object] | None = None,
    voices_dir: str | Path | None = None,
    idle_timeout: float | None = None,
) -> "Model":
    """Start the workers of one or more models. The arguments are those of `omni-serve serve`; `overrides` is --set."""
    if not isinstance(overrides or {}, Mapping):
        raise StartupError('`overrides` must be a mapping, such as {"talker.max_concurrency": 16}.')
    if idle_timeout is not None and not idle_timeout > 0:
        raise StartupError("`idle_timeout` must be a positive number of seconds.")
    changes = [f"{key}={value}" for key, value in (overrides or {}).items()]
    names = [str(name) for name in (model, *more_models) if name]
    deployments = deploy(names, Path(stage_config) if stage_config else None, changes)
    settings = Settings(voices_dir=Path(voices_dir or default_voices_dir()), idle_seconds=idle_timeout)
    return Model(ModelManager(deployments, settings))


class Model:
    """Made by `load`. Calls from several threads are batched. Close it, or use it in a `with`.

    If it holds several models, a call chooses one by its `model` or `voice`, as a request to the server does.
    """

    def __init__(self, manager: ModelManager) -> None:
        self._manager = manager
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self._call(manager.start(expects_load=False))
        except BaseException:
            self.close()
            raise
        asyncio.run_coroutine_threadsafe(manager.supervise(), self._loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._call(self._stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def speak(self, text: str, **options: Unpack[Options]) -> Speech:
        file = io.BytesIO()
        audio_format, report = self._write(make_request(text, options, response_format="pcm", stream=False), file)
        samples = _samples(file.getvalue(), audio_format)
        return Speech(samples=samples, **{one.name: getattr(report, one.name) for one in fields(report)})

    def stream(self, text: str, **options: Unpack[Options]) -> Generator[Samples, None, None]:
        """Samples as they are made, at 24 kHz or `sample_rate`. Closing the generator cancels the rest."""
        request = make_request(text, options, response_format="pcm", stream=True)
        with closing(self._events(self._new_context(), request)) as events:
            for event in events:
                if isinstance(event, AudioStart):
                    audio_format = event.format
                elif isinstance(event, AudioChunk) and event.data:
                    yield _samples(event.data, audio_format)

    def save(
        self,
        text: str,
        file: str | Path | BinaryIO,
        *,
        response_format: FormatName | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[Options],
    ) -> Report:
        """Write audio of any length in constant memory. A path gives the format, and is replaced only on success."""
        if isinstance(file, str | Path):
            path = Path(file)
            name = response_format or format_of(path)
            with replacing(path) as partial, partial.open("wb") as opened:
                return self.save(text, opened, response_format=name, on_progress=on_progress, **options)
        return self._write(make_request(text, options, response_format=response_format or "wav"), file, on_progress)[1]

    def transcribe(
        self,
        file: str | Path | bytes,
        *,
        translate: bool = False,
        on_progress: OnProgress | None = None,
        **options: Unpack[TranscriptionFields],
    ) -> Transcript:
        """`file` is the path of a recording, or its bytes. With `translate`, the text is in English."""
        request = make_transcription_request(file, options, translate)
        context = RequestContext("transcription", self._manager.models[0].metrics)

        async def transcribe() -> list[TranscriptSegment | TranscriptionDone]:
            handler = await self._manager.transcription_handler(context, request.model)
            async with aclosing(handler.transcribe(context, request)) as events:
                return [event async for event in events]

        *events, done = self._call(transcribe(), lambda: _report(context, on_progress))
        assert isinstance(done, TranscriptionDone)
        content = render(request, [event for event in events if isinstance(event, TranscriptSegment)], done)
        return Transcript(content.decode(), done.seconds, done.languages, context.truncated, done.warnings)

    def draw(
        self,
        prompt: str,
        *,
        images: Sequence[ImageFile] = (),
        mask: ImageFile | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[ImageFields],
    ) -> list[Picture]:
        """Makes `n` pictures. With `images`, which are paths or files' bytes, it edits those.

        `mask` has the size of the first of them, and is transparent where that is to change.
        """
        request = make_image_request(prompt, images, options, mask)
        context = RequestContext("image", self._manager.models[0].metrics)

        async def draw() -> list[ImageDone]:
            async with aclosing(self._manager.image_handler(context, request).draw(context, request)) as events:
                return [event async for event in events if isinstance(event, ImageDone)]

        drawn = sorted(self._call(draw(), lambda: _report(context, on_progress)), key=lambda image: image.index)
        return [Picture(image.data, image.width, image.height, image.seed) for image in drawn]

    def make_video(
        self,
        prompt: str,
        *,
        image: ImageFile | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[VideoFields],
    ) -> Video:
        """`image` is its first frame: a path, or a file's bytes."""
        request = make_video_request(prompt, image, options)
        context = RequestContext("video", self._manager.models[0].metrics)

        async def make() -> Video:
            handler = self._manager.video_handler(context, request.model)
            asked = await handler.prepare(request)
            files = await handler.make(context, asked)
            assert asked.width is not None
            assert asked.height is not None
            return Video(files.video, asked.width, asked.height, asked.num_frames / asked.fps, asked.seed)

        return self._call(make(), lambda: _report(context, on_progress))

    def _sings(self, model: str | None) -> bool:
        voice = self._manager.router.candidates("speech", model)[0].handlers.voice
        return voice is not None and voice.kind == "song"

    def _new_context(self) -> RequestContext:
        return RequestContext("speech", self._manager.models[0].metrics)

    def _write(
        self, request: SpeechRequest, file: BinaryIO, on_progress: OnProgress | None = None
    ) -> tuple[AudioFormat, Report]:
        context = self._new_context()
        start = file.tell() if file.seekable() else None
        with closing(self._events(context, request, on_progress)) as events:
            for event in events:
                if isinstance(event, AudioStart):
                    audio_format = event.format
                elif isinstance(event, SpeechDone):
                    done = event
                elif isinstance(event, AudioChunk):
                    file.write(event.data)
        if start is not None:
            file.seek(start)
            file.write(done.final_header)
            file.seek(0, os.SEEK_END)
        return audio_format, Report(
            audio_format.rate,
            done.seconds,
            context.truncated,
            context.seed,
            context.details,
            words=context.words or (),
            voice_state=context.voice_state,
        )

    def _events(
        self, context: RequestContext, request: SpeechRequest, on_progress: OnProgress | None = None
    ) -> Generator[SpeechEvent, None, None]:
        """The handler's events, brought from the event loop's thread to the caller's one at a time."""

        async def speak() -> AsyncGenerator[SpeechEvent, None]:
            handler = await self._manager.speech_handler(context, request)
            async with aclosing(handler.speak(context, request)) as spoken:
                async for event in spoken:
                    yield event

        async def take() -> SpeechEvent | None:
            async with in_use:
                return await anext(events, None)

        async def finish() -> None:
            async with in_use:  # An interrupted `take` may still be unwinding.
                await events.aclose()

        events = speak()
        in_use = asyncio.Lock()
        try:
            while (event := self._call(take(), lambda: _report(context, on_progress))) is not None:
                yield event
        finally:
            if not self._loop.is_closed():
                self._call(finish())

    def _call(self, work: Coroutine[Any, Any, T], meanwhile: Callable[[], None] = lambda: None) -> T:
        if self._loop.is_closed():
            work.close()
            raise UnavailableError("The model has been closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not wait([future], timeout=0.1).done:
                meanwhile()
            meanwhile()
            return future.result()
        finally:
            future.cancel()

    async def _stop(self) -> None:
        for model in self._manager.models:
            model.admission.refuse("The model has been closed.")
        await self._manager.stop()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_asyncgens()


def make_request(text: str, options: Mapping[str, object], **fixed: object) -> SpeechRequest:
    refuse_unknown(options, Options.__optional_keys__)
    clip = options.get("ref_audio")
    if isinstance(clip, Path) or (isinstance(clip, str) and not clip.startswith("data:")):
        try:
            clip = with_header(Path(clip).read_bytes(), "ref_audio", name=str(clip))
        except OSError as error:
            raise InvalidRequestError("ref_audio", f"Cannot read {error.filename}: {error.strerror}.") from None
    if isinstance(clip, bytes):
        clip = "data:audio/*;base64," + base64.b64encode(clip).decode()
    return validate(SpeechRequest, {**options, "input": text, "ref_audio": clip, **fixed})


def make_transcription_request(
    file: str | Path | bytes, options: Mapping[str, object], translate: bool
) -> TranscriptionRequest:
    refuse_unknown(options, TranscriptionFields.__optional_keys__)
    source: bytes | AudioFile
    if isinstance(file, bytes):
        source = file
    else:
        try:
            with Path(file).open("rb") as opened:
                source = AudioFile(Path(file).resolve(), raw_format(opened.read(HEAD_BYTES), "file", name=str(file)))
        except OSError as error:
            raise InvalidRequestError("file", f"Cannot read {file}: {error.strerror}.") from None
    shape = TranslationRequest if translate else TranscriptionRequest
    request = validate(shape, {"response_format": "text", **options, "file": source})
    request.options()  # It refuses fields that contradict each other.
    return request


def _report(context: RequestContext, on_progress: OnProgress | None) -> None:
    if on_progress and (progress := context.progress):
        on_progress(progress.activity, progress.done, progress.total)


def _samples(data: bytes, audio_format: AudioFormat) -> Samples:
    samples = np.frombuffer(data, "<i2").copy()
    return samples.reshape(-1, 2) if audio_format.channels == 2 else samples
