"""Time the start of a 1+1 fleet on one GPU, by stock and by fast launch, first and second.

    python tests/benchmarks/bench_gpu_start.py [--model NAME] [--rounds N]

Build the kernels first, with `splitrig prepare-models --kernels`. A start ends when the fleet is
ready. Exits 1 if the tokens differ, if an engine did not fork, or if the target is missed.
"""

import argparse
import statistics
import sys
import time

from splitrig.flows._assets.models import prepare_model
from splitrig.pdserver import FleetSpec, Rig

TARGET = 3.0  # for the second fleet


def starts(spec):
    """For each of a rig's two fleets: its seconds, those with the card leased, and its tokens."""
    leased, forked = [], set()

    def listen(event):
        if event.get("text") == "leasing GPUs":
            leased.append(time.monotonic())
        if event["event"] == "process" and event.get("role") in ("prefill", "decode"):
            forked.add(event["forked"])

    with Rig(listener=listen) as rig:
        for name in ("first", "second"):
            began = time.monotonic()
            with rig.fleet(spec) as fleet:
                ready = time.monotonic()
                tokens = fleet.generate("The capital of France is", max_new_tokens=64).output_ids
            yield name, ready - began, ready - leased[-1], tuple(tokens)
    if forked != {spec.launch == "fast"}:
        sys.exit("fast launch fell back to stock launch")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, times, answers = prepare_model(options.model), {}, set()
    for _ in range(options.rounds):
        for launch in ("fast", "stock"):
            spec = FleetSpec(model=model, device="cuda", share_gpus=True, launch=launch)
            for name, seconds, held, tokens in starts(spec):
                print(f"{launch}, {name}: {seconds:.1f} s, {held:.1f} s of them leased", flush=True)
                times.setdefault((launch, name), []).append(seconds)
                answers.add(tokens)
    if len(answers) != 1:
        sys.exit(f"the fleets gave different tokens: {answers}")
    ratios = {
        name: statistics.median(times["stock", name]) / statistics.median(times["fast", name])
        for name in ("first", "second")
    }
    for name, ratio in ratios.items():
        print(f"the {name} fleet starts {ratio:.1f} times as fast, with the same tokens")
    return ratios["second"] < TARGET


if __name__ == "__main__":
    sys.exit(main())
