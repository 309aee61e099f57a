"""Removing what this user's dead runs left, and nothing else."""

import os
import shutil
import signal
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from splitrig.envhelpers._guard import procs, shm
from splitrig.envhelpers._leases.lockdir import SCRATCH_PREFIX, LockDir, Record, pid_space

_KILL_TIMEOUT = 10.0


def sweep(dry_run: bool = False, environ: Mapping[str, str] | None = None) -> list[str]:
    """Remove the processes, shared memory and records of this user's dead runs; a line for each."""
    with LockDir(environ) as folder:
        return sweep_folder(folder, dry_run=dry_run, kept_too=True)


def sweep_folder(folder: LockDir, *, dry_run: bool = False, kept_too: bool = False) -> list[str]:
    """Segments that a run chose to keep go only with ``kept_too``."""
    lines = []
    for record in folder.records():
        if record.ours and not record.live:
            segments = kept_too or not record.keep_segments
            lines += _sweep_record(folder, record, dry_run, segments)
    return lines


def _sweep_record(folder: LockDir, record: Record, dry_run: bool, segments: bool) -> list[str]:
    if record.processes and record.pid_space != pid_space():
        if record.pid_space.split()[:1] == pid_space().split()[:1]:
            return []  # another container's, in which these pids mean something else
        record.processes, record.segments = [], []  # from before a reboot
    found = _with_descendants(record.processes)
    lines = [f"process {pid} of {record.holder}" for pid, _ in found]
    survivors = found if dry_run else kill(found)
    if _is_our_scratch(Path(record.scratch)):
        lines.append(f"directory {record.scratch} of {record.holder}")
        if not dry_run:
            shutil.rmtree(record.scratch, ignore_errors=True)
    left = shm.existing(s for s in record.segments if Path(s[0]).parent == Path(shm.FOLDER))
    if segments:
        for (path, _), size in shm.abandoned(left).items():
            line = shm.describe(path, size) if dry_run else shm.remove(path, size)
            lines.append(f"{line} of {record.holder}")
    if dry_run or (not survivors and (segments or not left)):
        lines.append(f"record {folder.path / record.name}")
        if not dry_run:
            folder.remove(record.name)
    return lines


def _is_our_scratch(path: Path) -> bool:
    try:
        return path.name.startswith(SCRATCH_PREFIX) and path.lstat().st_uid == os.geteuid()
    except (OSError, ValueError):
        return False


def _with_descendants(processes: Iterable[procs.Identity]) -> list[procs.Identity]:
    """Those that live, and all below them; never the caller or what it runs under."""
    roots = [process for process in processes if procs.alive(process)]
    if not roots:
        return []
    children, spared = procs.scan(), ancestors()
    roots = [root for root in roots if root[0] not in spared]
    return sorted({*roots, *(p for pid, _ in roots for p in procs.descendants(pid, children))})


def ancestors() -> set[int]:
    """This process and all above it."""
    pid, found = os.getpid(), set()
    while pid not in found and (status := procs.parent_and_start(pid)):
        found.add(pid)
        pid = status[0]
    return found


def kill(processes: Iterable[procs.Identity]) -> list[procs.Identity]:
    """Kill these and all below them, and return the survivors."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    frozen: set[procs.Identity] = set()
    try:
        # Freeze first: a parent killed while it forks would leave a child that nothing leads to.
        while (new := set(_with_descendants(processes)) - frozen) and time.monotonic() < deadline:
            frozen |= new
            procs.send(new, signal.SIGSTOP)
    finally:
        procs.send(frozen, signal.SIGKILL)
    while (left := list(filter(procs.alive, frozen))) and time.monotonic() < deadline:
        time.sleep(0.005)
    return left
