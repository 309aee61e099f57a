"""The reference as a part of a flow."""

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from splitrig.envhelpers import UnfitError
from splitrig.flows._checks.identity import require_same_model
from splitrig.flows._checks.model import Model, OfEngine, Served
from splitrig.flows._checks.oracle import Review, review
from splitrig.flows._checks.replies import Exchange
from splitrig.flows._checks.sampling import log_softmax
from splitrig.flows._core.job import Part
from splitrig.flows._core.run import Run
from splitrig.pdserver import Generation
from splitrig.pdserver.seams import ProcessPlan, engine_of

# For a torch process beside the engines. On busy cores, threads that spin run 7x slower.
TORCH_ENV = {"OMP_WAIT_POLICY": "PASSIVE"}


class Reference(Part):
    """Transformers in float32. It imports beside the engines, and loads the model when asked."""

    model: Model

    def extras(self) -> list[str]:
        """Beside engines of our own, it has what they have."""
        job = self.job
        own = job.attached and not (job.spec.engine_python or engine_of(job.spec).logits)
        return ["engine"] if own else []

    def require(self) -> None:
        if self.extras() and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise UnfitError(
                "the reference needs torch and transformers: install splitrig[engine], or name "
                "an interpreter that has them with --engine-python"
            )

    def plan(self, run: Run) -> list[ProcessPlan]:
        if engine_of(run.spec).logits:
            return []
        argv = (run.placement.python, str(Path(__file__).with_name("forward.py")))
        flags = ("--model", str(run.model), "--socket", str(_address(run)))
        return [ProcessPlan("reference", (*argv, *flags), run.placement.env() | TORCH_ENV)]

    @contextlib.contextmanager
    def started(self, run: Run) -> Iterator[None]:
        for plan in self.plan(run):
            run.start(plan, may_finish=False)
        own = engine_of(run.spec).logits
        self.model = (
            OfEngine(run.model, own) if own else Served(run.model, _address(run), run.watch)
        )
        if run.job.attached:
            run.step("comparing the fleet's model with ours")
            with run.fleet(run.plan) as fleet:
                require_same_model(run, fleet, self.model)
        yield

    def review(
        self,
        answers: Sequence[Exchange | Generation],
        dtype: str = "float32",
        checkpoint: Path | None = None,
    ) -> Review:
        """Judge all that these replies say. ``dtype`` is what the engines compute in.

        A ``Generation`` is judged by ``checkpoint``, or else by the model that the run began with.
        """
        return review(self.model, answers, dtype, checkpoint)

    def logprobs_by(
        self, checkpoints: Mapping[str, Path], answers: Sequence[Generation]
    ) -> dict[str, list[list[float]]]:
        """The right logprob of each output token, by each of several checkpoints."""

        def score(checkpoint: Path, answer: Generation) -> list[float]:
            if not (tokens := answer.output_ids):
                return []
            rows = self.model.logits([*answer.input_ids, *tokens[:-1]], len(tokens), checkpoint)
            scaled = log_softmax(rows / (answer.temperature or 1))
            return [float(row[token]) for row, token in zip(scaled, tokens, strict=True)]

        return {label: [score(path, a) for a in answers] for label, path in checkpoints.items()}


def _address(run: Run) -> Path:
    return run.placement.lease.scratch() / "reference"
