"""Turns a request's messages into what the chat model can take: media read, and speech in words where it must be."""

import asyncio
import hashlib
import time
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np
import pybase64

from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.decoding import ClipLimits
from omni_serve.media.audio.wav import wav_header
from omni_serve.media.video_clips import VideoClip
from omni_serve.tasks.chat.adapter import ChatAdapter
from omni_serve.tasks.chat.request import Message
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.recent_store import RecentStore
from omni_serve.tasks.transcription.adapter import TRANSCRIPTION_RATE, TranscriptionOptions, TranscriptSegment
from omni_serve.tasks.transcription.handler import TranscriptionHandler
from omni_serve.tasks.uploads import Uploads, Wave

AUDIO_LIFETIME = 3600
MOST_MEDIA = 64
MAX_MEDIA_BYTES = 64 * 2**20
"""Of all the clips and images in one request. Links and paths could otherwise bring far more than a body holds."""
MAX_PIXELS = 256_000_000
"""Of all the images in one request. vLLM decodes each at its full size."""
_CLIP_LIMITS = ClipLimits(TRANSCRIPTION_RATE, shortest=0.05, longest=600.0)
_TEXT_PARTS = ("text", "refusal")
_CLIP_PARTS = ("input_audio", "audio_url")


@dataclass(slots=True)
class _MediaLeft:
    """What the rest of one request's parts may still bring."""

    seconds: float
    video_seconds: float
    pixels: int = MAX_PIXELS
    size: int = MAX_MEDIA_BYTES


class History:
    def __init__(
        self,
        adapter: ChatAdapter,
        transcription: TranscriptionHandler | None,
        transcripts: RecentStore,
        uploads: Uploads,
    ) -> None:
        """`transcripts` holds those of the model's own spoken replies, which later turns refer to by id."""
        self._adapter = adapter
        self._max_video_seconds = adapter.video.longest if adapter.video else 0.0
        self._transcription = transcription
        self._transcripts = transcripts
        self._uploads = uploads
        self._transcribed_clips = RecentStore("heard", 1024)  # Callers send earlier clips again with every turn.

    def remember(self, audio_id: str, transcript: str) -> int:
        """Keeps a spoken reply's transcript, and returns the Unix time at which it expires."""
        expires_at = int(time.time()) + AUDIO_LIFETIME
        self._transcripts.put(audio_id, (expires_at, transcript))
        return expires_at

    async def prepare(self, context: RequestContext, messages: list[Message]) -> list[dict[str, Any]]:
        parts = [part for message in messages if isinstance(message.content, list) for part in message.content]
        if sum(part.get("type") not in _TEXT_PARTS for part in parts) > MOST_MEDIA:
            raise InvalidRequestError("messages", f"`messages` may hold {MOST_MEDIA} clips, images and videos.")
        left = _MediaLeft(self._adapter.max_audio_seconds, self._max_video_seconds)
        prepared = []
        for index, message in enumerate(messages):
            fields = message.model_dump(exclude_none=True, exclude={"audio"})
            path = f"messages[{index}]"
            if isinstance(message.content, list):
                numbered = enumerate(message.content)
                fields["content"] = [
                    await self._part(context, part, f"{path}.content[{n}]", left) for n, part in numbered
                ]
                if message is messages[-1]:
                    self._note_what_was_heard(context, message.content, fields["content"], path)
            if message.audio and not message.content:
                expires_at, fields["content"] = await self._transcripts.get(message.audio.id) or (0, "")
                if expires_at < time.time():
                    problem = "is unknown or has expired. Send its transcript as `content`."
                    raise InvalidRequestError(f"{path}.audio.id", f"`{path}.audio.id` {problem}", "not_found")
            if "content" not in fields and not message.tool_calls:
                raise InvalidRequestError(f"{path}.content", f"`{path}.content` is required.")
            prepared.append(fields)
        return prepared

    def _note_what_was_heard(
        self, context: RequestContext, parts: list[dict[str, Any]], prepared: list[dict[str, Any]], path: str
    ) -> None:
        """Of the turn that is to be answered. If that is only clips without speech, there is nothing to answer."""
        heard = [
            new["text"]
            for part, new in zip(parts, prepared, strict=True)
            if part["type"] in _CLIP_PARTS and "text" in new
        ]
        if not heard:
            return
        if all(part["type"] == "text" and not part["text"].strip() for part in prepared):
            message = f"`{path}.content` holds no speech, so there is nothing to answer. Check the microphone."
            raise InvalidRequestError(f"{path}.content", message, "no_speech")
        context.input_transcript = " ".join(filter(None, heard))

    async def _part(
        self, context: RequestContext, part: dict[str, Any], param: str, left: _MediaLeft
    ) -> dict[str, Any]:
        """Parts are made anew, so that vLLM is never given a link to follow."""
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                return {"type": "text", "text": text}
            case {"type": "input_audio", "input_audio": {"data": str(data), **rest}}:
                # The format matters only for audio that has no header.
                url = data if data.startswith("data:") else f"data:audio/{str(rest.get('format'))[:64]};base64,{data}"
                return await self._audio(context, url, param, left)
            case {"type": "audio_url", "audio_url": {"url": str(url)}}:
                return await self._audio(context, url, param, left)
            case {"type": "image_url", "image_url": {"url": str(url)}}:
                return await self._image(url, param, left)
            case {"type": "video_url", "video_url": {"url": str(url)}}:
                return await self._video(context, url, param, left)
        raise InvalidRequestError(param, f"`{param}` must be a whole text, input_audio, image_url or video_url part.")

    async def _video(self, context: RequestContext, url: str, param: str, left: _MediaLeft) -> dict[str, Any]:
        if self._adapter.video is None:
            raise InvalidRequestError(param, f"`{param}` is a video_url, and this model cannot watch videos.")
        clip = await self._uploads.read_video(url, param, self._adapter.video)
        left.video_seconds -= max(clip.seconds, 1.0)
        left.size -= len(clip.data)
        self._check(left, param)
        _warn(context, param, clip.warning)
        return await asyncio.to_thread(_as_video_part, clip)

    async def _image(self, url: str, param: str, left: _MediaLeft) -> dict[str, Any]:
        if not self._adapter.sees:
            raise InvalidRequestError(param, f"`{param}` is an image_url, and this model cannot see.")
        data, pixels = await self._uploads.read_image(url, param, self._adapter.max_aspect_ratio)
        left.size -= len(data)
        left.pixels -= pixels
        self._check(left, param)
        return {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + pybase64.b64encode_as_string(data)},
        }

    async def _audio(self, context: RequestContext, url: str, param: str, left: _MediaLeft) -> dict[str, Any]:
        if not (self._adapter.hears or self._transcription):
            raise InvalidRequestError(param, f"`{param}` is audio, and this model cannot hear. Serve voice-chat.")
        data = await self._uploads.read_audio(url, param)
        left.size -= len(data)
        self._check(left, param)
        digest = (await asyncio.to_thread(hashlib.sha256, data)).hexdigest()
        heard = await self._transcribed_clips.get(digest)
        if heard is None:
            async with self._uploads.recording(data, param, _CLIP_LIMITS) as (wave, damage):
                left.seconds -= len(wave) / TRANSCRIPTION_RATE
                self._check(left, param)
                problem = damage.describe() if damage else None
                if self._adapter.hears or self._transcription is None:
                    _warn(context, param, problem)
                    return await asyncio.to_thread(_as_audio_part, wave)
                heard = await _transcribe(self._transcription, context, wave), problem
        self._transcribed_clips.put(digest, heard)
        text, problem = heard
        _warn(context, param, problem)
        return {"type": "text", "text": text}

    def _check(self, left: _MediaLeft, param: str) -> None:
        limits = {
            f"{self._adapter.max_audio_seconds:.0f} s of audio": left.seconds,
            f"{self._max_video_seconds:.0f} s of video": left.video_seconds,
            f"{MAX_PIXELS:,} pixels": left.pixels,
            f"{MAX_MEDIA_BYTES >> 20} MiB of clips and images": left.size,
        }
        for limit, remaining in limits.items():
            if remaining < 0:
                raise InvalidRequestError(param, f"With `{param}`, the messages hold over {limit}.", "body_too_large")


async def _transcribe(transcription: TranscriptionHandler, context: RequestContext, wave: Wave) -> str:
    async with aclosing(transcription.transcribe_wave(context, wave, TranscriptionOptions())) as events:
        return "".join([event.text async for event in events if isinstance(event, TranscriptSegment)]).strip()


def _warn(context: RequestContext, param: str, problem: str | None) -> None:
    if problem:
        context.warnings.append(f"`{param}` {problem}")


def _as_audio_part(wave: Wave) -> dict[str, Any]:
    samples = (wave * 32768).round().clip(-32768, 32767).astype(np.dtype("<i2")).tobytes()
    wav = pybase64.b64encode_as_string(wav_header(TRANSCRIPTION_RATE, len(samples)) + samples)
    return {"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}}


def _as_video_part(clip: VideoClip) -> dict[str, Any]:
    """With a `uuid`, vLLM caches the frames and their sound as a pair, also if another video has the same sound."""
    return {
        "type": "video_url",
        "video_url": {"url": "data:video/quicktime;base64," + pybase64.b64encode_as_string(clip.data)},
        "uuid": hashlib.sha256(clip.data).hexdigest(),
        "sound": None if clip.sound is None else _as_audio_part(clip.sound),
    }
