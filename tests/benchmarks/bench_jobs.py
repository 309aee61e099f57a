"""Time ``pd_conformance`` with its default ``--jobs`` against ``--jobs 1``.

Exits 1 if a run fails, or if the two differ in what they judged. Arguments go to both runs.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def measure(*flags):
    """Return a run's seconds and highest memory in GB, and each round's place and requests."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", "splitrig.flows", "run", "pd_conformance", *flags]
        done = subprocess.run([*argv, f"--runs-dir={folder}"], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        events = list(map(json.loads, Path(folder, "latest/events.jsonl").read_text().splitlines()))
    memory = max(sum(event.get("bytes", {}).values()) for event in events)
    seen = [event["value"] for event in events if event["event"] == "seen"]
    outcomes = next(value["outcomes"] for value in seen if "outcomes" in value)
    rounds = [(own["configuration"], own["scenario"], own["requests"]) for own in outcomes]
    return events[-1]["t"], memory / 1e9, rounds


def main(*flags):
    runs = {"--jobs 1": measure(*flags, "--jobs=1"), "default": measure(*flags)}
    for name, (seconds, size, rounds) in runs.items():
        ratio = runs["--jobs 1"][0] / seconds
        print(f"{name:9} {seconds:.0f} s, {ratio:.2f}x, {size:.1f} GB, {len(rounds)} rounds")
    return runs["--jobs 1"][2] != runs["default"][2]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
