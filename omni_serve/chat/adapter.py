"""What the service expects of a model that chats, and of one that transcribes. Both are built from a stage config."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omni_serve.pipeline.payload import Fields, Payload
from omni_serve.speech.adapter import Abilities
from omni_serve.speech.request import SpeechOptions

LISTENING_RATE = 16_000


class Written(Fields, frozen=True):
    """A chat stage's aside: a chunk or a whole completion."""

    json: bytes


class Refused(Fields, frozen=True):
    """A chat stage's aside, for a mistake that only the model's template and tokenizer could find."""

    param: str | None
    message: str


class ChatAdapter(ABC):
    hears = False
    sees = False
    speech: Abilities | None = None
    """Set if the model's own chain speaks its reply."""

    @abstractmethod
    def order(self, body: dict[str, Any], speech: SpeechOptions | None) -> Payload:
        """The first stage's input. `body` is a request for vLLM, with its media inside it."""


@dataclass(frozen=True, slots=True)
class Hints:
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    timed: bool = False
    """Whether segments need their own times and scores."""


@dataclass(frozen=True, slots=True)
class Segment:
    start: float
    end: float
    text: str
    tokens: list[int]
    avg_logprob: float | None
    truncated: bool = False
    """Whether the model never ended its window, as when it repeats itself."""


Ask = Callable[[Payload], Awaitable[Payload]]
"""Runs the adapter's chain once."""


class TranscriptionAdapter(ABC):
    window_seconds: float

    @abstractmethod
    def check(self, hints: Hints) -> None: ...

    @abstractmethod
    async def language(self, window: NDArray[np.float32], ask: Ask) -> str: ...

    @abstractmethod
    async def transcribe(self, window: NDArray[np.float32], hints: Hints, ask: Ask) -> list[Segment]:
        """`hints.language` is set. Times count from the window's start."""
