"""The API process's handle on one model's workers. It restarts one that dies or hangs."""

import asyncio
import logging
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import zmq

from omni_serve.errors import StartupError, UnavailableError
from omni_serve.logs import logs_are_json
from omni_serve.pipeline.config import PipelineConfig, Stage
from omni_serve.pipeline.generation import Generation
from omni_serve.pipeline.launch import Launch
from omni_serve.pipeline.measurement import Measurement
from omni_serve.pipeline.messages import (
    API,
    Cancel,
    Failed,
    Loaded,
    LoadFailed,
    Measured,
    Message,
    Open,
    Report,
    StageOutput,
    StageStats,
)
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.placement import processes
from omni_serve.pipeline.supervisor import BACK_OFF_SECONDS, STABLE_AFTER_SECONDS, Supervisor
from omni_serve.pipeline.transport import Envelope, Mailbox

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5


@asynccontextmanager
async def load_time_limit(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise StartupError(
            f"Loading took over {seconds:g} s. If the disk is that slow, raise --load-timeout."
        ) from None


class Pipeline:
    """Is loaded once and stopped once. A model that is loaded again gets a new one."""

    def __init__(
        self,
        config: PipelineConfig,
        *,
        networks: Mapping[str, str],
        hang_seconds: float,
        load_seconds: float,
        restarts: Counter[str],
        log_prefix: str,
    ) -> None:
        """Each restart of a worker is counted in `restarts`, by the worker's name."""
        self.stats: dict[str, StageStats] = {}
        self.down: dict[str, str] = {}
        """The workers that have died and are not back yet, and why."""
        self._config = config
        self._chains = config.chains
        self._networks = dict(networks)
        self._hang_seconds = hang_seconds
        self._load_seconds = load_seconds
        self._restarts = restarts
        self._log_prefix = log_prefix
        self._generations: dict[str, Generation] = {}
        self._measuring: dict[str, asyncio.Future[Measurement]] = {}
        self._loading: dict[str, asyncio.Future[str | None]] = {}  # Each ends with None, or with why loading failed.
        self._loaded_at: dict[str, float] = {}
        self._silent_ticks: Counter[str] = Counter()
        self._deaths: asyncio.Queue[str] = asyncio.Queue()
        self._supervisor = Supervisor(self._on_death)
        self._sockets = Path(tempfile.mkdtemp(prefix="omni-serve-"))  # Only its owner can enter it.
        self._mailbox = Mailbox(self._sockets, API)
        self._is_receiving = False
        self._inbox_fd = int(self._mailbox.inbox.getsockopt(zmq.FD))

    async def measure(self) -> list[Measurement]:
        """Starts the workers. The first on each device measures it, and then all wait for `load`."""
        first_on_device: dict[str | None, str] = {}
        for process, stages in processes(self._config).items():
            first_on_device.setdefault(stages[0].device, process)
        self._measuring = {process: asyncio.get_running_loop().create_future() for process in first_on_device.values()}
        await self.spawn()
        for process, measured in self._measuring.items():
            awaited: list[asyncio.Future[Any]] = [measured, self._loading[process]]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            if not measured.done():
                raise StartupError(self._loading[process].result())
        return [self._measuring.pop(process).result() for process in list(self._measuring)]

    async def spawn(self) -> None:
        """Starts the workers that are not running. They import their code, and wait for `load`."""
        asyncio.get_running_loop().add_reader(self._inbox_fd, self._receive)
        self._receive()  # ZeroMQ's descriptor is edge-triggered, and fires only after a first read.
        for process in processes(self._config):
            if not self._supervisor.has(process):
                await self._spawn(process)

    async def load(self, config: PipelineConfig) -> None:
        """`config` has been sized by the memory plan."""
        self._config = config
        await self.spawn()
        for process in processes(config):
            self._supervisor.tell_to_load(process, config)
        for outcome in asyncio.as_completed(self._loading.values()):
            if problem := await outcome:
                raise StartupError(problem)

    async def supervise(self) -> None:
        """Runs for as long as the workers can be kept alive, then raises."""
        failures: Counter[str] = Counter()
        watchdog = asyncio.create_task(self._watch_for_hangs())
        try:
            while True:
                process = await self._deaths.get()
                if process not in self.down:  # It died while it waited for `load`, which replaced it.
                    continue
                if time.monotonic() - self._loaded_at.pop(process, time.monotonic()) > STABLE_AFTER_SECONDS:
                    failures[process] = 0
                if failures[process] == len(BACK_OFF_SECONDS):
                    raise UnavailableError(f"{self.down[process]} It failed too often to be restarted again.")
                log.error("%s%s Restarting it.", self._log_prefix, self.down[process])
                await asyncio.sleep(BACK_OFF_SECONDS[failures[process]])
                failures[process] += 1
                self._restarts[process] += 1
                await self._spawn(process)
                self._supervisor.tell_to_load(process, self._config)
                try:
                    async with load_time_limit(self._load_seconds):
                        problem = await asyncio.shield(self._loading[process])
                except StartupError as error:
                    problem = str(error)
                if problem:
                    self._supervisor.kill(process, problem)
        finally:
            watchdog.cancel()

    async def stop(self, reason: str) -> None:
        """Requests that are still running fail with `reason`."""
        for request_id, generation in list(self._generations.items()):
            generation.receive(Failed(request_id, reason))
        asyncio.get_running_loop().remove_reader(self._inbox_fd)
        await self._supervisor.stop()
        self._mailbox.close()
        shutil.rmtree(self._sockets, ignore_errors=True)

    def generate(self, chain: str, request_id: str, playback: Playback) -> Generation:
        """Open a request at the first stage of a chain."""
        stages = self._chains[chain]
        for stage in stages:
            if stage.process in self.down:
                raise UnavailableError(f"{self.down[stage.process]} It is being restarted.")
        self._mailbox.post(str(stages[0].process), chain, Open(request_id, playback))  # It leaves with the first chunk.
        send = partial(self._send, stages[0])
        forget = partial(self._generations.__delitem__, request_id)
        generation = Generation(request_id, chain, send, forget)
        self._generations[request_id] = generation
        return generation

    async def _spawn(self, process: str) -> None:
        stages = processes(self._config)[process]
        launch = Launch(
            process=process,
            sockets=str(self._sockets),
            config=self._config,
            networks=self._networks,
            measures=process in self._measuring,
            log_name=self._log_prefix + process,
            json_logs=logs_are_json(),
        )
        self._loading[process] = asyncio.get_running_loop().create_future()
        await self._supervisor.spawn(launch, str(stages[0].device), max(stage.gpus for stage in stages))

    def _send(self, stage: Stage, message: Message) -> None:
        self._mailbox.post(str(stage.process), stage.name, message)
        if not self._is_receiving:
            self._mailbox.flush()

    def _receive(self) -> None:
        """What is sent in answer to a batch, such as the cancellation that follows each end, leaves as one batch."""
        self._is_receiving = True
        try:
            self._dispatch(self._mailbox.receive())
        finally:
            self._is_receiving = False
            self._mailbox.flush()

    def _dispatch(self, envelopes: list[Envelope]) -> None:
        for sender, message in envelopes:
            if isinstance(message, StageOutput):
                if generation := self._generations.get(message.request_id):
                    generation.receive(message)
            elif isinstance(message, Report):
                self.stats[message.stage] = message.stats
                self._silent_ticks[message.stage] = 0
            elif isinstance(message, Measured):
                self._measuring[sender].set_result(message.measurement)
            elif isinstance(message, Loaded) and not self._loading[sender].done():
                self._loaded_at[sender] = time.monotonic()
                self.down.pop(sender, None)
                self._settle_loading(sender, None)
            elif isinstance(message, LoadFailed):
                self._settle_loading(sender, message.reason)

    def _settle_loading(self, process: str, problem: str | None) -> None:
        if not self._loading[process].done():
            self._loading[process].set_result(problem)

    def _on_death(self, process: str, reason: str) -> None:
        self.down[process] = reason
        self._settle_loading(process, reason)
        for stage in processes(self._config)[process]:
            self.stats[stage.name] = StageStats()
        for request_id, generation in list(self._generations.items()):
            chain = self._chains[generation.chain]
            if any(stage.process == process for stage in chain):
                generation.receive(Failed(request_id, reason))
                for stage in chain[1:]:  # The cancellation cannot pass through the dead worker.
                    self._send(stage, Cancel(request_id))
        self._deaths.put_nowait(process)

    async def _watch_for_hangs(self) -> None:
        """Counts ticks rather than time, so that a pause of this process is not blamed on the workers."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for stage in self._config.stages:
                silent = 0 if stage.process in self.down else self._silent_ticks[stage.name] + 1
                self._silent_ticks[stage.name] = silent
                if silent * _TICK_SECONDS > self._hang_seconds + _TICK_SECONDS:
                    reason = f"The stage '{stage.name}' hung for {self._hang_seconds:g} s."
                    self._supervisor.kill(str(stage.process), reason)
