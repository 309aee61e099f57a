"""A run's fleet: its spec from the options, its plan, and what the record says of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from splitrig.envhelpers import UnfitError
from splitrig.flows._core.flow import Job
from splitrig.flows._core.parameters import passed_on
from splitrig.flows._core.run import Run
from splitrig.pdserver import Fleet, FleetError, FleetSpec
from splitrig.pdserver._engines.sglang.survey import survey
from splitrig.pdserver._fleet.fleet import FleetPlan, plan_fleet
from splitrig.pdserver._fleet.rig import everywhere, running
from splitrig.pdserver._fleet.spec import Plugin, gpu_roles
from splitrig.pdserver._placement.site import Place, Site
from splitrig.rdma import Fabric, diagnose_log

T = TypeVar("T")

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
        ray_address=options.ray_address,
        spread=options.spread,
    )
    return dataclasses.replace(spec, **changes)


def fleet_gpus(job: Job) -> dict[str, int]:
    return gpu_roles(fleet_spec(job))


def require_fleet(job: Job) -> None:
    """Refuse a host without SGLang or a transfer backend, before any download or lease."""
    if problems := survey(fleet_spec(job), job.environ).problems:
        raise UnfitError(problems[0])
    if job.options.ray_address:
        from splitrig.pdserver._placement.ray.reserve import require_ray

        require_ray(job.options.ray_address)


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


def plan_serving(
    run: Run, spec: FleetSpec, plugins: Sequence[Plugin] = (), shared: Path | None = None
) -> FleetPlan:
    """``shared`` is a directory of the run's that the engines must see, wherever they are."""
    if run.cluster is None:
        return plan_fleet(spec, everywhere(open_site(run, spec, plugins)))
    from splitrig.flows._core.hosts import open_nodes
    from splitrig.pdserver._placement.ray.sites import across

    run.step("surveying the nodes")
    environ = run.job.environ
    router = Site(spec, survey(spec, environ), run.lease, (), run.templates, environ)
    return plan_fleet(spec, across(router, open_nodes(run, spec, plugins, shared)))


def local_folder(run: Run, name: str) -> Path:
    """One path for a directory that each engine host has to itself. Only they may open it."""
    if run.cluster is None:
        return run.work / name
    from splitrig.pdserver._placement.ray.sites import NODE_FOLDER

    return NODE_FOLDER / name


def on_engine_hosts(run: Run, function: Callable[..., T], *args: object) -> dict[str, T]:
    """What a module's function returns on each host that has engines. This host's name is ""."""
    if run.cluster is None:
        return {"": function(*args)}
    asked = run.cluster.ask_all("apply", function, *args)
    return {name: run.watch.wait(reply, None, name) for name, reply in asked.items()}


@contextlib.contextmanager
def watching_rdma(run: Run, sites: Mapping[str, Place]) -> Iterator[None]:
    """Record RDMA counters around a block, and explain a failure in it by the engines' logs."""
    fabrics = {name: fabric for site in sites.values() for name, fabric in site.fabrics().items()}

    def see_counters(key: str) -> None:
        with contextlib.suppress(FleetError):  # a lost node fails the run by itself
            if fabrics:
                read = [site.rdma_counters() for site in set(sites.values())]
                run.see(key, {port: count for counts in read for port, count in counts.items()})

    if run.options.require_rdma:
        run.expect("rdma_used")
    see_counters("rdma_before")
    try:
        yield
    except Exception as error:
        for log in sorted(run.logs.glob("*.log")):
            home = run.cluster.homes.get(log.stem) if run.cluster else None
            if fabric := fabrics.get(home.name if home else ""):
                for finding in _diagnose(log, fabric):
                    error.add_note(f"{log.stem}: {finding}")
        raise
    finally:
        see_counters("rdma_after")


def _diagnose(log: Path, fabric: Fabric) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _DIAGNOSED_BYTES))
        return diagnose_log(file.read().decode(errors="replace"), fabric)


@contextlib.contextmanager
def serving(run: Run, planned: FleetPlan) -> Iterator[Fleet]:
    run.step("starting the fleet")
    crosses = planned.spec.spread and not run.job.simulated_engine  # the simulator sends no KV
    if crosses:
        run.expect("kv_crossed_link")
    with watching_rdma(run, planned.sites), running(planned, run.logs, run.watch) as fleet:
        if crosses:
            from splitrig.flows._core.hosts import see_link

            see_link(run, fleet)
        yield fleet
