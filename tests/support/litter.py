"""Finds objects of ours and of PyAV's that only the garbage collector can free.

Servers load this file as their `sitecustomize`, so it imports nothing of the tests'.
"""

import gc
import json
import signal
from contextlib import contextmanager
from pathlib import Path


def collect_seldom():
    """At Python's own threshold, a quarter of the time to import vLLM goes to collections that free next to nothing."""
    gc.set_threshold(100_000)


@contextmanager
def watch(modules=("omni_serve.", "av.")):
    """Gives a list, which holds the names of their classes afterwards."""
    found = []
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield found
    finally:
        gc.collect()
        gc.set_debug(0)
        names = {f"{type(thing).__module__}.{type(thing).__name__}" for thing in gc.garbage}
        gc.garbage.clear()
        found += sorted(name for name in names if name.startswith(modules))


def _answers():
    while True:
        with watch() as found:
            yield []
        yield found


def _answer(*_):
    """Signals begin and end a watch in turn."""
    draft = Path(__file__).with_name("litter.draft")
    draft.write_text(json.dumps(next(_ANSWERS)))
    draft.rename(draft.with_name("litter.json"))


if __name__ == "sitecustomize":
    collect_seldom()
    _ANSWERS = _answers()
    signal.signal(signal.SIGUSR1, _answer)
