"""Compiles Triton kernels on all cores. One by one, a model's hundred variants take over a minute."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton

_MOST_THREADS = 16
"""About a fifteenth of a compilation holds the GIL, so more threads would only wait."""


@contextmanager
def compiled_together() -> Iterator[None]:
    """Inside, a kernel that is not ready is noted and skipped, so results are void. All are ready afterwards."""
    wanted: dict[tuple[triton.JITFunction, str], str] = {}

    def note(*, key: str, fn: Any, **details: Any) -> bool:
        wanted[fn.jit_function, key] = details["compile"]["specialization_data"]
        return True

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = note
        yield
    with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(_prepare, [function for function, _ in wanted], wanted.values()))


def _prepare(function: triton.JITFunction, specialization: str) -> object:
    return function.preload(specialization).run  # Asking for the launcher builds it, which may take a C compiler.
