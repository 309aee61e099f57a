"""The reserved nodes as one place for a fleet's engines."""

import contextlib
import dataclasses
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError, Process, UnfitError
from splitrig.pdserver._engines.sglang.argv import Host, ProcessPlan
from splitrig.pdserver._fleet.spec import ROLES, FleetSpec, Plugin, Role, engine_gpus
from splitrig.pdserver._fleet.watch import Watch
from splitrig.pdserver._placement.ray.nodes import Node, RemoteProcess
from splitrig.pdserver._placement.ray.reserve import Cluster, reserve
from splitrig.pdserver._placement.site import Place, Site
from splitrig.rdma import Fabric

# One path that is another directory on each node. Agent and engines work in the node's scratch
# folder, which its guardian removes however the run ends.
NODE_FOLDER = Path("/proc/self/cwd")
_MODEL_FILES = (".json", ".safetensors")


class Nodes:
    """Has every node survey itself, and lease only once all of them are fit.

    Each node must see ``shared``, a directory of ours. ``facts`` is what each says of itself.
    """

    def __init__(
        self,
        cluster: Cluster,
        spec: FleetSpec,
        plugins: Sequence[Plugin] = (),
        shared: Path | None = None,
    ) -> None:
        self._nodes = nodes = cluster.nodes
        self._placed: dict[str, tuple[Node, ProcessPlan]] = {}
        self._homes = cluster.homes
        self._cold: set[str] = set()
        files = _files(spec, plugins)
        with _token_in(shared) as token:
            asked = [n.ask("survey", spec, n.address, n.share.gpus, files, token) for n in nodes]
            problems = [line for pair in zip(nodes, asked, strict=True) for line in _lacks(*pair)]
        if problems:
            raise UnfitError("; ".join(problems))
        peers, timeout = [node.address for node in nodes], cluster.lease_timeout
        asked = [node.ask("open", spec, node.share.gpus, timeout, plugins, peers) for node in nodes]
        self.hosts: dict[str, Host] = {}
        self.facts: dict[str, dict[str, Any]] = {}
        for node, reply in zip(nodes, asked, strict=True):
            self.hosts[node.name], facts = reply.result()
            self.facts[node.name] = {**facts, "roles": sorted(set(node.share.engines))}
        if len({host.backend for host in self.hosts.values()}) > 1:
            chosen = "; ".join(
                f"{name}: {facts['notes']['transfer']} over {facts['notes']['network']}"
                for name, facts in self.facts.items()
            )
            raise UnfitError(
                f"the nodes would move KV in different ways ({chosen}). Name one with --transfer, "
                "or set MC_FORCE_TCP on the nodes that have RDMA"
            )

    @property
    def host(self) -> Host:
        return self.hosts[self._nodes[0].name]

    def fabrics(self) -> dict[str, Fabric]:
        return {name: host.fabric for name, host in self.hosts.items() if host.fabric}

    def rdma_counters(self) -> dict[str, int | None]:
        asked = {node.name: node.ask("rdma_counters") for node in self._nodes}
        return {
            f"{name}/{port}": count
            for name, reply in asked.items()
            for port, count in reply.result().items()
        }

    def plan_engine(self, spec: FleetSpec, name: str, role: Role) -> ProcessPlan:
        """On the node that its role has most room on."""
        engines = Counter(node for node, plan in self._placed.values() if plan.role == role)
        gpus = Counter(node for node, plan in self._placed.values() for _ in plan.gpus)

        def room(node: Node) -> tuple[int, bool]:
            enough = node.share.gpus - gpus[node] >= engine_gpus(spec, role)
            return node.share.engines.count(role) - engines[node], enough

        node = max((node for node in self._nodes if role in node.share.engines), key=room)
        plan: ProcessPlan = node.call("plan_engine", spec, name, role)
        self._placed[name], self._homes[name] = (node, plan), node
        self._cold.add(name)
        return plan

    def plan_router(self, engines: Sequence[ProcessPlan]) -> ProcessPlan:
        raise InputError("the router runs on the driver's host")

    def give_back(self, plan: ProcessPlan) -> None:
        self._cold.discard(plan.name)
        self._placed.pop(plan.name)[0].ask("give_back", plan).exception()

    def start(self, plan: ProcessPlan, logs: Path, watch: Watch) -> Process:
        while self._cold:  # all nodes import SGLang at once, though engines start one by one
            other, waiting = self._placed[self._cold.pop()]
            other.ask("preload", waiting)
        node, log = self._homes[plan.name], logs / f"{plan.name}.log"
        logs.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            file.write(f"splitrig: {plan.name} runs on {node}\n".encode())
            offset = file.tell()
        process = watch.call(lambda: node.start(plan, log), None, f"{node} to start {plan.name}")
        watch.add(process, plan.role, log_offset=offset)
        return process

    def stranger_on(self, port: int, process: Process) -> str | None:
        assert isinstance(process, RemoteProcess)
        stranger = process.call("stranger_on", port)
        return f"{stranger} on {process.node}" if stranger else None


def _files(spec: FleetSpec, plugins: Sequence[Plugin]) -> dict[str, int | None]:
    """What plans made here name by its path. The model must have the same sizes too."""
    model = Path(spec.model)
    found = sorted(model.iterdir()) if model.is_absolute() and model.is_dir() else []
    files: dict[str, int | None] = {
        str(file): file.stat().st_size for file in found if file.suffix in _MODEL_FILES
    }
    for plugin in plugins:
        files |= {str(plugin.file): None, sys.executable: None}
    return files


@contextlib.contextmanager
def _token_in(folder: Path | None) -> Iterator[str | None]:
    """A file that a node can see only if it shares the folder, not just its name."""
    if folder is None:
        yield None
        return
    token = folder / f".seen-{secrets.token_hex(8)}"
    token.touch()
    try:
        yield str(token)
    finally:
        token.unlink()


def _lacks(node: Node, reply: Future[list[str]]) -> list[str]:
    try:
        return [f"{node}: {problem}" for problem in reply.result()]
    except (InputError, UnfitError) as error:
        return [str(error)]


def across(router: Site, nodes: Nodes) -> dict[str, Place]:
    """The placement of a fleet on a cluster."""
    addresses = tuple(host.address for host in nodes.hosts.values())
    router.host = dataclasses.replace(router.host, peers=addresses)
    return {"router": router, **dict.fromkeys(ROLES, nodes)}


@contextlib.contextmanager
def cluster_sites(
    router: Site,
    logs: Path,
    environ: Mapping[str, str],
    timeout: float | None,
    say: Callable[[str], None],
) -> Iterator[dict[str, Place]]:
    """Reserve and open the cluster that the router's spec names."""

    def listener(event: dict[str, Any]) -> None:
        if event["event"] == "progress":
            say(event["text"])

    spec = router.spec
    with (
        reserve(spec, environ=environ, listener=listener, logs=logs, timeout=timeout) as cluster,
        cluster.blaming(),
    ):
        nodes = Nodes(cluster, spec)
        for name, facts in nodes.facts.items():
            for warning in facts["warnings"]:
                say(f"{name}: {warning}")
        yield across(router, nodes)
