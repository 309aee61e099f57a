"""``external_pd``: trains against a prefill/decode fleet, and checks that the weights arrive."""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from splitrig import weightsync
from splitrig.flows import Run, Trainer, Training, flow
from splitrig.flows._builtin import _weight_checks as checks
from splitrig.flows.checks import (
    Probed,
    Reference,
    Restart,
    Rewards,
    begun_versions,
    describe_engines,
    dtype_of,
    experts_replayed,
    kv_transfer,
    learns,
    matrices_updated,
    origins_of,
    probe,
    read_back,
    replay,
    restart_caught_up,
    resumed_samples,
    review_samples,
    steps_bounded,
    task_rewards,
    trainer_agrees,
    versions_whole,
)
from splitrig.pdserver import Client, Fleet, FleetError, Generation

T = TypeVar("T")

_WEIGHTS_SECONDS = 1800
_NO_SPREAD = (
    "in no group did the samples' rewards differ, so every advantage was 0 and nothing could be "
    "learnt from them. Use --learn, or a model and a reward that tell replies apart"
)


@flow(fleet={}, uses=[Trainer, Reference, Restart], minutes=30)
def external_pd(run: Run) -> None:
    """Train by RL against a prefill/decode fleet, and test that the new weights arrive."""
    trainer, reference = run.use(Trainer), run.use(Reference)
    exports, versions = trainer.exports, trainer.schedule.last
    with run.fleet() as fleet:
        run.step("probing the first weights")
        engines, first = describe_engines(run, fleet), probe(run, fleet)
        run.see(Probed(engines, first))
        untaught = task_rewards(run, fleet, reference.model) if trainer.learn else []
        sums = [_weight_sums(run, fleet)]

        training = _train(run, fleet)

        run.step("probing the last weights")
        last = probe(run, fleet, like=first)
        run.see(_trained(run, fleet, training, last))
        if trainer.learn:
            run.see(Rewards(untaught, task_rewards(run, fleet, reference.model)))
        sums.append(_weight_sums(run, fleet))
        by_deltas = trainer.schedule.sync == "delta"
        run.step("replaying the deltas" if by_deltas else "reading the versions back")
        trained = {"last": _replay(run, training, versions)}
        run.see(_compare(run, trained["last"]))
        load = partial(Client.update_weights, checkpoint=trained["last"])
        _ask_engines(run, fleet, load, "load the last checkpoint")
        sums.append(_weight_sums(run, fleet))

    run.step("asking the reference model")
    run.see(reference.review(first, dtype := dtype_of(engines)))
    review_samples(run, training, dtype)
    # Logprobs hide a step that is rounded, or that is taken on a task already learnt.
    if exports and dtype == "float32" and not trainer.learn:
        trained["before"] = exports / f"v{versions - 1}" if versions > 1 else run.model
    right = reference.logprobs_by(trained, last)
    run.see(checks.Served(right, reference.review(last, dtype, trained["last"]), *sums))


external_pd.check(kv_transfer)
external_pd.check(checks.deltas_published)
external_pd.check(versions_whole)
external_pd.check(checks.engines_at_version)
external_pd.check(checks.checkpoint_exact)
external_pd.check(checks.serves_new_weights)
external_pd.check(trainer_agrees)
external_pd.check(steps_bounded)
external_pd.check(learns, when="learn")
external_pd.check(matrices_updated)
external_pd.check(resumed_samples)
external_pd.check(experts_replayed)
external_pd.check(restart_caught_up, when="fault")


def _train(run: Run, fleet: Fleet) -> Training:
    """Train, and record what stood in for SGLang. If training fails, raise its failure."""
    trainer = run.use(Trainer)
    try:
        with run.use(Restart).during(run, fleet):
            training = trainer.train(run)
    finally:
        if stand_ins := trainer.journal(run).stand_ins:
            run.note("stand-ins", "; ".join(stand_ins))
    if training.failure:
        with contextlib.suppress(FleetError):  # what it had sent may show why it failed
            if begun := begun_versions(run):
                _replay(run, training, begun)
        raise training.failure
    if not training.has_spread:
        run.warn(_NO_SPREAD)
    return training


def _trained(run: Run, fleet: Fleet, training: Training, last: list[Generation]) -> checks.Trained:
    """Return which versions served the rollouts, as the trainer says and as the engines do."""
    trainer = run.use(Trainer)
    schedule, journal, rollouts = trainer.schedule, trainer.journal(run), training.rollouts
    said = [[v for sample in each for v in sample.weight_versions or [None]] for each in rollouts]
    # A rollout that runs on by itself may also have tokens of the version made meanwhile.
    newest = schedule.newest_after if schedule.carries_over else schedule.due
    seen = checks.Trained(
        describe_engines(run, fleet),
        last,
        said,
        schedule.last,
        due=list(map(newest, range(schedule.rollouts))),
        older_allowed=schedule.carries_over,
    )
    if not journal.answers["decode"]:  # the simulator keeps no journal
        return seen
    origins, untraced = origins_of(run, training)
    return dataclasses.replace(seen, origins=origins, loaded=journal.loaded, untraced=untraced)


def _inspect(source: Path, version: int) -> dict[str, Any]:
    """Return the facts of one published delta, or the error that reading it gave."""
    try:
        return dataclasses.asdict(weightsync.inspect_delta(source, version))
    except weightsync.DeltaError as error:
        return {"error": str(error)}


def _digests(folder: Path) -> dict[str, str] | str:
    """Return the digest of each tensor in a checkpoint, or the error's text if it is unreadable."""
    try:
        return weightsync.checkpoint_digests(folder)
    except weightsync.DeltaError as error:
        return str(error)


def _compare(run: Run, replayed: Path) -> checks.Checkpoints:
    """Return the tensor digests of the checkpoint that the engines got, and of the expected one."""
    trainer = run.use(Trainer)
    sync, last = trainer.schedule.sync, trainer.schedule.last
    expected, source = (
        replayed,
        "the base plus the published deltas, replayed against their checksums",
    )
    if trainer.exports:
        expected, source = trainer.exports / f"v{last}", "the trainer's last export"
    if sync == "delta":
        loaded = str(trainer.local)
        found = run.placement.on_engine_hosts(_digests, trainer.local, _WEIGHTS_SECONDS)
    else:
        loaded = str(trainer.deltas / f"weight_v{last:06}") if sync == "disk" else ""
        if not trainer.exports:
            return checks.Checkpoints(local_dir=loaded, sole=True)
        found = {"": _digests(replayed)}
    hosts = {}
    for host, digests in found.items():
        if isinstance(digests, str):
            return checks.Checkpoints(f"on {host}, {digests}" if host else digests)
        hosts[host] = digests
    if isinstance(wanted := _digests(expected), str):
        return checks.Checkpoints(wanted)
    return checks.Checkpoints("", loaded, hosts, wanted, source)


def _ask_engines(run: Run, fleet: Fleet, ask: Callable[..., T], what: str) -> dict[str, T]:
    """Call ``ask`` with each engine's client, one at a time because each takes memory for it."""
    return {
        engine.name: run.watch.call(
            partial(ask, engine.client, timeout=_WEIGHTS_SECONDS),
            _WEIGHTS_SECONDS,
            f"{engine.name} to {what}",
        )
        for engine in fleet.engines
    }


def _weight_sums(run: Run, fleet: Fleet) -> checks.Sums:
    """Return each engine's checksums of its tensors."""
    return _ask_engines(run, fleet, Client.weight_checksums, "checksum its weights")


def _replay(run: Run, training: Training, versions: int) -> Path:
    """Rebuild each version from what was published or received, and return the last checkpoint.

    Whether each is whole, and how far it moved the weights, is recorded as evidence.
    """
    trainer, folder = run.use(Trainer), run.work / "replay"
    schedule = trainer.schedule
    published = range(1, versions + 1) if schedule.sync == "delta" else ()
    deltas = {str(version): _inspect(trainer.deltas, version) for version in published}
    # The last version must bring a change, or nothing shows that new weights can arrive.
    still = min(schedule.newest_after(training.still), schedule.last - 1)
    run.see(checks.Published(deltas, versions, schedule.sync, still))
    try:
        source, model = read_back(run, versions, still), run.use(Reference).model
        run.see(replay(run, source, folder, versions, training, schedule.steps, model))
    except FleetError as error:
        run.see(checks.Checkpoints(str(error)))
        raise
    return folder
