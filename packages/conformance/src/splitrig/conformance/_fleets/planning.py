"""Turns a configuration into the plan of its fleet, for one run's model, flags and host."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from splitrig.conformance._fleets.architectures import traits_of
from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._plugin import probes
from splitrig.envhelpers import UnfitError
from splitrig.flows import Run
from splitrig.pdserver import FleetSpec
from splitrig.pdserver.seams import FleetPlan, Release

Tree = Mapping[str, Any]  # the fields of a FleetSpec that name another SGLang than the run's


def applying(
    run: Run, chosen: Sequence[Configuration], named: Iterable[str]
) -> list[Configuration]:
    """Drop the built-in configurations that cannot serve the user's model, and were not named.

    If none would be left, all stay, so that the run says of each why it cannot be played.
    """

    def fits(one: Configuration) -> bool:
        if one.model and "model" in run.job.named:
            return bool(one.fits) and not _misfit(run, one)
        return True

    return [one for one in chosen if one.name in named or one.users or fits(one)] or list(chosen)


def _misfit(run: Run, configuration: Configuration) -> str:
    """Say why a configuration cannot serve the model that the user named, if it cannot."""
    named = run.job.named.get("model")
    if not (configuration.model and named) or configuration.model == str(named):
        return ""
    if not configuration.fits:
        return "it serves a model of its own, and --model names another"
    fits = configuration.fits in traits_of(run.config_of(run.model))
    return "" if fits else f"it is for a model with {configuration.fits}"


def adapter_folders(run: Run, configuration: Configuration) -> dict[str, Path]:
    """Return where a configuration's LoRA adapters are to be, by name."""
    return {
        name: run.work / "adapters" / configuration.name / name for name in configuration.adapters
    }


def hits_file(run: Run) -> Path:
    """Return the file in which a lane's fleet marks the changed statements that it executes."""
    return run.work / "hits" / f"fleet.{run.placement.prefix.replace('/', '.')}"


def plan_spec(run: Run, configuration: Configuration, tree: Tree | None = None) -> FleetSpec:
    """Return the spec of a configuration's fleet, with the fields of ``tree`` if it is given.

    Raises ``UnfitError`` if this run cannot have that fleet.
    """
    if why := _misfit(run, configuration):
        raise UnfitError(why)
    own = configuration.model and "model" not in run.job.named
    model, more = run.other_model(configuration.model) if own else run.model, []
    if configuration.draft_model:
        more += ["--speculative-draft-model-path", str(run.other_model(configuration.draft_model))]
    if adapters := adapter_folders(run, configuration):
        more += ["--enable-lora", "--lora-paths", *(f"{n}={path}" for n, path in adapters.items())]
    spec = configuration.spec(dataclasses.replace(run.spec, **tree or {}), model, more)
    if why := configuration.overridden_in(spec):
        raise UnfitError(why)
    changes: dict[str, Any] = {}
    env = {probes.HITS: str(hits_file(run))} if probes.PLACES in spec.prefill_env else {}
    for role in configuration.dp_attention:
        flags = release_of(run, tree).attention_dp_args(2)
        changes[f"{role}_args"] = [*flags, *getattr(spec, f"{role}_args")]
    if configuration.storage:  # or they would write to /tmp, and leave it there
        folder = run.work / "storage" / run.placement.prefix
        env["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(folder)
    changes |= {key: env | {**getattr(spec, key)} for key in ("prefill_env", "decode_env")}
    if configuration.other_backend:
        if spec.transfer != "auto":
            raise UnfitError(f"{spec.transfer} was asked for")
        changes["transfer"] = "mooncake" if run.placement.host.backend == "nixl" else "nixl"
    return dataclasses.replace(spec, **changes)


def release_of(run: Run, tree: Tree | None) -> Release:
    """Return the known release that is nearest to a tree of SGLang, or to the run's own."""
    return run.placement.host_for(dataclasses.replace(run.spec, **tree or {})).install.release


def plan_fleet(run: Run, spec: FleetSpec, encoder: str | None = None) -> FleetPlan:
    """Plan a fleet, whose prefill has its images encoded at this URL if one is given."""
    if encoder:
        args = ["--language-only", "--encoder-urls", encoder, *spec.prefill_args]
        spec = dataclasses.replace(spec, prefill_args=args)
    return run.plan_for(spec)
