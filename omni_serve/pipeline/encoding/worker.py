"""An encoder process: converts many streams on one core, a slice at a time, earliest deadline first.

Its standard input is a socket to the API process. It exits when that closes.
"""

import gc
import importlib
import logging
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from omni_serve.logs import set_up_logging
from omni_serve.media.audio.rendering import Renderer
from omni_serve.pipeline.encoding.messages import (
    HEARTBEAT_SECONDS,
    Answer,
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

log = logging.getLogger(__name__)

SLICE_SECONDS = 0.32
"""The audio converted before the deadlines are looked at again. As MP3 it takes about a millisecond."""
FIRST_OUTPUT_SECONDS = 0.06
"""The least to send a listener who has nothing to play. Less would run out before the next chunk came."""
NEWCOMER_LEAD = 0.25
"""A stream that has not begun goes only before listeners who have this much in hand, beyond the safety margin."""
FILES_PER_COLLECTION = 8
"""Garbage is collected once for every so many files that are begun.

A finished file leaves PyAV's filter graphs, which are reference cycles. Python would seldom collect them by itself,
because they are few objects, though they hold 100 KiB or more each.
"""
_RECEIVE_BYTES = 2**20


class _Stream:
    def __init__(self, opened: OpenStream) -> None:
        self.id = opened.stream_id
        self.conversion = opened.conversion
        # The encoder counts in seconds as they are played, so the speed and the codec's delay do not apply.
        self.playback = Playback(opened.playback.waiting_since, opened.playback.live)
        self.renderer: Renderer | None = None
        self.request: Encode | None = None
        self.position = 0
        """How many bytes of the request's samples have been converted."""
        self.output = bytearray()
        self.output_samples = 0
        self.busy_seconds = 0.0

    def convert_slice(self) -> bytes | None:
        """Returns the final header if this ended the file."""
        if self.renderer is None:
            self.renderer = Renderer(self.conversion)
        if self.request is None:  # The stream has only been opened: the codec is set up while the model works.
            return None
        renderer = self.renderer
        channels = self.conversion.format.channels
        size = 2 * channels * round(SLICE_SECONDS * self.conversion.speed * self.conversion.source_rate)
        if len(self.request.samples) - self.position < 2 * size:  # A short rest could cost an answer of its own.
            size *= 2
        samples = np.frombuffer(self.request.samples[self.position : self.position + size], np.int16)
        self.position += size
        last = self.request.last and self.position >= len(self.request.samples)
        before = renderer.samples_written
        self.output += renderer.render(samples.reshape(-1, 2) if channels == 2 else samples)
        if last:
            self.output += renderer.render(None)
            self.renderer = None
        self.output_samples += renderer.samples_written - before
        return renderer.final_header() if last else None

    def answer(self, final_header: bytes | None, now: float) -> Encoded | None:
        """What to send after a slice. Output is collected for as long as the listener can wait for it."""
        if self.request is None:
            return None
        complete = self.position >= len(self.request.samples)
        seconds = self.output_samples / self.conversion.format.rate
        if self.playback.live and (self.playback.runs_out_at or 0.0) < now:
            sends = seconds >= FIRST_OUTPUT_SECONDS or final_header is not None
        else:
            sends = complete or self.playback.wants_chunk(seconds, now)
        if not (sends or complete):
            return None
        data, samples = (bytes(self.output), self.output_samples) if sends else (b"", 0)
        answer = Encoded(self.id, data, samples, complete, final_header or b"", self.busy_seconds)
        self.busy_seconds = 0.0
        if sends:
            self.output.clear()
            self.output_samples = 0
            self.playback = self.playback.after_sending(seconds, now)
        if complete:
            self.request = None
        return answer


class EncoderWorker:
    def __init__(self, send: Callable[[Answer], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._send = send
        self._clock = clock
        self._streams: dict[int, _Stream] = {}
        self._due: dict[int, _Stream] = {}  # Those with a codec to set up or samples to convert.
        self._files_begun = 0

    @property
    def busy(self) -> bool:
        return bool(self._due)

    def receive(self, message: Request) -> None:
        if isinstance(message, OpenStream):
            opened = _Stream(message)
            self._streams[opened.id] = opened
            self._due[opened.id] = opened
        elif not isinstance(message, Encode):
            self._close(message.stream_id)
        elif stream := self._streams.get(message.stream_id):
            stream.request = message
            stream.position = 0
            self._due[stream.id] = stream

    def step(self) -> None:
        """Convert one slice of the most urgent stream."""
        began = self._clock()
        stream = min(self._due.values(), key=lambda stream: stream.playback.deadline(began, NEWCOMER_LEAD))
        begins_file = stream.renderer is None
        try:
            final_header = stream.convert_slice()
        except Exception as error:  # The request boundary: this stream fails alone.
            log.exception("A stream could not be encoded")
            self._close(stream.id)
            self._send(EncodeFailed(stream.id, f"The audio could not be encoded: {error}"))
            return
        # Time on the clock rather than on the CPU, so that a shared or throttled core counts as a slower one.
        now = self._clock()
        stream.busy_seconds += now - began
        if answer := stream.answer(final_header, now):
            self._send(answer)
        if stream.request is None:
            del self._due[stream.id]
        if begins_file:
            self._files_begun += 1
            if self._files_begun % FILES_PER_COLLECTION == 0:
                gc.collect()

    def _close(self, stream_id: int) -> None:
        self._streams.pop(stream_id, None)
        self._due.pop(stream_id, None)


def _serve(connection: socket.socket) -> None:
    worker = EncoderWorker(lambda answer: connection.sendall(serialise(answer)))
    reader: MessageReader[Request] = MessageReader(Request)
    buffer = memoryview(bytearray(_RECEIVE_BYTES))  # `recv` would map and unmap this much for every message.
    heartbeat_due = 0.0
    while True:
        if (now := time.monotonic()) >= heartbeat_due:
            connection.sendall(serialise(Heartbeat()))
            heartbeat_due = now + HEARTBEAT_SECONDS
        patience = 0.0 if worker.busy else heartbeat_due - now
        while select.select([connection], [], [], patience)[0]:
            if not (size := connection.recv_into(buffer)):
                return
            for message in reader.feed(buffer[:size]):
                worker.receive(message)
            patience = 0.0
        if worker.busy:
            worker.step()


def main() -> None:
    set_up_logging("--log-json" in sys.argv, "encoder")
    if sys.platform == "linux":
        # The same share of the CPU, but waking does not preempt the API process, which has just written to it.
        with suppress(OSError):  # Sandboxes such as gVisor have only the default policy.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with suppress(ImportError):  # Now, rather than during the first MP3. Resampling works without PyAV.
        importlib.import_module("omni_serve.media.audio.codecs")
    gc.freeze()  # Keeps full garbage collections short.
    with socket.socket(fileno=sys.stdin.fileno()) as connection, suppress(ConnectionError):
        _serve(connection)


if __name__ == "__main__":
    main()
