"""What the diffusion engine expects of a network: a flow-matching vocoder, a masked language model, an image model.

A stream's input becomes one or more jobs, such as the chunks of a reply. The network prepares a job, predicts for a
batch of jobs, advances each by one step, and decodes it after its last. A job owns its latents, solver state and seed.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from omni_serve.engines.batch.network import Output
from omni_serve.pipeline.payload import Payload


class InputStream(Protocol):
    """One request's input, and whatever its jobs hand on to the next. Its methods must be quick, and use no GPU."""

    def feed(self, payload: Payload) -> None: ...

    def close(self) -> None:
        """No more input will come."""

    @property
    def has_job(self) -> bool:
        """Whether there is enough input for `prepare`."""


class PayloadQueue:
    """An `InputStream` in which each payload is one job."""

    def __init__(self) -> None:
        self.payloads: deque[Payload] = deque()

    def feed(self, payload: Payload) -> None:
        self.payloads.append(payload)

    def close(self) -> None:
        pass

    @property
    def has_job(self) -> bool:
        return bool(self.payloads)


@dataclass(kw_only=True, eq=False)
class Job:
    """A network subclasses this to add the latents, which stay on the device from step to step."""

    num_steps: int
    num_tokens: int
    """How many positions it adds to a batch, its guidance included."""
    batch_key: Hashable = None
    """Only jobs with equal keys share a batch: for a network that cannot mix shapes."""
    progress_label: str | None = None
    """If set, each step is reported to the caller under this name, in place of any `aside` from `decode`."""
    step: int = 0
    """How many steps it has taken. The engine counts them."""


S = TypeVar("S", bound=InputStream)
J = TypeVar("J", bound=Job)


class Denoiser(ABC, Generic[S, J]):
    """Its methods run on the stage's own thread and CUDA stream, so they may wait for the GPU."""

    max_batch_tokens: int
    """The most `num_tokens` in one `predict`, which bounds its memory and its time. A larger job runs alone."""
    job_steps = 10
    """The usual `num_steps` of a job that someone listens to. The fewer, the longer an urgent job waits for a step."""
    turn_seconds: float | None = None
    """If set, jobs with different `batch_key`s take turns of this long. Otherwise the most urgent job always runs."""

    @abstractmethod
    def open_stream(self, slot: int) -> S:
        """Begin a request. No other open one has this slot, which is below the stage's `max_concurrency`."""

    @abstractmethod
    def prepare(self, stream: S) -> J:
        """Take the next job's input from a stream that `has_job`. The stream's last job has been decoded by then."""

    @abstractmethod
    def predict(self, jobs: Sequence[J]) -> Sequence[Any]:
        """Run the network once over jobs that may each be at a different step, and return a prediction for each.

        If it raises, it is called again for each job alone, so calling it twice for one step must be harmless.
        """

    @abstractmethod
    def advance(self, job: J, prediction: Any) -> None:
        """Take the solver's step number `job.step`."""

    def preview(self, job: J) -> Payload | None:
        """Anything to send on after a step that is not the last."""
        return None

    @abstractmethod
    def decode(self, stream: S, job: J) -> Output:
        """The result of a job that has taken its last step."""
