"""Measures the host memory that a run's processes use, and how many more the host has room for."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from splitrig.envhelpers import in_background
from splitrig.pdserver import FleetSpec
from splitrig.pdserver.seams import Placement

_SECONDS = 4.0  # between samples, at least
_SHARE = 0.02  # of one core that sampling may use: reading an engine's page tables is slow
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_MARGIN = 1.5  # for memory that is shared with the process they forked from, and for growth
_CGROUP_CORES = Path("/sys/fs/cgroup/cpu.max")
_MOST_FLEETS = 8  # that one process of ours can drive
# Bytes beside the weights: of what all fleets share, and of one fleet on the host and on a card.
_SHARED, _FORKED, _UNFORKED, _ON_A_CARD = (gib * 2**30 for gib in (3, 2, 8, 5))
_COPIES = 6  # of a model's files in a fleet and its reference, which may widen them to float32


def cgroup_limit() -> int | None:
    """Return this cgroup's memory limit in bytes, or None if it has none."""
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return int(limit) if limit.isdecimal() else None


def available_memory() -> float:
    """Return the bytes that a new process could take on this host, at most."""
    return min(psutil.virtual_memory().available, cgroup_limit() or math.inf)


def fits_twice(placement: Placement) -> bool:
    """Tell whether this host has the memory for a second copy of the run's processes."""
    need = _MARGIN * sum(map(placement.memory, placement.watch.processes()))
    return need <= min(psutil.virtual_memory().available, (cgroup_limit() or math.inf) - need)


def _cores() -> int:
    """Return how many cores this process may use, within its cgroup's quota."""
    cores = len(os.sched_getaffinity(0))
    quota, period = _CGROUP_CORES.read_text().split() if _CGROUP_CORES.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def fleets_at_once(placement: Placement, spec: FleetSpec) -> int:
    """Return how many fleets of one prefill and one decode engine this host suits at once.

    Engines on a GPU spin a core each. Those that have whole cards get them to themselves.
    """
    weights = _COPIES * sum(f.stat().st_size for f in Path(spec.model).glob("*.safetensors"))
    on_gpu = spec.device == "cuda"
    each = weights + (_FORKED if placement.host.fork and not on_gpu else _UNFORKED)
    limits = [_MOST_FLEETS, _cores() / (2 if on_gpu else 1), (available_memory() - _SHARED) / each]
    for card in placement.lease.gpus:
        free = (card.memory_total or 0) - (card.memory_used or 0)
        limits.append(free / (weights + _ON_A_CARD) if spec.share_gpus else 1)
    return max(1, int(min(limits)))


@contextlib.contextmanager
def sampling_memory(placement: Placement) -> Iterator[None]:
    """Record each process's memory use every few seconds while the block runs."""
    watch, over = placement.watch, threading.Event()

    def sample() -> None:
        """Take samples until the block ends, less often if taking one is slow."""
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
