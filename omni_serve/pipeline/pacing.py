"""The playback-deadline policy: pure functions over plain data and a clock, in seconds.

Listeners play audio in real time, so work is urgent only as a listener's buffer runs low.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

FIRST_SOUND_TARGET = 0.05
"""A request that has had no audio yet is due within this long, and sooner the longer it has waited."""
SAFETY_MARGIN = 0.1
"""A listener is due this long before its audio runs out, to leave time for later stages and the network."""
FIRST_CHUNK = 0.16
"""Seconds of audio in the first chunk: enough to cover the wait for the second under load."""
SLOW_START = 0.035
"""A first chunk that has taken this long shows a busy server, where the second will be slow too."""
CHUNK_GROWTH = 3.0
"""Audio is sent once it lasts this many times as long as its listener can still wait."""
LARGEST_CHUNK = 4.0
"""Audio is sent once this many seconds are held, however far ahead its listener is."""
BACKGROUND_PATIENCE = 5.0
"""A request that is not streamed queues as if it had arrived this much later."""
BACKGROUND_FLOOR = 0.5
"""Background work never goes before a listener with less than this many seconds of audio buffered."""
UTILISATION = 0.8
"""The share of measured capacity promised to listeners. The rest builds their buffers."""
_SMOOTHING = 0.25


@dataclass(frozen=True, slots=True)
class Playback:
    """Where a request's listener stands."""

    waiting_since: float
    """The time of the request's arrival, and later of its latest chunk."""
    live: bool = True
    """False for background work, which nobody hears until it is whole."""
    runs_out_at: float | None = None
    """When the audio sent so far will have been played. Set from the start for a later part of a long text."""
    speed: float = 1.0
    """Seconds of the model's audio that the listener uses up each second."""
    first_chunk: float = FIRST_CHUNK
    encoder_delay: float = 0.0
    """This much of the audio sent is still inside the encoder, so the listener runs out that much sooner."""

    @property
    def demand(self) -> float:
        """Seconds of the model's audio that must be generated each second to keep this listener supplied."""
        return self.speed if self.live else 0.0

    @property
    def awaits_first_sound(self) -> bool:
        return self.live and self.runs_out_at is None

    def deadline(self, now: float, lead: float = 0.0) -> float:
        """When the listener would notice silence. Background work draws nearer as it waits.

        However long a newcomer has waited, it goes only before listeners with more than `lead` seconds buffered.
        """
        if not self.live:
            return now + lead + BACKGROUND_FLOOR + BACKGROUND_PATIENCE / (1 + now - self.waiting_since)
        if self.runs_out_at is None:
            return now + lead + FIRST_SOUND_TARGET / (1 + now - self.waiting_since)
        return self.runs_out_at - self.encoder_delay - SAFETY_MARGIN

    def after_sending(self, seconds: float, now: float) -> "Playback":
        starts_at = now if self.runs_out_at is None else max(now, self.runs_out_at)
        return self._running_out_at(starts_at + seconds / self.speed, now)

    def after_skipping(self, seconds: float) -> "Playback":
        if self.runs_out_at is None:
            return self
        return self._running_out_at(self.runs_out_at - seconds / self.speed, self.waiting_since)

    def wants_chunk(self, seconds_held: float, now: float) -> bool:
        """Whether to send what is held. Chunks grow with the buffer, because large ones are cheaper."""
        if seconds_held >= LARGEST_CHUNK:
            return True
        if not self.live:
            return False
        if self.runs_out_at is None:
            extra = self.encoder_delay if now - self.waiting_since > SLOW_START else 0.0
            return seconds_held >= max(self.first_chunk, (self.first_chunk + extra) * self.speed)
        return seconds_held / self.speed >= CHUNK_GROWTH * (self.deadline(now) - now)

    def _running_out_at(self, runs_out_at: float, waiting_since: float) -> "Playback":
        """Called for every chunk, where `dataclasses.replace` would be three times as slow."""
        return Playback(waiting_since, self.live, runs_out_at, self.speed, self.first_chunk, self.encoder_delay)


@dataclass(frozen=True, slots=True)
class Capacity:
    """A moving average of the audio that a step makes and the time that it takes."""

    audio_seconds: float = 0.0
    step_seconds: float = 0.0

    def after_step(self, audio_seconds: float, step_seconds: float) -> "Capacity":
        return Capacity(
            self.audio_seconds + _SMOOTHING * (audio_seconds - self.audio_seconds),
            self.step_seconds + _SMOOTHING * (step_seconds - self.step_seconds),
        )

    @property
    def listeners(self) -> float:
        """How many can be kept supplied. Larger batches are more efficient, so this errs low."""
        return UTILISATION * self.audio_seconds / self.step_seconds if self.step_seconds else 1.0


class Paced(Protocol):
    @property
    def playback(self) -> Playback: ...


T = TypeVar("T", bound=Paced)


def by_urgency(streams: Iterable[T], now: float, lead: float = 0.0) -> list[T]:
    """Earliest deadline first. A step takes as many from the front as it has room for."""
    return sorted(streams, key=lambda stream: stream.playback.deadline(now, lead))


def admit(waiting: Sequence[T], free_slots: int, listeners: float, capacity: Capacity) -> list[T]:
    """Who may start, given the demand of the `listeners` being served already."""
    # A machine too slow for one listener has no smooth playback to protect, so it batches freely.
    room = int(capacity.listeners) - listeners if capacity.listeners >= 1 else free_slots
    admitted: list[T] = []
    for stream in sorted(waiting, key=_queue_order):
        if len(admitted) == free_slots:
            break
        if room > 0 or not stream.playback.awaits_first_sound:
            admitted.append(stream)
            room -= stream.playback.demand
    return admitted


def _queue_order(stream: Paced) -> tuple[bool, float]:
    """Someone who is listening already, to an earlier part of the text, goes first."""
    playback = stream.playback
    if not playback.live:
        return True, playback.waiting_since + BACKGROUND_PATIENCE
    return playback.runs_out_at is None, playback.runs_out_at or playback.waiting_since
