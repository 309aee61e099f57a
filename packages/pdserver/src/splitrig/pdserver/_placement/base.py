"""The interface between a fleet and the hosts that it runs on."""

import contextlib
import copy
import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import psutil

from splitrig.envhelpers import (
    Device,
    Guardian,
    Lease,
    Process,
    Template,
    UnfitError,
    split_devices,
    visible_devices,
)
from splitrig.envhelpers._siblings import masked
from splitrig.pdserver._engines.sglang import admin
from splitrig.pdserver._engines.sglang.client import Client
from splitrig.pdserver._engines.sglang.preload import Templates
from splitrig.pdserver._placement.watch import Listener, Watch
from splitrig.pdserver._plan.host import Host
from splitrig.pdserver._plan.process import Plugin, ProcessPlan, child_env
from splitrig.pdserver._plan.spec import FleetSpec, Role, cards_for

T = TypeVar("T")
Counters = dict[str, int | None]  # bytes by port; None where a counter cannot be read

NOT_OURS = "splitrig did not start this fleet, so it leaves its processes alone"
_GRACE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Order:
    """The arguments of ``Rig.reserve``, with the rig's guardian, listener and templates."""

    spec: FleetSpec | None
    host: Host | None
    gpus: Mapping[str, int]
    timeout: float
    label: str
    environ: Mapping[str, str]
    listener: Listener
    guardian: Guardian
    survey: Callable[[FleetSpec], Host] | None = None  # for a later fleet with another spec
    logs: Path | None = None
    plugins: Sequence[Plugin] = ()
    shared: Path | None = None
    dry: bool = False
    beside: int = 0
    several_trees: bool = False
    templates: Templates | None = None


@dataclass(frozen=True)
class Tap:
    """Sends a server's stdout and stderr to two files. ``follow`` must copy both to ``log``."""

    log: Path
    streams: tuple[Path, Path]
    follow: Callable[[Process], None]


class Placement(ABC):
    """Holds the GPUs and ports of a run, plans its servers on them, and starts its processes.

    Wherever the engines are, what runs beside them runs on this host, under ``lease``.
    """

    # What a flow may do here. `engine` is to plan and start further servers on this host.
    capabilities: ClassVar = frozenset(
        {"generate", "admin", "weights", "faults", "scale", "engine"}
    )
    extras: ClassVar[tuple[str, ...]] = ()  # of splitrig, which it needs installed
    host: Host  # the facts of this host; set only if the order has a spec
    keeps = False  # whether a fleet outlasts its block, until the next starts or all is released
    # Whether splitrig starts the fleet's servers, and so may signal them and read their logs.
    owns_servers: ClassVar = True
    prefix = ""  # of the names of the servers that it plans, in logs and in the record

    def __init__(self, order: Order) -> None:
        self._order, self.watch = order, Watch(order.listener)
        self.watch.secrets = order.guardian.secrets
        roles = self.own_gpus(order.gpus)
        cards = cards_for(order.spec, roles)
        if count := 0 if order.dry else sum(cards.values()):
            self.watch.emit("step", text="leasing GPUs")
        self.lease = order.guardian.lease(
            count, 0, order.timeout, order.label, lambda t: self.watch.emit("progress", text=t)
        )
        planned = order.dry and any(roles.values())
        devices = visible_devices(order.environ) if planned else self.lease.gpus
        self.gpus = split_devices(devices, cards)
        if cards != roles:
            self.gpus = {role: self.gpus["shared"] * count for role, count in roles.items()}
        self._leases = [self.lease]
        if any(device.vendor == "sim" for device in devices):
            self.watch.emit("simulated", part="GPUs")
        self.logs = order.logs or self.lease.scratch() / "logs"
        # Ours may lack torch when the engines are the user's.
        self.python = order.host.install.python if order.host else sys.executable
        self._addresses = [order.host.address, *order.host.peers] if order.host else []

    @classmethod
    @abstractmethod
    def reserved(cls, order: Order) -> contextlib.AbstractContextManager[Self]:
        """Lease what an order asks for, yield the placement, and free it when the block ends."""

    @classmethod
    def offers(cls, spec: FleetSpec | None) -> frozenset[str]:
        """Return the names of what a flow may do to this fleet, such as ``faults``."""
        return cls.capabilities

    @classmethod
    def own_gpus(cls, roles: Mapping[str, int]) -> dict[str, int]:
        """Return those of a run's GPUs, by role, that must be on this host."""
        return dict(roles)

    @classmethod
    @abstractmethod
    def survey(cls, spec: FleetSpec, environ: Mapping[str, str]) -> Host:
        """Inspect this host for its part in the fleet, and return the facts to plan with."""

    @classmethod  # noqa: B027
    def require(cls, spec: FleetSpec) -> None:
        """Raise ``UnfitError`` if the hosts of this placement cannot be reached."""

    @abstractmethod
    def plan_engine(self, spec: FleetSpec, name: str, role: Role) -> ProcessPlan:
        """Set GPUs and ports aside for one engine, and return its plan."""

    @abstractmethod
    def plan_router(self, spec: FleetSpec, engines: Sequence[ProcessPlan]) -> ProcessPlan:
        """Lease ports for the router of these engines, and return its plan."""

    @abstractmethod
    def give_back(self, plan: ProcessPlan) -> None:
        """Free an engine's GPUs for another plan. Starting it again takes them again."""

    @abstractmethod
    def start_server(self, plan: ProcessPlan, tap: Tap | None = None) -> Process:
        """Start an engine or a router wherever it was planned, and watch it for its death."""

    @abstractmethod
    def rdma_counters(self) -> Counters:
        """Return the bytes that each RDMA port of the engines' hosts has counted so far."""

    @abstractmethod
    def explaining(self) -> contextlib.AbstractContextManager[None]:
        """Add to an error in the block the cause or the hints that only the placement knows."""

    @contextlib.contextmanager
    def lane(self, name: str) -> Iterator[Self]:
        """Yield a placement for fleets that run beside others, on the same lease and GPUs.

        A death in it ends its own waits alone. Its logs go to the folder ``name``.
        """
        lane = copy.copy(self)
        lane.prefix, lane.keeps = f"{name}/", False
        with self.watch.branch() as lane.watch:
            yield lane
            lane.watch.check_missed()

    def host_for(self, spec: FleetSpec) -> Host:
        """Return the facts of this host that a fleet with this spec is planned from."""
        return self.host

    def done_with(self, spec: FleetSpec) -> None:  # noqa: B027
        """Free what is kept for later fleets of this spec's checkout of SGLang."""

    def client_for(self, plan: ProcessPlan) -> Client:
        """Return a client of one of the fleet's servers, with the keys that the server wants."""
        return Client(str(plan.url), token=plan.env.get(admin.KEY), secrets=self.watch.secrets)

    def require_own_servers(self) -> None:
        """Raise ``UnfitError`` unless the fleet's servers are ours to start, stop and signal."""
        if not self.owns_servers:
            raise UnfitError(NOT_OURS)

    def try_servers(self, router: Client, engines: Sequence[Client]) -> None:  # noqa: B027
        """Check that servers which we did not start accept our requests and our keys."""

    def _announce(self, found: Host) -> None:
        """Tell the listener of this host, and of the choices that were made for it."""
        assert self._order.spec
        self.watch.emit("host", **found.describe(self._order.spec))
        for topic, text in found.notes.items():
            self.watch.emit("note", topic=topic, text=text)
        for warning in found.warnings:
            self.watch.emit("warning", text=warning)

    def link_counters(self, sender: str, receiver: str) -> Counters:
        """Return the byte counters of the ports by which KV reaches one engine from another.

        There are none if both engines are on one host.
        """
        return {}

    def host_of(self, name: str) -> str | None:
        """Return the name of the host on which a process runs, or None if that is this host."""
        return None

    @classmethod
    def local_folder(cls, path: Path) -> Path:
        """Return a path under which each host of engines has a directory of its own.

        Where the engines are on this host, that is ``path`` itself.
        """
        return path

    def on_engine_hosts(
        self, function: Callable[[Path], T], path: Path, timeout: float
    ) -> dict[str, T]:
        """Call a module-level function with ``path`` on each host of engines.

        The results are returned by host, and this host's name is the empty string.
        """
        return {"": self.watch.call(lambda: function(path), timeout, function.__name__)}

    def take_ports(self, offsets: Sequence[int]) -> int:
        """Lease ports on this host at these offsets from a free base, and return the base."""
        highest = self.host.install.release.highest_port
        return self.lease.add_ports(offsets, host=self.host.address, highest=highest)

    def env(self, gpus: Sequence[Device] = ()) -> dict[str, str | None]:
        """Return the environment for a process that runs beside the engines, on these GPUs."""
        return child_env(gpus, str(self.lease.scratch()), self._order.environ, self._addresses)

    def start(
        self,
        plan: ProcessPlan,
        *,
        may_finish: bool = True,
        lease: Lease | None = None,
        template: Template | None = None,
        tap: Tap | None = None,
    ) -> Process:
        """Start a process on this host, and watch it so that its death fails every wait.

        With ``may_finish``, an exit with status 0 is no death.
        """
        self.logs.mkdir(parents=True, exist_ok=True)
        masked([plan.argv, plan.env], found=self.watch.secrets)
        name = plan.prefix + plan.name
        log = tap.log if tap else self.logs / f"{name}.log"
        out, err = tap.streams if tap else (log, None)
        offset = log.stat().st_size if log.exists() else 0
        process = (lease or self.lease).spawn(
            name, plan.argv, plan.env, out, template=template, stderr_log=err
        )
        if tap:
            process.log = log  # a cause of death may be on either stream
            tap.follow(process)  # before the watch, which reads the log's end at the death
        self.watch.emit("process", **plan.to_json(), pid=process.pid, forked=template is not None)
        role = plan.role or plan.name
        self.watch.add(process, role, may_finish=may_finish, fatal=plan.fatal, log_offset=offset)
        return process

    def read_logs(self) -> None:
        """Search all that the servers have logged by now for fatal errors."""
        self.watch.read_logs()

    def _beside(self, process: Process, function: Callable[..., T], *args: object) -> T:
        """Call a module-level function with a process, on the host where that process runs."""
        return function(process, *args)

    def stranger_on(self, port: int, process: Process) -> str | None:
        """Describe who listens on a port, if that is anyone but this process or its descendants."""
        stranger, host = self._beside(process, _stranger, port), self.host_of(process.name)
        return f"{stranger} on {host}" if stranger and host else stranger

    def memory(self, process: Process) -> int:
        """Return the bytes of host memory that a process and its descendants use."""
        return self._beside(process, _memory)

    def release(self) -> dict[str, dict[str, Any]]:
        """Stop every process and free the leases. Return what each host had, and what is left."""
        for process in self.watch.processes():
            self.watch.excuse(process)
        had, remains = Counter[str](), defaultdict[str, list[Any]](list)
        for released in (lease.release() for lease in self._leases):
            had.update(
                processes=len(released.pids), ports=len(released.ports), gpus=len(released.gpus)
            )
            for kind, found in {**released.remains(), "leaks": released.leaks}.items():
                remains[kind] += found
        return {"": {**had, "remains": dict(remains)}}


@dataclass(frozen=True)
class FleetPlan:
    """The plans of the servers that a fleet begins with, and the placement that they are for."""

    spec: FleetSpec
    placement: Placement
    engines: Sequence[ProcessPlan]
    router: ProcessPlan | None = None
    first_token_seconds: float | None = None  # for healthy engines; by default two minutes

    @property
    def processes(self) -> list[ProcessPlan]:
        """Return the router's plan, if there is a router, and then those of the engines."""
        return [*filter(None, [self.router]), *self.engines]


def guardian_for(environ: Mapping[str, str]) -> Guardian:
    """Start a guardian, which also cleans up when the process in ``SPLITRIG_OWNER_PID`` dies.

    That variable has the pid of whatever runs us, such as nox.
    """
    owner = environ.get("SPLITRIG_OWNER_PID", "")
    return Guardian(_GRACE_SECONDS, environ, also_watch=int(owner) if owner.isdecimal() else None)


def _stranger(process: Process, port: int) -> str | None:
    """Describe who listens on a port of this host, unless that is this process's tree or nobody."""

    def listeners(connections: Sequence[Any]) -> list[Any]:
        """Return those of the connections that listen on the port."""
        return [c for c in connections if c.status == psutil.CONN_LISTEN and c.laddr.port == port]

    for pid in dict.fromkeys([process.pid, *process.pids()]):
        with contextlib.suppress(psutil.Error):
            if listeners(psutil.Process(pid).net_connections("tcp")):
                return None
    for listener in listeners(psutil.net_connections("tcp")):
        with contextlib.suppress(psutil.Error):
            if listener.pid:
                return f"process {listener.pid} ({psutil.Process(listener.pid).name()})"
        return "a process of another user or container"
    return None


def _memory(process: Process) -> int:
    """Return the bytes that a process tree uses, counting shared pages in proportion (PSS).

    Forked engines share most of their pages.
    """
    total = 0
    for pid in process.pids():
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).memory_full_info().pss
    return total
