"""Records how much host memory each of a run's processes takes."""

import contextlib
import threading
import time
from collections.abc import Iterator

from splitrig.pdserver._fleet.watch import Watch, in_background
from splitrig.pdserver._placement.site import Remote, proportional_bytes

_SECONDS = 4.0
_SHARE = 0.02  # of one core, at most: reading an engine's page tables is slow


@contextlib.contextmanager
def sampling_memory(watch: Watch) -> Iterator[None]:
    over = threading.Event()

    def sample() -> None:
        cost = 0.0
        while not over.wait(max(_SECONDS, cost / _SHARE)):
            began = time.thread_time()
            used = {
                p.name: p.memory() if isinstance(p, Remote) else proportional_bytes(p)
                for p in watch.processes()
            }
            cost = time.thread_time() - began
            if used:
                watch.emit("memory", bytes=used)

    in_background(sample)
    try:
        yield
    finally:
        over.set()
