"""How exactly the monitor measures a short allocation, and how soon the wait sees memory return.

Needs one NVIDIA GPU. The floor is a loop that asks NVML without pause, from another process. The
peer polls every 5 s, as vllm-omni's wait_for_gpu_memory_to_clear does.

    python tests/benchmarks/bench_gpu_memory.py [--rounds N]
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time

from splitrig.envhelpers import Guardian, MemoryMonitor, visible_devices, wait_for_memory
from splitrig.envhelpers._gpu.holder import cuda_memory, open_context
from splitrig.envhelpers._gpu.memory import memory_used
from splitrig.envhelpers._vendors import open_driver

SIZE = 4 << 30
PEER_INTERVAL = 5


def holder(pipe, uuid):
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    open_context()
    pipe.send("ready")
    while seconds := pipe.recv():
        with cuda_memory(SIZE):
            pipe.send("holding")
            time.sleep(seconds)
        pipe.send("freed")


def floor(pipe, uuid):
    with open_driver(os.environ) as driver:
        pipe.send("ready")
        while limit := pipe.recv():
            while driver.memory_used(uuid) > limit:
                pass
            pipe.send(time.monotonic())


def start(target, uuid):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=target, args=(theirs, uuid), daemon=True).start()
    theirs.close()
    ours.recv()
    return ours


def peer_wait(limits, timeout):
    ((uuid, limit),) = limits.items()
    while memory_used([uuid])[uuid] > limit:
        time.sleep(PEER_INTERVAL)


def show(name, values, unit):
    low, middle, high = min(values), statistics.median(values), max(values)
    print(f"{name:44} median {middle:9.3f} {unit}  ({low:.3f} to {high:.3f}, n={len(values)})")


def measure(device, rounds):
    uuid = device.uuid
    load, spinner = start(holder, uuid), start(floor, uuid)
    limit = memory_used([uuid])[uuid] + SIZE // 2

    def error():
        with MemoryMonitor([device]) as monitor:
            load.send(0.1)
            load.recv(), load.recv()
        return abs(monitor.peak[uuid] - monitor.baseline[uuid] - SIZE) / SIZE * 100

    def lag(wait):
        load.send(random.uniform(0.2, 0.4))
        load.recv()
        spinner.send(limit)
        wait({uuid: limit}, 30)
        noticed = time.monotonic()
        load.recv()
        return (noticed - spinner.recv()) * 1000

    errors, ours, peers = [], [], []
    for index in range(rounds):
        errors.append(error())
        ours.append(lag(wait_for_memory))
        if index % 10 == 0:
            peers.append(lag(peer_wait))
    load.send(None), spinner.send(None)
    print(f"{device.name}, memory freed 0.2 to 0.4 s into each wait")
    show("monitor's error, 4 GiB held for 100 ms", errors, "% ")
    show("wait_for_memory returns after the floor by", ours, "ms")
    show("polling every 5 s returns after the floor by", peers, "ms")
    print(f"peer / ours: {statistics.median(peers) / statistics.median(ours):.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    if not any(device.vendor == "nvidia" for device in visible_devices()):
        print("skipped: this benchmark needs an NVIDIA GPU")
        return
    with Guardian() as guardian, guardian.lease(gpus=1, label="bench_gpu_memory") as lease:
        measure(lease.gpus[0], rounds)


if __name__ == "__main__":
    main()
