"""The driver's handles on a node and on its processes."""

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError, Process, UnfitError
from splitrig.pdserver._fleet.plan import ProcessPlan
from splitrig.pdserver._fleet.watch import FleetError, Listener
from splitrig.pdserver._fleet.work import in_background
from splitrig.pdserver._placement.ray.layout import Machine, Share
from splitrig.pdserver._placement.ray.wire import GRACE_SECONDS, HELLO_SECONDS, SILENCE_SECONDS

CALL_SECONDS = 1800.0  # the slowest call digests a checkpoint
_ERRORS = {"unfit": UnfitError, "input": InputError, "error": FleetError}


class NodeLost(FleetError):
    """A node died, or was cut off from the driver."""

    def __init__(self, node: "Node", reason: str) -> None:
        self.host, self.reason, self.when = node.name, reason, time.monotonic()
        super().__init__(f"{node} is lost: {reason}")


class Node:
    """Calls to it end in ``NodeLost`` as soon as it is, and so do its processes."""

    def __init__(
        self,
        machine: Machine,
        share: Share,
        send: Callable[[bytes], None],
        listener: Listener,
    ) -> None:
        self.name, self.address, self.share = machine.name, machine.address, share
        self.build: Future[str] = Future()
        self.lost: NodeLost | None = None
        self._send, self._listener = send, listener
        self.logs: Path | None = None  # where copies of its logs go
        self._keys = itertools.count()
        self._mutex = threading.Lock()
        self._expected: dict[int, Future[Any]] = {-1: self.build}
        self._heard, self._patience = time.monotonic(), HELLO_SECONDS

    def __str__(self) -> str:
        return f"node {self.name}" + (f" ({self.address})" if self.address != self.name else "")

    def ask(self, method: str, *args: object) -> Future[Any]:
        """Call a method of the node's agent."""
        key, reply = self._expect()
        if not self.lost:
            self._send(pickle.dumps((key, method, args)))
        return reply

    def call(self, method: str, *args: object) -> Any:
        try:
            return self.ask(method, *args).result(CALL_SECONDS)
        except TimeoutError:
            raise FleetError(f"waited {CALL_SECONDS:g} s for '{method}' on {self}") from None

    def start(self, plan: ProcessPlan, log: Path) -> "RemoteProcess":
        key, exited = self._expect()
        return RemoteProcess(self, key, plan.name, self.call("start", key, plan), log, exited)

    def beat(self) -> None:
        """Show the node that the driver lives, and give the node up if it has not done so too."""
        if time.monotonic() < self._heard + self._patience:
            self.ask("ping")
        else:
            self.lose(f"it has been silent for {self._patience:g} s, so it is dead or cut off")

    def hear(self, news: bytes) -> None:
        if self.lost:
            return
        self._heard = time.monotonic()
        match pickle.loads(news):
            case "hello", build:
                self._settle(-1, build)
            case ("reply", key, None, value) | ("exit", key, value):
                self._patience = SILENCE_SECONDS
                self._settle(key, value)
            case "reply", key, kind, text:
                self._settle(key, _ERRORS[kind](f"{self}: {text}"))
            case "event", event:
                self._listener({**event, "host": self.name})
            case "log", name, chunk if self.logs:
                name += f"@{self.name.replace('/', '_')}" if name == "preload" else ""
                with (self.logs / f"{name}.log").open("ab") as file:
                    file.write(chunk)
            case "lost", reason:
                self.lose(reason)

    def lose(self, reason: str) -> None:
        with self._mutex:
            self.lost = self.lost or NodeLost(self, reason)
            keys = list(self._expected)
        for key in keys:
            self._settle(key, self.lost)

    def release(self) -> Callable[[], dict[str, Any]]:
        """Begin to free the node. The function waits for that, and says what is left there."""
        reply = self.ask("release")

        def left() -> dict[str, Any]:
            try:
                return dict(reply.result(CALL_SECONDS))
            except (FleetError, UnfitError, InputError, TimeoutError) as error:
                within = SILENCE_SECONDS + GRACE_SECONDS
                return {"unknown": f"{error}. It ends what it started within {within:g} s"}

        return left

    def _expect(self) -> tuple[int, Future[Any]]:
        future: Future[Any] = Future()
        with self._mutex:
            key = next(self._keys)
            if self.lost:
                future.set_exception(self.lost)
            else:
                self._expected[key] = future
        return key, future

    def _settle(self, key: int, outcome: object) -> None:
        with self._mutex:
            future = self._expected.pop(key, None)
        if future is not None:
            failed = isinstance(outcome, Exception)
            settle: Callable[[Any], None] = future.set_exception if failed else future.set_result
            in_background(partial(settle, outcome))  # its callbacks may call the node


class RemoteProcess(Process):
    """``pid`` is the node's, and ``log`` the copy on this host, which grows with the original."""

    def __init__(
        self, node: Node, key: int, name: str, pid: int, log: Path, exited: Future[int]
    ) -> None:
        self.node, self._key = node, key
        self.name, self.pid, self.log, self.exited = name, pid, log, exited

    def call(self, method: str, *args: object) -> Any:
        return self.node.call(method, self._key, *args)

    def pids(self) -> list[int]:
        return list(self.call("pids"))

    def send_signal(self, number: int, *, group_only: bool = False) -> None:
        self.call("send_signal", int(number), group_only)

    def stop(self, grace: float | None = None) -> None:
        with contextlib.suppress(NodeLost):  # then the node stops it
            self.call("stop", grace)
        self.exited.exception(CALL_SECONDS)
