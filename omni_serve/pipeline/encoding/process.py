"""The API process's handle on one encoder process, and on each stream in it."""

import asyncio
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import cast

from omni_serve.errors import GenerationError
from omni_serve.logs import logs_are_json
from omni_serve.media.audio.formats import Conversion
from omni_serve.pipeline.channel import Channel
from omni_serve.pipeline.encoding.costs import Cost
from omni_serve.pipeline.encoding.messages import (
    HEARTBEAT_SECONDS,
    Answer,
    CloseStream,
    Encode,
    Encoded,
    EncodeFailed,
    Heartbeat,
    MessageReader,
    OpenStream,
    Request,
    serialise,
)
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.supervisor import describe_exit

_START_SECONDS = 60.0
_SUSPECT_AFTER_TICKS = 3
"""An encoder that has missed two heartbeats gets no new streams."""
_FEW_STREAMS = 8
"""With more, an encoder is written to every few milliseconds, so a stream's opening can wait for the next write."""
_stream_ids = count()


class EncoderStream:
    """One request's share of an encoder. Close it whatever happens."""

    def __init__(self, encoder: "EncoderProcess", sample_rate: int, cost: Cost, on_close: Callable[[], None]) -> None:
        self.id = next(_stream_ids)
        self.sample_rate = sample_rate
        self.cost = cost
        self.busy = False
        self.answers: Channel[Encoded | EncodeFailed] = Channel()
        self._encoder = encoder
        self._on_close: Callable[[], None] | None = on_close

    def send(self, samples: bytes | memoryview, last: bool) -> None:
        """Read answers for as long as it is `busy`, before the next call."""
        self._encoder.send(Encode(self.id, cast(bytes, samples), last))  # A view is serialised as bytes are.
        self.busy = True

    async def answer(self) -> Encoded:
        answer = await self.answers.get()
        if isinstance(answer, EncodeFailed):
            raise GenerationError(answer.reason)
        self.busy = not answer.complete
        return answer

    def close(self) -> None:
        on_close = self._on_close
        self._on_close = None
        if on_close is not None:
            self._encoder.close_stream(self)
            on_close()


class EncoderProcess(asyncio.Protocol):
    """Outlives its process: `run` can be called again to replace one that has ended."""

    def __init__(self, hang_seconds: float, on_change: Callable[[], None]) -> None:
        """`on_change` is called after its messages, which may leave room for another stream by lowering a cost."""
        self.ready = False
        self.busy_seconds = 0.0
        self.streams: dict[int, EncoderStream] = {}
        self._hang_seconds = hang_seconds
        self._on_change = on_change
        self._streams_by_cost: Counter[Cost] = Counter()
        self._transport: asyncio.Transport | None = None
        self._unsent = bytearray()
        self._silent_ticks = 0

    @property
    def responsive(self) -> bool:
        return self.ready and self._silent_ticks < _SUSPECT_AFTER_TICKS

    @property
    def load(self) -> float:
        """The share of its core that its streams need, to keep up with their listeners."""
        load = 0.0
        for cost, streams in self._streams_by_cost.items():
            load += cost.cores * streams
        return load

    def open_stream(
        self, conversion: Conversion, playback: Playback, cost: Cost, on_close: Callable[[], None]
    ) -> EncoderStream:
        stream = EncoderStream(self, conversion.format.rate, cost, on_close)
        self.streams[stream.id] = stream
        self._streams_by_cost[cost] += 1
        serialise(OpenStream(stream.id, conversion, playback), self._unsent)
        if len(self.streams) <= _FEW_STREAMS:
            self._flush()
        return stream

    def close_stream(self, stream: EncoderStream) -> None:
        if self.streams.pop(stream.id, None):
            self._streams_by_cost[stream.cost] -= 1
            if not self._streams_by_cost[stream.cost]:
                del self._streams_by_cost[stream.cost]
            serialise(CloseStream(stream.id), self._unsent)  # Nothing waits for it, so it can share a later write.
            if stream.busy:
                self._flush()

    def send(self, message: Request) -> None:
        serialise(message, self._unsent)
        self._flush()

    async def run(self) -> str:
        """Start a process, and return why it ended. Its streams have failed by then."""
        self._reader: MessageReader[Answer] = MessageReader(Answer)
        self._silent_ticks = 0
        ours, theirs = socket.socketpair()
        process = None
        reason = "The server is shutting down."
        try:
            with theirs:
                process = await _spawn(theirs)
            await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=ours)
            reason = await self._watch(process)
        except OSError as error:
            reason = f"An audio encoder could not be started: {error}."
        finally:
            self._disconnect(reason)
            ours.close()
            if process is not None:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
        return reason

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        for answer in self._reader.feed(data):
            if isinstance(answer, Heartbeat):
                self.ready = True
                self._flush()
            elif stream := self.streams.get(answer.stream_id):
                stream.answers.put(answer)
                if isinstance(answer, Encoded):
                    stream.cost.observe(answer.samples / stream.sample_rate, answer.busy_seconds)
                    self.busy_seconds += answer.busy_seconds
        self._on_change()

    async def _watch(self, process: asyncio.subprocess.Process) -> str:
        """Counts ticks rather than time, so that a pause of this process is not blamed on the encoder."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    return f"An audio encoder {describe_exit(await process.wait())}."
            self._silent_ticks += 1
            patience = self._hang_seconds if self.ready else _START_SECONDS
            if (self._silent_ticks - 1) * HEARTBEAT_SECONDS > patience:
                return f"An audio encoder hung for {patience:g} s."

    def _flush(self) -> None:
        if self._unsent and self._transport is not None and not self._transport.is_closing():
            self._transport.write(self._unsent)
        self._unsent = bytearray()

    def _disconnect(self, reason: str) -> None:
        self.ready = False
        if self._transport is not None:
            self._transport.abort()
            self._transport = None
        for stream in self.streams.values():
            stream.answers.put(EncodeFailed(stream.id, reason))
        self.streams.clear()
        self._unsent = bytearray()  # Else the next process would open a stream that nobody closes.
        self._streams_by_cost.clear()


async def _spawn(connection: socket.socket) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "omni_serve.pipeline.encoding.worker",
        *(["--log-json"] if logs_are_json() else []),
        stdin=connection.fileno(),
        stdout=2,  # Standard output may be carrying audio.
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Else NumPy starts a thread for every core.
        start_new_session=True,  # Ctrl-C is for the API process, which lets replies finish first.
    )
