"""A pipeline's call as a coroutine: it runs on a thread of its own, and pauses after every denoising step."""

import inspect
import threading
from queue import SimpleQueue
from typing import Any

import torch

CALLBACKS = ("callback_on_step_end", "callback")
"""The arguments by which a pipeline may report its steps. The second is the older one, which is all that PixArt has."""


class _AbandonedError(Exception):
    """Unwinds the call of a request that was cancelled."""


class SteppedCall:
    def __init__(self, pipeline: Any, **arguments: Any) -> None:
        self.result: Any = None
        """The pipeline's output, once it has returned."""
        self._may_go_on: SimpleQueue[bool] = SimpleQueue()
        self._paused: SimpleQueue[Exception | None] = SimpleQueue()
        stream = torch.cuda.current_stream() if pipeline.device.type == "cuda" else None
        threading.Thread(target=self._run, args=(pipeline, arguments, stream), daemon=True).start()

    def step(self) -> None:
        """Runs the call until its next pause or its end, and raises what it raises."""
        self._may_go_on.put(True)
        if error := self._paused.get():
            raise error

    def abandon(self) -> None:
        """Ends the thread, if it is paused."""
        self._may_go_on.put(False)

    def _run(self, pipeline: Any, arguments: dict[str, Any], stream: torch.cuda.Stream | None) -> None:
        try:
            self._wait_for_turn()
            if stream is not None:
                torch.cuda.set_stream(stream)
            if "callback_on_step_end" in inspect.signature(pipeline.__call__).parameters:
                self.result = pipeline(**arguments, callback_on_step_end=self._on_step_end)
            else:
                self.result = pipeline(**arguments, callback=lambda *_: self._pause())
        except Exception as error:  # It is raised in `step`, on the engine's thread.
            self._paused.put(None if isinstance(error, _AbandonedError) else error)
        else:
            self._paused.put(None)

    def _on_step_end(self, pipeline: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        self._pause()
        return tensors

    def _pause(self) -> None:
        self._paused.put(None)
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        if not self._may_go_on.get():
            raise _AbandonedError
