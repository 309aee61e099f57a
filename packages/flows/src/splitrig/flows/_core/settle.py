"""Chooses a run's profile, and says what a host lacks for one."""

import math
import platform
from collections.abc import Mapping
from pathlib import Path

import psutil

from splitrig.envhelpers import InputError, UnfitError, split_devices, visible_devices
from splitrig.flows._core.flow import Flow, Job
from splitrig.flows._core.parameters import COMMON, Options, flag
from splitrig.flows._core.profiles import PROFILES
from splitrig.pdserver._fleet.spec import check_cluster

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CPU_MEMORY = 11 * 2**30  # a 16 GB machine reports less than 16


def cgroup_limit() -> int | None:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    return int(limit) if limit.isdecimal() else None


def own_gpus(job: Job) -> dict[str, int]:
    """The GPUs that the job takes on this host, by role. A cluster leaves it only the trainer's."""
    roles = job.flow.gpus(job)
    return {role: n for role, n in roles.items() if role == "train" or not job.options.ray_address}


def lacks(job: Job) -> list[str]:
    """What this host's hardware lacks for the job. A broken driver raises ``UnfitError``."""
    missing = list(job.flow.lacks(job))
    real_engine = "engine" in job.flow.options and not job.simulated_engine and not job.dry
    roles = own_gpus(job)
    if any(roles.values()):
        devices = visible_devices(job.environ)
        try:
            split_devices(devices, roles)
        except UnfitError as error:
            missing.append(str(error))
        vendor = devices[0].vendor if devices else None
        if vendor == "sim" and real_engine:
            missing.append("needs real GPUs, and SPLITRIG_SIM_GPUS is set: add --engine sim")
        elif vendor not in (None, "sim", *job.flow.vendors):
            missing.append(f"needs {' or '.join(job.flow.vendors)} GPUs, not {vendor} ones")
    elif job.options.ray_address and job.profile.device != "cpu" and not job.options.profile:
        # The profile is settled before Ray is installed, so the cluster cannot be asked.
        missing += [] if visible_devices(job.environ) else ["must be named on a host without GPUs"]
    if real_engine and job.profile.device == "cpu":
        if platform.machine() != "x86_64":
            missing.append(f"needs an x86-64 processor, not {platform.machine()}")
        if (memory := min(psutil.virtual_memory().total, cgroup_limit() or math.inf)) < _CPU_MEMORY:
            missing.append(f"needs 16 GB of memory, and has {memory / 1e9:.0f}")
    return missing


def candidates(flow: Flow, options: Options, environ: Mapping[str, str], dry: bool) -> list[Job]:
    """The job under each profile that the call allows, largest first."""
    for name in options.given().keys() - COMMON - flow.options:
        raise InputError(f"{flow.name} does not take {flag(name)}")
    check_cluster(options.ray_address, options.spread)
    if options.profile and options.profile not in flow.profiles:
        raise UnfitError(
            f"{flow.name} has no profile {options.profile}; it has {', '.join(flow.profiles)}"
        )
    names = [options.profile] if options.profile else flow.profiles
    return [Job(flow, PROFILES[name], options, environ, dry) for name in names]


def settle(
    flow: Flow, options: Options, environ: Mapping[str, str], *, dry: bool = False
) -> tuple[Job, str]:
    """The job to run and why its profile was taken. A named profile never falls back."""
    jobs = candidates(flow, options, environ, dry)
    in_ci = environ.get("CI", "").lower() not in ("", "0", "false")
    if len(jobs) > 1 and in_ci and visible_devices(environ):
        raise InputError(
            "CI is set and this host has GPUs, so name the profile: "
            f"--profile {'|'.join(flow.profiles)}. A runner that lost a GPU then fails, "
            "where it would have passed a smaller test"
        )
    passed_over: list[str] = []
    for job in jobs:
        if missing := lacks(job):
            passed_over.append(f"{job.profile.name} {' and '.join(missing)}")
        elif options.profile:
            return job, "as named"
        else:
            # Why not the next larger one, less the advice that follows the fact.
            return job, passed_over[-1].partition(": ")[0] if passed_over else "the largest"
    raise UnfitError(f"this host cannot run {flow.name}: {'; '.join(passed_over)}")
