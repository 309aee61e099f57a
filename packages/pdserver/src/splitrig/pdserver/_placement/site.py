"""One host's share of a fleet: turns a lease into plans, and plans into processes.

A fleet reaches a machine only through these methods.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import psutil

from splitrig.envhelpers import Device, Lease, Process, Template, UnfitError
from splitrig.pdserver._engines.sglang.argv import (
    ENGINE_PORTS,
    INHERITED,
    ROUTER_PORTS,
    Host,
    ProcessPlan,
    plan_engine,
    plan_router,
)
from splitrig.pdserver._engines.sglang.overlay import FLEET_PLUGINS
from splitrig.pdserver._engines.sglang.plugin import FORK_VARIABLE
from splitrig.pdserver._engines.sglang.preload import Templates
from splitrig.pdserver._engines.sglang.survey import Survey
from splitrig.pdserver._fleet.spec import FleetSpec, Plugin, Role, engine_gpus
from splitrig.pdserver._fleet.watch import Watch
from splitrig.rdma import Fabric, read_counters

_PRELOAD_SECONDS = 600


class Place(Protocol):
    """Where a role runs: a ``Site`` on this host, or the nodes of a cluster."""

    @property
    def host(self) -> Host: ...

    def plan_engine(self, spec: FleetSpec, name: str, role: Role) -> ProcessPlan: ...

    def plan_router(self, engines: Sequence[ProcessPlan]) -> ProcessPlan: ...

    def give_back(self, plan: ProcessPlan) -> None: ...

    def start(self, plan: ProcessPlan, logs: Path, watch: Watch) -> Process: ...

    def stranger_on(self, port: int, process: Process) -> str | None: ...

    def fabrics(self) -> dict[str, Fabric]: ...

    def rdma_counters(self) -> dict[str, int | None]: ...


@runtime_checkable
class Remote(Protocol):
    """A process on another host, whose pids mean nothing here."""

    def memory(self) -> int: ...


class Site:
    def __init__(
        self,
        spec: FleetSpec,
        found: Survey,
        lease: Lease,
        gpus: Sequence[Device],
        templates: Templates,
        environ: Mapping[str, str],
        plugins: Sequence[Plugin] = (),
        peers: Sequence[str] = (),
    ) -> None:
        self.spec, self.survey, self.lease = spec, found, lease
        self._free_gpus = list(gpus)
        self._templates, self._preloading = templates, threading.Lock()
        plugins = (*FLEET_PLUGINS, *plugins)
        self.host = Host(
            address=found.address,
            install=found.install,
            backend=found.backend,
            scratch=str(lease.scratch()),
            fabric=found.fabric,
            fork=found.fork,
            overlay=str(templates.overlay(plugins)) if found.install.foreign else None,
            plugins=tuple(plugin.name for plugin in plugins),
            peers=tuple(peers),
            inherited={name: environ[name] for name in INHERITED if name in environ},
        )

    def describe(self) -> dict[str, Any]:
        """What the record says about this host's engines."""
        install, fabric = self.host.install, self.host.fabric
        return {
            "engine": self.spec.engine,
            "address": self.host.address,
            "sglang": {
                "version": install.version,
                "release": install.release.version,
                "python": install.python,
                "path": install.path,
                "commit": install.commit,
            },
            "backend": self.host.backend,
            "rdma": fabric.to_json() if fabric else None,
            "notes": dict(self.survey.notes),
        }

    def fabrics(self) -> dict[str, Fabric]:
        """The RDMA in use, by host. This host's name is ""."""
        return {"": self.host.fabric} if self.host.fabric else {}

    def rdma_counters(self) -> dict[str, int | None]:
        return read_counters(self.host.fabric) if self.host.fabric else {}

    def take_ports(self, offsets: Sequence[int]) -> int:
        highest = self.host.install.release.highest_port
        return self.lease.add_ports(offsets, host=self.host.address, highest=highest)

    def take_gpus(self, count: int, user: str) -> list[Device]:
        if count > len(self._free_gpus):
            raise UnfitError(
                f"{user} needs {count} GPUs and the fleet has {len(self._free_gpus)} to spare; "
                "raise spare_gpus"
            )
        taken, self._free_gpus = self._free_gpus[:count], self._free_gpus[count:]
        return taken

    def give_back(self, plan: ProcessPlan) -> None:
        self._free_gpus += plan.gpus

    def plan_engine(self, spec: FleetSpec, name: str, role: Role) -> ProcessPlan:
        gpus = self.take_gpus(engine_gpus(spec, role), name)
        return plan_engine(spec, self.host, name, role, self.take_ports(ENGINE_PORTS), gpus)

    def plan_router(self, engines: Sequence[ProcessPlan]) -> ProcessPlan:
        return plan_router(self.spec, self.host, self.take_ports(ROUTER_PORTS), engines)

    def preload(self, plan: ProcessPlan, logs: Path, watch: Watch) -> Template | None:
        """Begin the import that this server will fork from, if its plan says that it forks."""
        if not plan.env.get(FORK_VARIABLE):
            return None
        with self._preloading:
            template, new = self._templates.for_plan(plan, logs / "preload.log")
        if new:
            watch.emit("process", name="preload", role="preload", pid=template.process.pid)
        return template

    def start(self, plan: ProcessPlan, logs: Path, watch: Watch) -> Process:
        """Start a server, by a fork where its plan says so, and watch it and its log."""
        if template := self.preload(plan, logs, watch):
            try:
                watch.wait(template.ready, _PRELOAD_SECONDS, "SGLang to be imported")
            except UnfitError as error:
                watch.emit("note", topic="launch", text=f"stock: forking is unsafe: {error}")
                template = None
                plan = dataclasses.replace(plan, env={**plan.env, FORK_VARIABLE: None})
        return start_process(self.lease, plan, logs, watch, template=template)

    def stranger_on(self, port: int, process: Process) -> str | None:
        """Who listens on the port, if that is anyone but ``process`` and its descendants."""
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


def _listeners(connections: Sequence[Any], port: int) -> list[Any]:
    return [c for c in connections if c.status == psutil.CONN_LISTEN and c.laddr.port == port]


def start_process(
    lease: Lease,
    plan: ProcessPlan,
    logs: Path,
    watch: Watch,
    *,
    may_finish: bool = False,
    template: Template | None = None,
) -> Process:
    """Start any planned process under a lease, with its log in ``logs``, and watch it."""
    logs.mkdir(parents=True, exist_ok=True)
    log = logs / f"{plan.name}.log"
    offset = log.stat().st_size if log.exists() else 0
    process = lease.spawn(
        plan.name, plan.argv, env=plan.env, log=log, cwd=plan.cwd, template=template
    )
    watch.emit("process", **plan.to_json(), pid=process.pid, forked=template is not None)
    watch.add(
        process,
        plan.role or plan.name,
        may_finish=may_finish,
        log_offset=None if may_finish else offset,
    )
    return process


def proportional_bytes(process: Process) -> int:
    """Of the whole tree. Forked engines share most pages, so resident sizes would overcount."""
    total = 0
    for pid in process.pids():
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
                if line.startswith("Pss:"):
                    total += int(line.split()[1]) * 1024
    return total


def release_and_look(lease: Lease) -> dict[str, Any]:
    """Release a lease; returns what it had, and what of that this host still shows."""
    released = lease.release()
    return {
        "processes": len(released.pids),
        "ports": len(released.ports),
        "gpus": len(released.gpus),
        "remains": {**released.remains(), "leaks": list(released.leaks)},
    }
