"""Trains against a prefill/decode fleet with delta weight sync, and judges from outside."""

import dataclasses
import sys
from functools import partial
from pathlib import Path
from typing import Any

from splitrig import weightsync
from splitrig.flows import Run, Trainer, flow
from splitrig.flows._builtin import _weight_checks as checks
from splitrig.flows.checks import (
    Probed,
    Reference,
    describe_engines,
    dtype_of,
    kv_transfer,
    probe,
)
from splitrig.pdserver import Fleet, FleetError
from splitrig.pdserver.seams import ProcessPlan, log_tail

_WEIGHTS_SECONDS = 1800


@flow(fleet={}, uses=[Trainer, Reference], minutes=30)
def external_pd(run: Run) -> None:
    """RL training against a prefill/decode fleet, with delta weight sync."""
    trainer = run.use(Trainer)
    exports, last_version, sums = trainer.exports, trainer.rollouts, []
    with run.fleet() as fleet:
        run.step("probing the first weights")
        engines, first = describe_engines(run, fleet), probe(run, fleet)
        run.see(Probed(engines, first))
        if not (exports and dtype_of(engines) == "float32"):
            sums.append(_weight_sums(run, fleet))

        carried = trainer.train(run)

        run.step("probing the last weights")
        last = probe(run, fleet, like=first)
        run.see(checks.Trained(describe_engines(run, fleet), last, carried))
        versions = range(1, last_version + 1)
        run.see(checks.Published({str(n): _inspect(trainer.deltas, n) for n in versions}))
        if exports:
            run.see(_compare(run, exports / f"v{last_version}", "the trainer's last export"))
        if exports and not sums:
            trained = {
                "before": exports / f"v{last_version - 1}",
                "last": exports / f"v{last_version}",
            }
        else:
            trained = {"last": _replay(run, trainer)}
            if not exports:
                source = "the base plus the published deltas, replayed against their checksums"
                run.see(_compare(run, trained["last"], source))
            sums.append(_weight_sums(run, fleet))
            _ask_engines(run, fleet, "/update_weights_from_disk", model_path=str(trained["last"]))
            sums.append(_weight_sums(run, fleet))

    run.step("asking the reference model")
    reference, dtype = run.use(Reference), dtype_of(engines)
    run.see(reference.review(first, dtype))
    right, review = (
        reference.logprobs_by(trained, last),
        reference.review(last, dtype, trained["last"]),
    )
    run.see(checks.Served(right, review, *sums))


external_pd.check(kv_transfer)
external_pd.check(checks.deltas_published)
external_pd.check(checks.engines_at_version)
external_pd.check(checks.checkpoint_exact)
external_pd.check(checks.serves_new_weights)


def _inspect(source: Path, version: int) -> dict[str, Any]:
    try:
        return dataclasses.asdict(weightsync.inspect_delta(source, version))
    except weightsync.DeltaError as error:
        return {"error": str(error)}


def _digests(folder: Path) -> dict[str, str] | str:
    """A checkpoint's digests, or why it has none."""
    try:
        return weightsync.checkpoint_digests(folder)
    except weightsync.DeltaError as error:
        return str(error)


def _compare(run: Run, expected: Path, source: str) -> checks.Checkpoints:
    local, hosts = run.use(Trainer).local, {}
    for host, found in run.placement.on_engine_hosts(_digests, local, _WEIGHTS_SECONDS).items():
        if isinstance(found, str):
            return checks.Checkpoints(f"on {host}, {found}" if host else found)
        hosts[host] = found
    if isinstance(wanted := _digests(expected), str):
        return checks.Checkpoints(wanted)
    return checks.Checkpoints("", str(local), hosts, wanted, source)


def _ask_engines(run: Run, fleet: Fleet, route: str, **body: object) -> dict[str, Any]:
    """One at a time: each takes memory for it."""
    return {
        engine.name: run.watch.call(
            partial(engine.client.post, route, body, timeout=_WEIGHTS_SECONDS),
            _WEIGHTS_SECONDS,
            f"{route} of {engine.name}",
        )
        for engine in fleet.engines
    }


def _weight_sums(run: Run, fleet: Fleet) -> checks.Sums:
    return {
        name: {
            f"{rank}/{tensor}": value
            for rank, held in enumerate(reply["ranks"])
            for tensor, value in held["checksums"].items()
        }
        for name, reply in _ask_engines(run, fleet, "/weights_checker", action="checksum").items()
    }


def _replay(run: Run, trainer: Trainer) -> Path:
    run.step("replaying the deltas")
    replay = run.work / "replay"
    flags = {
        "base": run.model,
        "source": trainer.deltas,
        "local": replay,
        "version": trainer.rollouts,
    }
    argv = (sys.executable, "-P", "-m", "splitrig.flows", "delta", "pull")
    options = (f"--{name}={value}" for name, value in flags.items())
    process = run.start(ProcessPlan("replay", (*argv, *options), run.placement.env()))
    run.watch.excuse(process)  # its failure is the deltas' fault, and no death
    if run.watch.wait(process.exited, _WEIGHTS_SECONDS, "the replay"):
        said = log_tail(process.log).removeprefix("splitrig: ")
        fault = f"the published deltas do not replay: {said}"
        run.see(checks.Checkpoints(fault))
        raise FleetError(fault)
    return replay
