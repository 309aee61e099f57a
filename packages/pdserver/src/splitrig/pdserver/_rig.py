"""Starts fleets on this host."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

from splitrig.envhelpers import Guardian, UnfitError
from splitrig.pdserver._fleet import Fleet, FleetPlan, plan_fleet
from splitrig.pdserver._site import Site
from splitrig.pdserver._spec import ROLES, FleetSpec, gpu_roles
from splitrig.pdserver._survey import survey
from splitrig.pdserver._templates import Templates
from splitrig.pdserver._watch import Watch


def everywhere(site: Site) -> dict[str, Site]:
    """The placement of a fleet that has one host."""
    return dict.fromkeys(("router", *ROLES), site)


@contextlib.contextmanager
def running(planned: FleetPlan, logs: Path, watch: Watch) -> Iterator[Fleet]:
    """A ready fleet on leases that the caller holds. A member's death is raised on the way out."""
    fleet = Fleet(planned, logs, watch)
    try:
        fleet._start(planned.processes)
        try:
            yield fleet
        except Exception:
            fleet.check()  # the death is the cause of whatever else went wrong
            raise
        fleet.check()
    finally:
        fleet._stop()


class Rig:
    """A guardian for any number of fleets. Later fleets fork from the SGLang of the first."""

    def __init__(self, *, environ: Mapping[str, str] | None = None) -> None:
        self._environ = dict(os.environ if environ is None else environ)
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._guardian = self._exits.enter_context(Guardian(grace=1.0, environ=self._environ))
        self._templates = Templates(self._guardian.lease(label="preloaded SGLang"))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._exits.close()

    @contextlib.contextmanager
    def fleet(
        self, spec: FleetSpec, *, logs: str | Path | None = None, lease_timeout: float | None = None
    ) -> Iterator[Fleet]:
        """A ready fleet, gone when the block ends. Without ``logs``, its logs go with it."""
        found = survey(spec, self._environ)
        if found.problems:
            raise UnfitError(found.problems[0])
        gpus = sum(gpu_roles(spec).values())
        with self._guardian.lease(gpus=gpus, timeout=lease_timeout, label="fleet") as lease:
            site = Site(spec, found, lease, lease.gpus, self._templates, self._environ)
            folder = Path(logs).absolute() if logs else lease.scratch() / "logs"
            with running(plan_fleet(spec, everywhere(site)), folder, Watch()) as fleet:
                yield fleet


@contextlib.contextmanager
def start_fleet(spec: FleetSpec, *, logs: str | Path | None = None) -> Iterator[Fleet]:
    """One fleet under a rig of its own."""
    with Rig() as rig, rig.fleet(spec, logs=logs) as fleet:
        yield fleet
