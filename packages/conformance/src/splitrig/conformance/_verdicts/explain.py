"""Follows up on new faults: is each new in this tree, how small can it be, and is it PD's?"""

import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._requests.replay import Replay, write_replay
from splitrig.conformance._requests.steps import Step, does_harm, sends_in
from splitrig.conformance._scenarios import FUZZ
from splitrig.conformance._verdicts.baseline import shared_with
from splitrig.conformance._verdicts.shrink import shrink
from splitrig.conformance._verdicts.suite import FaultyRound, Suite
from splitrig.pdserver import FleetError

_MOST_FUZZ_FINDINGS = 8


def _staged(
    suite: Suite, faulty: Iterable[FaultyRound], tree: Path | None = None, unsplit: bool = False
) -> Iterator[tuple[Stage, FaultyRound]]:
    """Yield each faulty round with a fleet of its configuration, starting each fleet once."""
    for configuration, own in itertools.groupby(faulty, lambda one: one.configuration):
        other = (
            Stage(suite.run, configuration, tree=tree, unsplit=unsplit) if tree or unsplit else None
        )
        with other or suite.stage(configuration) as stage:
            yield from ((stage, one) for one in own)


def compare(suite: Suite, tree: Path) -> None:
    """Play each failing round on the baseline, and keep the faults that it does not have."""
    for stage, one in _staged(suite, suite.faulty, tree):
        suite.run.step(f"{one.outcome.scenario} in {stage.configuration.name} on the baseline")
        theirs, exact = suite.attempt(stage, one.steps).faults, stage.dtype == "float32"
        shared = [fault for fault in one.faults if shared_with(theirs, fault, exact)]
        one.outcome.in_baseline = sorted({fault.kind for fault in shared})
        spoilt = {fault.number for fault in shared}
        one.outcome.sound = [number for number in one.outcome.sound if number not in spoilt]
        one.keep([fault for fault in one.faults if fault not in shared])
    suite.faulty = [one for one in suite.faulty if one.faults]


def explain(suite: Suite, seconds: float) -> None:
    """Shrink the first faulty round of each scenario, save it, and try it on an unsplit engine.

    In fuzzing it takes the first of each kind of fault. Shrinking gets ``seconds`` in all.
    """
    firsts: dict[str, FaultyRound] = {}
    for one in suite.faulty:
        scenario = one.outcome.scenario
        firsts.setdefault(f"{scenario}-{one.faults[0].kind}" if scenario == FUZZ else scenario, one)
    chosen = dict(
        itertools.islice(
            firsts.items(), _MOST_FUZZ_FINDINGS if suite.run.job.flags["fuzz"] else None
        )
    )
    for name, one in chosen.items():
        _save(suite, name, one)  # whole, should the rest of this be interrupted
    deadline, left = time.monotonic() + seconds, len(chosen)
    for name, (stage, one) in zip(chosen, _staged(suite, chosen.values()), strict=True):
        suite.run.step(f"shrinking the failure of {name}")
        share, left = (deadline - time.monotonic()) / left, left - 1
        _shrink(suite, stage, one, time.monotonic() + share)
        _save(suite, name, one)
    if "engine" not in suite.run.placement.offers(suite.run.spec):  # we may start no other
        return
    suite.run.step("asking one unsplit engine")
    for stage, one in _staged(suite, chosen.values(), unsplit=True):
        one.outcome.reports[0].unsplit = _control(suite, stage, one)


def _shrink(suite: Suite, stage: Stage, one: FaultyRound, deadline: float) -> None:
    """Make a faulty round as small as the deadline allows, while its first fault stays."""
    failure, before = one.outcome.reports[0], len(sends_in(one.steps))
    excused = failure.kind in one.outcome.in_baseline
    least = min(fault.found.size for fault in one.faults) if excused else 0

    def fails(steps: list[Step]) -> bool:
        trial = suite.attempt(stage, steps)
        same = [fault for fault in suite.new_in(trial) if fault.kind == failure.kind]
        # What was excused must not come to stand for the failure.
        same = [fault for fault in same if fault.found.size >= least]
        if same:
            one.triggers = [trigger for trigger in one.triggers if trial.met[trigger]]
            failure.text, failure.request = same[0].text, same[0].request
        return bool(same)

    one.steps = shrink(one.steps, fails, lambda: time.monotonic() > deadline)
    hurried = "; --shrink gives it more time" if time.monotonic() > deadline else ""
    failure.smallest = f"{len(sends_in(one.steps))} of the round's {before} requests{hurried}"


def _control(suite: Suite, stage: Stage, one: FaultyRound) -> str:
    """Play a round on one unsplit engine, and say whether the fault shows there too."""
    if does_harm(one.steps) or any(s.too_long_for or s.aborts for s in sends_in(one.steps)):
        return "not asked, as these requests are aimed at one side of the split"
    try:
        found = suite.new_in(suite.attempt(stage, one.steps))
        found = [p for p in found if p.kind == one.outcome.reports[0].kind]
    except FleetError as error:
        return f"it did not start: {str(error).partition(chr(10))[0]}"
    if found:
        return f"One engine without the split is wrong too, so this is no PD bug: {found[0].text}"
    return "Without the split, this request is answered correctly."


def _save(suite: Suite, name: str, one: FaultyRound) -> None:
    """Write a round's replay file, and put the command for it in its report."""
    replay = Replay(
        scenario=one.outcome.scenario,
        configuration=one.configuration.name,
        steps=one.steps,
        triggers=one.triggers,
    )
    path = suite.run.dir / "replays" / f"{name}.json"
    one.outcome.reports[0].replay = write_replay(
        path, replay, suite.run.job.masked, suite.run.watch.secrets
    )
