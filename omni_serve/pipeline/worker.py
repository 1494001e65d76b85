"""A worker process: loads its stages, then steps them in turn on one thread."""

import gc
import logging
import os
import queue
import shutil
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import msgspec
import psutil
import zmq

from omni_serve.errors import StartupError
from omni_serve.logs import set_up_logging
from omni_serve.pipeline.config import BatchStage, CachedStage, DiffusionStage, PipelineConfig, TextStage, VllmStage
from omni_serve.pipeline.launch import Launch
from omni_serve.pipeline.measurement import Device, measure
from omni_serve.pipeline.messages import (
    API,
    Aside,
    Cancel,
    Chunk,
    Failed,
    Loaded,
    LoadFailed,
    Measured,
    Message,
    Open,
    ReplyChunk,
    Report,
    Skipped,
    StageOutput,
)
from omni_serve.pipeline.placement import processes
from omni_serve.pipeline.stage import Engine, WakingEngine
from omni_serve.pipeline.transport import Mailbox

log = logging.getLogger(__name__)

_ENGINES = {
    BatchStage: "omni_serve.engines.batch.engine:BatchEngine",
    DiffusionStage: "omni_serve.engines.batch.engine:BatchEngine",
    VllmStage: "omni_serve.engines.start:start_engine",
    TextStage: "omni_serve.engines.start:start_engine",
}
_IMPORT_VLLM = "omni_serve.engines.start:import_engine"
_REPORT_EVERY = 0.25
_IDLE_REPORT_MS = 500


class Worker:
    def __init__(self, config: PipelineConfig, launch: Launch, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._next = {stage.name: API for stage in config.stages} | {stage.input: stage.name for stage in config.stages}
        self._progressed: set[str] = set()
        self._process_of = {stage.name: str(stage.process) for stage in config.stages} | {API: API}
        self._engines: dict[str, Engine] = {}
        for stage in processes(config)[launch.process]:
            emit = partial(self._emit, stage.name)
            self._engines[stage.name] = resolve_name(_ENGINES[type(stage)])(stage, launch.networks[stage.name], emit)
        self._polled = [engine for engine in self._engines.values() if not isinstance(engine, WakingEngine)]
        self._poller = zmq.Poller()
        self._poller.register(mailbox.inbox, zmq.POLLIN)
        for engine in self._engines.values():
            if isinstance(engine, WakingEngine):
                self._poller.register(engine.wakeup_fd, zmq.POLLIN)

    def run(self) -> None:
        worked_at = time.monotonic()
        reported_at = worked_at
        while True:
            worked = self._turn()
            now = time.monotonic()
            idle = not worked and not any(engine.busy for engine in self._engines.values())
            if idle or now - reported_at > _REPORT_EVERY:
                self._report()
                reported_at = now
            if idle:
                self._mailbox.inbox.poll(_IDLE_REPORT_MS)
            if worked or idle:
                worked_at = time.monotonic()
            elif not any(engine.busy for engine in self._polled):
                self._poller.poll(round(1000 * _REPORT_EVERY))
            else:
                # Work is in flight. Sleeping for 1% of its age polls a GPU step often, and a long CPU job seldom.
                time.sleep(min((now - worked_at) / 100, 0.005))

    def _turn(self) -> bool:
        for stage, message in self._mailbox.receive():
            self._deliver(stage, message)
        worked = False
        for name, engine in self._engines.items():
            if engine.step():
                worked = True
                self._progressed.add(name)
            self._mailbox.flush()
        return worked

    def _deliver(self, stage: str, message: Message) -> None:
        engine = self._engines.get(stage)
        if engine is None:
            self._mailbox.post(self._process_of[stage], stage, message)
        elif isinstance(message, Chunk):
            engine.feed(message)
        else:
            if isinstance(message, Open):
                engine.open(message)
            elif isinstance(message, Skipped):
                engine.skip(message.request_id, message.seconds)
            elif isinstance(message, Cancel):
                engine.cancel(message.request_id)
            if self._next[stage] != API or isinstance(message, ReplyChunk | Aside):
                self._deliver(self._next[stage], message)

    def _emit(self, stage: str, message: StageOutput) -> None:
        self._deliver(API if isinstance(message, Failed) else self._next[stage], message)

    def _report(self) -> None:
        """Sends each stage's stats. They are also its heartbeat, so a busy stage that made no progress sends none."""
        for name, engine in self._engines.items():
            if name in self._progressed or not engine.busy:
                self._mailbox.post(API, API, Report(name, engine.stats()))
        self._progressed.clear()
        self._mailbox.flush()


def probe_device(name: str) -> Device:
    if name == "cpu":
        memory = psutil.virtual_memory()
        return Device(name, memory.available, memory.total, has_bfloat16=False)
    import torch

    if not torch.cuda.is_available():
        raise StartupError(f"PyTorch {torch.__version__} cannot use the GPU. The driver may be too old for it.")
    free, total = torch.cuda.mem_get_info()
    return Device(name, free, total, torch.cuda.is_bf16_supported(including_emulation=False))


def _read_line() -> bytes:
    """Unbuffered, because a process that vLLM forks would inherit the lock of a buffer that a thread waits on."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline()


def _follow_parent(sockets: str, orders: queue.SimpleQueue[bytes]) -> None:
    """Standard input closes when the API process ends, however it ends."""
    while line := _read_line():
        orders.put(line)
    shutil.rmtree(sockets, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # The supervisor made this process the leader of a group.


def _load(launch: Launch, mailbox: Mailbox, orders: queue.SimpleQueue[bytes]) -> Worker:
    stages = processes(launch.config)[launch.process]
    gc.disable()  # Collections would take a quarter of the imports' time, and free next to nothing.
    if launch.measures:
        measurement = measure(launch.config, probe_device(str(stages[0].device)), launch.networks)
        mailbox.post(API, launch.process, Measured(measurement))
        mailbox.flush()
    for stage in stages:  # The imports are slow, and need neither the plan nor the device.
        resolve_name(launch.networks[stage.name])
        if isinstance(stage, CachedStage):
            resolve_name(_IMPORT_VLLM)(stage)
    gc.collect()
    gc.freeze()
    gc.enable()
    worker = Worker(msgspec.json.decode(orders.get(), type=PipelineConfig), launch, mailbox)
    mailbox.post(API, launch.process, Loaded())
    return worker


def _explain(error: Exception) -> str:
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, MemoryError) or "out of memory" in str(error):
        return "The model does not fit: memory ran out while it loaded. Free some, or lower --max-num-seqs."
    log.exception("Loading failed")
    return f"The model could not be loaded: {type(error).__name__}: {error}"


def main() -> None:
    launch = msgspec.json.decode(_read_line(), type=Launch)
    set_up_logging(launch.json_logs, launch.log_name)
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_follow_parent, args=(launch.sockets, orders), daemon=True).start()
    mailbox = Mailbox(Path(launch.sockets), launch.process)
    try:
        worker = _load(launch, mailbox, orders)
    except Exception as error:  # The process boundary: the supervisor shows the reason and ends this process.
        mailbox.post(API, launch.process, LoadFailed(_explain(error)))
        mailbox.flush()
        threading.Event().wait()
        return
    gc.collect()
    gc.freeze()  # A full collection over torch's and vLLM's objects would be heard as a gap.
    try:
        worker.run()
    except Exception:  # The process boundary: leave at once, so that waiting callers hear of it at once.
        log.exception("The worker failed")
        os._exit(1)


if __name__ == "__main__":
    main()
