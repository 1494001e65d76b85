"""What the batch engine expects of a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

from omni_serve.pipeline.payload import Payload


@dataclass(frozen=True, slots=True)
class Output:
    """What a network made for one stream."""

    payload: Payload | None
    """For the next stage."""
    seconds: float = 0.0
    """How much audio the payload stands for, which moves the stream's playback deadline."""
    aside: Payload | None = None
    """For the adapter, whose session gets it in `note`."""
    tokens: int = 0
    """How many frames it generated, for the reply's usage, if no autoregressive stage counts them."""


Outcome = Output | Exception | None
"""For one stream of a batch: something to send on, the reason it failed, or nothing yet."""


class Running(Protocol):
    """A batch that has been launched. Like a Future, but its result has one Outcome for each session, in order."""

    def done(self) -> bool: ...

    def result(self) -> Sequence[Outcome]: ...


class Session(Protocol):
    """A network's state for one stream."""

    def feed(self, payload: Payload) -> None: ...

    def close(self) -> None:
        """No more input will come."""

    @property
    def pending(self) -> int:
        """How many items (frames, sentences, ...) could run now."""


S = TypeVar("S", bound=Session)


class BatchNetwork(Protocol[S]):
    """Built as `Network(stage_context)`. It also has a static `footprint(folder, dtype)`, for the memory plan."""

    max_batch: int
    """The most items in one launch, over all sessions."""

    def open(self, slot: int) -> S:
        """Begin a stream. No other open stream has this slot, which is below `max_concurrency`."""

    def launch(self, work: Sequence[tuple[S, int]]) -> Running:
        """Start on the given number of items of each session, without waiting. Only one batch runs at a time."""


@runtime_checkable
class Iterative(Protocol):
    """A `BatchNetwork` whose item is one step of a job, and which has output only after a job's last step."""

    job_steps: int
    """How many steps a job usually takes."""


@runtime_checkable
class Bypassable(Protocol):
    """A `BatchNetwork` that has nothing to do for some inputs. Those pass to the next stage without queueing."""

    def needs_work(self, payload: Payload) -> bool: ...
