"""Run ``pd_perf`` on copies of the installed SGLang: against itself, and with one slowed down.

    python tests/benchmarks/soak_perf.py [--runs N] [FLAGS OF pd_perf]

Exits 1 unless every run against itself passes, and that of the slow copy fails.
"""

import argparse
import importlib.util
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Appended to the scheduler: each of decode's steps takes 30% longer.
SLOWER = """

def _slow_down(run_batch):
    def slowly(self, *args, **options):
        began = time.perf_counter()
        result = run_batch(self, *args, **options)
        if self.disaggregation_mode == DisaggregationMode.DECODE:
            time.sleep(0.3 * (time.perf_counter() - began))
        return result

    return slowly


Scheduler.run_batch = _slow_down(Scheduler.run_batch)
"""


def compare(new, old, flags):
    argv = [sys.executable, "-m", "splitrig.flows", "run", "pd_perf", "--json", *flags]
    argv += [f"--sglang-src={new}", f"--against={old}"]
    result = json.loads(subprocess.run(argv, stdout=subprocess.PIPE).stdout)
    print(f"{new.name}: {result['verdict']} in {result['timings']['total']:.0f} s", flush=True)
    for check in result["checks"][:3]:
        print(f"  {check['name']}: {check['evidence']['summary']}", flush=True)
    return result["verdict"] if result["error"] is None else result["error"]["kind"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    options, flags = parser.parse_known_args()
    installed = Path(importlib.util.find_spec("sglang").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        # Two copies, as one path would share one import, and hide what differs between imports.
        old, same, slow = (Path(folder, name) for name in ("old", "same", "slow"))
        for tree in (old, same, slow):
            shutil.copytree(installed, tree / "sglang")
        with (slow / "sglang" / "srt" / "managers" / "scheduler.py").open("a") as scheduler:
            scheduler.write(SLOWER)
        caught = compare(slow, old, flags) == "fail"
        verdicts = [compare(same, old, flags) for _ in range(options.runs)]
    print(f"{verdicts.count('pass')} of {options.runs} passed; the slow copy was caught: {caught}")
    return not caught or verdicts.count("pass") < options.runs


if __name__ == "__main__":
    sys.exit(main())
