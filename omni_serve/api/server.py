"""Runs the HTTP server and the pipeline together, and stops them together."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from omni_serve.api.app import create_app
from omni_serve.api.service import Service
from omni_serve.errors import StartupError, UnavailableError

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 30
_KEEP_ALIVE_SECONDS = 130  # Longer than clients keep a connection, so that they close it first.


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again once it has drained, before the workers are stopped."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.handle_exit, number, None)
        yield


def listen(host: str, port: int) -> socket.socket:
    """Claim the port before anything slow happens."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --host or --port.") from None


async def serve(service: Service, listener: socket.socket) -> None:
    """Probes are answered while the model loads. Returns after a signal, and raises if a worker is lost."""
    _allow_many_connections()
    config = uvicorn.Config(
        create_app(service),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = _Server(config)
    http, model = asyncio.create_task(server.serve([listener])), asyncio.create_task(_run_model(service, listener))
    try:
        await asyncio.wait([http, model], return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        await http
        if not model.cancel():
            model.result()
    finally:
        await service.pipeline.stop()


async def _run_model(service: Service, listener: socket.socket) -> None:
    began, (host, port, *_) = time.monotonic(), listener.getsockname()
    log.info("Loading %s.", service.name)
    await service.start()
    gc.collect()
    gc.freeze()
    log.info("The stage config, resolved:\n%s", service.pipeline.config.to_yaml().rstrip())
    log.info("Ready after %.0f s at http://%s:%d", time.monotonic() - began, f"[{host}]" if ":" in host else host, port)
    await service.pipeline.failed.wait()
    raise UnavailableError(service.pipeline.failure)


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
