"""Time a 1+1 fleet's cycle (start, first token, stop) under this splitrig and under another.

    python tests/benchmarks/bench_cycle.py [--against PYTHON] [--rounds N]

PYTHON has the other splitrig, and the same SGLang. The two take turns, each round in a new
process, after one round that warms the caches. Only released names are used, so any release can be
the other. Exits 1 if the tokens differ, or if every round of ours is slower than all of theirs.
"""

import argparse
import json
import statistics
import subprocess
import sys

from splitrig.flows._assets.models import prepare_model

CYCLES = """
import json, sys, time
began, seconds, tokens = time.monotonic(), {}, []
from splitrig.pdserver import FleetSpec, Rig
with Rig() as rig:
    for name in ("first fleet", "second fleet"):
        with rig.fleet(FleetSpec(model=sys.argv[1], engine=sys.argv[2])) as fleet:
            tokens += fleet.generate("The capital of France is", max_new_tokens=2).output_ids
        seconds[name], began = time.monotonic() - began, time.monotonic()
print(json.dumps([seconds, tokens]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="sglang")
    options = parser.parse_args()
    sides = {"ours": sys.executable} | ({"other": options.against} if options.against else {})
    model = prepare_model(options.model)  # given a name, each engine would ask the Hub as it starts
    times, answers = {}, set()
    for number in range(options.rounds + 1):
        for side in sorted(sides, reverse=bool(number % 2)):
            argv = [sides[side], "-P", "-c", CYCLES, model, options.engine]
            seconds, tokens = json.loads(subprocess.check_output(argv).splitlines()[-1])
            print(f"round {number}, {side}: {seconds}", file=sys.stderr)
            answers.add(tuple(tokens))
            for name, value in seconds.items() if number else ():
                times.setdefault(name, {}).setdefault(side, []).append(value)
    if len(answers) != 1:
        sys.exit(f"the fleets gave different tokens: {answers}")
    slower = False
    for name, found in times.items():
        medians = {side: statistics.median(values) for side, values in found.items()}
        for side, values in sorted(found.items()):
            print(f"{name}, {side}: {medians[side]:.1f} s ({min(values):.1f} to {max(values):.1f})")
        if "other" in found:
            print(f"{name}: ours takes {medians['ours'] / medians['other']:.2f} times as long")
            slower |= min(found["ours"]) > max(found["other"])
    return slower


if __name__ == "__main__":
    sys.exit(main())
