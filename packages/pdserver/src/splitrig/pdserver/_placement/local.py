"""Everything on this host: turns a lease into plans, and plans into processes."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from splitrig.envhelpers import Device, Process, Template, UnfitError
from splitrig.pdserver._engines.base import INHERITED, Host, Survey, engine_of
from splitrig.pdserver._engines.sglang.argv import ENGINE_PORTS, ROUTER_PORTS
from splitrig.pdserver._engines.sglang.overlay import FLEET_PLUGINS
from splitrig.pdserver._engines.sglang.plugin import FORK_VARIABLE
from splitrig.pdserver._engines.sglang.preload import Templates
from splitrig.pdserver._fleet.plan import ProcessPlan
from splitrig.pdserver._fleet.spec import ENGINE_ROLES, FleetSpec, Role, engine_gpus
from splitrig.pdserver._placement.base import Counters, Order, Placement, Tap
from splitrig.rdma import Fabric, diagnose_log, read_counters

_PRELOAD_SECONDS = 600
_DIAGNOSED_BYTES = 4 * 2**20


class Local(Placement):
    host: Host  # only if the order has a spec

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._templates = order.templates or Templates(self.lease)
        self._preloading = threading.Lock()
        self._taken: dict[str, Sequence[Device]] = {}  # by engine
        self._fabric = None
        if order.spec and (found := order.survey):
            plugins, self._fabric = (*FLEET_PLUGINS, *order.plugins), found.fabric
            self.host = Host(
                address=found.address,
                install=found.install,
                backend=found.backend,
                scratch=str(self.lease.scratch()),
                fabric=found.fabric,
                fork=found.fork,
                overlay=str(self._templates.overlay(plugins)) if found.install.foreign else None,
                plugins=plugins,
                inherited={n: order.environ[n] for n in INHERITED if n in order.environ},
            )
            self._announce(order.spec, found)

    @classmethod
    def survey(cls, spec: FleetSpec, environ: Mapping[str, str]) -> Survey:
        return engine_of(spec)._survey(spec, environ, None)

    def _announce(self, spec: FleetSpec, found: Survey) -> None:
        self.watch.emit("host", **describe(spec, found))
        for topic, text in found.notes.items():
            self.watch.emit("note", topic=topic, text=text)
        for warning in found.warnings:
            self.watch.emit("warning", text=warning)

    def take_ports(self, offsets: Sequence[int]) -> int:
        highest = self.host.install.release.highest_port
        return self.lease.add_ports(offsets, host=self.host.address, highest=highest)

    def plan_engine(self, spec: FleetSpec, name: str, role: Role) -> ProcessPlan:
        count, taken = engine_gpus(spec, role), [g for own in self._taken.values() for g in own]
        free = [gpu for r in ENGINE_ROLES for gpu in self.gpus.get(r, ()) if gpu not in taken]
        if count > len(free):
            raise UnfitError(
                f"{name} needs {count} GPUs and the fleet has {len(free)} to spare; "
                "raise spare_gpus"
            )
        port, self._taken[name] = self.take_ports(ENGINE_PORTS), free[:count]
        return engine_of(spec)._plan_engine(spec, self.host, name, role, port, free[:count])

    def plan_router(self, spec: FleetSpec, engines: Sequence[ProcessPlan]) -> ProcessPlan:
        return engine_of(spec)._plan_router(spec, self.host, self.take_ports(ROUTER_PORTS), engines)

    def give_back(self, plan: ProcessPlan) -> None:
        self._taken.pop(plan.name, None)

    def preload(self, plan: ProcessPlan) -> Template | None:
        """Begin the import that this server will fork from, if its plan says that it forks."""
        if not plan.env.get(FORK_VARIABLE):
            return None
        with self._preloading:
            template, new = self._templates.for_plan(plan, self.logs / "preload.log")
        if new:
            self.watch.emit("process", name="preload", role="preload", pid=template.process.pid)
        return template

    def start_server(self, plan: ProcessPlan, tap: Tap | None = None) -> Process:
        self._taken[plan.name] = plan.gpus
        if template := self.preload(plan):
            try:
                if not template.ready.done():
                    self.watch.wait(template.ready, _PRELOAD_SECONDS, "SGLang to be imported")
                template.ready.result()
            except UnfitError as error:
                self.watch.emit("note", topic="launch", text=f"stock: forking is unsafe: {error}")
                template = None
                plan = dataclasses.replace(plan, env={**plan.env, FORK_VARIABLE: None})
        return self._spawn(plan, template=template, tap=tap)

    def stranger_on(self, port: int, process: Process) -> str | None:
        for pid in dict.fromkeys([process.pid, *process.pids()]):
            with contextlib.suppress(psutil.Error):
                if _listeners(psutil.Process(pid).net_connections("tcp"), port):
                    return None
        for listener in _listeners(psutil.net_connections("tcp"), port):
            with contextlib.suppress(psutil.Error):
                if listener.pid:
                    return f"process {listener.pid} ({psutil.Process(listener.pid).name()})"
            return "a process of another user or container"
        return None

    def rdma_counters(self) -> Counters:
        return read_counters(self._fabric) if self._fabric else {}

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for log in sorted(self.logs.glob("*.log")):
                if fabric := self._fabric_of(log.stem):
                    for hint in (f"{log.stem}: {found}" for found in _diagnose(log, fabric)):
                        if hint not in getattr(error, "__notes__", ()):
                            error.add_note(hint)
            raise

    def _fabric_of(self, name: str) -> Fabric | None:
        return self._fabric


def describe(spec: FleetSpec, found: Survey) -> dict[str, Any]:
    """What the record says about a host's engines."""
    return {
        "engine": spec.engine,
        "address": found.address,
        "sglang": engine_of(spec)._describe(found.install),
        "backend": found.backend,
        "rdma": found.fabric.to_json() if found.fabric else None,
        "notes": dict(found.notes),
    }


def _listeners(connections: Sequence[Any], port: int) -> list[Any]:
    return [c for c in connections if c.status == psutil.CONN_LISTEN and c.laddr.port == port]


def _diagnose(log: Path, fabric: Fabric) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _DIAGNOSED_BYTES))
        return diagnose_log(file.read().decode(errors="replace"), fabric)
