"""What the tests of the guardian and its leases share."""

import os
import subprocess
import sys
import time
from pathlib import Path

from splitrig.envhelpers._guard import procs

CLEAN = {"processes": [], "ports": [], "leases": []}

# A plain child, a daemon in a session of its own, one that ignores TERM, one with no environment.
FAMILY = [
    "sh",
    "-c",
    """
    sleep 300 &
    (setsid sleep 300 &)
    env -i sleep 300 &
    (trap '' TERM; echo up; exec sleep 300) &
    wait
    """,
]


def own_environ(tmp_path, **extra):
    """An environment that shares no lease, and no simulated GPU, with any other test."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SPLITRIG_") and not name.endswith("_VISIBLE_DEVICES")
    }
    return {**kept, "SPLITRIG_LOCK_DIR": str(tmp_path / "locks"), **extra}


def eventually(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return value


def logged(process, text):
    return eventually(lambda: text in process.log.read_text())


def state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def identities(pids):
    found = [procs.identify(pid) for pid in pids]
    assert None not in found
    return found


def living(processes):
    return list(filter(procs.alive, processes))


def python(code, environ, *args):
    """A process that runs until its stdin closes, at the latest."""
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, args)],
        env=environ,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
