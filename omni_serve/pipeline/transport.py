"""Messages between processes: MessagePack over ZeroMQ, on Unix sockets in a private folder."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
import zmq

from omni_serve.pipeline.messages import Chunk, Message
from omni_serve.pipeline.payload import decode_tensor, encode_tensor

Envelope = tuple[str, Message]
"""The stage that a message is for, and the message. Messages about loading carry the worker's name instead."""

encode = msgspec.msgpack.Encoder(enc_hook=encode_tensor).encode
decode = msgspec.msgpack.Decoder(list[Envelope], ext_hook=decode_tensor).decode

_BATCH_BYTES = 2**18
"""A batch ends once its tensors reach this size, so that its copies stay in the cache and need no new pages."""


def _batches(envelopes: list[Envelope]) -> Iterator[list[Envelope]]:
    start = 0
    size = 0
    for index, (_, message) in enumerate(envelopes):
        if size >= _BATCH_BYTES:
            yield envelopes[start:index]
            start = index
            size = 0
        if type(message) is Chunk and message.payload is not None:
            for tensor in message.payload.tensors.values():
                size += tensor.nbytes
    yield envelopes[start:]


class Mailbox:
    """One process's inbox and its sockets to the others. Messages leave in batches, at `flush`."""

    def __init__(self, folder: Path, process: str) -> None:
        self._folder = folder
        self._context = zmq.Context()
        # Sends never block; what a request can queue is bounded by its length.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self.inbox = self._context.socket(zmq.PULL)
        self.inbox.bind(f"ipc://{folder / process}")
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        self._outgoing: defaultdict[str, list[Envelope]] = defaultdict(list)

    def post(self, process: str, stage: str, message: Message) -> None:
        self._outgoing[process].append((stage, message))

    def flush(self) -> None:
        while self._outgoing:
            process, envelopes = self._outgoing.popitem()
            if process not in self._sockets:
                self._sockets[process] = self._context.socket(zmq.PUSH)
                self._sockets[process].connect(f"ipc://{self._folder / process}")
            for batch in _batches(envelopes):
                self._sockets[process].send(encode(batch))  # Copied: zero-copy needs a thread to free buffers.

    def receive(self) -> list[Envelope]:
        """Everything that has arrived, without waiting."""
        envelopes = []
        while self.inbox.getsockopt(zmq.EVENTS):
            envelopes += decode(self.inbox.recv(copy=False).buffer)
        return envelopes

    def close(self, linger_ms: int = 0) -> None:
        self._context.destroy(linger_ms)
