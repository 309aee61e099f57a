"""The way of a run: settle, prepare, lease, drive, release, judge."""

import contextlib
import importlib.metadata
import platform
import shutil
import signal
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitrig.envhelpers import (
    Guardian,
    InputError,
    UnfitError,
    split_devices,
    visible_devices,
)
from splitrig.flows._assets.models import locate_model, prepare_model
from splitrig.flows._core.flow import Flow, Job, Progress
from splitrig.flows._core.judge import judge
from splitrig.flows._core.parameters import Options, passed_on
from splitrig.flows._core.run import Run, work_dir
from splitrig.flows._core.sampler import sampling_memory
from splitrig.flows._core.serving import fleet_spec
from splitrig.flows._core.settle import own_gpus, settle
from splitrig.flows._record.events import FORMAT, Event
from splitrig.flows._record.result import Result
from splitrig.flows._record.store import Record, write_result
from splitrig.flows._record.views import write_views
from splitrig.pdserver import FleetError, MemberDied, RequestError
from splitrig.pdserver._engines.sim.model import write_model
from splitrig.pdserver._fleet.secrets import mask_argv
from splitrig.pdserver._placement.site import release_and_look

if TYPE_CHECKING:
    from splitrig.pdserver._placement.ray.reserve import Cluster

# The pid of whatever runs us (nox); if that is killed, the run ends too.
OWNER_VARIABLE = "SPLITRIG_OWNER_PID"
_GRACE_SECONDS = 2.0
_DRY_WAIT_SECONDS = 10.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def dry_run(flow: Flow, options: Options, environ: Mapping[str, str]) -> dict[str, Any]:
    """The plan. It takes no GPU, downloads nothing and writes no run directory.

    A cluster's nodes make their own plans, so they are held for the seconds that this takes.
    """
    job, reason = settle(flow, options, environ, dry=True)
    flow.validate(job)
    roles = own_gpus(job)
    gpus = split_devices(visible_devices(environ) if any(roles.values()) else [], roles)
    record = Record(options.runs_dir, flow.name, lambda event: None)
    warnings = []
    try:
        flow.require(job)
    except UnfitError as error:
        warnings.append(
            f"it could not start here, and may be planned otherwise where it can: {error}"
        )
    name = _model_name(job)
    model = locate_model(name) if name else _simulated_model(job, record)
    with (
        _reserved(job, record) as cluster,
        Guardian(environ=environ) as guardian,
        guardian.lease(label=flow.name) as lease,
    ):
        plans = flow.plan(Run(job, record, guardian, lease, gpus, model, cluster))
    homes = {name: {"host": node.name} for name, node in cluster.homes.items()} if cluster else {}
    return {
        "flow": flow.name,
        "profile": job.profile.name,
        "profile_reason": reason,
        "simulated": bool(_simulated_parts(job)),
        "warnings": warnings,
        "processes": [plan.to_json() | homes.get(plan.name, {}) for plan in plans],
    }


def execute(
    flow: Flow, options: Options, environ: Mapping[str, str], listener: Callable[[Event], None]
) -> tuple[Result, Path]:
    """Run a flow; returns its result and directory. A wrong call raises before either exists."""
    job, reason, refusal = None, "", None
    record = Record(options.runs_dir, flow.name, listener)
    try:
        job, reason = settle(flow, options, environ)
        flow.validate(job)
        flow.require(job)
    except UnfitError as error:
        refusal = error
    except InputError:
        record.drop_latest()
        raise
    with _Interrupts() as interrupts:
        record.open()
        record.add(_start_event(record, flow, options, job, reason))
        try:
            if refusal or job is None:
                raise refusal or AssertionError
            _perform(job, record, interrupts)
        except (Exception, KeyboardInterrupt) as error:
            record.add(_error_event(error))
        record.add({"event": "end"})
        result = judge(record.events, flow.checks)
        try:
            write_result(record.dir, result)
        except OSError as error:
            raise UnfitError(f"cannot write the result in {record.dir}: {error}") from error
        if result.verdict != "fail":
            shutil.rmtree(work_dir(record), ignore_errors=True)
        write_views(record.dir, record.events, result)
    return result, record.dir


def prepare(job: Job, progress: Progress) -> Path | None:
    """Fetch what the job needs and lacks; returns its model."""
    name = _model_name(job)
    model = prepare_model(name, progress) if name else None
    job.flow.prepare(job, progress)
    return model


def _perform(job: Job, record: Record, interrupts: "_Interrupts") -> None:
    def progress(text: str) -> None:
        record.add({"event": "progress", "text": text})

    for part in _simulated_parts(job):
        record.add({"event": "simulated", "part": part})
    work_dir(record).mkdir()
    roles = own_gpus(job)
    with contextlib.ExitStack() as held:
        guardian = held.enter_context(_guardian(job.environ))
        with interrupts.allowed():
            record.add({"event": "step", "text": "preparing"})
            model = prepare(job, progress)
            if model is None and (model := _simulated_model(job, record)):
                write_model(model)
            cluster = held.enter_context(_reserved(job, record))
            if cluster and cluster.driver_environ:
                guardian = held.enter_context(_guardian({**job.environ, **cluster.driver_environ}))
            if any(roles.values()):
                record.add({"event": "step", "text": "leasing GPUs"})
            lease = guardian.lease(
                gpus=sum(roles.values()),
                timeout=job.options.lease_timeout,
                label=record.id,
                on_wait=progress,
            )
        run = Run(job, record, guardian, lease, split_devices(lease.gpus, roles), model, cluster)
        blaming = cluster.blaming() if cluster else contextlib.nullcontext()
        try:
            with interrupts.allowed(), blaming, sampling_memory(run.watch):
                job.flow.drive(run)
        except (Exception, KeyboardInterrupt) as error:
            run.add(_error_event(error))  # before the cleaning up, whose faults come second
        run.step("cleaning up")
        for process in run.watch.processes():
            run.watch.excuse(process)
        left = release_and_look(lease)
        run.see("left", {**left, "hosts": cluster.release()} if cluster else left)


def _guardian(environ: Mapping[str, str]) -> Guardian:
    owner = environ.get(OWNER_VARIABLE, "")
    return Guardian(_GRACE_SECONDS, environ, also_watch=int(owner) if owner.isdecimal() else None)


def _reserved(job: Job, record: Record) -> "contextlib.AbstractContextManager[Cluster | None]":
    if not job.options.ray_address:
        return contextlib.nullcontext()
    from splitrig.pdserver._placement.ray.reserve import reserve

    record.add({"event": "step", "text": "reserving nodes"})
    roles = job.flow.gpus(job)
    return reserve(
        fleet_spec(job, spare_gpus=roles.get("spare", 0)),
        environ=job.environ,
        listener=record.add,
        logs=None if job.dry else record.dir / "logs",
        timeout=_DRY_WAIT_SECONDS if job.dry else job.options.lease_timeout,
        driver_gpus=roles.get("train", 0),
    )


def _model_name(job: Job) -> str | None:
    return job.options.model or (None if job.simulated_engine else job.flow.model(job))


def _simulated_model(job: Job, record: Record) -> Path | None:
    return work_dir(record) / "model" if job.simulated_engine else None


def _simulated_parts(job: Job) -> list[str]:
    parts = ["engines"] if job.simulated_engine else []
    if any(own_gpus(job).values()):
        parts += ["GPUs"] if visible_devices(job.environ)[0].vendor == "sim" else []
    return parts


def _start_event(
    record: Record, flow: Flow, options: Options, job: Job | None, reason: str
) -> dict[str, Any]:
    given = {
        name: mask_argv(passed_on(value)) if isinstance(value, list) else value
        for name, value in options.given().items()
    }
    dists = ("splitrig", "splitrig-flows")
    found = (dist for name in dists for dist in importlib.metadata.distributions(name=name))
    return {
        "event": "start",
        "format": FORMAT,
        "id": record.id,
        "flow": flow.name,
        "profile": job.profile.name if job else options.profile,
        "profile_reason": reason,
        "options": given,
        "host": platform.node(),
        "splitrig": next((dist.version for dist in found), None),
    }


def _error_event(error: BaseException) -> dict[str, Any]:
    event: dict[str, Any] = {"event": "error", "kind": "error", "message": str(error)}
    if isinstance(error, MemberDied):
        event |= {"kind": "died", "message": error.cause, "process": error.name}
        event |= {"status": error.status, "log": error.log, "tail": error.tail}
    elif isinstance(error, KeyboardInterrupt):
        event |= {"kind": "interrupted", "message": f"interrupted by {error or 'SIGINT'}"}
    elif isinstance(error, UnfitError):
        event["kind"] = "unfit"
    elif isinstance(error, InputError):
        event["kind"] = "input"
    elif not isinstance(error, FleetError | RequestError):
        event["message"] = f"{type(error).__name__}: {error}"
        event["tail"] = "".join(traceback.format_exception(error))
    if host := getattr(error, "host", None):  # a lost node
        event["host"] = host
    if hints := getattr(error, "__notes__", None):
        event["hints"] = hints
    return event


class _Interrupts:
    """A signal to stop interrupts the work once, and never the cleaning up or the record."""

    def __init__(self) -> None:
        self._allowed = False
        self._pending: str | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "_Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    self._before[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _frame: object) -> None:
        self._pending = signal.Signals(number).name
        if self._allowed:
            self._allowed = False
            raise KeyboardInterrupt(self._pending)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        if self._pending:
            raise KeyboardInterrupt(self._pending)
        self._allowed = True
        try:
            yield
        finally:
            self._allowed = False
