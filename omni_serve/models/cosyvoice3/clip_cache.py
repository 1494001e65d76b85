"""Which reference clips have their activations in the flow's cache, and where.

The noise is fixed and a frame sees no later chunk. So at each step of the solver, a clip's frames up to its last whole
chunk are the same in every job, and only the first job with that clip needs to compute them.
"""

from dataclasses import dataclass, field
from weakref import WeakSet

from omni_serve.engines.diffusion.network import Job


@dataclass(eq=False)
class CachedClip:
    frames: range
    """Its place in the cache."""
    is_filled: bool = False
    jobs: WeakSet[Job] = field(default_factory=WeakSet)
    """Those that read or fill it. They are held weakly, because a cancelled job is simply dropped."""


class ClipCache:
    def __init__(self, num_frames: int) -> None:
        self._num_frames = num_frames
        self._clips: dict[bytes, CachedClip] = {}  # The least recently used comes first.

    def find(self, key: bytes, length: int) -> CachedClip | None:
        """The place from which a job may read the clip, or which it must fill. None if it has to do without."""
        clip = self._clips.pop(key, None) or self._allocate(length)
        if clip is None:
            return None
        self._clips[key] = clip
        return clip if clip.is_filled or not clip.jobs else None

    def _allocate(self, length: int) -> CachedClip | None:
        kept = dict(self._clips)
        unused = (key for key, clip in self._clips.items() if not clip.jobs)
        while (start := self._free_start(list(kept.values()), length)) is None:
            if (key := next(unused, None)) is None:
                return None
            del kept[key]
        self._clips = kept
        return CachedClip(range(start, start + length))

    def _free_start(self, clips: list[CachedClip], length: int) -> int | None:
        starts = [0, *sorted(clip.frames.stop for clip in clips)]
        stops = [*sorted(clip.frames.start for clip in clips), self._num_frames]
        return next((start for start, stop in zip(starts, stops, strict=True) if stop - start >= length), None)
