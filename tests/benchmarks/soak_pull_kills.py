"""Kill pulls at random moments, and require exact bytes from the pull after each.

    python tests/benchmarks/soak_pull_kills.py [--kills 200] [--seed 0]

The versions mix both encodings, all three checksums and a full checkpoint, and pulls go forwards,
backwards and into an empty directory. With --slime-reader, slime's reader takes the kills instead,
going forwards only, which shows that the soak can fail.
"""

import argparse
import collections
import multiprocessing
import random
import runpy
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from splitrig.weightsync import pull, write_delta

FORMATS = [
    ("xor", "xxh3-128"),
    ("overwrite", "blake3"),
    ("xor", "adler32"),
    None,
    ("overwrite", "xxh3-128"),
    ("xor", "blake3"),
]


def publish(root, seed):
    rng = np.random.default_rng(seed)
    tensors = {f"w{n}": rng.integers(256, size=100_001 * n, dtype=np.uint8) for n in range(1, 13)}
    for version, kind in enumerate([None, *FORMATS]):
        for name in rng.choice(list(tensors), 9, replace=False):
            tensors[name][rng.random(tensors[name].size) < 0.03] += 1
        export = root / f"v{version}"
        export.mkdir()
        save_file(tensors, export / "model.safetensors")
        (export / "config.json").write_text("{}")
        if kind:
            write_delta(root / f"v{version - 1}", export, root / "source", version, *kind)
        elif version:
            shutil.copytree(export, root / "source" / f"weight_v{version:06d}")


def run_pull(root, version, reader, kill_after=None):
    """The exit status and the seconds of a pull in a forked process."""
    base, source, local = (str(root / name) for name in ("v0", "source", "local"))
    arguments = (local, base, source, version) if reader else (base, source, local, version)
    child = multiprocessing.get_context("fork").Process(target=reader or pull, args=arguments)
    start = time.monotonic()
    child.start()
    child.join(kill_after)
    child.kill()
    child.join()
    return child.exitcode, time.monotonic() - start


def holds(root, version):
    local, export = (root / name / "model.safetensors" for name in ("local", f"v{version}"))
    return local.exists() and local.read_bytes() == export.read_bytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slime-reader", help="local_checkpoint.py, of slime's patch")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    reader = options.slime_reader and runpy.run_path(options.slime_reader)["pull"]
    versions = range(len(FORMATS) + 1)
    left = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        publish(root, options.seed)
        at, (_, seconds) = 0, run_pull(root, 0, reader)
        while left.total() < options.kills:
            onward = (at + 1) % len(versions)
            target = onward if reader or rng.random() < 0.6 else rng.choice(versions)
            if rng.random() < 0.1 or (reader and target < at):
                shutil.rmtree(root / "local")
            status, _ = run_pull(root, target, reader, kill_after=rng.uniform(0, seconds))
            if status == -signal.SIGKILL:
                whole = holds(root, at) or holds(root, target)
                left["the old or the new bytes" if whole else "neither"] += 1
            elif status:
                sys.exit(f"a pull of version {target} failed by itself")
            at = target if reader or rng.random() < 0.7 else rng.choice(versions)
            status, seconds = run_pull(root, at, reader)
            if status or not holds(root, at):
                sys.exit(f"after kill {left.total()}, the pull of version {at} was not exact")
            if (root / "local/config.json").read_text() != "{}":
                sys.exit(f"after kill {left.total()}, config.json was not exact")
    print(f"{left.total()} kills, each followed by an exact pull; the kills left {dict(left)}")


if __name__ == "__main__":
    main()
