"""Holds nodes of a Ray cluster for as long as a block runs."""

import contextlib
import dataclasses
import importlib.util
import socket
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from splitrig.envhelpers import Guardian, Lease, UnfitError, describe_exit, split_host_port
from splitrig.pdserver._fleet.spec import FleetSpec
from splitrig.pdserver._fleet.watch import Listener, log_tail
from splitrig.pdserver._fleet.work import in_background
from splitrig.pdserver._placement.ray.layout import Machine, lay_out
from splitrig.pdserver._placement.ray.nodes import CALL_SECONDS, Node, NodeLost
from splitrig.pdserver._placement.ray.wire import (
    BEAT_SECONDS,
    GRACE_SECONDS,
    Channel,
    Outbox,
    build,
)

_REACH_SECONDS = 5.0
_RAY_SECONDS = 120.0
_FREE_SECONDS = 2.0  # Ray places a group on free nodes well within this
_RELAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # The relay takes its address from its node. This keeps Ray from working one out as well, by
    # way of a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    driver_environ: Mapping[str, str]  # what shows the driver just the GPUs that Ray kept for it

    def log_to(self, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        for node in self.nodes:
            node.logs = logs

    def ask_all(self, method: str, *args: object) -> dict[str, Future[Any]]:
        return {node.name: node.ask(method, *args) for node in self.nodes}

    @contextlib.contextmanager
    def blaming(self) -> Iterator[None]:
        """A lost node is the cause of whatever goes wrong, though its symptoms arrive sooner."""
        try:
            yield
        except Exception as error:
            wait(
                self.ask_all("ping").values(), CALL_SECONDS
            )  # each is answered, or its node is given up
            losses = (node.lost for node in self.nodes if node.lost)
            first = min(losses, key=lambda lost: lost.when, default=error)
            if first is error:
                raise
            raise first from error

    def release(self) -> dict[str, dict[str, Any]]:
        """Free every node at once; returns what each had and has left, or why that is unknown."""
        begun = {node.name: node.release() for node in self.nodes}
        return {name: left() for name, left in begun.items()}


def require_ray(address: str) -> None:
    if importlib.util.find_spec("ray") is None:
        raise UnfitError("a cluster needs Ray, in the cluster's version: install splitrig[ray]")
    if address != "auto":
        try:
            socket.create_connection(split_host_port(address), _REACH_SECONDS).close()
        except OSError as error:  # Ray itself would try for minutes
            raise UnfitError(
                f"no Ray cluster answers at {address} ({error}); "
                "give the address that `ray start --head` printed"
            ) from None


@contextlib.contextmanager
def reserve(
    spec: FleetSpec,
    *,
    environ: Mapping[str, str],
    listener: Listener,
    logs: Path | None,
    timeout: float,
    driver_gpus: int = 0,
) -> Iterator[Cluster]:
    """Nodes for all of the fleet, or ``UnfitError`` and none. ``timeout`` limits the wait."""
    require_ray(str(spec.ray_address))
    with Guardian(grace=GRACE_SECONDS, environ=environ) as guardian, contextlib.ExitStack() as end:
        relay = _Relay(guardian.lease(label="Ray driver"), str(spec.ray_address), logs, end)
        machines = _told_apart([Machine(**facts) for facts in relay.receive()])
        shares = lay_out(spec, driver_gpus, machines)
        relay.channel.send([dataclasses.asdict(share) for share in shares])
        if not relay.channel.poll(_FREE_SECONDS):
            line = f"waiting for {len(shares)} of the nodes at {spec.ray_address} to have room"
            listener({"event": "progress", "text": line})
            if not relay.channel.poll(timeout):
                raise UnfitError(f"timed out after {timeout:g} s {line}: other jobs hold them")
        placed, driver_environ = relay.receive(), relay.receive()
        by_id, outbox = {machine.id: machine for machine in machines}, Outbox(relay.channel)
        end.callback(outbox.close)
        nodes = {
            index: Node(by_id[placed[index]], share, partial(outbox.send, index), listener)
            for index, share in enumerate(shares)
            if share.engines
        }
        relay.serve(nodes, here=next(machine.name for machine in machines if machine.here))
        _require_our_build(list(nodes.values()))
        cluster = Cluster(list(nodes.values()), driver_environ)
        try:
            yield cluster
        finally:
            cluster.release()  # before Ray may give their GPUs to another job


def _told_apart(machines: Sequence[Machine]) -> list[Machine]:
    uses = Counter(machine.name for machine in machines)
    return [
        dataclasses.replace(m, name=f"{m.name}-{m.id[:6]}") if uses[m.name] > 1 else m
        for m in machines
    ]


def _require_our_build(nodes: Sequence[Node]) -> None:
    ours, problems = build(), []
    for node in nodes:
        try:
            if (theirs := node.build.result(CALL_SECONDS)) != ours:
                node.lose("it has another splitrig")  # it might misread anything that we send
                problems.append(
                    f"{node} has other splitrig code ({theirs}) than this host ({ours}): "
                    "install the same on every node"
                )
        except NodeLost as lost:
            problems.append(f"{node} cannot take part: {lost.reason}")
    if problems:
        raise UnfitError("; ".join(problems))


class _Relay:
    """The process that speaks to Ray, and the line to it. ``end`` closes both."""

    def __init__(
        self, lease: Lease, address: str, logs: Path | None, end: contextlib.ExitStack
    ) -> None:
        self._address = address
        folder = lease.scratch()
        path = str(folder / "relay")
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(path)
            server.listen()
            argv = [sys.executable, "-P", "-m", f"{__package__}.relay", path, address]
            log = (logs or folder) / "ray.log"
            self._process = lease.spawn("ray", argv, env=_RELAY_ENV, log=log, cwd=folder)
            accepted = in_background(server.accept)
            first: list[Future[Any]] = [accepted, self._process.exited]
            wait(first, _RAY_SECONDS, FIRST_COMPLETED)
            if not accepted.done():
                server.shutdown(socket.SHUT_RDWR)
                raise self._refusal()
        self._line = end.enter_context(accepted.result()[0])
        self.channel = end.enter_context(Channel(self._line.dup().detach()))
        self._listening: list[Future[None]] = []
        end.callback(self._hang_up)

    def receive(self) -> Any:
        with contextlib.suppress(EOFError, OSError):
            if self.channel.poll(_RAY_SECONDS):
                return self.channel.recv()
        raise self._refusal()

    def serve(self, nodes: Mapping[int, Node], here: str) -> None:
        """From now on, pass each node its messages, and keep the heartbeat."""

        def listen() -> None:
            try:
                while True:
                    index, news = self.channel.recv()
                    if isinstance(news, str):
                        nodes[index].lose(news)
                    else:
                        nodes[index].hear(news)
            except Exception as error:
                gone = isinstance(error, EOFError | ConnectionError)
                why = self._last_words() if gone else error
                for node in sorted(nodes.values(), key=lambda node: node.name != here):
                    node.lose(f"the driver, on {here}, has lost Ray: {why}")

        def beat() -> None:
            while not wait(self._listening, BEAT_SECONDS).done:
                for node in nodes.values():
                    node.beat()

        self._listening.append(in_background(listen))
        in_background(beat)

    def _hang_up(self) -> None:
        self._line.shutdown(socket.SHUT_WR)
        wait([self._process.exited], GRACE_SECONDS)
        self._process.stop(grace=0)
        wait(self._listening, _RAY_SECONDS)  # it must be off the channel before that closes

    def _last_words(self) -> str:
        if not wait([self._process.exited], GRACE_SECONDS).done:
            return f"Ray did not answer in {_RAY_SECONDS:g} s"
        if error := self._process.exited.exception():
            return str(error)
        said = log_tail(self._process.log).rpartition("\n")[2]
        return f"Ray's driver {describe_exit(self._process.exited.result())}: {said}"

    def _refusal(self) -> UnfitError:
        return UnfitError(
            f"cannot use the Ray cluster at {self._address}. {self._last_words()}. "
            "Run on one of its nodes, with the Ray and the Python that it runs"
        )
