"""Runs a flow from start to end.

It chooses the profile, fetches the model, leases GPUs and ports, calls the flow, releases
everything, runs the checks and writes the result.
"""

import contextlib
import dataclasses
import platform
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError, Secrets, UnfitError, visible_devices
from splitrig.envhelpers._siblings import masked
from splitrig.flows._assets.loadable import needs_of
from splitrig.flows._assets.models import locate_model, prepare_model
from splitrig.flows._core import attach
from splitrig.flows._core import preflight as settle
from splitrig.flows._core.blame import Blame
from splitrig.flows._core.evidence import encode, judge, untaken
from splitrig.flows._core.flags import COMMON, recorded
from splitrig.flows._core.flow import Flow
from splitrig.flows._core.flow_job import FlowJob
from splitrig.flows._core.interrupts import Interrupts
from splitrig.flows._core.keep import hold_if_failed
from splitrig.flows._core.memory import sampling_memory
from splitrig.flows._core.profiles import read_project
from splitrig.flows._core.proof import shortfall
from splitrig.flows._core.run import Run
from splitrig.flows._core.shared_checks import EXPECTABLE, Left, nothing_left
from splitrig.flows._record import events as ev
from splitrig.flows._record.origin import file_of, origin, version
from splitrig.flows._record.result import CLEANING_UP, Result, summarise
from splitrig.flows._record.store import Record, drop_latest, plain, write_result
from splitrig.flows._report.views import write_views
from splitrig.oracle._siblings import LIKE, NoTransformers, describe_likeness
from splitrig.pdserver import FleetError, Rig
from splitrig.pdserver.seams import Placement, ProcessPlan, engine_of, placement_of

Named = Mapping[str, Any]  # the flags that were given


def jobs_for(flow: Flow, named: Named, environ: Mapping[str, str], **more: Any) -> list[FlowJob]:
    """Return a job for each profile that the flow could run under, the largest first."""
    profiles = settle.candidates(flow, read_project(), named)
    if "like" in named:
        if other := named.keys() & {"model", "attach"}:
            raise InputError(f"--like makes the model to serve; leave out --{min(other)}")
        named = {**named, "model": LIKE + named["like"]}
    if named.keys() & attach.FLAGS:
        return [attach.job_for(flow, named, environ, **more)]
    return [FlowJob(profile, named, environ, flow=flow, **more) for profile in profiles]


def dry_run(flow: Flow, named: Named, environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the plan of a run as JSON data: its profile, and each process that it would start.

    It takes no GPU, downloads nothing and writes no run directory.
    """
    record, warnings = _record(flow, named, lambda event: None), []
    job, reason = settle.settle(jobs_for(flow, named, environ, work=record.dir / "work", dry=True))
    settle.validate(job)
    with Rig(environ=environ, listener=record.add) as rig:
        try:
            settle.require(job, rig)
        except UnfitError as error:
            warnings.append(
                f"this run could not start here, and its plan may differ where it can: {error}"
            )
        model = _model(job)
        with _reserved(job, record, rig, model) as placement:
            plans = list(_planned(job, _run(job, record, rig, placement, model), warnings))
    secrets = Secrets.inherited(environ)
    masked([[plan.argv, plan.env] for _, plan in plans], found=secrets)
    processes = []
    for fleet, plan in plans:
        places = {"fleet": fleet, "host": placement.host_of(plan.name)}
        processes.append(secrets.scrub(plan.to_json()) | {k: v for k, v in places.items() if v})
    return {
        "flow": flow.name,
        "profile": job.profile.name,
        "profile_reason": reason,
        "simulated": bool(_simulated_parts(job)),
        "warnings": warnings,
        "processes": processes,
    }


def _planned(
    job: FlowJob, run: Run, warnings: list[str]
) -> Iterator[tuple[str | None, ProcessPlan]]:
    """Yield each process that the run would start, with its fleet's name if there are several."""
    several = {name: plan for part in job.parts for name, plan in part.fleets(run).items()}
    for name, fleet in several.items():
        if isinstance(fleet, UnfitError):
            warnings.append(f"{name} would be left out: {fleet}")
        else:
            yield from ((name, plan) for plan in fleet.processes)
    if job.own_engines and job.flow.fleet is not None and not several:
        yield from ((None, plan) for plan in run.plan.processes)
    yield from ((None, plan) for part in job.parts for plan in part.plan(run))


def execute(
    flow: Flow,
    named: Named,
    environ: Mapping[str, str],
    listener: Callable[[ev.Event], None],
    leave: Callable[[Result, Path], None] | None = None,
) -> tuple[Result, Path]:
    """Run a flow, and return its result and its directory.

    Wrong flags raise ``InputError`` before the directory is made. If the flow does not stop after a
    signal, ``leave`` is called with both values on another thread, and must end the process. The
    guardian then ends the processes that the run started.
    """
    job, reason, refusal = None, "", None
    record = _record(flow, named, listener)
    drop_latest(record.dir.parent)
    rig, work = Rig(environ=environ, listener=record.add), record.dir / "work"
    try:
        job, reason = settle.settle(jobs_for(flow, named, environ, work=work))
        settle.validate(job)
        settle.require(job, rig)
    except UnfitError as error:
        refusal = error
    record.secrets |= Secrets.inherited(environ)

    def abandon() -> None:
        """Write the result of a run whose flow ignores signals, and end the process."""
        assert leave
        blame.abandoned()
        result = _conclude(record)
        write_views(record.dir, record.events, result)
        leave(result, record.dir)

    interrupts = Interrupts(abandon if leave else None, awaited=flow._until_stopped)
    with interrupts, Blame(record, environ, interrupts) as blame:
        record.open()
        record.add(_start_event(record, flow, named, job, reason))
        try:
            if refusal or job is None:
                raise refusal or AssertionError
            _perform(job, record, rig, interrupts, blame)
        except BaseException as error:
            blame.record(error)
        _judge(flow, job, record, interrupts, blame)
        blame.before_verdict()
        result = _conclude(record)
        if result.verdict != "fail":
            shutil.rmtree(work, ignore_errors=True)
        elif job:
            for part in job.parts:
                part._after_failure()
        write_views(record.dir, record.events, result)
    return result, record.dir


def _conclude(record: Record) -> Result:
    """Close the record and write ``result.json``. No later signal changes that verdict."""
    record.close()
    result = summarise(record.events)
    try:
        write_result(record.dir, result)
    except OSError as error:  # the terminal and the step summary still get it
        failure = ev.Error(kind="error", message=f"cannot write the result: {error}")
        result = summarise([*record.events[:-1], failure, record.events[-1]])
    return result


def prepare(job: FlowJob, progress: Callable[[str], None]) -> Path | None:
    """Fetch the model and whatever else the job needs, and return the model's directory."""
    model = _model(job, progress)
    for part in job.parts:
        part.prepare(progress)
    return model


def prefetch(job: FlowJob, progress: Callable[[str], None]) -> Path | None:
    """Fetch what a job needs ahead of its run, and return the model's directory.

    If a tiny model cannot be written here, return None: it needs no download, so the run can write
    it.
    """
    try:
        return prepare(job, progress)
    except NoTransformers:
        for part in job.parts:
            part.prepare(progress)
        return None


def build_kernels(job: FlowJob, progress: Callable[[str], None]) -> Path:
    """Start the job's fleet once, so that SGLang compiles and caches its GPU kernels."""
    if job.flow.fleet is None or job.spec.device == "cpu":
        way = "" if job.flow.fleet is None else "give --profile gpu1 or gpu, or "
        raise InputError(
            f"{job.flow.name} has no GPU fleet under the profile {job.profile.name}, and so no "
            f"kernels to build; {way}leave --kernels out"
        )
    model = prepare(job, progress)
    assert model
    spec = dataclasses.replace(job.spec, model=model)
    logs = job.flags["runs_dir"] / "kernels"

    def listener(event: dict[str, Any]) -> None:
        """Pass the fleet's progress messages on."""
        if event["event"] in ("step", "progress", "warning"):
            progress(event["text"])

    with Rig(environ=job.environ, listener=listener) as rig:
        try:
            with rig.fleet(spec, logs=logs, lease_timeout=job.flags["lease_timeout"]):
                progress("the kernels are built")
        except FleetError as error:
            raise UnfitError(f"the fleet that was to build the kernels failed: {error}") from error
    return model


def _record(flow: Flow, named: Named, listener: Callable[[ev.Event], None]) -> Record:
    """Return the record of a new run. Its directory is not made until it is opened."""
    return Record(named.get("runs_dir", COMMON["runs_dir"].default), flow.name, listener)


def _model(job: FlowJob, progress: Callable[[str], None] | None = None) -> Path | None:
    """Return the directory of the job's model, or None if the job runs no engines.

    With ``progress``, the model is also fetched and verified.
    """
    if not job.engines:
        return None
    if job.spec.model == job.work / "model":
        return job.work / "model"
    name = str(job.spec.model)
    if not job.needs_model:
        return Path(name)
    for part in job.parts:
        name = part._model(name, progress)
    needs = needs_of(job.own_engines, job.environ) if job.own_engines else None
    if not progress:
        return locate_model(name)
    return prepare_model(name, progress, needs, job.spec.engine_python)


def _reserved(
    job: FlowJob, record: Record, rig: Rig, model: Path | None
) -> contextlib.AbstractContextManager[Placement]:
    """Return a context manager that leases the GPUs and ports of the job."""
    return rig.reserve(
        dataclasses.replace(job.spec, model=model) if model else None,
        gpus=job.gpus,
        logs=record.dir / "logs",
        lease_timeout=job.flags["lease_timeout"],
        label=record.id,
        plugins=[plugin for part in job.parts for plugin in part.plugins()],
        shared=job.work if "weights" in job.flow.needs else None,
        dry=job.dry,
        beside=sum(part.gpu_bytes(model) for part in job.parts) if model else 0,
        several_trees=any(part.runs_several_trees() for part in job.parts),
    )


def _run(job: FlowJob, record: Record, rig: Rig, placement: Placement, model: Path | None) -> Run:
    """Make the ``Run`` that the flow and its parts act through."""
    name, has_fleet = job.flow.name, job.flow.fleet is not None
    return Run(
        job, record, rig, placement, model, flow_name=name, has_fleet=has_fleet, parts=job.parts
    )


def _perform(job: FlowJob, record: Record, rig: Rig, interrupts: Interrupts, blame: Blame) -> None:
    """Prepare the job, take its lease, call the flow, and release everything again."""
    flow = job.flow
    for name in _simulated_parts(job):
        record.add(ev.Simulated(name))
    if job.engines and job.spec.require_rdma:
        record.add(ev.Expect("rdma_used"))
    job.work.mkdir()
    with rig, contextlib.ExitStack() as held:
        with interrupts.allowed():
            record.add(ev.Step("preparing"))
            model = prepare(job, lambda text: record.add(ev.Progress(text)))
            if job.engines and (likeness := describe_likeness(str(job.spec.model))):
                record.add(ev.Note("model", likeness))
            if model == job.work / "model" and (write := engine_of(job.spec).write_model):
                write(model)
            placement = held.enter_context(_reserved(job, record, rig, model))
        placement.watch.secrets |= record.secrets
        record.secrets = placement.watch.secrets  # the watch adds each new process's secrets
        run, placement.keeps = _run(job, record, rig, placement, model), bool(job.named.get("keep"))
        try:
            with contextlib.ExitStack() as parts, interrupts.allowed():
                parts.enter_context(placement.explaining())
                parts.enter_context(sampling_memory(placement))
                for part in job.parts:
                    parts.enter_context(part.started(run))
                returned = flow.drive(run, **{name: job.flags[name] for name in flow.parameters})
                run.watch.check()
                run.watch.check_missed()
                if returned is not None:
                    raise InputError(
                        f"{flow.name} returned {returned!r:.80}, which nothing judges; "
                        "give evidence to run.see, and return a Finding from a check"
                    )
        except BaseException as error:  # record it now, before any error of the cleaning up
            blame.record(error, placement.host_of)
        blame.after_work()
        if kept := rig.kept_fleet(placement):
            with contextlib.suppress(KeyboardInterrupt), interrupts.allowed():
                hold_if_failed(run, kept, job.checks)
        run.step(CLEANING_UP)
        hosts = placement.release()
        here = hosts.pop("")
        record.add(encode(Left({**here, "hosts": hosts} if hosts else here)))


def _judge(
    flow: Flow, job: FlowJob | None, record: Record, interrupts: Interrupts, blame: Blame
) -> None:
    """Run the flow's checks and the shared ones on the evidence, and record their findings."""
    expected = {
        event.check: EXPECTABLE[event.check] for event in ev.of_kind(record.events, ev.Expect)
    }
    seen = record.seen
    shared, own = {**expected, "nothing_left": nothing_left}, list[ev.Judged]()
    try:
        with interrupts.allowed(anew=True):  # a user's check may never return
            own.extend(judge(seen, job.checks if job else flow.checks))
    except KeyboardInterrupt as error:
        blame.record(error)
    of_any_flow = list(judge(seen, shared))
    for finding in (*own, *of_any_flow):
        record.add(finding)
    blame.after_checks(own)
    for kind in untaken(seen, flow.checks):
        record.add(ev.Warned(f"no check takes {kind}, so it was recorded and not judged"))
    if lacking := shortfall(flow.name, own, of_any_flow, job.asked_checks if job else ()):
        record.add(lacking)


def _simulated_parts(job: FlowJob) -> list[str]:
    """Return the names of what this job simulates: its engines, its GPUs, or both."""
    parts = ["engines"] if job.engines and engine_of(job.spec).simulated else []
    uses_gpus = placement_of(job.engines).own_gpus(job.gpus)
    if uses_gpus and visible_devices(job.environ)[0].vendor == "sim":
        parts.append("GPUs")
    return parts


def _start_event(
    record: Record, flow: Flow, named: Named, job: FlowJob | None, reason: str
) -> ev.Start:
    """Return the first event of the record, which says what is run, how, and on which code."""
    settings = seed = None
    if job:
        drawn = (part.seed for part in job.parts if hasattr(part, "seed"))
        seed = next(drawn, job.flags["seed"]) if "seed" in job.flags else None
        served = {"model": job.spec.model, "fleet": job.spec} if job.engines else {"model": None}
        settings = dataclasses.asdict(job.profile) | served
    return ev.Start(
        id=record.id,
        flow=flow.name,
        profile=job.profile.name if job else named.get("profile"),
        profile_reason=reason,
        options=recorded(plain(named), record.secrets),
        host=platform.node(),
        splitrig=version(),
        checks=[*(job.checks if job else flow._checks_for(named)), "nothing_left"],
        settings=masked(plain(settings), found=record.secrets),
        seed=seed,
        **origin(file_of(flow, [flow.drive, *flow.checks.values()])),
    )
