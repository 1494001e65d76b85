"""Runs a function on a caller's bytes in another process, where it can stall nobody and can be stopped.

`concurrent.futures` cannot cancel a call that has begun. Here, cancelling one kills its process.
"""

import asyncio
import importlib
import inspect
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from omni_serve.errors import GenerationError, InvalidRequestError, UnavailableError
from omni_serve.pipeline.supervisor import describe_exit

P = ParamSpec("P")
T = TypeVar("T")

MAX_PROCESSES = 4
MAX_SECONDS = 60
"""A call that takes longer ends its process."""
STREAM_TIME_FACTOR = 10
"""A stream may take this many times as long."""
_NICENESS = 10
"""Below the API process, the workers and the encoders, which have listeners waiting."""
_PRELOADED = ("av", "omni_serve.media.audio.recordings", "omni_serve.validation")
_STARTED = b"\0"
"""What a process sends first, when it has imported those."""
_MAX_START_SECONDS = 60
"""A process that takes longer is replaced."""
_STARTING_POLL_SECONDS = 0.002
_LENGTH = struct.Struct("<Q")


# These two travel as plain tuples, because their classes are those of `__main__` in the other process.
class _Request(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    max_seconds: int


class _Reply(NamedTuple):
    values: list[Any]
    """One result, or none at the end of a stream and with an error."""
    is_last: bool = True
    error: Exception | None = None


class _Process:
    def __init__(self) -> None:
        self.start_deadline = time.monotonic() + _MAX_START_SECONDS
        self._has_started = False
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=theirs.fileno(),
                stdout=2,  # Standard output may be carrying audio.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the API process, which lets replies finish first.
            )

    def is_starting(self) -> bool:
        """False too if it has ended instead, which `exchange` then reports."""
        if not self._has_started:
            with suppress(BlockingIOError):
                self._socket.recv(len(_STARTED), socket.MSG_DONTWAIT)
                self._has_started = True
        return not self._has_started

    def exchange(self, request: _Request | None) -> _Reply | None:
        """Sends the request, if there is one, and blocks until the next reply. None if the process has ended."""
        try:
            if request is not None:
                _send(self._socket, tuple(request))
            return _Reply(*_receive(self._socket))
        except (OSError, EOFError):
            return None

    def close(self) -> int:
        self.popen.kill()
        self._socket.close()
        return self.popen.wait()


class ProcessPool:
    """Processes start when they are first needed, and are kept for later calls."""

    def __init__(self, max_seconds: int = MAX_SECONDS) -> None:
        self._max_seconds = max_seconds
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._num_waiting = 0
        self._free = asyncio.Semaphore(MAX_PROCESSES)
        self._threads = ThreadPoolExecutor(2 * MAX_PROCESSES)  # They wait on the sockets, without the GIL.
        self._stopped = False

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns or raises what the function does. It must be importable, and its arguments picklable."""
        (result,) = [value async for value in self._call(_Request(function, args, kwargs, self._max_seconds))]
        return result

    def stream(self, function: Callable[P, Iterator[T]], *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[T, None]:
        """Like `run`, for a generator function with long work. Closing the result before its end stops that work."""
        return self._call(_Request(function, args, kwargs, STREAM_TIME_FACTOR * self._max_seconds))

    async def _call(self, request: _Request) -> AsyncGenerator[Any, None]:
        async with self._free:
            process = await self._take()
            self._busy.add(process)
            call = self._threads.submit(process.exchange, request)
            try:
                while (reply := await asyncio.wrap_future(call)) and not reply.is_last:
                    yield reply.values[0]
                    call = self._threads.submit(process.exchange, None)
            except (asyncio.CancelledError, GeneratorExit):
                process.popen.kill()
                call.add_done_callback(lambda _: process.close())  # Not before the thread has let go of the socket.
                self._keep_idle(1)  # So that the next call need not wait for it.
                raise
            finally:
                self._busy.discard(process)
                del call  # It holds the error, whose traceback would hold this frame.
        if reply is None:
            raise _explain(await asyncio.to_thread(process.close), request.max_seconds)
        self._idle.append(process)
        if reply.error is not None:
            try:
                raise reply.error
            finally:
                del reply
        for value in reply.values:
            yield value

    async def _take(self) -> _Process:
        """The first to be free. A busy process is usually free in milliseconds, and a start can take a second."""
        self._idle = [process for process in self._idle if process.popen.poll() is None]
        self._num_waiting += 1
        try:
            while not self._stopped:
                for process in self._idle[::-1]:
                    if not process.is_starting():
                        self._idle.remove(process)
                        return process
                    if time.monotonic() > process.start_deadline:
                        self._idle.remove(process)
                        process.popen.kill()
                        self._threads.submit(process.close)
                self._keep_idle(self._num_waiting)
                await asyncio.sleep(_STARTING_POLL_SECONDS)
        finally:
            self._num_waiting -= 1
        raise UnavailableError("The server is shutting down.")

    def _keep_idle(self, count: int) -> None:
        """Starts processes until so many are idle or starting."""
        while len(self._idle) < count and not self._stopped:
            self._idle.append(_Process())

    def stop(self) -> None:
        self._stopped = True
        for process in self._busy:
            process.popen.kill()
            process.popen.wait()
        while self._idle:
            self._idle.pop().close()
        self._threads.shutdown(wait=False)


def _explain(exit_code: int, max_seconds: int) -> Exception:
    if exit_code == -signal.SIGALRM:
        message = f"Decoding what was sent took over {max_seconds} s. Send less of it, or another format."
        return InvalidRequestError(None, message, "decoding_too_slow", 413)
    return GenerationError(f"The process that decodes uploads {describe_exit(exit_code)}.")


def _send(connection: socket.socket, value: object) -> None:
    """A pickle, then its arrays. Those travel outside it, so that neither side copies them while it holds the GIL."""
    arrays: list[pickle.PickleBuffer] = []
    parts = [memoryview(pickle.dumps(value, protocol=5, buffer_callback=arrays.append))]
    parts += [array.raw() for array in arrays]
    connection.sendall(b"".join(map(_LENGTH.pack, [len(parts), *map(len, parts)])))
    for part in parts:
        connection.sendall(part)


def _receive(connection: socket.socket) -> Any:
    (count,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    lengths: Iterator[tuple[int]] = _LENGTH.iter_unpack(_read(connection, count * _LENGTH.size))
    pickled, *arrays = [_read(connection, length) for (length,) in lengths]
    return pickle.loads(pickled, buffers=arrays)


def _read(connection: socket.socket, length: int) -> memoryview:
    buffer = np.empty(length, np.uint8).data  # Unlike a bytearray, it is not filled with zeros first.
    filled = 0
    while filled < length:
        received = connection.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)
        if not received:
            raise EOFError
        filled += received
    return buffer


def _answer(connection: socket.socket) -> None:
    request = _Request(*_receive(connection))
    signal.alarm(request.max_seconds)  # With no handler it ends the process, also inside a C library.
    try:
        result = request.function(*request.args, **request.kwargs)
        if inspect.isgenerator(result):
            for value in result:
                _send(connection, tuple(_Reply([value], is_last=False)))
        reply = _Reply([] if inspect.isgenerator(result) else [result])
    except Exception as error:  # The process boundary: the caller raises it.
        reply = _Reply([], error=error.with_traceback(None))
    signal.alarm(0)
    _send(connection, tuple(reply))


def main() -> None:
    os.nice(_NICENESS)
    for module in _PRELOADED:
        importlib.import_module(module)
    with socket.socket(fileno=sys.stdin.fileno()) as connection, suppress(EOFError, ConnectionError):
        connection.sendall(_STARTED)
        while True:  # Until the API process ends, however it ends.
            _answer(connection)


if __name__ == "__main__":
    main()
