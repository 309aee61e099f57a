"""Removing a lease's scratch directory, whatever modes its job left in it."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat


def remove(path: str) -> bool:
    """False if some of it stays. No link is followed."""
    with contextlib.suppress(RecursionError):
        _open_up(path)
        for parent, folders, _ in os.walk(path):
            for name in folders:
                _open_up(f"{parent}/{name}")
        shutil.rmtree(path, ignore_errors=True)
    return not os.path.lexists(path)


def _open_up(folder: str) -> None:
    with contextlib.suppress(OSError):
        if stat.S_ISDIR(os.lstat(folder).st_mode):
            os.chmod(folder, 0o700)  # noqa: PTH101
