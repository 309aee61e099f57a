"""Records how much host memory each of a run's processes takes."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from splitrig.envhelpers import Process
from splitrig.pdserver._watch import Watch, in_background

_SECONDS = 4.0  # reading one engine's page tables takes tens of milliseconds


def _proportional_bytes(process: Process) -> int:
    """Of the whole tree. Forked engines share most pages, so resident sizes would overcount."""
    total = 0
    for pid in process.pids():
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                if line.startswith("Pss:"):
                    total += int(line.split()[1]) * 1024
    return total


@contextlib.contextmanager
def sampling_memory(watch: Watch) -> Iterator[None]:
    over = threading.Event()

    def sample() -> None:
        while not over.wait(_SECONDS):
            if used := {p.name: _proportional_bytes(p) for p in watch.processes()}:
                watch.emit("memory", bytes=used)

    in_background(sample)
    try:
        yield
    finally:
        over.set()
