"""Turns a failing round into the data of a script that needs no splitrig."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from splitrig.conformance._fleets.configurations import Configuration, engine_env
from splitrig.conformance._fleets.planning import adapter_folders, plan_spec
from splitrig.conformance._follow_ups.script import outline
from splitrig.conformance._known.entry import WRONG_TOKENS
from splitrig.conformance._plugin import census, faults
from splitrig.conformance._requests.steps import (
    GENERATE,
    Kill,
    Pause,
    Step,
    Switch,
    changes_weights,
    sends_in,
    tags_of,
)
from splitrig.envhelpers import UnfitError
from splitrig.flows import Run
from splitrig.pdserver import FleetSpec
from splitrig.pdserver.seams import ProcessPlan, engine_of, portable_settings

FORMAT = 1
MOST_BYTES = 2**28  # a larger model is named, and not copied

_LOOK_FOR = {
    "no answer": ("died", "hang", "stuck", "stranded"),
    "an error": ("error", "abort_as_error", "unfinished"),
    "wrong tokens": (
        *("logprob", *WRONG_TOKENS, "window_too_short", "logit_bias_ignored"),
        *("penalty_late", "penalty_forgotten", "temperature_ignored"),
    ),
}
_NOT_CARRIED = (census.VARIABLE, faults.VARIABLE, "SGLANG_CPU_OMP_THREADS_BIND")
_ATTEMPTS, _ATTEMPTS_WITH_A_PAUSE = 4, 20
_ON_A_CPU = (
    "On a CPU, stock SGLang lacks kernels. Install splitrig[engine], whose plugins put plain torch "
    "in their place, and run this with that Python."
)


def obstacle(configuration: Configuration, steps: Sequence[Step]) -> str:
    """Say why no script could play a round from outside the engines, or return an empty text."""
    sends = sends_in(list(steps))
    obstacles = {
        "makes a write or a message fail inside an engine": any(send.fault for send in sends),
        "aborts a request in one queue of an engine": any(s.aborts or s.hang_up_in for s in sends),
        "waits for a timeout": any(s.gateway.alone or s.gateway.unreachable for s in sends),
        "kills an engine or switches its role": any(isinstance(s, Kill | Switch) for s in steps),
        "loads other weights": changes_weights(steps),
        "sends during a pause": any(isinstance(s, Pause) and s.meanwhile for s in steps),
        "needs a server that encodes images": configuration.encoder,
    }
    return next((f"it {text}" for text, holds in obstacles.items() if holds), "")


def symptom(
    kind: str, steps: Sequence[Step], got: Sequence[Any], right: Sequence[Any] | None
) -> dict[str, Any] | None:
    """Return what the script is to look for, or None if a client cannot see this fault.

    ``got`` has the fleet's replies, and ``right`` those of an unsplit engine that was right.
    """
    sends = sends_in(list(steps))
    look_for = next((name for name, kinds in _LOOK_FOR.items() if kind in kinds), None)
    plain = all(
        send.path == GENERATE and not tags_of(send) & {"text", "list", "grammar", "adapter"}
        for send in sends
    )
    may_refuse = any(send.too_long_for or send.gateway.clashes for send in sends)
    if look_for == "an error" and may_refuse:
        return None
    if look_for and (plain or look_for != "wrong tokens"):
        # A request that kills or hangs an engine may be fixed by refusing it, with a status of 4xx.
        return {"look_for": look_for, "may_refuse": may_refuse or kind in ("died", "hang")}
    expected = [
        {path: due.get(path, "absent") for path in {**due, **own} if due.get(path) != own.get(path)}
        for own, due in zip(map(outline, got), map(outline, right or ()), strict=False)
    ]
    found = {"look_for": "other fields", "may_refuse": may_refuse, "expected": expected}
    return found if any(expected) else None


def copy_models(run: Run, configuration: Configuration, folder: Path) -> dict[str, str]:
    """Copy the model, its draft and its adapters into a folder. Return each one's new name."""
    spec = plan_spec(run, configuration)
    draft = spec.engine_flag("decode", "--speculative-draft-model-path")
    sources = {"model": Path(spec.model)} | ({"draft": Path(draft)} if draft else {})
    sources |= {f"adapter-{n}": path for n, path in adapter_folders(run, configuration).items()}
    names = {}
    for name, source in sources.items():
        if source.is_dir() and sum(f.stat().st_size for f in source.glob("*")) <= MOST_BYTES:
            shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns(".*"))
            names[str(source)] = name
    return {str(spec.model): str(run.job.spec.model)} | names


def case_of(
    run: Run, configuration: Configuration, steps: Sequence[Step], names: dict[str, str]
) -> dict[str, Any]:
    """Return the engines and the steps of a case. ``names`` replaces the paths of its models."""
    own = plan_spec(run, configuration)
    overlap = own.device != "cpu" if own.overlap is None else own.overlap
    engines = {}
    for device in ("cuda", "cpu"):
        fields: dict[str, Any] = {"device": device, "share_gpus": device == "cuda"}
        spec = plan_spec(run, configuration, fields | {"overlap": overlap})
        try:
            engines[device] = _engines(run, spec, names)
        except UnfitError:  # there are no kernels for it on a CPU
            continue
    timed = any(isinstance(step, Pause) for step in steps)
    return {
        "format": FORMAT,
        "model": names[str(own.model)],
        "copied": names[str(own.model)] == "model",
        "engines": engines,
        "router_args": [*own.router_args, *(["--mini-lb"] if own.router == "mini" else [])],
        "on_a_cpu": _ON_A_CPU if "cpu" in engines else "This model needs one.",
        "attempts": _ATTEMPTS_WITH_A_PAUSE if timed else _ATTEMPTS,
        "steps": msgspec.to_builtins(steps),
    }


def _engines(run: Run, spec: FleetSpec, names: dict[str, str]) -> dict[str, Any]:
    """Return the arguments and variables of prefill, of decode, and of one unsplit engine."""
    engines: dict[str, Any] = {}
    for role in ("prefill", "decode"):
        args, env = portable_settings(spec, run.placement.host_for(spec), role)
        args = ["--model-path", str(spec.model), *args]
        for path, name in names.items():
            args = [word.replace(path, name) for word in args]
        ranks = dataclasses.replace(spec, device="cuda").gpu_roles()
        if role == "decode" and spec.device == "cuda" and ranks["prefill"] + ranks[role] > 2:
            args += ["--base-gpu-id", str(ranks["prefill"])]
        dropped = {*_NOT_CARRIED, *(engine_env("cpu").keys() - engine_env(spec.device).keys())}
        env = {name: value for name, value in env.items() if name not in dropped}
        engines[role] = {"args": args, "env": env}
    alone = engine_of(spec).unsplit(ProcessPlan("decode", tuple(engines["decode"]["args"])))
    return engines | {"unsplit": engines["decode"] | {"args": list(alone.argv)}}
