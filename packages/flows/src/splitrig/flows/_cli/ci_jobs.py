"""Builds the GitHub Actions matrix, with one job for each flow and profile."""

import itertools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from splitrig.envhelpers import InputError
from splitrig.flows._cli.flow_flags import Parser
from splitrig.flows._core.discovery import find_flow, list_flows
from splitrig.flows._core.flags import flag
from splitrig.flows._core.flow import Flow
from splitrig.flows._core.flow_job import FlowJob
from splitrig.flows._core.preflight import profile_named
from splitrig.flows._core.profiles import Profile, read_project

_INSTALL_MINUTES = 15
# A job's name is also that of its artifact and part of its cache's key, where GitHub refuses these.
_NOT_IN_NAMES = re.compile(r'[\x00-\x1f"*,/:<>?\\|]')
_NAME_CHARACTERS = 200


def _entry(
    session: str, flow: Flow, profile: Profile, variant: Mapping[str, Any], words: Sequence[str]
) -> dict[str, Any]:
    """Return one job of the matrix: its name, flags, GPUs, runner labels and timeout."""
    named, ci = {"profile": profile.name, **variant}, profile.ci
    if unknown := variant.keys() - flow.flags().keys():
        raise InputError(
            f"a variant of {flow.name} has {min(unknown)!r}, which is not one of its flags"
        )
    job = FlowJob(profile, named | _parsed(flow, words), {}, flow=flow, dry=True)
    gpus = sum(job.cards.values())
    compiling = job.spec.start_timeout / 60 if gpus and flow.serves else 0
    queued = job.flags["lease_timeout"] / 60 if gpus else 0
    minutes = flow.minutes * ci.get("factor", 1) + compiling + queued
    runner = ci.get("runner") or (
        ["self-hosted", "linux", f"gpu-{gpus}"] if gpus else "ubuntu-24.04"
    )
    items = (str(item) for value in variant.values() for item in _items(value))
    name = "-".join([flow.name, profile.name, *items])
    return {
        "name": _NOT_IN_NAMES.sub("_", name)[:_NAME_CHARACTERS],
        "session": session,
        "profile": profile.name,
        "args": [*(word for name, value in named.items() for word in _words(name, value)), *words],
        "gpus": gpus,
        "runner": [*([runner] if isinstance(runner, str) else runner), *ci.get("labels", ())],
        "timeout": math.ceil(minutes) + _INSTALL_MINUTES,
    }


def _parsed(flow: Flow, words: Sequence[str]) -> dict[str, Any]:
    """Return the flags that every job is to get, or refuse them if this flow cannot take them."""
    try:
        named = Parser(flow.flags()).parse(words)
    except Exception as error:  # typer does not name the class of a wrong call
        raise InputError(f"{flow.name} cannot take the flags after --: {error}") from None
    if "profile" in named:
        raise InputError("give --profile before --, as it chooses the jobs")
    return named


def _words(name: str, value: object) -> list[str]:
    """Return the command-line words that give a flag this value."""
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [f"{flag(name)}={item}" for item in _items(value)]


def _items(value: object) -> list[object]:
    """Return the values of a flag, of which a repeatable one has several."""
    return value if isinstance(value, list) else [value]


def _name_apart(entries: list[dict[str, Any]]) -> None:
    """Number the jobs that share a name, as their artifacts could not both be uploaded."""
    taken: set[str] = set()
    for entry in entries:
        numbered = (f"{entry['name']}-{number}" for number in itertools.count(2))
        entry["name"] = next(
            n for n in itertools.chain([entry["name"]], numbered) if n not in taken
        )
        taken.add(entry["name"])


def matrix(
    flows: Collection[str],
    profiles: Collection[str],
    min_gpus: int,
    max_gpus: int | None,
    words: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the matrix of CI jobs for these flows and profiles, or for all if none is named.

    A GPU profile gets no job for a flow that would use no GPU. A profile that shares one GPU gets
    none for a flow without a fleet. Each job's run also gets ``words``.
    """
    project = read_project()
    for name in profiles:
        profile_named(project, name)
    names = dict.fromkeys([*reversed(project.built_in), *project.profiles])
    usual = [name for name in names if not project.profiles[name].ci.get("opt_in")]
    chosen = [project.profiles[name] for name in names if name in (profiles or usual)]
    entries = [
        entry
        for session, flow in (
            (name, find_flow(name)) for name in dict.fromkeys(flows or list_flows())
        )
        for profile in filter(flow.takes, chosen)
        if flow.fleet is not None or not profile.fleet.get("share_gpus")
        if profile.fleet.get("engine") != "sim" or all(part.runs_simulated for part in flow.uses)
        for variant in flow.variants.get(profile.device, [{}])
        if (entry := _entry(session, flow, profile, variant, words))["gpus"]
        or profile.device == "cpu"
    ]
    for name in flows:
        if all(find_flow(name).variants.get(device) == [] for device in ("cpu", "cuda")):
            raise InputError(f"{name} has no job under any profile; take it out of --flow")
    _name_apart(entries)
    kept = [
        e for e in entries if e["gpus"] >= min_gpus and (max_gpus is None or e["gpus"] <= max_gpus)
    ]
    if not kept:  # an empty matrix would run nothing, and might pass for green
        raise InputError(
            "no flow and profile match these filters; `splitrig matrix` lists the usual jobs"
        )
    return {"include": kept}
