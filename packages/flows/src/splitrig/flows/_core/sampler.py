"""Records how much host memory each of a run's processes takes."""

import contextlib
import threading
import time
from collections.abc import Iterator

from splitrig.pdserver.seams import Placement, in_background

_SECONDS = 4.0
_SHARE = 0.02  # of one core, at most: reading an engine's page tables is slow


@contextlib.contextmanager
def sampling_memory(placement: Placement) -> Iterator[None]:
    watch, over = placement.watch, threading.Event()

    def sample() -> None:
        cost = 0.0
        while not over.wait(max(_SECONDS, cost / _SHARE)):
            began = time.thread_time()
            used = {p.name: placement.memory(p) for p in watch.processes()}
            cost = time.thread_time() - began
            if used:
                watch.emit("memory", bytes=used)

    in_background(sample)
    try:
        yield
    finally:
        over.set()
