"""Trains against a prefill/decode fleet with delta weight sync, and judges from outside."""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any

from splitrig import weightsync
from splitrig.envhelpers import UnfitError
from splitrig.flows._flow import Flow, Job, profile_model
from splitrig.flows._flows import _weight_checks as checks
from splitrig.flows._flows._training import ROLLOUTS, BuiltinTrainer, Folders, trainer_refusals
from splitrig.flows._options import FLEET
from splitrig.flows._oracle import Reference, describe_engines, in_float32, kv_transfer, probe
from splitrig.flows._prompts import read_prompts
from splitrig.flows._run import Run
from splitrig.flows._serving import fleet_gpus, fleet_spec, plan_serving, require_fleet, serving
from splitrig.pdserver import Fleet
from splitrig.pdserver._fleet import FleetPlan
from splitrig.pdserver._plan import ProcessPlan
from splitrig.pdserver._spec import Plugin
from splitrig.weightsync import _sglang_plugin

_PULL_WEIGHTS = Plugin(
    "splitrig_pull_weights", Path(_sglang_plugin.__file__), {"sglang.srt.plugins": "register"}
)
_WEIGHTS_SECONDS = 1800


def _parts(run: Run) -> tuple[FleetPlan, BuiltinTrainer, Reference]:
    folders = Folders.of(run)
    env = weightsync.plugin_environment(folders.deltas, folders.local, run.job.environ)
    if run.job.simulated_engine:
        env["SPLITRIG_SIM_PULL"] = f"{_sglang_plugin.__name__}:handle"
    spec = fleet_spec(run.job, run.model, prefill_env=env, decode_env=env)
    planned = plan_serving(run, spec, [_PULL_WEIGHTS])
    trainer = BuiltinTrainer(run, planned, folders)
    return planned, trainer, Reference(run, planned.sites["router"].host)


def plan(run: Run) -> list[ProcessPlan]:
    planned, trainer, reference = _parts(run)
    return [*planned.processes, *trainer.plans, *reference.plans]


def drive(run: Run) -> None:
    planned, trainer, reference = _parts(run)
    folders = Folders.of(run)
    trainer.start()
    reference.start()
    with trainer_refusals(), serving(run, planned) as fleet:
        run.step("probing the first weights")
        engines = describe_engines(run, fleet)
        run.see("engines", engines)
        first = probe(run, fleet)
        run.see("probes", first)
        by_logprobs = in_float32(engines)
        if not by_logprobs:
            run.see("sums_first", _weight_sums(run, fleet))

        trainer.train()

        run.step("probing the last weights")
        run.see("engines_after", describe_engines(run, fleet))
        last = probe(run, fleet, like=first)
        run.see("probes_after", last)
        run.see("deltas", _inspect_deltas(folders.deltas))
        run.see("checkpoints", _compare(folders.local, folders.exports / f"v{ROLLOUTS}"))
        if not by_logprobs:
            _see_fresh_load(run, fleet, folders)

    run.step("asking the reference model")
    checkpoints = {"base": run.model}
    if by_logprobs:
        checkpoints["before"] = folders.exports / f"v{ROLLOUTS - 1}"
        checkpoints["last"] = folders.exports / f"v{ROLLOUTS}"
    answers = reference.logprobs(checkpoints, [*first, *last])
    run.see("reference", answers.pop("base")[: len(first)])
    run.see("reference_after", {label: rows[len(first) :] for label, rows in answers.items()})


def _inspect_deltas(source: Path) -> dict[int, dict[str, Any]]:
    found = {}
    for version in range(1, ROLLOUTS + 1):
        try:
            found[version] = dataclasses.asdict(weightsync.inspect_delta(source, version))
        except weightsync.DeltaError as error:
            found[version] = {"error": str(error)}
    return found


def _compare(local: Path, expected: Path) -> dict[str, Any]:
    try:
        return {
            "local_dir": local,
            "local": weightsync.checkpoint_digests(local),
            "expected": weightsync.checkpoint_digests(expected),
            "expected_from": "the trainer's last export",
        }
    except weightsync.DeltaError as error:
        return {"error": str(error)}


def _weight_sums(run: Run, fleet: Fleet) -> dict[str, dict[str, str]]:
    def ask() -> dict[str, dict[str, str]]:
        sums = {}
        for engine in fleet.engines:
            body = {"action": "checksum"}
            ranks = engine.client.post("/weights_checker", body, timeout=_WEIGHTS_SECONDS)["ranks"]
            sums[engine.name] = {
                f"{rank}/{tensor}": value
                for rank, held in enumerate(ranks)
                for tensor, value in held["checksums"].items()
            }
        return sums

    return run.watch.call(ask, None, "the engines' checksums")


def _see_fresh_load(run: Run, fleet: Fleet, folders: Folders) -> None:
    """Record what each engine holds now, and after loading our own replay of the deltas."""
    run.see("sums_last", _weight_sums(run, fleet))
    run.step("replaying the deltas")
    replay = run.work / "replay"

    def load() -> None:
        weightsync.pull(run.model, folders.deltas, replay, ROLLOUTS)
        for engine in fleet.engines:
            body = {"model_path": str(replay)}
            engine.client.post("/update_weights_from_disk", body, timeout=_WEIGHTS_SECONDS)

    run.watch.call(load, None, "the engines to load the replay")
    run.see("sums_fresh", _weight_sums(run, fleet))


def _require(job: Job) -> None:
    require_fleet(job)
    if not job.simulated_engine and importlib.util.find_spec("transformers") is None:
        raise UnfitError("the trainer needs torch and transformers: install splitrig[engine]")


FLOW = Flow(
    name="external_pd",
    summary="RL training against a prefill/decode fleet, with delta weight sync",
    drive=drive,
    plan=plan,
    checks={
        "kv_transfer": kv_transfer,
        "deltas_published": checks.deltas_published,
        "engines_at_version": checks.engines_at_version,
        "checkpoint_exact": checks.checkpoint_exact,
        "serves_new_weights": checks.serves_new_weights,
    },
    options=FLEET | {"prompts"},
    minutes=30,
    gpus=lambda job: {"train": job.profile.train_gpus, **fleet_gpus(job)},
    model=profile_model,
    require=_require,
    validate=lambda job: job.options.prompts and read_prompts(job.options.prompts),
)
