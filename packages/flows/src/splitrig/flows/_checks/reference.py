"""The reference as a part of a flow: a process that gives the right logprobs for any tokens."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from splitrig.flows._core.job import Part
from splitrig.flows._core.run import Run
from splitrig.pdserver import Generation
from splitrig.pdserver.seams import ProcessPlan, engine_of

_SECONDS = 1800
# For a torch process beside the engines. On busy cores, threads that spin run 7x slower.
TORCH_ENV = {"OMP_WAIT_POLICY": "PASSIVE"}


class Reference(Part):
    """Transformers in float32. It starts early, to import beside the engines."""

    def plan(self, run: Run) -> list[ProcessPlan]:
        if engine_of(run.spec).logprobs:
            return []
        argv = [run.placement.python, str(Path(__file__).with_name("forward.py"))]
        for name, path in self._files().items():
            argv += [f"--{name}", str(path)]
        return [ProcessPlan("reference", tuple(argv), run.placement.env() | TORCH_ENV)]

    @contextlib.contextmanager
    def started(self, run: Run) -> Iterator[None]:
        self._run = run
        self._waiting = [run.start(plan) for plan in self.plan(run)]
        yield

    def logprobs(self, answers: Sequence[Generation]) -> list[list[float]]:
        """The right logprob of each output token, by the model that the run began with."""
        return self.logprobs_by({"base": self._run.model}, answers)["base"]

    def logprobs_by(
        self, checkpoints: Mapping[str, Path], answers: Sequence[Generation]
    ) -> dict[str, list[list[float]]]:
        """The same, by each of several checkpoints. Each call but the first starts a process."""
        run, files = self._run, self._files()
        run.step("asking the reference model")
        if own := engine_of(run.spec).logprobs:
            return {
                label: [own(path, a.input_ids, a.output_ids, a.temperature) for a in answers]
                for label, path in checkpoints.items()
            }
        paths = {label: str(path) for label, path in checkpoints.items()}
        sequences = [dataclasses.asdict(answer) for answer in answers]
        files["jobs"].write_text(json.dumps({"checkpoints": paths, "sequences": sequences}))
        files["go"].touch()
        process = self._waiting.pop() if self._waiting else run.start(*self.plan(run))
        if run.watch.wait(process.exited, _SECONDS, "the reference model"):
            raise run.watch.death(after_error=True) or AssertionError
        found: dict[str, list[list[float]]] = json.loads(files["out"].read_text())
        return found

    def _files(self) -> dict[str, Path]:
        suffixes = {"jobs": "jobs.json", "out": "out.json", "go": "go"}
        return {name: self.job.work / f"reference.{suffix}" for name, suffix in suffixes.items()}
