"""A node's share of a fleet: a program, with a pipe as stdin.

It does what one host does, at the driver's word, and ends all of it when that word stops coming.
"""

import contextlib
import dataclasses
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from splitrig.envhelpers import Guardian, InputError, Process, UnfitError, visible_devices
from splitrig.pdserver._engines.base import Host, Survey, engine_of
from splitrig.pdserver._fleet.plan import Plugin, ProcessPlan, is_loopback
from splitrig.pdserver._fleet.spec import FleetSpec, Role
from splitrig.pdserver._fleet.watch import Watch
from splitrig.pdserver._fleet.work import in_background
from splitrig.pdserver._placement.base import Order
from splitrig.pdserver._placement.local import Local, describe
from splitrig.pdserver._placement.ray.wire import (
    GRACE_SECONDS,
    HELLO_SECONDS,
    SILENCE_SECONDS,
    Channel,
    Outbox,
    build,
)

_LOG_SECONDS = 0.1
_CHUNK_BYTES = 64 * 1024
_SHARED_SECONDS = 3.0  # a network file system may show a new file late


class _Reporter(Watch):
    """Passes events on. The driver's watch judges the processes."""

    def add(self, process: Process, role: str, **_: Any) -> None:
        pass


class _Share(Local):
    def _announce(self, spec: FleetSpec, found: Survey) -> None:
        pass  # the driver does, for all nodes at once


class Agent:
    """The driver calls these methods by name, each on a thread of its own."""

    def __init__(self, guardian: Guardian, outbox: Outbox, environ: Mapping[str, str]) -> None:
        self._guardian, self._outbox, self._environ = guardian, outbox, environ
        self._processes: dict[int, Process] = {}
        self._logs: Path | None = None
        self._sent: dict[Path, int] = {}
        self._copying = threading.Lock()

    def survey(
        self,
        spec: FleetSpec,
        address: str,
        gpus: int,
        files: Mapping[str, int | None],
        shared: str | None,
    ) -> list[str]:
        """Why this node cannot serve. ``files`` maps each path that it needs to a size, if any."""
        engine = engine_of(spec)
        self._found = engine._survey(spec, self._environ, address)
        problems = list(self._found.problems)
        if shared and not _appears(Path(shared)):
            problems.append(
                f"it does not see the driver's {Path(shared).parent}: "
                "give --runs-dir a directory that every node mounts at the same path"
            )
        elif missing := [path for path, size in files.items() if not _has(Path(path), size)]:
            problems.append(
                f"it lacks {missing[0]}, or has another file there: "
                "every node needs the model and splitrig at the same paths as the driver"
            )
        devices = visible_devices(self._environ) if gpus else []
        return problems + [f"it {lack}" for lack in engine.lacks(spec, devices, math.inf)]

    def open(
        self,
        spec: FleetSpec,
        gpus: int,
        timeout: float,
        plugins: Sequence[Plugin],
        peers: tuple[str, ...],
    ) -> tuple[Host, dict[str, Any]]:
        def listener(event: dict[str, Any]) -> None:
            if event["event"] != "step":
                self._outbox.send("event", event)

        order = Order(
            spec=spec,
            survey=self._found,
            gpus={"spare": gpus} if gpus else {},
            timeout=timeout,
            label="a fleet on Ray",
            environ=self._environ,
            listener=listener,
            guardian=self._guardian,
            plugins=plugins,
        )
        self._site = site = _Share(order)
        site.watch, site.host = _Reporter(listener), dataclasses.replace(site.host, peers=peers)
        os.chdir(site.lease.scratch())  # the engines inherit it: see `OnRay.local_folder`
        self._logs = site.logs
        facts = {
            **describe(spec, self._found),
            "warnings": [*self._found.warnings, *_priority_warnings()],
            "gpus": [
                {"index": g.index, "uuid": g.uuid, "vendor": g.vendor} for g in site.lease.gpus
            ],
            "folder": str(site.lease.scratch()),
        }
        return site.host, facts

    def plan_engine(self, spec: FleetSpec, name: str, role: Role) -> ProcessPlan:
        plan, host = self._site.plan_engine(spec, name, role), self._site.host
        if is_loopback(host.address):
            return plan
        # Left alone, these two libraries listen on interfaces of their own choice.
        narrowed = {"GLOO_SOCKET_IFNAME": "lo"}  # an engine's ranks are all on this node
        if host.backend == "nixl" and not host.fabric and (link := _interface_of(host.address)):
            narrowed["UCX_NET_DEVICES"] = link
        narrowed = {key: value for key, value in narrowed.items() if key not in self._environ}
        return dataclasses.replace(plan, env={**narrowed, **plan.env})

    def give_back(self, plan: ProcessPlan) -> None:
        self._site.give_back(plan)

    def preload(self, plan: ProcessPlan) -> None:
        self._site.preload(plan)

    def start(self, key: int, plan: ProcessPlan) -> int:
        process = self._processes[key] = self._site.start_server(plan)

        def ended(_: object) -> None:
            self.copy_logs()  # first, so that the driver has the end of the log for its error
            if error := process.exited.exception():
                self._outbox.send("lost", str(error))
            else:
                self._outbox.send("exit", key, process.exited.result())

        process.exited.add_done_callback(ended)
        return process.pid

    def pids(self, key: int) -> list[int]:
        return self._processes[key].pids()

    def memory(self, key: int) -> int:
        return self._site.memory(self._processes[key])

    def send_signal(self, key: int, number: int, group_only: bool) -> None:
        self._processes[key].send_signal(number, group_only=group_only)

    def stop(self, key: int, grace: float | None) -> None:
        self._processes[key].stop(grace)

    def stranger_on(self, key: int, port: int) -> str | None:
        return self._site.stranger_on(port, self._processes[key])

    def rdma_counters(self) -> dict[str, int | None]:
        return self._site.rdma_counters()

    def link_counters(self, sender: str) -> dict[str, int | None]:
        """Of each port by which KV from ``sender`` can arrive; none if that is this machine."""
        link = _interface_of(self._site.host.address)
        if link is None or _interface_of(sender):
            return {}
        return {link: psutil.net_io_counters(pernic=True)[link].bytes_recv, **self.rdma_counters()}

    def apply(self, function: Callable[..., object], *args: object) -> object:
        return function(*args)

    def ping(self) -> None:
        pass

    def release(self) -> dict[str, Any]:
        self.copy_logs()
        return self._site.release()[""] if self._logs else {}

    def copy_logs(self) -> None:
        with self._copying, contextlib.suppress(FileNotFoundError):  # they go with the lease
            for log in self._logs.iterdir() if self._logs else ():
                with log.open("rb") as file:
                    file.seek(self._sent.get(log, 0))
                    while chunk := file.read(_CHUNK_BYTES):
                        self._outbox.send("log", log.stem, chunk)
                    self._sent[log] = file.tell()


def _priority_warnings() -> list[str]:
    if (niceness := os.getpriority(os.PRIO_PROCESS, 0)) <= 0:
        return []
    return [
        f"engines inherit niceness {niceness} from Ray, so busy cores can starve them and the "
        "heartbeat; start Ray with RAY_worker_niceness=0"
    ]


def _interface_of(address: str) -> str | None:
    """The interface of this host that has the address, if one does."""
    if is_loopback(address):
        return "lo"
    wanted = {found[4][0] for found in socket.getaddrinfo(address, None)}
    for label, entries in psutil.net_if_addrs().items():
        if any(entry.address in wanted for entry in entries):
            return label.partition(":")[0]
    return None


def _has(path: Path, size: int | None = None) -> bool:
    try:
        return size in (path.stat().st_size, None)
    except OSError:
        return False


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _SHARED_SECONDS
    while not _has(path) and time.monotonic() < deadline:
        time.sleep(_LOG_SECONDS)
    return _has(path)


def _answer(agent: Agent, outbox: Outbox, key: int, method: str, args: Sequence[Any]) -> None:
    try:
        outbox.send("reply", key, None, getattr(agent, method)(*args))
    except (InputError, UnfitError) as error:
        outbox.send("reply", key, "unfit" if isinstance(error, UnfitError) else "input", str(error))
    except Exception as error:
        outbox.send("reply", key, "error", f"{type(error).__name__}: {error}")


def _follow_logs(agent: Agent) -> None:
    while True:
        agent.copy_logs()
        time.sleep(_LOG_SECONDS)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's threads block some, and we inherit that
    channel = Channel(0)
    outbox = Outbox(channel)
    outbox.send("hello", build())
    environ = dict(os.environ)
    agent = Agent(Guardian(grace=GRACE_SECONDS, environ=environ), outbox, environ)
    in_background(partial(_follow_logs, agent))
    patience = HELLO_SECONDS
    with contextlib.suppress(EOFError, OSError):
        while channel.poll(patience):
            patience = SILENCE_SECONDS
            key, method, args = channel.recv()
            in_background(partial(_answer, agent, outbox, key, method, args))
    # Our exit is the guardian's cue, whatever the other threads are in the middle of.
    print(f"it heard nothing from the driver for {patience:g} s", file=sys.stderr)
    os._exit(1)


if __name__ == "__main__":
    main()
