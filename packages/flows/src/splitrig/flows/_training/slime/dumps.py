"""Reads slime's samples from its debugging dumps, so that no code of ours runs in its loop."""

import json
from pathlib import Path

from splitrig.envhelpers._siblings import LogFollower, log_tail
from splitrig.flows._core.run import Run
from splitrig.flows._training.base import TrainFlags
from splitrig.flows._training.reports import Sample, spreads
from splitrig.flows._training.slime import read_dumps
from splitrig.flows._training.slime.installation import Installation
from splitrig.pdserver import FleetError
from splitrig.pdserver.seams import ProcessPlan

_KINDS = {"--save-debug-rollout-data": "rollout_data", "--save-debug-train-data": "train_data"}
_SECONDS = 900
_SHOWN = 2000  # characters of a question or a reply that the record keeps


def flags(folder: Path) -> TrainFlags:
    """Return the flags that make slime dump each rollout and training step into ``folder``."""
    # slime formats these, so a brace in the run's own path must be doubled.
    escaped = str(folder).replace("{", "{{").replace("}", "}}")
    return {flag: [f"{escaped}/{kind}/{{rollout_id}}.pt"] for flag, kind in _KINDS.items()}


def patterns(given: TrainFlags, index: int) -> list[str]:
    """Return where the flags place the dumps of one rollout and of its training step."""
    if details := given.get("--dump-details"):
        given = flags(Path(str(details[0])))
    return [str(given[flag][0]).format(rollout_id=index, rank="*") for flag in _KINDS]


class Samples:
    """The samples of each step that slime has finished, which a process reads as they appear."""

    def __init__(self, run: Run, found: Installation, given: TrainFlags, steps: int) -> None:
        """Start the reader, before slime has dumped anything."""
        self.rollouts: list[list[Sample]] = []
        self._run, self._ended, self._unfinished = run, run.work / "slime.ended", b""
        self._lines = LogFollower(run.work / "samples.jsonl")
        every = [pattern for index in range(steps) for pattern in patterns(given, index)]
        old = (file for pattern in every for file in read_dumps.matching(pattern))
        self._after = max((file.stat().st_mtime_ns for file in old), default=0)
        argv = [found.python, read_dumps.__file__, str(self._lines.log), str(self._ended)]
        argv += [str(self._after), *every]
        env = {**run.placement.env(), **found.variables()}
        self._reader = run.start(ProcessPlan("samples", tuple(argv), env))
        run.watch.excuse(self._reader)  # `finish` reports its failure

    def is_dumped(self, pattern: str) -> bool:
        """Tell whether this run has made a dump. A user's folder may hold an earlier run's."""
        return read_dumps.found(pattern, self._after) is not None

    def take_new(self) -> None:
        """Take in the steps that have been read by now, and add them to the run's record."""
        *lines, self._unfinished = b"".join([self._unfinished, *self._lines.pieces()]).split(b"\n")
        for line in lines:
            samples = [Sample(**row) for row in json.loads(line)]
            rows = [
                {
                    "question": s.question[:_SHOWN],
                    "response": s.response[:_SHOWN],
                    "reward": s.reward,
                }
                for s in samples
            ]
            data = {
                "index": len(self.rollouts),
                "weight_versions": [version for s in samples for version in s.weight_versions],
                "rewards": [sample.reward for sample in samples],
                "samples": rows,
                "spreads": spreads(samples),
            }
            self._run.watch.emit("trainer", kind="rollout", data=data)
            self.rollouts.append(samples)

    def finish(self) -> None:
        """Take in the last steps of a slime that has ended."""
        self._ended.touch()
        if self._run.watch.wait(self._reader.exited, _SECONDS, "slime's samples to be read"):
            raise FleetError(
                f"splitrig cannot read this slime's dumps: {log_tail(self._reader.log)}"
            )
        self.take_new()
