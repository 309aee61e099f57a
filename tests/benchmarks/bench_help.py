"""Time ``splitrig --help`` against ``python -c pass``. Exits 1 if it takes ten times as long."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 10
ROUNDS = 30
COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "splitrig --help": [Path(sys.executable).with_name("splitrig"), "--help"],
}


def main():
    times = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as cache:
        # Both get cached bytecode, as an installed package has; the first round writes it.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(ROUNDS + 1):
            for name, argv in COMMANDS.items():
                began = time.perf_counter()
                subprocess.run(argv, env=env, check=True, stdout=subprocess.DEVNULL)
                times[name].append(1000 * (time.perf_counter() - began))
    floor, ours = (statistics.median(values[1:]) for values in times.values())
    for name, (_, *values) in times.items():
        print(
            f"{name:16}{statistics.median(values):5.0f} ms ({min(values):.0f} to {max(values):.0f})"
        )
    print(f"{ours / floor:.1f} times the floor (target under {TARGET})")
    return ours / floor >= TARGET


if __name__ == "__main__":
    sys.exit(main())
