"""Starts fleets from this host."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from splitrig.envhelpers import Guardian, InputError, UnfitError
from splitrig.pdserver._engines.sglang.preload import Templates
from splitrig.pdserver._engines.sglang.survey import survey
from splitrig.pdserver._fleet.fleet import Fleet, FleetPlan, plan_fleet
from splitrig.pdserver._fleet.spec import ROLES, FleetSpec, gpu_roles
from splitrig.pdserver._fleet.watch import FleetError, Watch, in_background
from splitrig.pdserver._placement.site import Place, Site

# A broken connection arrives before news of the death that broke it.
_NEWS_SECONDS = 0.3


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
            watch.pause(_NEWS_SECONDS)  # a death is the cause of whatever else went wrong
            raise
        fleet.check()
    finally:
        fleet._stop()


class Rig:
    """A guardian for any number of fleets. Later fleets fork from the SGLang of the first."""

    def __init__(self, *, environ: Mapping[str, str] | None = None) -> None:
        self._environ = dict(os.environ if environ is None else environ)
        self._exits = contextlib.ExitStack()
        self._open: tuple[Guardian, Templates] | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as exits:
            guardian = exits.enter_context(Guardian(grace=1.0, environ=self._environ))
            self._open = guardian, Templates(guardian.lease(label="preloaded SGLang"))
            self._exits = exits.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = None
        self._exits.close()

    @contextlib.contextmanager
    def fleet(
        self, spec: FleetSpec, *, logs: str | Path | None = None, lease_timeout: float = 3600.0
    ) -> Iterator[Fleet]:
        """A ready fleet, gone when the block ends. Without ``logs``, its logs go with it.

        When a member dies unasked the others are stopped, and the block raises ``MemberDied``.
        """
        spec = dataclasses.replace(spec, model=model_argument(spec))
        gpus = 0 if spec.ray_address else sum(gpu_roles(spec).values())
        with self._site(spec, gpus, lease_timeout) as site:
            folder = Path(logs).expanduser().absolute() if logs else site.lease.scratch() / "logs"
            with (
                self._placement(site, folder, lease_timeout) as sites,
                running(plan_fleet(spec, sites), folder, Watch()) as fleet,
            ):
                over: Future[None] = Future()
                in_background(lambda: fleet._halt_on_death(over))
                try:
                    yield fleet
                finally:
                    over.set_result(None)

    def _placement(
        self, site: Site, logs: Path, timeout: float | None
    ) -> contextlib.AbstractContextManager[Mapping[str, Place]]:
        if site.spec.ray_address is None:
            return contextlib.nullcontext(everywhere(site))
        from splitrig.pdserver._placement.ray.sites import cluster_sites

        return cluster_sites(site, logs, self._environ, timeout, _say)

    @contextlib.contextmanager
    def _site(
        self,
        spec: FleetSpec,
        gpus: int,
        timeout: float | None,
        environ: Mapping[str, str] | None = None,
    ) -> Iterator[Site]:
        if self._open is None:
            raise InputError("this rig is not open: use it as `with Rig() as rig`")
        guardian, templates = self._open
        environ = self._environ if environ is None else environ
        found = survey(spec, environ)
        if found.problems:
            raise UnfitError(found.problems[0])
        for warning in found.warnings:
            _say(warning)
        with guardian.lease(gpus=gpus, timeout=timeout, label="fleet", on_wait=_say) as lease:
            yield Site(spec, found, lease, lease.gpus, templates, environ)


def _say(line: str) -> None:
    print(f"splitrig: {line}", file=sys.stderr)


def spec_from(fields: Mapping[str, Any]) -> FleetSpec:
    known = [field.name for field in dataclasses.fields(FleetSpec)]
    if unknown := sorted(fields.keys() - known):
        raise InputError(f"a fleet has no option {unknown[0]!r}; choose from {', '.join(known)}")
    return FleetSpec(**fields)


def death_in(watch: Watch, *, after_error: bool = False) -> FleetError | None:
    """The first death so far. ``after_error`` gives news of one the time to arrive."""
    try:
        watch.pause(_NEWS_SECONDS if after_error else 0)
    except FleetError as death:
        return death
    return None


def model_argument(spec: FleetSpec) -> str:
    """A path in full; anything else is a name on the Hub, which SGLang fetches."""
    path = Path(spec.model).expanduser()
    if spec.model and path.exists():
        return str(path.absolute())
    meant_as_path = isinstance(spec.model, Path) or spec.model[:1] in ("", "/", ".", "~")
    if meant_as_path and spec.engine != "sim":
        raise InputError(
            f"there is no model at {str(spec.model)!r}; give a directory or a Hub name"
        )
    return str(spec.model)


@contextlib.contextmanager
def start_fleet(spec: FleetSpec, *, logs: str | Path | None = None) -> Iterator[Fleet]:
    """One fleet under a rig of its own."""
    with Rig() as rig, rig.fleet(spec, logs=logs) as fleet:
        yield fleet
