"""Time the choice of NICs on a large node: 8 GPUs, and 32 NICs with 256 GID slots each.

The floor opens and reads each GID slot once. Exits 1 if a median is over the target.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "packages/rdma/tests"))

from rdma_machines import Machine, gid, roce_table, under_switch

TARGET_SECONDS = 0.5
ROUNDS = 9


def build(root, gids):
    machine = Machine(root)
    for i in range(8):
        machine.gpu(under_switch(i, 0), numa=i // 4)
        for slot in range(1, 5):
            name = f"mlx5_{4 * i + slot - 1}"
            machine.nic(name, under_switch(i, slot), numa=i // 4, gids=gids, slots=256)
    return machine


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(label, machine):
    slots = [str(path) for path in machine.root.glob("class/infiniband/*/ports/1/gids/*")]
    assert len(slots) == 32 * 256

    def floor():
        for path in slots:
            descriptor = os.open(path, os.O_RDONLY)
            os.read(descriptor, 4096)
            os.close(descriptor)

    def choose():
        assert [len(gpu["nics"]) for gpu in machine.fabric().to_json()["gpus"]] == [4] * 8

    pairs = [(seconds(choose), seconds(floor)) for _ in range(ROUNDS)]
    times = [ours for ours, _ in pairs]
    median = statistics.median(times)
    ratio = statistics.median(ours / least for ours, least in pairs)
    print(
        f"{label}: {median:.3f} s ({min(times):.3f} to {max(times):.3f}), {ratio:.1f} x the floor"
    )
    return median


def main():
    full = {i: (gid(f"10.0.{i}.1"), "RoCE v2", f"eth0.{i}") for i in range(256)}
    medians = []
    for label, gids in (("4 slots in use", roce_table()), ("256 slots in use", full)):
        with tempfile.TemporaryDirectory() as root:
            medians.append(measure(label, build(root, gids)))
    return int(max(medians) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
