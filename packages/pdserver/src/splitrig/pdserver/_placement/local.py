"""Everything on this host: turns a lease into plans, and plans into processes."""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from splitrig.envhelpers import Device, Lease, Process, Template, UnfitError, visible_devices
from splitrig.envhelpers._siblings import log_end
from splitrig.pdserver._engines.choice import engine_of
from splitrig.pdserver._engines.sglang.argv import ENGINE_PORTS, ROUTER_PORTS
from splitrig.pdserver._engines.sglang.fast_launch import FORK_VARIABLE
from splitrig.pdserver._engines.sglang.hooked import hook_failure
from splitrig.pdserver._engines.sglang.overlay import FLEET_PLUGINS
from splitrig.pdserver._engines.sglang.preload import Templates
from splitrig.pdserver._placement.base import Counters, Order, Placement, Tap
from splitrig.pdserver._plan.host import Host
from splitrig.pdserver._plan.process import ProcessPlan
from splitrig.pdserver._plan.spec import (
    ENGINE_ROLES,
    ROLES,
    FleetSpec,
    Role,
    engine_gpus,
    refuse_unshareable,
    shares_a_card,
)
from splitrig.rdma import Fabric, diagnose_log, read_counters

_PRELOAD_SECONDS = 600
_DIAGNOSED_BYTES = 4 * 2**20


class Local(Placement):
    """Places the router and every engine on this host."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._templates = order.templates or Templates(self.lease, order.several_trees)
        self._taken: dict[str, Sequence[Device]] = {}  # by engine
        # The bytes that others have on the leased card, such as a desktop's.
        leased = {gpu.uuid for gpu in self.lease.gpus} if shares_a_card(order.spec) else set()
        cards = visible_devices(order.environ) if leased else []
        self._strangers = sum(card.memory_used or 0 for card in cards if card.uuid in leased)
        if found := order.host:
            self.host = self._settled(found)

    def _settled(self, found: Host) -> Host:
        """Return a surveyed host, completed with this lease's scratch folder and plugins."""
        plugins = (*FLEET_PLUGINS, *self._order.plugins)
        return dataclasses.replace(
            found,
            scratch=str(self.lease.scratch()),
            overlay=self._templates.overlay(plugins, found.install.foreign),
            plugins=plugins,
            beside=self._order.beside + self._strangers,
            inherited=self._order.environ,
        )

    def host_for(self, spec: FleetSpec) -> Host:
        """Survey the host again for a spec that names another SGLang or backend than the first."""
        order = self._order
        if order.survey is None or (found := order.survey(spec)) is order.host:
            return self.host
        if found.problems:
            raise UnfitError(found.problems[0])
        return self._settled(found)

    @classmethod
    @contextlib.contextmanager
    def reserved(cls, order: Order) -> Iterator[Self]:
        """Lease GPUs on this host, after checking that the engines would fit on them."""
        with contextlib.ExitStack() as exits:
            early: list[Lease] = []
            if order.spec and not order.dry and any(map(order.gpus.get, ROLES)):
                if order.templates is None:
                    early = [exits.enter_context(order.guardian.lease(label=order.label))]
                    order = dataclasses.replace(
                        order, templates=Templates(early[0], order.several_trees)
                    )
                cls._rehearse(order)
            placement = cls(order)
            exits.enter_context(placement.lease)
            placement._leases += early
            if order.host:
                placement._announce(order.host)
            yield placement

    @classmethod
    def _rehearse(cls, order: Order) -> None:
        """Plan the engines and import SGLang before the lease, so that no GPU is held idle."""
        assert order.spec
        assert order.templates
        logs = order.logs or order.templates.lease.scratch()
        trial = cls(dataclasses.replace(order, dry=True, logs=logs))
        with trial.lease:
            for role in ROLES:
                plan = trial.plan_engine(order.spec, role, role)
                trial.give_back(plan)
                if (template := trial.preload(plan)) and not template.ready.done():
                    trial.watch.emit("step", text="importing SGLang")
                    with contextlib.suppress(UnfitError):  # reported when an engine starts
                        trial.watch.wait(template.ready, _PRELOAD_SECONDS, "SGLang to be imported")

    @classmethod
    def survey(cls, spec: FleetSpec, environ: Mapping[str, str]) -> Host:
        """Inspect this host for running both the engines and the router."""
        return engine_of(spec)._survey(spec, environ, None)

    def plan_engine(self, spec: FleetSpec, name: str, role: Role) -> ProcessPlan:
        """Give an engine free GPUs of the lease and a block of ports, and return its plan."""
        host = self.host_for(spec)
        refuse_unshareable(spec, {})
        # A shared card counts once for each engine that it has room for.
        places = Counter(gpu for r in ENGINE_ROLES for gpu in self.gpus.get(r, ()))
        places.subtract(gpu for own in self._taken.values() for gpu in own)
        count, free = engine_gpus(spec, role), list(places.elements())
        if count > len(free):
            raise UnfitError(
                f"{name} needs {count} GPUs and the fleet has {len(free)} to spare; "
                "raise spare_gpus"
            )
        port, self._taken[name] = self.take_ports(ENGINE_PORTS), free[:count]
        plan = engine_of(spec)._plan_engine(spec, host, name, role, port, free[:count])
        return dataclasses.replace(plan, prefix=self.prefix)

    def plan_router(self, spec: FleetSpec, engines: Sequence[ProcessPlan]) -> ProcessPlan:
        """Lease ports for the router, and return its plan."""
        plan = engine_of(spec)._plan_router(spec, self.host, self.take_ports(ROUTER_PORTS), engines)
        return dataclasses.replace(plan, prefix=self.prefix)

    @contextlib.contextmanager
    def lane(self, name: str) -> Iterator[Self]:
        """Yield a lane in which all of the lease's GPUs are free."""
        with super().lane(name) as lane:
            lane._taken = {}
            yield lane

    def done_with(self, spec: FleetSpec) -> None:
        """Stop the processes that have imported this spec's checkout of SGLang."""
        if tree := self.host_for(spec).install.source:
            self._templates.drop(tree)

    def give_back(self, plan: ProcessPlan) -> None:
        """Mark an engine's GPUs as free for another plan."""
        self._taken.pop(plan.name, None)

    def preload(self, plan: ProcessPlan) -> Template | None:
        """Return the template that a server will fork from, starting it if need be; None if stock.

        A template is a process that has imported SGLang.
        """
        if not plan.env.get(FORK_VARIABLE):
            return None
        name = re.sub(r"[^/]+/$", "", plan.prefix) + "preload"  # it serves the lanes beside it too
        template, started = self._templates.for_plan(plan, self.logs / f"{name}.log")
        for process in started:
            self.watch.emit("process", name=name, role="preload", pid=process.pid)
        return template

    def start_server(self, plan: ProcessPlan, tap: Tap | None = None) -> Process:
        """Start a server by forking its template, or the stock way if forking would be unsafe."""
        self._taken[plan.name] = plan.gpus
        if template := self.preload(plan):
            try:
                if not template.ready.done():
                    self.watch.wait(template.ready, _PRELOAD_SECONDS, "SGLang to be imported")
                template.ready.result()
            except UnfitError as error:
                self.watch.check()  # a hook may have failed in another engine
                if failed := hook_failure(template.process, 0, plan.fatal or b""):
                    raise failed from None
                self.watch.emit("note", topic="launch", text=f"stock: forking is unsafe: {error}")
                template = None
                plan = dataclasses.replace(plan, env={**plan.env, FORK_VARIABLE: None})
        return self.start(plan, may_finish=False, template=template, tap=tap)

    def rdma_counters(self) -> Counters:
        """Return the byte counters of this host's chosen RDMA ports; none if KV moves by TCP."""
        fabric = self._order.host.fabric if self._order.host else None
        return read_counters(fabric) if fabric else {}

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Add a note to an error in the block for each RDMA problem that the logs show."""
        try:
            yield
        except Exception as error:
            for log in sorted((self.logs / self.prefix).glob("*.log")):
                if fabric := self._fabric_of(log.stem):
                    text = log_end(log, _DIAGNOSED_BYTES)
                    for hint in (f"{log.stem}: {found}" for found in diagnose_log(text, fabric)):
                        if hint not in getattr(error, "__notes__", ()):
                            error.add_note(hint)
            raise

    def _fabric_of(self, name: str) -> Fabric | None:
        """Return the RDMA NICs of the host on which the named process runs, or None for TCP."""
        return self._order.host.fabric if self._order.host else None
