"""Trains against a prefill/decode fleet with delta weight sync, and judges from outside."""

import dataclasses
from pathlib import Path
from typing import Any

from splitrig import weightsync
from splitrig.envhelpers import InputError
from splitrig.flows._assets.prompts import read_prompts
from splitrig.flows._builtin import _weight_checks as checks
from splitrig.flows._checks.oracle import (
    Reference,
    describe_engines,
    in_float32,
    kv_transfer,
    probe,
)
from splitrig.flows._core.flow import Flow, Job, Progress, profile_model
from splitrig.flows._core.parameters import FLEET, flag
from splitrig.flows._core.run import Run
from splitrig.flows._core.serving import (
    fleet_gpus,
    fleet_spec,
    on_engine_hosts,
    plan_serving,
    require_fleet,
    serving,
)
from splitrig.flows._trainers.slime import assets, installation
from splitrig.flows._trainers.slime import trainer as slime
from splitrig.flows._trainers.training import (
    ROLLOUTS,
    BuiltinTrainer,
    Folders,
    Trainer,
    require_builtin,
    validate_builtin,
)
from splitrig.pdserver import Fleet, FleetError
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._fleet.fleet import FleetPlan
from splitrig.pdserver._fleet.spec import Plugin
from splitrig.weightsync import _sglang_plugin

_PULL_WEIGHTS = Plugin(
    "splitrig_pull_weights", Path(_sglang_plugin.__file__), {"sglang.srt.plugins": "register"}
)
_WEIGHTS_SECONDS = 1800


def _on_slime(job: Job) -> bool:
    return job.profile.name == "slime"


def _for_fleet(job: Job) -> Job:
    return installation.with_its_engines(job) if _on_slime(job) else job


def _parts(run: Run) -> tuple[FleetPlan, Trainer, Reference]:
    folders = Folders.of(run)
    env = weightsync.plugin_environment(folders.deltas, folders.local, run.job.environ)
    if run.job.simulated_engine:
        env["SPLITRIG_SIM_PULL"] = f"{_sglang_plugin.__name__}:handle"
    spec = fleet_spec(_for_fleet(run.job), run.model, prefill_env=env, decode_env=env)
    planned = plan_serving(run, spec, [_PULL_WEIGHTS], shared=run.work)
    kind = slime.SlimeTrainer if _on_slime(run.job) else BuiltinTrainer
    return planned, kind(run, planned, folders), Reference(run, planned.sites["router"].host)


def plan(run: Run) -> list[ProcessPlan]:
    planned, trainer, reference = _parts(run)
    return [*planned.processes, *trainer.plans, *reference.plans]


def drive(run: Run) -> None:
    planned, trainer, reference = _parts(run)
    folders = Folders.of(run)
    reference.start()
    with trainer.started(), serving(run, planned) as fleet:
        run.step("probing the first weights")
        engines = describe_engines(run, fleet)
        run.see("engines", engines)
        first = probe(run, fleet)
        run.see("probes", first)
        by_logprobs = in_float32(engines) and trainer.exports is not None
        if not by_logprobs:
            run.see("sums_first", _weight_sums(run, fleet))

        trainer.train()

        run.step("probing the last weights")
        run.see("engines_after", describe_engines(run, fleet))
        last = probe(run, fleet, like=first)
        run.see("probes_after", last)
        run.see("deltas", _inspect_deltas(folders.deltas))
        if trainer.exports:
            export = trainer.exports / f"v{ROLLOUTS}"
            run.see("checkpoints", _compare(run, export, "the trainer's last export"))
        if by_logprobs:
            versions = {"before": ROLLOUTS - 1, "last": ROLLOUTS}
            trained = {label: folders.exports / f"v{n}" for label, n in versions.items()}
        else:
            replay = _replay(run, folders)
            trained = {"last": replay}
            if not trainer.exports:
                source = "the base plus the published deltas, replayed against their checksums"
                run.see("checkpoints", _compare(run, replay, source))
            _see_fresh_load(run, fleet, replay)

    run.step("asking the reference model")
    answers = reference.logprobs({"base": run.model, **trained}, [*first, *last])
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


def _digests(folder: Path) -> dict[str, str] | str:
    """A checkpoint's digests, or why it has none."""
    try:
        return weightsync.checkpoint_digests(folder)
    except weightsync.DeltaError as error:
        return str(error)


def _compare(run: Run, expected: Path, source: str) -> dict[str, Any]:
    local = Folders.of(run).local
    hosts, wanted = on_engine_hosts(run, _digests, local), _digests(expected)
    for host, found in (*hosts.items(), ("", wanted)):
        if isinstance(found, str):
            return {"error": f"on {host}, {found}" if host else found}
    held = {"hosts": hosts} if run.cluster else {"local": hosts[""]}
    return {"local_dir": local, **held, "expected": wanted, "expected_from": source}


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


def _replay(run: Run, folders: Folders) -> Path:
    run.step("replaying the deltas")
    replay = run.work / "replay"
    try:
        run.watch.call(
            lambda: weightsync.pull(run.model, folders.deltas, replay, ROLLOUTS), None, "the replay"
        )
    except weightsync.DeltaError as error:
        run.see("checkpoints", {"error": f"the published deltas do not replay: {error}"})
        raise FleetError(f"the published deltas do not replay: {error}") from error
    return replay


def _see_fresh_load(run: Run, fleet: Fleet, replay: Path) -> None:
    """Record what each engine holds now, and after loading our own replay of the deltas."""
    run.see("sums_last", _weight_sums(run, fleet))

    def load() -> None:
        for engine in fleet.engines:
            body = {"model_path": str(replay)}
            engine.client.post("/update_weights_from_disk", body, timeout=_WEIGHTS_SECONDS)

    run.watch.call(load, None, "the engines to load the replay")
    run.see("sums_fresh", _weight_sums(run, fleet))


def _lacks(job: Job) -> list[str]:
    if not _on_slime(job):
        return []
    missing = installation.lacks(job)
    if job.options.profile:
        return [] if job.dry else missing
    return missing or (["must be named to run on the simulator"] if job.simulated_engine else [])


def _validate(job: Job) -> None:
    if _on_slime(job):
        slime.validate(job)
    else:
        validate_builtin(job)
        for name in sorted(installation.OPTIONS & job.options.given().keys()):
            raise InputError(f"{flag(name)} is for --profile slime, not {job.profile.name}")
    if job.options.prompts:
        read_prompts(job.options.prompts)


def _require(job: Job) -> None:
    if _on_slime(job):
        installation.require(job, "ray")
    require_fleet(_for_fleet(job))
    if not _on_slime(job):
        require_builtin(job)


def _prepare(job: Job, progress: Progress) -> None:
    if _on_slime(job):
        assets.prepare(job, progress)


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
    profiles=("slime", "gpu", "cpu"),
    options=FLEET | installation.OPTIONS | {"prompts", "launcher", "train_arg"},
    minutes=30,
    gpus=lambda job: {"train": job.profile.train_gpus, **fleet_gpus(job)},
    model=profile_model,
    lacks=_lacks,
    require=_require,
    validate=_validate,
    prepare=_prepare,
)
