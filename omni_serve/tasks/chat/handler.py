"""Serves chat requests on one model, and has the reply spoken while it is being written."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, nullcontext
from functools import partial
from itertools import product
from typing import Any

from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.clips import Clip, tone_data_url
from omni_serve.media.audio.silero import load_streaming_model
from omni_serve.pipeline.generation import Generate, Generation
from omni_serve.pipeline.messages import Audio
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload
from omni_serve.tasks.chat.adapter import ChatAdapter, ChatOutput
from omni_serve.tasks.chat.history import History
from omni_serve.tasks.chat.request import ChatRequest
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.events import AudioChunk, ChatChunk, SpeechDone, SpeechUsage
from omni_serve.tasks.metrics import RequestMetrics
from omni_serve.tasks.speech.adapter import SpeechCapabilities
from omni_serve.tasks.speech.audio_output import AudioOutput, SpeechContext
from omni_serve.tasks.speech.handler import SpeechHandler
from omni_serve.tasks.speech.narration import Narration
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.tasks.speech.voice_resolver import VoiceResolver
from omni_serve.tasks.speech.voice_store import Voice

ChatEvent = ChatChunk | AudioChunk | SpeechDone


class ChatHandler:
    def __init__(
        self,
        *,
        name: str,
        adapter: ChatAdapter,
        generate: Generate,
        history: History,
        own_voice: SpeechContext | None,
        voices: VoiceResolver | None,
        narrator: SpeechHandler | None,
    ) -> None:
        """`own_voice` is for a model whose own chain speaks. Without one, `narrator` reads its replies aloud.

        `voices` is for a chain that speaks in the voice of a clip.
        """
        self.voices = voices
        self.name = name
        self.adapter = adapter
        self.history = history
        self.narrator = narrator if narrator and narrator.capabilities.kind == "speech" and not own_voice else None
        self._generate = generate
        self._own_voice = own_voice

    @property
    def voice(self) -> SpeechCapabilities | None:
        """Of whichever model speaks the replies."""
        return self.narrator.capabilities if self.narrator else self.adapter.speech

    async def reply(
        self, context: RequestContext, request: ChatRequest, speech: SpeechOptions | None
    ) -> AsyncGenerator[ChatEvent, None]:
        """With `speech`, the text always comes in chunks, and a SpeechDone ends the reply."""
        body = self.adapter.defaults(spoken=speech is not None) | request.for_vllm()
        body |= {"model": self.name, "request_id": context.id}
        live = bool(request.stream)
        narration = None
        output = None
        clip = None
        if speech is not None:
            self._check_speech_fields(speech, "modalities")
            given = body.get("stream_options")
            stream_options = (given if isinstance(given, dict) else {}) | {"include_usage": True}
            body |= {"stream": True, "stream_options": stream_options}
            if self.narrator:
                narration = await self.narrator.narrate(context, speech, "token", live, is_chat=True)
                output = narration.output
            elif self._own_voice:
                clip = await self._find_clip(speech)
                output = self._own_voice.audio_output(context, speech, live)
        async with context.slot():
            body["messages"] = await self.history.prepare(context, request.messages)
            payload = self._create_input(body, None if narration else speech, clip)
            generation = None
            try:
                if output:
                    await output.open()  # Before any text is sent, so that full encoders give a clean 429.
                playback = output.tracker.playback if output else Playback(context.arrived_at, live)
                generation = self._generate(context.next_generation_id(), playback)
                generation.on_aside = partial(self.adapter.note, payload)
                generation.feed(payload, last=True)
                events = self._read(generation, None if narration else output)
                async with aclosing(_read_aloud(events, narration) if narration else events) as merged:
                    async for event in merged:
                        yield event
            finally:
                if generation:
                    generation.close()
                if output:
                    output.close()
        if output and generation.end:
            context.truncated |= generation.end.truncated
            usage = narration.usage if narration else SpeechUsage(0, 0, generation.end.output_tokens)
            yield SpeechDone(usage, output.seconds, output.final_header)

    async def check_speech(self, speech: SpeechOptions, param: str) -> None:
        """Raises what a reply in this voice would, and does no work. `param` is the field that asks for audio."""
        self._check_speech_fields(speech, param)
        if self.narrator:
            await self.narrator.narrate(RequestContext("chat", RequestMetrics()), speech, "token", is_chat=True)
        else:
            self._create_input({"messages": []}, speech, await self._find_clip(speech))

    async def add_voice(self, context: RequestContext, voice: Voice, clip: bytes, script: str | None) -> None:
        """As `SpeechHandler.add_voice`, for a model that has `voices`."""
        assert self.voices is not None
        await self.voices.prompt_for(voice, clip, voice.type)  # Refuses a voice that no request could use.
        await asyncio.to_thread(self.voices.store.write, voice, clip)

    async def _find_clip(self, speech: SpeechOptions) -> Clip | None:
        if self.voices is None:
            return None
        voice_prompt = await self.voices.from_store(speech) or await self.voices.from_request(speech)
        return voice_prompt.clip if voice_prompt else None

    def _create_input(self, body: dict[str, Any], speech: SpeechOptions | None, clip: Clip | None) -> Payload:
        if speech and clip:
            return self.adapter.create_cloning_input(body, speech, clip)
        return self.adapter.create_input(body, speech)

    def _check_speech_fields(self, speech: SpeechOptions, param: str) -> None:
        if self.voice is None:
            raise InvalidRequestError(param, f"`{param}` has audio, and this model cannot speak.")
        # A model that speaks in its own chain is given no text to change.
        for name in ("word_timestamps", "keep_voice", *(() if self.narrator else ("normalize", "pronunciations"))):
            if getattr(speech, name):
                raise InvalidRequestError(name, f"`{name}` is not supported in this chat.", "unsupported_parameter")
        speech.refuse_fields_outside(self.voice.fields, self.voice.summary)

    async def warm_up(self, context: RequestContext) -> None:
        if self.adapter.hears:
            await asyncio.to_thread(load_streaming_model)
        for speech, content in product(_warm_up_voices(self.adapter.speech), self.adapter.warm_up_contents()):
            await self._warm_up_reply(context, content, speech)
        if self.narrator:  # Its text is fixed, because the model's own may have nothing to say.
            await self._warm_up_reply(context, "Hi", None, stream=True, **self.adapter.defaults(spoken=True))
            await _warm_up_narrator(context, self.narrator)

    async def _warm_up_reply(
        self, context: RequestContext, content: str | list[dict[str, Any]], speech: SpeechOptions | None, **fields: Any
    ) -> None:
        fields |= {"messages": [{"role": "user", "content": content}], "max_tokens": 3}
        async for _ in self.reply(context, ChatRequest.model_validate(fields), speech):
            pass

    async def _read(self, generation: Generation, output: AudioOutput | None) -> AsyncGenerator[ChatEvent, None]:
        """`output` is for the audio of the model's own chain."""
        async for payload in generation:
            if ChatOutput.matches(payload):
                yield ChatChunk(ChatOutput.unpack(payload).json)
                continue
            assert output is not None
            samples = Audio.unpack(payload).samples
            output.tracker.generated(len(samples) / output.source_rate)
            async for chunk in output.write([samples]):
                yield chunk
        if output:
            async for chunk in output.write([], last=True):
                yield chunk


def _warm_up_voices(voice: SpeechCapabilities | None) -> list[SpeechOptions | None]:
    """A clip if it clones, and its own voice if it has one."""
    if voice is None:
        return [None]
    own = SpeechOptions(max_new_tokens=3 if "max_new_tokens" in voice.fields else None).unencoded(voice.sample_rate)
    voices: list[SpeechOptions | None] = []
    if voice.clips:
        voices.append(own.model_copy(update={"ref_audio": tone_data_url(voice.clips.shortest), "ref_text": "A"}))
    if voice.has_own_voice:
        voices.append(own)
    return voices


async def _warm_up_narrator(context: RequestContext, narrator: SpeechHandler) -> None:
    """With a text that comes word by word, as a reply does."""
    options = narrator.adapter.warm_up_request().unencoded(narrator.capabilities.sample_rate)
    narration = await narrator.narrate(context, options, "token", is_chat=True)

    async def write() -> None:
        for word in ("Hi", " there,", " you", " two."):
            narration.text.add(word)
            await asyncio.sleep(0)
        narration.text.close()

    writing = asyncio.create_task(write())
    async for _ in narration.as_one_file(nullcontext):
        pass
    await writing


async def _read_aloud(written: AsyncIterator[ChatEvent], narration: Narration) -> AsyncGenerator[ChatEvent, None]:
    """The written chunks and the audio of their content, each as soon as it is there."""
    merged: asyncio.Queue[ChatEvent | Exception | None] = asyncio.Queue(1)

    async def write() -> None:
        async for event in written:
            assert isinstance(event, ChatChunk)
            for choice in event.fields["choices"]:
                narration.text.add(choice["delta"].get("content") or "")
            await merged.put(event)
        narration.text.close()

    async def speak() -> None:
        async with aclosing(narration.as_one_file(nullcontext)) as chunks:  # The chat request holds the slot.
            async for chunk in chunks:
                assert isinstance(chunk, AudioChunk)
                await merged.put(chunk)

    async def run(work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:  # Raised again by the reader.
            await merged.put(error)
        else:
            await merged.put(None)

    tasks = [asyncio.create_task(run(work)) for work in (write, speak)]
    try:
        for _ in tasks:
            while (event := await merged.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event
    finally:
        event = None  # An error's traceback holds this frame, which would make a cycle.
        for task in tasks:
            task.cancel()
