"""Time the hand-over of one GPU: from a job's last act to the first act of the job queued next.

The peer is tests/ci/gpu_lock_exec.py of a slime checkout. Both lockers use private lock files, and
each is also made to wait for the other. Exits 1 if ours is not 20 times faster.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 20
JOB = ["sh", "-c", "date +at\\ %s.%N; read _; date +at\\ %s.%N"]


def read_until(job, *marks):
    for line in job.stdout:
        if line.startswith("at ") or any(mark in line for mark in marks):
            return line
    raise SystemExit(f"{job.args} ended early")


def hand_over(first, second, environ):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*first, *JOB], env=environ, text=True, **pipes) as holder:
        read_until(holder)
        with subprocess.Popen([*second, *JOB], env=environ, text=True, **pipes) as waiter:
            if read_until(waiter, "waiting for", "sleep and retry").startswith("at "):
                raise SystemExit("two jobs held one GPU")
            time.sleep(random.uniform(0.2, 1.2))
            holder.stdin.close()
            ended, started = (float(read_until(job).split()[1]) for job in (holder, waiter))
            waiter.communicate()
    return started - ended


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slime", type=Path, help="a checkout of THUDM/slime")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        environ = {**os.environ, "SPLITRIG_SIM_GPUS": "1", "SPLITRIG_LOCK_DIR": folder}
        environ.pop("CUDA_VISIBLE_DEVICES", None)
        lockers = {"splitrig": [sys.executable, "-m", "splitrig.flows", "exec", "--gpus=1", "--"]}
        if options.slime:
            lockers["slime"] = [
                *(sys.executable, options.slime / "tests/ci/gpu_lock_exec.py"),
                *("--count=1", "--total-gpus=1"),
                *(f"--lock-path-pattern={folder}/sim_gpu_lock_{{gpu_id}}.lock", "--"),
            ]
            hand_over(lockers["splitrig"], lockers["slime"], environ)
            hand_over(lockers["slime"], lockers["splitrig"], environ)
            print("each locker waited for the other")
        times = {name: [] for name in lockers}
        for _ in range(options.rounds):
            for name, locker in lockers.items():
                times[name].append(1000 * hand_over(locker, locker, environ))
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, values in times.items():
        print(f"{name:9}{medians[name]:6.0f} ms ({min(values):.0f} to {max(values):.0f})")
    if not options.slime:
        print("no ratio: name the peer with --slime")
        return False
    ratio = medians["slime"] / medians["splitrig"]
    print(f"{ratio:.0f} times faster (target {TARGET})")
    return ratio < TARGET


if __name__ == "__main__":
    sys.exit(main())
