"""The API process's handle on the running stages."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import zmq

from omni_serve.errors import GenerationError, StartupError, UnavailableError
from omni_serve.pipeline.config import PipelineConfig
from omni_serve.pipeline.launch import Launch
from omni_serve.pipeline.messages import (
    API,
    Cancel,
    Chunk,
    End,
    Failed,
    Loaded,
    LoadFailed,
    Message,
    Open,
    Report,
    StageStats,
)
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.placement import processes
from omni_serve.pipeline.supervisor import Supervisor
from omni_serve.pipeline.transport import Mailbox


class Generation:
    """One request's output from the last stage. `end` is set once all of it has been read."""

    def __init__(self) -> None:
        self.inbox: asyncio.Queue[Chunk | Failed] = asyncio.Queue()
        self.end: End | None = None

    async def __aiter__(self) -> AsyncIterator[Payload]:
        while self.end is None:
            message = await self.inbox.get()
            if isinstance(message, Failed):
                raise GenerationError(message.reason)
            if message.payload is not None:
                yield message.payload
            self.end = message.end


class Pipeline:
    def __init__(self, config: PipelineConfig, networks: Mapping[str, str]) -> None:
        self.config = config
        self.stats: dict[str, StageStats] = {}
        self.failure: str | None = None
        """Why a worker is gone, once one is."""
        self.failed = asyncio.Event()
        self._networks = dict(networks)
        self._generations: dict[str, Generation] = {}
        self._loading: asyncio.Queue[Loaded | LoadFailed] = asyncio.Queue()
        self._supervisor = Supervisor(self._on_death)
        self._sockets = Path(tempfile.mkdtemp(prefix="omni-serve-"))  # Only its owner can enter it.
        self._mailbox = Mailbox(self._sockets, API)
        self._inbox_fd = int(self._mailbox.inbox.getsockopt(zmq.FD))

    async def start(self) -> None:
        """Load the workers one by one, so that each device is budgeted before anything is on it."""
        asyncio.get_running_loop().add_reader(self._inbox_fd, self._receive)
        self._receive()  # The descriptor signals only changes after a first look.
        budgeted: set[str] = set()
        for process, stages in processes(self.config).items():
            device = str(stages[0].device)
            launch = Launch(process, str(self._sockets), self.config, self._networks, device in budgeted)
            await self._supervisor.spawn(launch, device)
            outcome = await self._loading.get()
            if isinstance(outcome, LoadFailed):
                raise StartupError(outcome.reason)
            self.config = outcome.config
            budgeted.add(device)

    async def stop(self) -> None:
        asyncio.get_running_loop().remove_reader(self._inbox_fd)
        await self._supervisor.stop()
        self._mailbox.close()
        shutil.rmtree(self._sockets, ignore_errors=True)

    @contextmanager
    def generate(self, request: Open, payload: Payload) -> Iterator[Generation]:
        """Run one request. Leaving the block before its end cancels it in every stage."""
        if self.failure:
            raise UnavailableError(self.failure)
        generation = self._generations[request.request_id] = Generation()
        self._send(request, Chunk(request.request_id, payload, End()))
        try:
            yield generation
        finally:
            del self._generations[request.request_id]
            if generation.end is None and not self._mailbox.inbox.closed:
                self._send(Cancel(request.request_id))

    def _send(self, *messages: Message) -> None:
        first = self.config.stages[0]
        for message in messages:
            self._mailbox.post(str(first.process), first.name, message)
        self._mailbox.flush()

    def _receive(self) -> None:
        for _, message in self._mailbox.receive():
            if isinstance(message, Chunk | Failed):
                if generation := self._generations.get(message.request_id):
                    generation.inbox.put_nowait(message)
            elif isinstance(message, Report):
                self.stats[message.stage] = message.stats
            elif isinstance(message, Loaded | LoadFailed):
                self._loading.put_nowait(message)

    def _on_death(self, reason: str) -> None:
        self.failure = reason
        self._loading.put_nowait(LoadFailed(reason))
        for request_id, generation in self._generations.items():
            generation.inbox.put_nowait(Failed(request_id, reason))
        self.failed.set()
