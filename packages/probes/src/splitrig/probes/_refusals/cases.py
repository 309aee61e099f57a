"""The probe's cases. Run as a module with ``CASE FILE``, this runs one and writes FILE."""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from splitrig.envhelpers import UnfitError
from splitrig.probes._cuda import holdings
from splitrig.probes._cuda.driver import ALREADY_REGISTERED, INVALID_VALUE, CudaError, Driver
from splitrig.probes._cuda.region import NAME, Region
from splitrig.probes._handoff.channel import Channel, Refusal, wait_until
from splitrig.probes._handoff.handoff import WATCHDOG, Handoff, HandoffError
from splitrig.probes._refusals.worker import Client, Worker

ROUNDS = 3
PARKED_LIMIT = 1.0
PATIENCE = 10.0


class Case:
    """Watches a hand-off from outside: it believes only /proc, the driver and device memory."""

    def __init__(self, driver: Driver, worker: Worker, stack: contextlib.ExitStack) -> None:
        self.driver = driver
        self.worker = worker
        self.client = Client(driver)
        self.fields: dict[str, Any] = {}
        self.problems: list[str] = []
        # Kept alive here, so that no finaliser can stand in for a release that is missing.
        self.regions: dict[Region, int] = {}  # with their inodes
        self.channels: list[Channel] = []
        self._stack = stack

    def start(self, fault: contextlib.AbstractContextManager[object] | None = None) -> Handoff:
        make_region, make_channel = Region.__init__, Channel.__init__

        def record_region(region: Region, *arguments: Any) -> None:
            make_region(region, *arguments)
            self.regions[region] = os.fstat(region.descriptor).st_ino

        def record_channel(channel: Channel, *arguments: Any) -> None:
            make_channel(channel, *arguments)
            self.channels.append(channel)

        self._stack.enter_context(mock.patch.object(Region, "__init__", record_region))
        self._stack.enter_context(mock.patch.object(Channel, "__init__", record_channel))
        with fault or contextlib.nullcontext():
            self.handoff = self.client.connect(self.worker.address)
        self._stack.callback(self.handoff.close)
        self.expect(bool(self.regions), "no region was ever made")
        return self.handoff

    def expect(self, condition: bool, problem: str) -> None:
        if not condition:
            self.problems.append(problem)

    def expect_reason(self, part: str | None) -> None:
        reason = self.fields["async_fallback_reason"] = self.handoff.fallback_reason
        if part is None:
            self.expect(reason is None, f"the hand-off was refused: {reason}")
        else:
            self.expect(part in (reason or ""), f"the reason should name {part!r}, not {reason!r}")

    def expect_right_rounds(self) -> None:
        right = self.client.run(self.handoff, ROUNDS)
        self.fields |= {"statuses": [int(not each) for each in right], "ok_rounds": sum(right)}
        self.expect(all(right), f"{right.count(False)} of {ROUNDS} replies were wrong")

    def held_by(self, pid: int) -> list[int]:
        """[descriptors, mappings] of this case's regions in one process."""
        inodes = set(self.regions.values())
        try:
            listings = (holdings.descriptors(pid), holdings.mappings(pid))
        except (FileNotFoundError, ProcessLookupError):
            return [0, 0]
        return [
            sum(each.inode in inodes and NAME in each.path for each in listing)
            for listing in listings
        ]

    def proxies(self) -> list[int]:
        pids = [channel.proxy.pid for channel in self.channels if hasattr(channel, "proxy")]
        return [pid for pid in pids if Path(f"/proc/{pid}").exists()]

    def count(self) -> tuple[list[int], int, list[int]]:
        here = self.held_by(os.getpid())
        registered = sum(
            any(map(self.driver.host_range, range(r.address, r.address + r.size, holdings.PAGE)))
            for r in self.regions
        )
        there = [self.held_by(pid) for pid in self.proxies()]
        proxy = [sum(each[0] for each in there), sum(each[1] for each in there)]
        self.fields |= {"region_held": here, "registered": registered, "proxy_held": proxy}
        return here, registered, proxy

    def expect_released(self) -> None:
        (descriptors, mappings), registered, proxy = self.count()
        self.expect(not registered, "unregister was left out: the driver still has the region")
        self.expect(not mappings, "unmap was left out: the region is still mapped")
        # Python's mmap keeps a descriptor of its own for as long as it lasts.
        self.expect(descriptors <= mappings, "close was left out: the memfd is still open")
        self.expect(not self.proxies(), f"the proxy is still running, and holds {proxy}")
        self.fields["watchdog_running"] = watchdog_running()
        self.expect(not self.fields["watchdog_running"], "the watchdog is still running")

    def expect_fallback(self, part: str) -> None:
        self.expect_reason(part)
        self.fields["async_after_start"] = self.handoff.fallback_reason is None
        self.expect_released()
        self.expect_right_rounds()


def watchdog_running() -> bool:
    return any(thread.name == WATCHDOG for thread in threading.enumerate())


def register_refused(case: Case) -> None:
    refusal = CudaError("cuMemHostRegister (injected)", INVALID_VALUE)
    case.start(mock.patch.object(Driver, "register", side_effect=refusal))
    case.expect_fallback("injected")


def hostflag_refused(case: Case) -> None:
    find = Driver.find_stream_waits

    def find_nonexistent(driver: Driver) -> None:
        case.expect(case.count()[1] == 1, "the region was not registered before the lookup")
        with mock.patch(f"{Driver.__module__}.STREAM_WAIT_CALLS", ["cuStreamWaitNonexistent"]):
            find(driver)

    case.start(mock.patch.object(Driver, "find_stream_waits", find_nonexistent))
    case.expect_fallback("lookup of cuStreamWaitNonexistent")


def selftest_refused(case: Case) -> None:
    self_test = Channel._self_test

    def run_then_fail(channel: Channel) -> None:
        self_test(channel)
        raise Refusal("self-test: passed, but reported as failed (injected)")

    case.start(mock.patch.object(Channel, "_self_test", run_then_fail))
    case.expect_fallback("injected")


def proxy_start(case: Case) -> None:
    command = (sys.executable, "-I", "-S", "-c", "raise SystemExit(3)")
    case.start(mock.patch(f"{Channel.__module__}.PROXY_COMMAND", command))
    case.expect_fallback("status 3")


def accepted(case: Case) -> None:
    """Also shows that each of the counts which must be zero elsewhere can see something."""
    case.start()
    case.expect_right_rounds()
    case.expect_reason(None)
    held = case.count()
    case.expect(held == ([2, 1], 1, [2, 1]), f"held {held}, not ([2, 1], 1, [2, 1])")
    case.expect(watchdog_running(), "no watchdog is running")


def driver_refused(case: Case) -> None:
    register = Driver.register

    def register_twice(driver: Driver, address: int, size: int) -> None:
        register(driver, address, size)
        try:
            register(driver, address, size)
        finally:
            driver.unregister(address)

    case.start(mock.patch.object(Driver, "register", register_twice))
    case.expect_fallback(f"CUresult {ALREADY_REGISTERED}")


def proxy_killed(case: Case) -> None:
    handoff, stream = case.start(), case.client.stream
    if handoff.fallback_reason:
        case.expect_reason(None)
        return
    case.worker.hold()
    case.client.submit(handoff, ROUNDS)
    reached = case.worker.holding.wait(PATIENCE)
    case.expect(reached and not case.driver.is_idle(stream), "the stream never parked")

    killed = time.monotonic()
    case.channels[-1].proxy.send_signal(signal.SIGKILL)
    wait_until(lambda: case.driver.is_idle(stream), PATIENCE)
    parked = case.fields["parked_seconds"] = round(time.monotonic() - killed, 4)
    case.expect(parked <= PARKED_LIMIT, f"the stream stayed parked for {parked} s")
    case.worker.resume()
    lost: tuple[int, ...] = ()
    try:
        handoff.wait()
    except HandoffError as error:
        lost = error.rounds
    case.expect(len(lost) == ROUNDS, f"{len(lost)} of {ROUNDS} lost rounds were reported")
    wait_until(lambda: not watchdog_running(), PATIENCE)
    case.expect_fallback("died")


def accepted_released(case: Case) -> None:
    handoff = case.start()
    case.expect_right_rounds()
    handoff.close()
    case.expect_reason(None)
    case.expect_released()


CASES: dict[str, Callable[[Case], None]] = {
    case.__name__: case
    for case in (
        register_refused,
        hostflag_refused,
        selftest_refused,
        proxy_start,
        accepted,
        driver_refused,
        proxy_killed,
        accepted_released,
    )
}


def run(name: str) -> dict[str, Any]:
    try:
        driver = Driver()
        device = driver.open_device()
    except UnfitError as error:
        return {"unfit": str(error)}
    with Worker() as worker, contextlib.ExitStack() as stack:
        case = Case(driver, worker, stack)
        CASES[name](case)
    return {"device": device, "fields": case.fields, "problems": case.problems}


if __name__ == "__main__":
    gc.disable()
    Path(sys.argv[2]).write_text(json.dumps(run(sys.argv[1])))
