"""A run's fleet: its spec from the options, its plan, and what the record says of it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from splitrig.envhelpers import UnfitError
from splitrig.flows._flow import Job
from splitrig.flows._options import passed_on
from splitrig.flows._run import Run
from splitrig.pdserver import Fleet, FleetSpec
from splitrig.pdserver._fleet import FleetPlan, plan_fleet
from splitrig.pdserver._rig import everywhere, running
from splitrig.pdserver._site import Site
from splitrig.pdserver._spec import Plugin, gpu_roles
from splitrig.pdserver._survey import survey
from splitrig.rdma import diagnose_log, read_counters

_DIAGNOSED_BYTES = 4 * 2**20


def fleet_spec(job: Job, model: str | Path = "", **changes: Any) -> FleetSpec:
    """The fleet that the options and the profile ask for, with a flow's own ``changes``."""
    options, profile = job.options, job.profile
    spec = FleetSpec(
        model=model,
        prefill=options.prefill,
        decode=options.decode,
        engine=options.engine,
        device=profile.device,
        prefill_args=(*profile.engine_args, *passed_on(options.prefill_arg)),
        decode_args=(*profile.engine_args, *passed_on(options.decode_arg)),
        transfer=options.transfer,
        require_rdma=options.require_rdma,
        launch=options.launch,
        engine_python=options.engine_python,
        sglang_src=options.sglang_src,
    )
    return dataclasses.replace(spec, **changes)


def fleet_gpus(job: Job) -> dict[str, int]:
    return gpu_roles(fleet_spec(job))


def require_fleet(job: Job) -> None:
    """Refuse a host without SGLang or a transfer backend, before any download or lease."""
    if problems := survey(fleet_spec(job), job.environ).problems:
        raise UnfitError(problems[0])


def open_site(run: Run, spec: FleetSpec, plugins: Sequence[Plugin] = ()) -> Site:
    """This host as a place for engines, with the GPUs of every role but ``train``."""
    found = survey(spec, run.job.environ)
    gpus = [gpu for role, taken in run.gpus.items() if role != "train" for gpu in taken]
    site = Site(spec, found, run.lease, gpus, run.templates, run.job.environ, plugins)
    run.watch.emit("host", **site.describe())
    if spec.engine == "sglang":
        install = found.install
        at = f" at {install.commit[:12]}" if install.commit else ""
        run.note("sglang", f"{install.version}{at} in {install.path}")
    for topic, text in found.notes.items():
        run.note(topic, text)
    for warning in found.warnings:
        run.warn(warning)
    return site


def plan_serving(run: Run, spec: FleetSpec, plugins: Sequence[Plugin] = ()) -> FleetPlan:
    return plan_fleet(spec, everywhere(open_site(run, spec, plugins)))


@contextlib.contextmanager
def watching_rdma(run: Run, sites: Mapping[str, Site]) -> Iterator[None]:
    """Record RDMA counters around a block, and explain a failure in it by the engines' logs."""
    fabrics = {site.host.address: site.host.fabric for site in sites.values() if site.host.fabric}

    def counters() -> dict[str, int | None]:
        return {port: n for fabric in fabrics.values() for port, n in read_counters(fabric).items()}

    if run.options.require_rdma:
        run.expect("rdma_used")
    if fabrics:
        run.see("rdma_before", counters())
    try:
        yield
    except Exception as error:
        for fabric in fabrics.values():
            for log in sorted(run.logs.glob("*.log")):
                with log.open("rb") as file:
                    file.seek(max(0, log.stat().st_size - _DIAGNOSED_BYTES))
                    for finding in diagnose_log(file.read().decode(errors="replace"), fabric):
                        error.add_note(f"{log.stem}: {finding}")
        raise
    finally:
        if fabrics:
            run.see("rdma_after", counters())


@contextlib.contextmanager
def serving(run: Run, planned: FleetPlan) -> Iterator[Fleet]:
    run.step("starting the fleet")
    with watching_rdma(run, planned.sites), running(planned, run.logs, run.watch) as fleet:
        yield fleet
