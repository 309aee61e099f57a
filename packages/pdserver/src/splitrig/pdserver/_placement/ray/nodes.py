"""The driver's handles on the relay, on a node and on a node's processes."""

import contextlib
import itertools
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, TypeVar

from splitrig.envhelpers import InputError, Process, UnfitError
from splitrig.pdserver._fleet.plan import ProcessPlan
from splitrig.pdserver._fleet.watch import FleetError, Listener
from splitrig.pdserver._fleet.work import in_background
from splitrig.pdserver._placement.ray.agent import GRACE_SECONDS, SILENCE_SECONDS
from splitrig.pdserver._placement.ray.layout import Machine, Share

T = TypeVar("T")

CALL_SECONDS = 1800.0  # the slowest call digests a checkpoint


def ask_relay(socket: Path, *call: object) -> Future[tuple[str, Any]]:
    """How the call ended (returned, raised or lost), and with what. A dead relay's never ends."""
    reply: Future[tuple[str, Any]] = Future()

    def ask() -> None:
        try:
            with contextlib.suppress(EOFError, ConnectionError), Client(str(socket)) as line:
                line.send(call)
                reply.set_result(line.recv())
        except Exception as error:
            reply.set_result(("raised", error))

    in_background(ask)
    return reply


class NodeLost(FleetError):
    """A node died, or was cut off from the driver."""

    def __init__(self, node: "Node", reason: str) -> None:
        self.host, self.reason, self.when = node.name, reason, time.monotonic()
        super().__init__(f"{node} is lost: {reason}")


class Node:
    """Calls to it end in ``NodeLost`` as soon as it is, and so do its processes."""

    def __init__(self, machine: Machine, share: Share, socket: Path, bundle: int) -> None:
        self.name, self.address, self.share = machine.name, machine.address, share
        self.lost: Future[NodeLost] = Future()
        self.logs: Path | None = None  # where copies of its logs go
        self._ask = partial(ask_relay, socket, "call", bundle)
        self._keys = itertools.count()
        self._awaited: dict[int, Future[Any]] = {}  # what comes with the news, behind the logs

    def __str__(self) -> str:
        return f"node {self.name}" + (f" ({self.address})" if self.address != self.name else "")

    def call(self, method: str, *args: object, timeout: float = CALL_SECONDS) -> Any:
        """Call a method of the node's agent."""
        if not self.lost.done():
            match self._await(self._ask(method, *args), timeout, method):
                case "returned", value:
                    return value
                case "raised", InputError() | UnfitError() as error:
                    raise type(error)(f"{self}: {error}")
                case "raised", error:
                    raise FleetError(f"{self}: {type(error).__name__}: {error}")
                case _, why:
                    self.lose(f"Ray lost its worker there ({why})")
        raise self.lost.result()

    def start(self, plan: ProcessPlan, log: Path) -> "RemoteProcess":
        key, exited = self._expect()
        self.lost.add_done_callback(lambda lost: _settle(exited.set_exception, lost.result()))
        return RemoteProcess(self, key, plan.name, self.call("start", key, plan), log, exited)

    def follow(self, listener: Listener) -> None:
        """Take the node's news until it is lost. Being asked shows it that the driver lives."""
        try:
            while True:
                for item in self.call("news", timeout=SILENCE_SECONDS):
                    self._hear(item, listener)
        except Exception as error:
            silent = f"it has been silent for {SILENCE_SECONDS:g} s, so it is dead or cut off"
            self.lose(silent if isinstance(error.__cause__, TimeoutError) else str(error))

    def lose(self, reason: str) -> None:
        _settle(self.lost.set_result, NodeLost(self, reason))

    def release(self) -> dict[str, Any]:
        """Free the node; returns what it had and has left, or why that is unknown."""
        key, left = self._expect()
        try:
            self.call("release", key)
            return dict(self._await(left, CALL_SECONDS, "release"))
        except (FleetError, UnfitError, InputError) as error:
            within = SILENCE_SECONDS + GRACE_SECONDS
            return {"unknown": f"{error}. It ends what it started within {within:g} s"}

    def _hear(self, item: tuple[Any, ...], listener: Listener) -> None:
        match item:
            case "event", event:
                listener({**event, "host": self.name})
            case "log", name, chunk if self.logs:
                name += f"@{self.name.replace('/', '_')}" if name == "preload" else ""
                with (self.logs / f"{name}.log").open("ab") as file:
                    file.write(chunk)
            case "result", key, value:
                _settle(self._awaited.pop(key).set_result, value)
            case "lost", reason:
                self.lose(reason)

    def _expect(self) -> tuple[int, Future[Any]]:
        key = next(self._keys)
        return key, self._awaited.setdefault(key, Future())

    def _await(self, reply: Future[T], timeout: float, method: str) -> T:
        either: list[Future[Any]] = [reply, self.lost]
        wait(either, timeout, FIRST_COMPLETED)
        if self.lost.done():
            raise self.lost.result()
        try:
            return reply.result(0)
        except TimeoutError as error:
            raise FleetError(f"waited {timeout:g} s for '{method}' on {self}") from error


def _settle(settle: Callable[[T], None], outcome: T) -> None:
    with contextlib.suppress(InvalidStateError):  # the first outcome stands
        settle(outcome)


class RemoteProcess(Process):
    """``pid`` is the node's, and ``log`` the copy on this host, which grows with the original."""

    def __init__(
        self, node: Node, key: int, name: str, pid: int, log: Path, exited: Future[int]
    ) -> None:
        self.node, self._key = node, key
        self.name, self.pid, self.log, self.exited = name, pid, log, exited

    def there(self, function: Callable[..., T], *args: object) -> T:
        """What a function makes of the process itself, on its node."""
        result: T = self.node.call("with_process", self._key, function, *args)
        return result

    def pids(self) -> list[int]:
        return self.there(Process.pids)

    def send_signal(self, number: int, *, group_only: bool = False) -> None:
        self.there(partial(Process.send_signal, group_only=group_only), number)

    def stop(self, grace: float | None = None) -> None:
        with contextlib.suppress(NodeLost):  # then the node stops it
            self.there(Process.stop, grace)
        self.exited.exception(CALL_SECONDS)
