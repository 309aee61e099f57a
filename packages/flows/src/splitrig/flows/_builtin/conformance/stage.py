"""Keeps a fleet of one configuration up, and brings up a new one when a round has broken it."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from splitrig.envhelpers import UnfitError
from splitrig.flows import Run
from splitrig.flows._builtin.conformance.configurations import Configuration
from splitrig.flows._builtin.conformance.engines import Engines
from splitrig.flows._builtin.conformance.player import ROUND_SECONDS, Played, play
from splitrig.flows._builtin.conformance.steps import Pause, Step, Update
from splitrig.flows.checks import Fault, Reference, describe_engines, dtype_of, write_tiny
from splitrig.pdserver import Fleet, FleetError, MemberDied
from splitrig.pdserver.seams import FleetPlan, engine_of

_EXCEPTION = re.compile(r"(?m)^\w[\w.]*(?:Error|Exception)\b.*")
_LOG_BYTES = 2**16


class Stage:
    """Raises ``UnfitError`` if this host cannot run the configuration."""

    _kind, _label = Engines, "default"

    def __init__(
        self,
        run: Run,
        configuration: Configuration,
        *,
        tree: Path | None = None,
        unsplit: bool = False,
    ) -> None:
        self.configuration = configuration
        model = run.work / "experts" if configuration.experts else run.model
        if configuration.not_on_cpu and run.spec.device == "cpu":
            raise UnfitError(configuration.not_on_cpu)
        if (configuration.experts or configuration.draft) and "model" in run.job.named:
            raise UnfitError("it serves a model of its own, and --model names another")
        if not model.exists():
            write_tiny(model, experts=True)
        if configuration.draft and not (draft := model.with_name("draft")).exists():
            write_tiny(draft, draft=True)
        spec = configuration.spec(run.spec, model)
        self.overlap = spec.device != "cpu" if spec.overlap is None else spec.overlap
        self.backend = run.placement.host.backend.removesuffix("_tcp")
        if configuration.other_backend:
            if spec.transfer != "auto":
                raise UnfitError(f"{spec.transfer} was asked for")
            spec = dataclasses.replace(
                spec, transfer="mooncake" if self.backend == "nixl" else "nixl"
            )
            self.backend = spec.transfer
        plan = run.plan_for(dataclasses.replace(spec, sglang_src=tree or spec.sglang_src))
        alone = [engine_of(spec).unsplit(plan.engines[-1])]
        plan = dataclasses.replace(plan, engines=alone, router=None) if unsplit else plan
        self.engines = (
            f"{spec.prefill} prefill of TP {spec.prefill_tp} to {spec.decode} decode of TP "
            f"{spec.decode_tp}, by {self.backend}"
        )
        self._begin(run, model, plan)

    def _begin(self, run: Run, model: Path, plan: FleetPlan) -> None:
        self._run, self._model, self._plan = run, model, plan
        self.dtype = "float32"
        self._exits = contextlib.ExitStack()
        self._fleet: Fleet | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def fleet(self) -> Fleet:
        if self._fleet is None:
            self._fleet = self._exits.enter_context(self._run.fleet(self._plan))
            self.dtype = dtype_of(describe_engines(self._run, self._fleet))
        return self._fleet

    def cannot_play(self, scenario: str, steps: Sequence[Step]) -> str:
        """Why not, if so."""
        return ""

    def play(self, steps: Sequence[Step]) -> Played:
        fleet, played = self.fleet(), Played()
        client, engines = fleet.members[0].client, functools.partial(self._kind, fleet.engines)
        if any(isinstance(step, Update | Pause) for step in steps):
            self._write_variants()
        job = functools.partial(play, steps, client, engines, self._checkpoint, self._label, played)
        try:
            self._run.watch.call(job, ROUND_SECONDS, "the round to end")
            if played.broken and (death := self._run.watch.death(after_error=True)):
                raise death
        except MemberDied as death:
            if all(death.name != member.name for member in fleet.members):
                raise
            # What the other requests got is the death's doing.
            played = Played(faults=[Fault("died", cause_of(death))], broken=True)
        except FleetError as error:
            played = Played(faults=[Fault("endless", str(error))], broken=True)
        if played.broken:
            self._fleet = None
            with contextlib.suppress(MemberDied):
                self._exits.close()
        return played

    def _checkpoint(self, body: bool, head: bool) -> Path:
        return self._run.work / f"variant-{body:d}{head:d}" if body or head else self._model

    def _write_variants(self) -> None:
        for body, head in ((True, False), (False, True), (True, True)):
            if not (folder := self._checkpoint(body, head)).exists():
                self._run.use(Reference).model.write_variant(folder, body=body, head=head)


def cause_of(death: MemberDied) -> str:
    """With the last exception in its log."""
    if death.log is None:
        return death.cause
    with death.log.open("rb") as log:
        log.seek(max(0, death.log.stat().st_size - _LOG_BYTES))
        text = log.read(_LOG_BYTES).decode(errors="replace")
    return ": ".join([death.cause, *(line[:300] for line in _EXCEPTION.findall(text)[-1:])])
