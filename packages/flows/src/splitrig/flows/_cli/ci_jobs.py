"""The CI matrix: one job for each flow and profile."""

import dataclasses
from collections.abc import Collection
from typing import Any

from splitrig.envhelpers import InputError
from splitrig.flows._core.flow import Flow, Job, all_flows, find_flow
from splitrig.flows._core.parameters import Options, flag
from splitrig.flows._core.profiles import PROFILES

_INSTALL_MINUTES = 15
_SLIME_FACTOR = 4  # a 4B model to fetch and convert, and responses 64 times as long


def _entry(flow: Flow, profile: str, variant: dict[str, Any]) -> dict[str, Any]:
    options = dataclasses.replace(Options(), **{"profile": profile, **variant})
    gpus = sum(flow.gpus(Job(flow, PROFILES[profile], options, {}, dry=True)).values())
    runner = ["self-hosted", "linux", f"gpu-{gpus}"] if gpus else ["ubuntu-24.04"]
    minutes = flow.minutes * (_SLIME_FACTOR if profile == "slime" else 1)
    return {
        "name": "-".join([flow.name, profile, *variant.values()]),
        "session": flow.name,
        "profile": profile,
        "args": [f"{flag(name)}={value}" for name, value in options.given().items()],
        "gpus": gpus,
        "runner": runner + (["slime"] if profile == "slime" else []),
        "timeout": minutes + _INSTALL_MINUTES,
    }


def matrix(
    flows: Collection[str], profiles: Collection[str], min_gpus: int, max_gpus: int | None
) -> dict[str, Any]:
    for name in set(profiles) - PROFILES.keys():
        raise InputError(f"there is no profile {name!r}; choose from {', '.join(PROFILES)}")
    entries = [
        _entry(flow, profile, dict(variant))
        for flow in ([find_flow(name) for name in dict.fromkeys(flows)] or all_flows())
        for profile in reversed(flow.profiles)
        if not profiles or profile in profiles
        for variant in flow.variants.get(profile, [{}])
    ]
    kept = [
        e for e in entries if e["gpus"] >= min_gpus and (max_gpus is None or e["gpus"] <= max_gpus)
    ]
    if not kept:  # an empty matrix would run nothing, and might pass for green
        raise InputError("no flow and profile match these filters; `splitrig matrix` lists all")
    return {"include": kept}
