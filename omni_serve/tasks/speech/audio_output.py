"""From one request's samples to its listener: through an encoder process, unless there is nothing to convert."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import numpy as np

from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.encoders import Samples
from omni_serve.media.audio.formats import COMPRESSED_FORMATS, SPEECH_RATE, Conversion
from omni_serve.media.audio.rendering import Renderer
from omni_serve.pipeline.encoding.pool import EncoderPool
from omni_serve.pipeline.encoding.process import EncoderStream
from omni_serve.pipeline.generation import Generate
from omni_serve.pipeline.pacing import FIRST_CHUNK, Playback
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.events import AudioChunk
from omni_serve.tasks.speech.adapter import SpeechCapabilities
from omni_serve.tasks.speech.playback_tracker import PlaybackTracker
from omni_serve.tasks.speech.request import SpeechOptions

_MOST_BYTES = 2**18
"""The limit on one message to an encoder. A song comes whole, and would hold up the other streams on its socket."""


def conversion_for(capabilities: SpeechCapabilities, options: SpeechOptions) -> Conversion:
    default_rate = SPEECH_RATE if capabilities.kind == "speech" else capabilities.sample_rate
    audio_format = options.audio_format(default_rate, capabilities.channels)
    if options.loudness is not None and capabilities.channels > 1:
        raise InvalidRequestError("loudness", "`loudness` is for mono speech.", "unsupported_parameter")
    return Conversion(capabilities.sample_rate, audio_format, options.speed, options.loudness)


@dataclass(frozen=True, slots=True)
class SpeechContext:
    """What all the requests of one speaking model share."""

    name: str
    capabilities: SpeechCapabilities
    generate: Generate
    encoders: EncoderPool

    def audio_output(self, context: RequestContext, options: SpeechOptions, live: bool) -> "AudioOutput":
        conversion = conversion_for(self.capabilities, options)
        first_chunk = (options.initial_codec_chunk_frames or 0) * (self.capabilities.frame_seconds or 0)
        playback = Playback(
            waiting_since=context.arrived_at,
            live=live,
            speed=options.speed,
            first_chunk=first_chunk or FIRST_CHUNK,
            encoder_delay=conversion.delay,
        )
        # Putting off a codec's work cost a fifth of MP3's peak, and caused a few gaps.
        shares_turns = conversion.format.name not in COMPRESSED_FORMATS
        return AudioOutput(self, conversion, PlaybackTracker(context, playback, shares_turns))


class AudioOutput:
    def __init__(self, speech: SpeechContext, conversion: Conversion, tracker: PlaybackTracker) -> None:
        self.format = conversion.format
        self.source_rate = conversion.source_rate
        self.tracker = tracker
        self.final_header = b""
        """What to write over the start of the file that ended last: the sizes that a stream cannot know."""
        self._samples = 0
        self._speech = speech
        self._conversion = conversion
        self._stream: EncoderStream | None = None
        self._needs_encoder = conversion.needs_encoder
        self._renderer: Renderer | None = None

    @property
    def seconds(self) -> float:
        """The playing time of all the chunks so far."""
        return self._samples / self.format.rate

    async def open(self) -> None:
        """Call it before the model starts. It waits for room on an encoder, which is held until `close`."""
        if self._needs_encoder and self._stream is None:
            self._stream = await self._speech.encoders.open(self._conversion, self.tracker.playback, self._speech.name)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    async def write(self, pieces: Sequence[Samples], last: bool = False) -> AsyncIterator[AudioChunk]:
        """The chunks that these samples complete, perhaps none. After the `last`, more samples begin another file."""
        if not self._needs_encoder:
            for index in range(len(pieces) or last):
                if chunk := self._copy(pieces[index : index + 1], last and index + 1 >= len(pieces)):
                    yield chunk
                    self.tracker.taken_by_reader()
            return
        samples = _as_bytes(pieces)
        for start in range(0, len(samples) or last, _MOST_BYTES):
            stream = self._stream
            assert stream is not None
            ends = last and start + _MOST_BYTES >= len(samples)
            stream.send(samples[start : start + _MOST_BYTES], ends)
            while stream.busy:
                answer = await stream.answer()
                self.final_header = answer.final_header
                if chunk := self._deliver(answer.data, answer.samples, ends and answer.complete):
                    yield chunk
                    self.tracker.taken_by_reader()

    def _copy(self, pieces: Sequence[Samples], last: bool) -> AudioChunk | None:
        """Of one piece, or of none at the end of a file."""
        renderer = self._renderer or Renderer(self._conversion)
        self._renderer = renderer
        data = renderer.render(pieces[0]) if pieces else b""
        if last:
            data += renderer.render(None)
            self.final_header = renderer.final_header()
            self._renderer = None
        return self._deliver(data, len(pieces[0]) if pieces else 0, last)

    def _deliver(self, data: bytes, samples: int, last: bool) -> AudioChunk | None:
        self._samples += samples
        if not (data or last):
            return None
        seconds = samples / self.format.rate
        self.tracker.delivered(seconds)
        return AudioChunk(data, seconds, last)


def _as_bytes(pieces: Sequence[Samples]) -> bytes | memoryview:
    """One piece is not copied."""
    views = [np.ascontiguousarray(piece).data for piece in pieces if len(piece)]
    return views[0].cast("B") if len(views) == 1 else b"".join(views)
