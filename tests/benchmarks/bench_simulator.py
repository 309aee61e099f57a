"""The simulated engine's start-up, against an interpreter that only imports its web server.

    python tests/benchmarks/bench_simulator.py

The two alternate, with bytecode cached. Start-up lasts until the engine says that it is ready.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

ROUNDS = 9
WAIT = "import aiohttp.web, signal; print(flush=True); signal.pause()"
COMMANDS = {
    "floor": ["-c", WAIT],
    "engine": ["-m", "splitrig.pdserver._engines.sim", "engine", "--model", "none", "--port", "0"],
}


def start(args, env, idle=0.0):
    """Seconds to the first line, resident MiB, and CPU seconds spent in `idle` seconds after."""
    began = time.perf_counter()
    with psutil.Popen([sys.executable, *args], env=env, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "it ended before it was ready"
            seconds = time.perf_counter() - began
            before = sum(process.cpu_times()[:2])
            time.sleep(idle)
            return seconds, process.memory_info().rss / 2**20, sum(process.cpu_times()[:2]) - before
        finally:
            process.kill()


def main():
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        _, memory, idle = start(COMMANDS["engine"], env, idle=3)
        rounds = [[start(args, env)[0] for args in COMMANDS.values()] for _ in range(ROUNDS)]
    figures = {
        "start-up, seconds": [engine for _, engine in rounds],
        "ratio to the floor": [engine / floor for floor, engine in rounds],
    }
    for name, values in figures.items():
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")
    print(f"resident: {memory:.0f} MiB; CPU in 3 idle seconds: {idle:.2f} s")


if __name__ == "__main__":
    main()
