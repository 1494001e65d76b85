"""A base for networks that take one item at a time and block while they run."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from omni_serve.engines.batch.network import Outcome, Output, Running
from omni_serve.pipeline.payload import Payload

Item = TypeVar("Item")


class ItemQueue(Generic[Item]):
    def __init__(self, split: Callable[[Payload], Iterable[Item]]) -> None:
        self._split = split
        self.items: deque[Item] = deque()

    def feed(self, payload: Payload) -> None:
        self.items.extend(self._split(payload))

    @property
    def pending(self) -> int:
        return len(self.items)


class ThreadedNetwork(ABC, Generic[Item]):
    """Runs on a thread of its own, so that the worker's other stages keep going."""

    max_batch = 1

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)

    @abstractmethod
    def split(self, payload: Payload) -> Iterable[Item]: ...

    @abstractmethod
    def run(self, item: Item) -> Output: ...

    def open(self, slot: int) -> ItemQueue[Item]:
        return ItemQueue(self.split)

    def launch(self, work: Sequence[tuple[ItemQueue[Item], int]]) -> Running:
        ((session, _),) = work
        return self._thread.submit(self._outcomes, session.items.popleft())

    def _outcomes(self, item: Item) -> list[Outcome]:
        try:
            return [self.run(item)]
        except Exception as error:  # The request boundary: the engine logs it and fails this request alone.
            return [error]
