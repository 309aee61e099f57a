"""The harness's own start and stop on 2, 4 and 8 Ray nodes, against the same fleet on one host.

    python tests/benchmarks/bench_cluster.py [--rounds N] [--nodes 2 4 8]

Each node gets one simulated engine. All nodes share this machine's cores, so the time to start
grows with their number as it would not on a real cluster. The CPU time of the driver and its relay
is the part that no number of machines divides.
"""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("", "e2e")]

from ray_cluster import ray_cluster  # noqa: E402


def up_and_down(cluster, folder, engines, *flags):
    """Seconds to be ready, seconds to stop, and CPU seconds of the driver and its relay."""
    fleet = ("--engine=sim", "--profile=cpu", f"--prefill={engines}", f"--decode={engines}")
    began = time.perf_counter()
    with cluster.splitrig(folder, "up", *fleet, *flags) as run:
        run.wait_for_step("serving")
        start = time.perf_counter() - began
        driver = psutil.Process(run.process.pid)
        relay = [p for p in driver.children(True) if ".ray.relay" in " ".join(p.cmdline())]
        cpu = sum(sum(process.cpu_times()[:2]) for process in (driver, *relay))
        began = time.perf_counter()
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait() == 0, run.stderr
        stop = time.perf_counter() - began
    assert len(run.result["hosts"]) == (2 * engines if flags else 1)
    return start, stop, cpu


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 4, 8], help="even numbers")
    args = parser.parse_args()
    cpu = {}
    with (
        tempfile.TemporaryDirectory() as name,
        ray_cluster(name, max(args.nodes), linked=False) as cluster,
    ):
        on_ray = (f"--ray-address={cluster.address}", "--spread")
        for nodes in args.nodes:
            rounds = [
                [
                    up_and_down(cluster, Path(tempfile.mkdtemp(dir=name)), nodes // 2, *flags)
                    for flags in (on_ray, ())
                ]
                for _ in range(args.rounds)
            ]
            print(f"{nodes} nodes")
            for index, label in enumerate(("start, s", "stop, s", "driver's CPU, s")):
                ours = [ray[index] for ray, _ in rounds]
                ratios = [ray[index] / alone[index] for ray, alone in rounds]
                print(f"  {label}: {spread(ours)}; to one host: {spread(ratios)}", flush=True)
            cpu[nodes] = statistics.median(ray[2] for ray, _ in rounds)
    if len(cpu) > 1:
        slope = statistics.linear_regression(list(cpu), list(cpu.values())).slope
        print(f"driver's CPU for each further node: {slope:.3f} s")


if __name__ == "__main__":
    main()
