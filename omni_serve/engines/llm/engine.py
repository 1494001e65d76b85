"""The engine for models that vLLM implements. Each request is an asyncio task, on a thread beside the worker's."""

import asyncio
import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pkgutil import resolve_name

from msgspec.structs import replace

from omni_serve.engines.failure import failure
from omni_serve.engines.llm.async_llm import StockLlm
from omni_serve.engines.llm.network import TextNetwork
from omni_serve.engines.llm.stats import StatLogger
from omni_serve.errors import GenerationError, InvalidRequestError
from omni_serve.pipeline.config import TextStage
from omni_serve.pipeline.messages import Chunk, End, Failed, Open, Rejected, ReplyChunk, StageOutput, StageStats
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.stage import Emit, StageContext


class TextEngine:
    def __init__(self, stage: TextStage, network: str, emit: Emit) -> None:
        self._name = stage.name
        self._emit = emit
        self._stat_logger = StatLogger()
        network_class = resolve_name(network)
        context = StageContext.of(stage)
        self._network: TextNetwork = network_class(stage)
        self._tasks: dict[str, Future[None]] = {}
        self._outbox: deque[StageOutput] = deque()  # Filled on the event loop's thread, and emptied by `step`.
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._num_records_seen = 0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

        async def load() -> StockLlm:
            bytes_per_token = network_class.footprint(context.folder, context.dtype).per_token
            llm = StockLlm(stage, self._network.engine_arguments(), bytes_per_token, self._stat_logger)
            if context.device == "cuda":
                await self._network.warm_up(llm)
            return llm

        self._llm = asyncio.run_coroutine_threadsafe(load(), self._loop).result()

    def open(self, message: Open) -> None:
        """vLLM serves requests in order of arrival, so their playback deadlines are not kept."""

    def feed(self, chunk: Chunk) -> None:
        assert chunk.payload is not None
        if not self._tasks:
            self._stat_logger.busy_since = time.monotonic()
        serving = self._serve(chunk.request_id, chunk.payload)
        self._tasks[chunk.request_id] = asyncio.run_coroutine_threadsafe(serving, self._loop)

    def skip(self, request_id: str, seconds: float) -> None:
        """There is no playback deadline to move."""

    def cancel(self, request_id: str) -> None:
        if task := self._tasks.pop(request_id, None):
            task.cancel()

    def step(self) -> bool:
        if self._llm.engine.errored:
            raise GenerationError("vLLM's engine process has died")
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup_fd)
        # A step of vLLM's counts as work even if it gave no message, so that the worker reports its statistics.
        num_records = self._stat_logger.num_records
        worked = bool(self._outbox) or num_records != self._num_records_seen
        self._num_records_seen = num_records
        while self._outbox:
            message = self._outbox.popleft()
            if message.request_id in self._tasks:
                if isinstance(message, Failed) or (isinstance(message, Chunk) and message.end):
                    del self._tasks[message.request_id]
                self._emit(message)
        return worked

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def stats(self) -> StageStats:
        # vLLM's count dates from its last step, so it can include requests that have ended since.
        running = min(self._stat_logger.stats.running, len(self._tasks))
        return replace(self._stat_logger.stats, running=running, waiting=len(self._tasks) - running)

    def _send(self, message: StageOutput) -> None:
        self._outbox.append(message)
        os.eventfd_write(self.wakeup_fd, 1)

    async def _serve(self, request_id: str, payload: Payload) -> None:
        send = self._send
        try:
            await self._network.serve(
                self._llm,
                payload,
                lambda out: send(Chunk(request_id, out)),
                lambda out: send(ReplyChunk(request_id, out)),
            )
        except InvalidRequestError as error:
            send(Rejected(request_id, str(error), error.param, error.code))
        except Exception as error:  # Any other error fails this request, and not the engine.
            send(failure(self._name, request_id, error))
        else:
            send(Chunk(request_id, None, End()))
