"""The messages between the API process and an encoder: MessagePack, each after its length, on a socket pair."""

from typing import Any, Generic, TypeVar

import msgspec

from omni_serve.media.audio.formats import Conversion
from omni_serve.pipeline.pacing import Playback

HEARTBEAT_SECONDS = 0.25
_LENGTH_BYTES = 4
_encoder = msgspec.msgpack.Encoder()

M = TypeVar("M")


class _Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class OpenStream(_Message, frozen=True):
    stream_id: int
    conversion: Conversion
    playback: Playback


class Encode(_Message, frozen=True):
    """A stream's next samples. The next `Encode` is sent only once this one has been answered in full."""

    stream_id: int
    samples: bytes
    """16-bit and interleaved."""
    last: bool
    """Whether they end the file. Later samples then begin another."""


class CloseStream(_Message, frozen=True):
    stream_id: int


class Encoded(_Message, frozen=True):
    """All or part of the answer to an `Encode`."""

    stream_id: int
    data: bytes
    samples: int
    """How many `data` holds, at the output's rate."""
    complete: bool
    """Whether the encoder has used all the samples."""
    final_header: bytes
    """At the end of a file, what to write over its start."""
    busy_seconds: float
    """The time spent on this stream since its previous answer."""


class EncodeFailed(_Message, frozen=True):
    stream_id: int
    reason: str


class Heartbeat(_Message, frozen=True):
    """Sent once the encoder is ready, and then every `HEARTBEAT_SECONDS`."""


Request = OpenStream | Encode | CloseStream
Answer = Encoded | EncodeFailed | Heartbeat


def serialise(message: Request | Answer, buffer: bytearray | None = None) -> bytearray:
    """Appends to `buffer`, and returns it."""
    buffer = bytearray() if buffer is None else buffer
    body = len(buffer) + _LENGTH_BYTES
    _encoder.encode_into(message, buffer, body)
    buffer[body - _LENGTH_BYTES : body] = (len(buffer) - body).to_bytes(_LENGTH_BYTES)
    return buffer


class MessageReader(Generic[M]):
    """Finds the messages in a stream of bytes, however it was cut."""

    def __init__(self, message_type: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(message_type).decode
        self._unread = bytearray()

    def feed(self, data: bytes | memoryview) -> list[M]:
        if self._unread:
            self._unread += data
        messages = []
        start = 0
        with memoryview(self._unread or data) as view:
            while (body := start + _LENGTH_BYTES) <= len(view):
                end = body + int.from_bytes(view[start:body])
                if end > len(view):
                    break
                messages.append(self._decode(view[body:end]))
                start = end
        if self._unread:
            del self._unread[:start]
        else:
            self._unread += data[start:]
        return messages
