"""Repeats the refusal probe, then the hand-off's whole life, on a real GPU. Exits 1 on a fault."""

import argparse
import gc
import json
import os
import subprocess
import sys
import threading
import time

from splitrig.envhelpers import Guardian, UnfitError
from splitrig.probes import _leaks
from splitrig.probes._cuda import holdings
from splitrig.probes._cuda.driver import Driver
from splitrig.probes._refusals.worker import Client, Worker

WARM_UP = 10
# The allocator and the cache of thread stacks move the count of private mappings a little.
PRIVATE_MAPPINGS_SLACK = 16


def repeat_probe(times):
    parked, start = [], time.monotonic()
    for attempt in range(times):
        argv = [sys.executable, "-m", "splitrig.flows", "probe", "refusal", "--json"]
        run = subprocess.run(argv, stdout=subprocess.PIPE, text=True)
        if run.returncode:
            print(f"probe {attempt + 1} of {times} failed: {run.stdout}")
            sys.exit(run.returncode)
        cases = json.loads(run.stdout)["cases"]
        parked += [case["parked_seconds"] for case in cases if "parked_seconds" in case]
    print(
        f"{times} probes in a row passed, {(time.monotonic() - start) / times:.1f} s each; "
        f"parked for {min(parked) * 1e3:.1f} to {max(parked) * 1e3:.1f} ms after the kill"
    )


def census(driver):
    shared = [mapping.permissions.endswith("s") for mapping in holdings.mappings()]
    return {
        "descriptors": len(holdings.descriptors()),
        "shared mappings": shared.count(True),
        "private mappings": shared.count(False),
        "registrations": len(_leaks._registrations()),
        "free GPU bytes": int(driver.call("cuMemGetInfo")),
        "threads": threading.active_count(),
    }


def cycle(client):
    with Worker() as worker, client.connect(worker.address) as handoff:
        right = client.run(handoff, client.slots)
    if handoff.fallback_reason or not all(right):
        sys.exit(f"a cycle failed: {handoff.fallback_reason or right}")


def repeat_cycles(count):
    driver = Driver()
    print(driver.open_device())
    client = Client(driver)
    gc.disable()  # nothing may wait for the collector to release it
    for _ in range(WARM_UP):
        cycle(client)
    census(driver)
    first, start, flat = census(driver), time.monotonic(), True
    print(f"{0:5}", first)
    for done in range(1, count + 1):
        cycle(client)
        if done % 100 == 0 or done == count:
            now = census(driver)
            print(f"{done:5}", now)
            flat &= all(
                abs(now[name] - first[name]) <= PRIVATE_MAPPINGS_SLACK * name.startswith("private")
                for name in now
            )
    seconds = (time.monotonic() - start) / count
    print(f"{count} cycles, {seconds * 1e3:.0f} ms each: {'flat' if flat else 'NOT FLAT'}")
    return flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probes", type=int, default=20)
    parser.add_argument("--cycles", type=int, default=1000)
    options = parser.parse_args()
    if options.probes > 0:
        repeat_probe(options.probes)
    if options.cycles <= 0:
        return 0
    try:
        with Guardian() as guardian:
            lease = guardian.lease(gpus=1, label="soak_handoff")
            os.environ["CUDA_VISIBLE_DEVICES"] = lease.gpus[0].uuid
            flat = repeat_cycles(options.cycles)
            lease.release(wait_for_memory=False)  # this process keeps its context
    except UnfitError as error:
        print(error, file=sys.stderr)
        return 3
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
