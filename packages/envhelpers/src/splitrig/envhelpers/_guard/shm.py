"""Which files of /dev/shm a set of processes uses. SIGKILL skips the unlink of such a segment."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable

from . import procs

FOLDER = "/dev/shm"

Segment = tuple[str, int]  # path and inode


def listing() -> set[Segment]:
    try:
        with os.scandir(FOLDER) as entries:
            return {(entry.path, entry.inode()) for entry in entries}
    except OSError:
        return set()


def mapped(pids: Iterable[int], mode: bytes = b"") -> set[int]:
    """The inodes that these processes map. By name, glibc's semaphores would be missed."""
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:  # noqa: PTH123
            for line in maps:
                if f" {FOLDER}/".encode() in line and mode in line:
                    inodes.add(int(line.split()[4]))
    return inodes


def existing(segments: Iterable[Segment]) -> dict[Segment, int]:
    """The sizes of those segments that still exist and are this user's."""
    sizes = {}
    for path, inode in segments:
        with contextlib.suppress(OSError):
            found = os.lstat(path)
            ours = (found.st_ino, found.st_uid) == (inode, os.geteuid())
            if ours and stat.S_ISREG(found.st_mode):
                sizes[path, inode] = found.st_size
    return sizes


def abandoned(segments: Iterable[Segment]) -> dict[Segment, int]:
    """Those of ``existing`` that nobody maps."""
    sizes = existing(segments)
    in_use = mapped(procs.all_pids()) if sizes else set()
    return {segment: size for segment, size in sizes.items() if segment[1] not in in_use}


def describe(path: str, size: int) -> str:
    return f"shared memory {path} ({size} bytes)"


def remove(path: str, size: int) -> str:
    with contextlib.suppress(OSError):
        os.unlink(path)  # noqa: PTH108
    return describe(path, size)
