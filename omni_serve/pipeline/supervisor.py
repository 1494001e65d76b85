"""Starts the worker processes, watches them and stops them."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable

import msgspec

from omni_serve.pipeline.launch import Launch
from omni_serve.pipeline.placement import visible_devices

_GRACE_SECONDS = 5.0


class Supervisor:
    def __init__(self, on_death: Callable[[str], None]) -> None:
        self._on_death = on_death
        self._workers: dict[asyncio.subprocess.Process, asyncio.Task[None]] = {}

    async def spawn(self, launch: Launch, device: str) -> None:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": visible_devices(device)}
        if device == "cpu":
            # vLLM's model runner launches a few Triton kernels. Triton reads this when it is first imported.
            environment["TRITON_INTERPRET"] = "1"
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "omni_serve.pipeline.worker"),
            stdin=asyncio.subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the API process, which lets replies finish first.
        )
        assert worker.stdin is not None
        worker.stdin.write(msgspec.json.encode(launch) + b"\n")
        self._workers[worker] = asyncio.create_task(self._watch(launch.process, worker))

    async def stop(self) -> None:
        for worker, watcher in self._workers.items():
            watcher.cancel()
            assert worker.stdin is not None
            worker.stdin.close()
        for worker in self._workers:
            try:
                await asyncio.wait_for(worker.wait(), _GRACE_SECONDS)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    worker.kill()
                await worker.wait()

    async def _watch(self, name: str, worker: asyncio.subprocess.Process) -> None:
        code = await worker.wait()
        how = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
        hint = ", which often means that the machine ran out of memory" if code == -signal.SIGKILL else ""
        self._on_death(f"The worker '{name}' {how}{hint}.")
