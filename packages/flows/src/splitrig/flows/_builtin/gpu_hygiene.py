"""A job is killed while it holds GPU memory, and the next in the queue gets a clean card.

Both jobs lease from within the run's own lease, so that they compete for the same card.
"""

import re
import signal
import sys
import threading
from pathlib import Path

from splitrig.envhelpers import (
    Device,
    Guardian,
    MemoryMonitor,
    UnfitError,
    device_environment,
    visible_devices,
)
from splitrig.envhelpers._gpu.memory import format_size, memory_used
from splitrig.flows._core.flow import Finding, Flow, Job, Seen
from splitrig.flows._core.run import Run
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._fleet.watch import in_background
from splitrig.pdserver._placement.site import start_process

_MOST = 4 << 30
_LEAST = 1 << 30
_SLACK = 256 << 20  # a desktop's use of its GPU moves by about this much
_SECONDS = 120
_HOLD_SECONDS = 0.1
_HOLDING = re.compile(r"^holding \d+ above (\d+)$", re.MULTILINE)


def _size(device: Device) -> int:
    if device.memory_total is None or device.memory_used is None:
        raise UnfitError(f"the driver reports no memory use for {device.name}")
    size = min(_MOST, (device.memory_total - device.memory_used) // 2)
    if size < _LEAST:
        raise UnfitError(f"needs {format_size(2 * _LEAST)} free on {device.name}")
    return size


def plan(run: Run) -> list[ProcessPlan]:
    gpus = run.gpus["holder"]
    argv = (sys.executable, "-P", "-m", "splitrig.envhelpers._gpu.holder", str(_size(_card(run))))
    return [ProcessPlan("holder", argv, device_environment(gpus), gpus=gpus)]


def _card(run: Run) -> Device:
    """The leased card as it is now: the lease knows it from before the wait."""
    uuid = run.gpus["holder"][0].uuid
    return next(device for device in visible_devices(run.job.environ) if device.uuid == uuid)


def _used_before_allocating(log: Path) -> list[str]:
    return _HOLDING.findall(log.read_text(errors="replace"))


def drive(run: Run) -> None:
    (holder,) = plan(run)
    (device,) = holder.gpus
    inside = {**run.job.environ, **run.lease.environment}
    environ = {name: value for name, value in inside.items() if value is not None}
    queued = threading.Event()

    def next_job() -> int | None:
        with guardian.lease(gpus=1, label="the next job", on_wait=lambda _: queued.set()):
            return memory_used([device.uuid], environ)[device.uuid]

    with Guardian(environ=environ) as guardian, guardian.lease(gpus=1, label="holder") as lease:
        run.step("taking GPU memory")
        successor = in_background(next_job)
        run.watch.until(lambda: queued.is_set() or successor.done(), _SECONDS, "the next job")
        with MemoryMonitor([device], environ=environ) as monitor:
            process = start_process(lease, holder, run.logs, run.watch)
            log = run.logs / f"{holder.name}.log"
            (before,) = run.watch.until(
                lambda: _used_before_allocating(log), _SECONDS, "the holder's memory"
            )
            run.watch.pause(_HOLD_SECONDS)
        run.see(
            "held",
            {
                "gpu": {"index": device.index, "uuid": device.uuid, "name": device.name},
                "allocated": int(holder.argv[-1]),
                "idle": monitor.baseline[device.uuid],
                "with_context": int(before),
                "peak": monitor.peak[device.uuid],
            },
        )

        run.step("killing the holder")
        overtaken = successor.done()
        run.watch.excuse(process)
        process.send_signal(signal.SIGKILL)
        released = lease.release()
        run.see("killed", {"status": process.wait(_SECONDS), **released.remains()})
        used = run.watch.wait(successor, _SECONDS, "the next job's lease")
        run.see("next", {"overtook": overtaken, "used": used, "leaks": released.leaks})


def peak_seen(seen: Seen) -> Finding:
    held = seen["held"]
    measured = held["peak"] - held["with_context"]
    error = abs(measured - held["allocated"])
    summary = (
        f"the monitor measured {format_size(measured)} where {format_size(held['allocated'])} "
        f"were allocated, {error / held['allocated']:.1%} off"
    )
    return Finding(error <= _SLACK, summary, held)


def holder_killed(seen: Seen) -> Finding:
    killed = seen["killed"]
    if killed["status"] != -signal.SIGKILL:
        return Finding(False, f"the holder ended with {killed['status']}, not by SIGKILL", killed)
    if killed["processes"]:
        return Finding(False, f"processes {killed['processes']} outlived the lease", killed)
    return Finding(True, "SIGKILL ended the holder, and none of its processes is left", killed)


def memory_back_first(seen: Seen) -> Finding:
    following = seen["next"]
    if following["overtook"]:
        return Finding(False, "the next job got the card while it was held", following)
    extra = following["used"] - seen["held"]["idle"]
    summary = f"the next job got the card with {format_size(max(0, extra))} in use above idle"
    ok = extra <= _SLACK and not following["leaks"]
    return Finding(ok, "; ".join([summary, *following["leaks"]]), following)


def _lacks(job: Job) -> list[str]:
    devices = visible_devices(job.environ)
    if devices and all(device.memory_used is None for device in devices):
        return [f"needs a GPU that reports its memory use, which {devices[0].name} does not"]
    return []


FLOW = Flow(
    name="gpu_hygiene",
    summary="a killed job's GPU memory is back before the next job gets the card",
    drive=drive,
    plan=plan,
    checks={
        "peak_seen": peak_seen,
        "holder_killed": holder_killed,
        "memory_back_first": memory_back_first,
    },
    profiles=("gpu",),
    minutes=10,
    gpus=lambda job: {"holder": 1},
    lacks=_lacks,
)
