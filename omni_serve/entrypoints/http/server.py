"""Runs the HTTP server and the models together, and stops them together."""

import asyncio
import logging
import resource
import signal
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from omni_serve.entrypoints.http.app import create_app
from omni_serve.entrypoints.http.connections import http_protocol, websocket_protocol
from omni_serve.entrypoints.http.options import MOST_BODY_BYTES, HttpOptions
from omni_serve.errors import StartupError
from omni_serve.serving.garbage import take_over_collection
from omni_serve.serving.manager import ModelManager

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 130  # Longer than clients keep a connection, so that they close it first.
_SEND_BUFFER_BYTES = 2**17  # Else the kernel takes minutes of audio for a caller who has stopped reading.


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: uvicorn would close WebSockets at once, and leave before the workers have."""
        yield


def listen(host: str, port: int) -> socket.socket:
    """Claim the port before anything slow happens."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --host or --port.") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener


async def serve(manager: ModelManager, listener: socket.socket, options: HttpOptions) -> None:
    """Probes are answered while the models load. Returns after a signal, and raises once no model can serve."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    try:
        server = _Server(_configure(manager, options))
        http = asyncio.create_task(server.serve([listener]))
        stopping = asyncio.create_task(signals.get())
        model = asyncio.create_task(_run_models(manager, listener, "https" if options.certificate else "http"))
        await asyncio.wait([http, model, stopping], return_when=asyncio.FIRST_COMPLETED)
        failed = not model.cancel()
        if stopping.done():
            log.info("Stopping: running requests get %g s to finish. Signal again to stop now.", options.drain_seconds)
        draining = asyncio.create_task(_drain(manager, server, http))
        second_signal = asyncio.create_task(signals.get())
        await asyncio.wait(
            [draining, second_signal], timeout=options.drain_seconds, return_when=asyncio.FIRST_COMPLETED
        )
        manager.abort_requests()
        server.should_exit = True
        server.force_exit = True
        await asyncio.wait([draining], timeout=1)
        if failed:
            model.result()
    finally:
        await manager.stop()


def _configure(manager: ModelManager, options: HttpOptions) -> uvicorn.Config:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(10_240, 2 * options.max_connections) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    app = create_app(manager, options)
    config = uvicorn.Config(
        app,
        http=http_protocol(options),
        ws=websocket_protocol(app.state.body_budget),
        ws_max_size=MOST_BODY_BYTES,
        ws_per_message_deflate=False,  # It would compress audio on the event loop.
        ws_ping_timeout=None,  # A pong waits behind the audio that a listener has yet to play.
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_certfile=options.certificate,
        ssl_keyfile=options.private_key,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise StartupError(f"Cannot use the TLS certificate and key: {error}") from None
    return config


async def _run_models(manager: ModelManager, listener: socket.socket, scheme: str) -> None:
    began = time.monotonic()
    host, port, *_ = listener.getsockname()
    log.info("Loading %s.", ", ".join(model.name for model in manager.models))
    await manager.start()
    collecting = take_over_collection(lambda: manager.requests.num_open)
    for model in manager.models:
        log.info("The stage config of %s, resolved:\n%s", model.name, model.config.to_yaml().rstrip())
    address = f"[{host}]" if ":" in host else host
    log.info("Ready after %.0f s at %s://%s:%d", time.monotonic() - began, scheme, address, port)
    try:
        await manager.supervise()
    finally:
        collecting.cancel()


async def _drain(manager: ModelManager, server: uvicorn.Server, http: asyncio.Task[None]) -> None:
    await manager.drain()
    server.should_exit = True
    await http
