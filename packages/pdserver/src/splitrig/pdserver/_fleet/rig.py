"""The one way to bring a fleet up: reserve a placement, plan on it, start the plan."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from splitrig.envhelpers import Guardian, InputError, UnfitError
from splitrig.oracle import tiny_models
from splitrig.oracle._siblings import is_tiny
from splitrig.pdserver._attach.found import find_fleet
from splitrig.pdserver._engines.choice import engine_of
from splitrig.pdserver._engines.sglang.preload import Templates
from splitrig.pdserver._fleet.fleet import Fleet
from splitrig.pdserver._fleet.place import placement_of
from splitrig.pdserver._placement.base import FleetPlan, Order, Placement, guardian_for
from splitrig.pdserver._placement.watch import Listener
from splitrig.pdserver._plan.host import Host
from splitrig.pdserver._plan.process import Plugin
from splitrig.pdserver._plan.spec import (
    ROLES,
    FleetSpec,
    named_backend,
    named_nics,
    refuse_unshareable,
    role_count,
    transfer_env,
)


def _say(event: dict[str, Any]) -> None:
    """Print progress and warnings to stderr. It is the listener of a rig that was given none."""
    if event["event"] in ("progress", "warning"):
        print(f"splitrig: {event['text']}", file=sys.stderr)


class Rig:
    """Starts any number of fleets under one guardian, the process that cleans up after a kill.

    Later fleets fork from the SGLang that the first one imported. ``listener`` receives an event
    for every step, choice and process. Without one, warnings go to stderr.
    """

    def __init__(
        self, *, environ: Mapping[str, str] | None = None, listener: Listener | None = None
    ) -> None:
        self._environ = dict(os.environ if environ is None else environ)
        self._listener = listener or _say
        self._surveys: dict[object, Host] = {}
        self._kept: dict[Placement, Fleet] = {}
        self._guardian: Guardian | None = None
        self._templates: Templates | None = None

    def __enter__(self) -> Self:
        self._guardian = guardian_for(self._environ)
        return self

    def __exit__(self, *_: object) -> None:
        guardian, self._guardian, self._templates = self._guardian, None, None
        if guardian:
            guardian.close()

    @contextlib.contextmanager
    def fleet(
        self,
        spec: FleetSpec | FleetPlan,
        *,
        logs: str | Path | None = None,
        lease_timeout: float = 3600.0,
    ) -> Iterator[Fleet]:
        """Start a fleet, yield it once it serves, and stop it when the block ends.

        When a member dies unasked the others are stopped, and the block raises ``MemberDied``.
        Without ``logs``, the logs are removed with the fleet. A ``FleetPlan`` starts on the
        placement that it was made on, and its logs go there.
        """
        with contextlib.ExitStack() as exits:
            if isinstance(spec, FleetSpec):
                spec = dataclasses.replace(spec, model=model_argument(spec))
                held = self.reserve(spec, logs=logs, lease_timeout=lease_timeout, share=True)
                spec = self.plan(spec, on=exits.enter_context(held))
            fleet, placement = Fleet(spec), spec.placement
            if earlier := self._kept.pop(placement, None):
                earlier._close()
            try:
                with placement.explaining(), fleet._running():
                    yield fleet
            finally:
                if placement.keeps:
                    self._kept[placement] = fleet

    def kept_fleet(self, placement: Placement) -> Fleet | None:
        """Return the fleet that was left running on a placement whose ``keeps`` is set."""
        return self._kept.get(placement)

    def plan(self, spec: FleetSpec, *, on: Placement | None = None) -> FleetPlan:
        """Return the processes that ``fleet`` would start for a spec.

        A plan that is made with no placement takes no GPU, and cannot be started.
        """
        if on is None:
            with self.reserve(spec, dry=True) as placement:
                return self.plan(spec, on=placement)
        engines = [
            on.plan_engine(spec, f"{role}-{index}", role)
            for role in ROLES
            for index in range(role_count(spec, role))
        ]
        return FleetPlan(spec, on, engines, on.plan_router(spec, engines))

    def require(self, spec: FleetSpec) -> None:
        """Raise ``UnfitError`` if software for the fleet is missing. The rig need not be open."""
        if problems := self._survey(spec).problems:
            raise UnfitError(problems[0])
        placement_of(spec).require(spec)

    @contextlib.contextmanager
    def reserve(
        self,
        spec: FleetSpec | None,
        *,
        gpus: Mapping[str, int] | None = None,
        logs: str | Path | None = None,
        lease_timeout: float = 3600.0,
        label: str = "fleet",
        plugins: Sequence[Plugin] = (),
        shared: Path | None = None,
        dry: bool = False,
        share: bool = False,
        beside: int = 0,
        several_trees: bool = False,
    ) -> Iterator[Placement]:
        """Lease GPUs for the engines of ``spec`` and what runs beside them, and yield the
        placement.

        ``gpus`` is by role, and by default the fleet's. Every host must see the directory
        ``shared``. With ``share``, the imported SGLang stays with the rig for later fleets.
        ``beside`` is the bytes that the engines must leave free on a card that they share. With
        ``several_trees`` of SGLang to come, the libraries below it are imported once for all.
        """
        if self._guardian is None:
            raise InputError("this rig is not open: use it as `with Rig() as rig`")
        roles = (spec.gpu_roles() if spec else {}) if gpus is None else gpus
        refuse_unshareable(spec, roles)
        if spec and not dry:
            self.require(spec)
        if share and not self._templates:
            self._templates = Templates(self._guardian.lease(label="preloaded SGLang"))
        order = Order(
            spec=spec,
            host=self._survey(spec) if spec else None,
            gpus=roles,
            logs=Path(logs).expanduser().absolute() if logs else None,
            timeout=lease_timeout,
            label=label,
            plugins=plugins,
            shared=shared,
            dry=dry,
            beside=beside,
            several_trees=several_trees,
            environ=self._environ,
            listener=self._listener,
            guardian=self._guardian,
            survey=self._survey,
            templates=self._templates if share else None,
        )
        with placement_of(spec).reserved(order) as placement:
            yield placement

    def _survey(self, spec: FleetSpec) -> Host:
        """Return this host's facts for a spec.

        They are worked out once for specs that are alike.
        """
        kind, install = placement_of(spec), (spec.engine, spec.engine_python, spec.sglang_src)
        transfer = (named_backend(spec), named_nics(spec, *ROLES), spec.require_rdma)
        choices = (spec.device, transfer, spec.launch)
        variables = frozenset(self._environ.items()), frozenset(transfer_env(spec).items())
        key = (kind, install, choices, variables)  # all that a survey depends on
        # The survey for servers that are not ours describes those servers, so it is never reused.
        if key not in self._surveys or not kind.owns_servers:
            self._surveys[key] = kind.survey(spec, self._environ)
        return self._surveys[key]


def model_argument(spec: FleetSpec) -> str:
    """Return a spec's model as engines get it: an absolute path, or else a Hub name.

    What looks like a path and does not exist raises ``InputError``.
    """
    if is_tiny(spec.model) and not engine_of(spec).write_model:
        return str(tiny_models([str(spec.model)], spec.engine_python)[0])
    path = Path(spec.model).expanduser()
    if spec.model and path.exists():
        return str(path.absolute())
    meant_as_path = isinstance(spec.model, Path) or spec.model[:1] in ("", "/", ".", "~")
    loaded_here = placement_of(spec).owns_servers and engine_of(spec).write_model is None
    if meant_as_path and loaded_here:
        raise InputError(
            f"there is no model at {str(spec.model)!r}; give a directory or a Hub name"
        )
    return str(spec.model)


@contextlib.contextmanager
def start_fleet(spec: FleetSpec, *, logs: str | Path | None = None) -> Iterator[Fleet]:
    """Start one fleet under a ``Rig`` of its own, and stop it when the block ends."""
    with Rig() as rig, rig.fleet(spec, logs=logs) as fleet:
        yield fleet


def attach_fleet(
    url: str, *, engines: Sequence[str] = ()
) -> contextlib.AbstractContextManager[Fleet]:
    """Return a context manager for the fleet behind a running router. It is left as it was found.

    ``engines`` are the engines' URLs, for a router that lists none that can be reached from here.
    """
    return start_fleet(
        find_fleet(url, [engines] if isinstance(engines, str) else engines, (), os.environ)
    )
