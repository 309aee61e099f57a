"""Start and stop a simulated 1+1 fleet 200 times, ending some of the cycles by force.

Exits 1 if a cycle fails, or if a process, port, descriptor, thread, lease or scratch folder is
left. This process is a subreaper, so whatever is orphaned stays among its descendants.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from splitrig.envhelpers import holders
from splitrig.envhelpers._guard import procs
from splitrig.envhelpers._guard.locks import byte_is_locked
from splitrig.envhelpers._leases.free_ports import LOCK_FILE
from splitrig.pdserver import FleetSpec, MemberDied, Rig

SPEC = FleetSpec(model="simulated", engine="sim", device="cuda", start_timeout=120)
OWNER = f"""
import time
from splitrig.pdserver import FleetSpec, start_fleet
with start_fleet({SPEC!r}) as fleet:
    print("ready", flush=True)
    time.sleep(600)
"""


def descendants():
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.add(process.pid)
    return found


def settle(observe, wanted, seconds=30):
    deadline = time.monotonic() + seconds
    while (found := observe()) != wanted and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def in_this_process(kind, rig, rng):
    with contextlib.ExitStack() as stack:
        if kind == "member killed":
            stack.enter_context(contextlib.suppress(MemberDied))
        fleet = stack.enter_context(rig.fleet(SPEC, lease_timeout=60))
        fleet.generate("one request")
        member = rng.choice(fleet.members)
        if kind == "member frozen":
            fleet.freeze(member.name)
        elif kind == "member killed":
            os.kill(member.pid, signal.SIGKILL)
            fleet._watch.pause(60)
            raise AssertionError(f"the death of {member.name} went unnoticed")


def in_an_owner(kind, environ, rng):
    command = [sys.executable, "-c", OWNER]
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as owner:
        try:
            if kind == "owner killed when ready":
                assert owner.stdout.readline() == "ready\n"
            else:
                assert settle(lambda: bool(holders(environ)), True, seconds=60)
                time.sleep(rng.uniform(0, 0.5))
        finally:
            owner.kill()
    assert not settle(lambda: holders(environ), {}), "the dead owner's GPUs are still leased"


def held_by_us():
    return {"descriptors": psutil.Process().num_fds(), "threads": threading.active_count()}


def held_ports(lock_dir):
    """Still leased, or listened on by a process of ours. Others may reuse what we gave back."""
    ours = {os.getpid(), *descendants()}
    sockets = psutil.net_connections("tcp")
    held = {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN and s.pid in ours}
    with (lock_dir / LOCK_FILE).open("rb+") as table:
        return held | {port for port in range(2**16) if byte_is_locked(table.fileno(), port)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    procs.become_subreaper()
    rng = random.Random(options.seed)
    weights = {"plain": 6, "member killed": 1, "member frozen": 1}
    weights |= {"owner killed when ready": 1, "owner killed while starting": 1}
    kinds = rng.choices(list(weights), list(weights.values()), k=options.cycles)

    # A longer TMPDIR would be passed over, as too long for the sockets below it.
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as folder:
        scratch, locks = Path(folder, "t"), Path(folder, "locks")
        scratch.mkdir()
        environ = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        environ |= {"TMPDIR": str(scratch), "SPLITRIG_LOCK_DIR": str(locks)}
        environ["SPLITRIG_SIM_GPUS"] = "2"  # one lease that leaks blocks the next cycle
        began = time.monotonic()
        with Rig(environ=environ) as rig:
            with rig.reserve(None, share=True):  # the rig's own lease comes with its first use
                pass
            start, standing = held_by_us(), descendants()
            with rig.fleet(SPEC) as fleet:
                assert fleet["router"]._plan.ports[0] in held_ports(locks), "ports go unseen"
            for number, kind in enumerate(kinds):
                if number % 20 == 0:
                    print(f"cycle {number}", file=sys.stderr)
                if kind.startswith("owner"):
                    in_an_owner(kind, environ, rng)
                else:
                    in_this_process(kind, rig, rng)
            # Before the rig closes, which would tidy up after a fleet that had not.
            end = settle(held_by_us, start)
            left = {name: end[name] - start[name] for name in start}
            left["processes"] = len(settle(descendants, standing) - standing)
            left["ports"] = len(held_ports(locks))
            left["scratch folders"] = len(list(scratch.iterdir()))
            left["GPU leases"] = len(holders(environ))
        left["lease records"] = len(list(locks.glob("lease-*")))
    print(f"{options.cycles} cycles in {time.monotonic() - began:.0f} s: {dict(Counter(kinds))}")
    print(f"left: {left}")
    return int(any(left.values()))


if __name__ == "__main__":
    sys.exit(main())
