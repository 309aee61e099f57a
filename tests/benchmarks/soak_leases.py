"""Run 60 `splitrig exec` jobs of mixed sizes on 8 simulated GPUs, and kill a fifth of them.

The jobs are their own witnesses: each locks a file for every card that it was given, and keeps
that lock in a daemon which ignores TERM. Exits 1 if a card was shared, an 8-GPU job was overtaken,
a spared job failed, or anything is left.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from splitrig.envhelpers import holders, sweep
from splitrig.envhelpers._guard import procs

WITNESS = """
import fcntl, os, signal, sys, time
cards = [open(f"card{index}", "a") for index in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
try:
    for card in cards:
        fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    sys.exit("SHARED")
print("started", time.monotonic(), len(cards), flush=True)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    time.sleep(600)
time.sleep(float(sys.argv[1]))
"""


@dataclass
class Job:
    gpus: int
    seconds: float
    kill: str | None  # "any time", "running" or "running, with its guardian"
    delay: float
    queued: threading.Event = field(default_factory=threading.Event)
    started: float | None = None
    shared: bool = False
    status: int | None = None

    def run(self, folder, environ):
        argv = [sys.executable, "-m", "splitrig.flows", "exec", f"--gpus={self.gpus}"]
        argv += ["--grace=0.05", "--timeout=600", sys.executable, "-S", "-c", WITNESS]
        argv.append(str(600 if self.kill else self.seconds))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(argv, cwd=folder, env=environ, **pipes) as owner:
            doomed = [procs.identify(owner.pid)]
            killer = threading.Timer(self.delay, procs.send, (doomed, 9))
            if self.kill == "any time":
                killer.start()
            for line in owner.stdout:
                self.queued.set()
                self.shared |= "SHARED" in line
                if line.startswith("started"):
                    self.started = float(line.split()[1])
                    assert int(line.split()[2]) == self.gpus
                    if self.kill == "running, with its guardian":
                        doomed[:0] = procs.scan().get(owner.pid, [])
                    if self.kill not in (None, "any time"):
                        killer.start()
        self.status = owner.returncode
        self.queued.set()


def working_in(folder):
    """The processes whose working directory is the soak's."""
    for pid in procs.all_pids():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cwd").samefile(folder):
                yield pid


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    rng = random.Random(parser.parse_args().seed)
    kills = ["any time"] * 6 + ["running"] * 4 + ["running, with its guardian"] * 2 + [None] * 48
    rng.shuffle(kills)
    jobs = [
        Job(rng.choice([1, 1, 1, 2, 2, 3, 4, 6, 8]), rng.uniform(0.3, 1.5), kill, rng.uniform(0, 2))
        for kill in kills
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(jobs)) as pool:
        environ = {**os.environ, "SPLITRIG_SIM_GPUS": "8", "SPLITRIG_LOCK_DIR": f"{folder}/locks"}
        environ.pop("CUDA_VISIBLE_DEVICES", None)
        running = []
        for job in jobs:  # one joins the queue at a time, so that the order of arrival is known
            running.append(pool.submit(job.run, folder, environ))
            job.queued.wait(120)
        for future in running:
            future.result()
        time.sleep(0.5)
        left = len(list(working_in(folder))) + len(holders(environ))
        sweep(environ=environ)
        left += len(list(Path(folder).glob("locks/lease-*")))
    ran = [job for job in jobs if job.started]
    faults = {
        "jobs that shared a card": sum(job.shared for job in jobs),
        "spared jobs that failed": sum(job.status != 0 for job in jobs if not job.kill),
        "overtakings of an 8-GPU job": sum(
            later.started < job.started
            for place, job in enumerate(ran)
            for later in ran[place + 1 :]
            if job.gpus == 8
        ),
        "processes and leases left": left,
    }
    print(
        f"{len(jobs)} jobs, {sum(job.gpus == 8 for job in jobs)} of 8 GPUs, "
        f"{sum(job.status == -9 for job in jobs)} killed ({len(jobs) - len(ran)} before they ran)"
    )
    for fault, count in faults.items():
        print(f"{fault}: {count}")
    return any(faults.values())


if __name__ == "__main__":
    sys.exit(main())
