"""Defines ``Run``, the object that a flow's function receives."""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from splitrig.envhelpers import InputError, Process
from splitrig.flows._assets.models import locate_model, prepare_model, read_config
from splitrig.flows._core.evidence import encode
from splitrig.flows._core.job import Job
from splitrig.flows._core.memory import fits_twice, fleets_at_once
from splitrig.flows._core.shared_checks import tracing_kv
from splitrig.flows._record import events as ev
from splitrig.flows._record.size_limits import MOST_LEVELS, too_deep
from splitrig.flows._record.store import Record
from splitrig.pdserver import Client, Fleet, FleetSpec, Rig
from splitrig.pdserver.seams import FleetPlan, Placement, ProcessPlan, Watch, engine_of

AnyPart = TypeVar("AnyPart")

_EVIDENCE_BYTES = 16 * 2**20  # of a whole run, so that its record can be read back


class Run:
    """A run in progress, through which a flow starts its fleet and processes and records evidence.

    Whatever is started through it is gone when the run ends.
    """

    def __init__(
        self,
        job: Job,
        record: Record,
        rig: Rig,
        placement: Placement,
        model: Path | None,
        *,
        flow_name: str,
        has_fleet: bool,
        parts: Sequence[object],
    ) -> None:
        self.job, self.placement = job, placement
        self.watch: Watch = placement.watch  # waits that end at once when a process dies
        self.dir = record.dir
        self.logs = record.dir / "logs"
        self.work = job.work  # for large files; removed when the run passes
        self._record, self._rig, self._model = record, rig, model
        self._flow_name, self._has_fleet, self._parts = flow_name, has_fleet, parts
        self._room = _EVIDENCE_BYTES
        self._plans: list[FleetPlan] = []
        self._takes_steps = True

    @property
    def model(self) -> Path:
        """Return the directory of the model that the engines serve."""
        if self._model is None:
            raise self._undeclared("has no model", "fleet={}")
        return self._model

    @property
    def spec(self) -> FleetSpec:
        """Return the ``FleetSpec`` of the flow's fleet, with the model as a directory."""
        return dataclasses.replace(self.job.spec, model=self.model)

    def other_model(self, name: str) -> Path:
        """Return the directory of another model, after fetching or writing it if need be."""
        if self.job.dry:
            return locate_model(name)
        return prepare_model(name, python=self.job.spec.engine_python)

    def config_of(self, model: Path) -> dict[str, Any]:
        """Return a model's ``config.json``. In a dry run it is empty if it is yet to be fetched."""
        return read_config(model)

    @cached_property
    def plan(self) -> FleetPlan:
        """Return the fleet's processes and their URLs, which are known before it starts."""
        if not self._has_fleet:
            raise self._undeclared("has no fleet", "fleet={}")
        return self._rig.plan(self.spec, on=self.placement)

    def plan_for(self, spec: FleetSpec) -> FleetPlan:
        """Plan another fleet, to run in place of the flow's own on the same lease.

        Raise ``UnfitError`` if it cannot run here.
        """
        for engine in (engine for plan in (self.plan, *self._plans) for engine in plan.engines):
            self.placement.give_back(engine)
        self._plans.append(self._rig.plan(spec, on=self.placement))
        return self._plans[-1]

    @contextlib.contextmanager
    def lane(self, name: str, *, alone: bool = True) -> Iterator[Self]:
        """Yield a run for fleets of their own, whose logs go to the folder ``logs/NAME``.

        Lanes may be used from several threads at once, and each has all of the run's GPUs. A death
        in one ends no other's waits. Unless it is ``alone``, its steps are shown as progress.
        """
        if not self.placement.owns_servers:  # there is only the fleet that runs already
            yield self
            return
        _ = self.plan  # so that no lane leases ports for it again
        lane = copy.copy(self)
        with self.placement.lane(name) as placement:
            lane.placement, lane.watch, lane._plans = placement, placement.watch, []
            lane._takes_steps &= alone
            yield lane

    def fleets_at_once(self) -> int:
        """Return how many fleets like the flow's own this host's cores, memory and card suit."""
        return fleets_at_once(self.placement, self.spec)

    @contextlib.contextmanager
    def fleet(self, plan: FleetPlan | None = None) -> Iterator[Fleet]:
        """Start the flow's fleet, or the one in ``plan``, and stop it when the block ends."""
        if plan is None:
            ours = self.placement.owns_servers
            self.step("starting the fleet" if ours else "attaching to the fleet")
        plan = plan or self.plan
        with self._rig.fleet(plan) as fleet, tracing_kv(fleet, plan, self._expect, self.see):
            yield fleet

    @contextlib.contextmanager
    def lone_engine(self, name: str, spec: FleetSpec, args: Sequence[str] = ()) -> Iterator[Client]:
        """Start one engine that is not split beside the fleet, and yield its client once healthy.

        It has decode's settings, and then ``args``. On GPUs it takes some of ``spare_gpus``.
        """
        placement = self.placement
        spec = dataclasses.replace(spec, decode_args=[*spec.decode_args, *args])
        planned = placement.plan_engine(spec, name, "decode")
        plan = dataclasses.replace(engine_of(spec).unsplit(planned), name=name)
        process, client = placement.start_server(plan), placement.client_for(plan)
        try:
            self.watch.until(client.healthy, spec.start_timeout, f"{name} to be healthy")
            yield client
        finally:
            self.watch.excuse(process)
            process.stop(grace=0)
            placement.give_back(plan)

    def fits_twice(self) -> bool:
        """Tell whether this host has the memory for a second copy of what the run has started."""
        return fits_twice(self.placement)

    def use(self, kind: type[AnyPart]) -> AnyPart:
        """Return the instance of a part that the flow lists in ``uses``."""
        for part in self._parts:
            if isinstance(part, kind):
                return part
        raise self._undeclared(f"does not use {kind.__name__}", f"uses=[{kind.__name__}]")

    def start(self, plan: ProcessPlan, *, may_finish: bool = True) -> Process:
        """Start and watch a process.

        If it fails the run ends, as it does on any exit without ``may_finish``.
        """
        return self.placement.start(plan, may_finish=may_finish)

    def see(self, evidence: object) -> None:
        """Record a dataclass instance as evidence, for the checks that take its class."""
        seen = encode(evidence)
        if (size := len(json.dumps(seen.value))) > self._room:
            raise InputError(
                f"{type(evidence).__name__} takes the run's evidence past the limit of "
                f"{_EVIDENCE_BYTES >> 20} MiB; keep large data in run.dir, and record what the "
                "checks need of it"
            )
        if too_deep(seen.value):
            raise InputError(
                f"{type(evidence).__name__} is nested more than the limit of {MOST_LEVELS} levels "
                "deep; record it flat"
            )
        self._room -= size
        self._record.add(seen)

    def step(self, text: str) -> None:
        """Begin the next step. The terminal shows it, and the result times it."""
        self._record.add(ev.Step(str(text)) if self._takes_steps else ev.Progress(str(text)))

    def found(self, text: str) -> None:
        """Show a fault on the terminal at once, long before a check reports it."""
        self._record.add(ev.Progress(str(text), fault=True))

    def note(self, topic: str, text: str) -> None:
        """Record a choice and its reason, which the terminal and the report show."""
        self._record.add(ev.Note(str(topic), str(text)))

    def warn(self, text: str) -> None:
        """Record a warning, which the terminal and the report show. The verdict is unchanged."""
        self._record.add(ev.Warned(str(text)))

    def simulated(self, part: str) -> None:
        """Record that ``part`` was simulated, so that the verdict says so.

        Simulated engines and GPUs are recorded already.
        """
        self._record.add(ev.Simulated(str(part)))

    def _expect(self, check: str) -> None:
        """Add one of the shared checks, such as ``kv_crossed_link``, to this run."""
        self._record.add(ev.Expect(check))

    def _undeclared(self, fact: str, cure: str) -> InputError:
        """Return the error for a flow that uses something which its ``@flow`` does not declare."""
        return InputError(f"{self._flow_name} {fact}; declare it with @flow({cure})")
