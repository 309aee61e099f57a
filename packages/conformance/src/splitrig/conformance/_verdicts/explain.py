"""Follows up on new faults: how small can each be, and is it one of the split?"""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

from splitrig.conformance._fleets.attached import stage_for
from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._requests.replay import Replay, replay_command, write_replay
from splitrig.conformance._requests.steps import Step, does_harm, sends_in
from splitrig.conformance._scenarios import FUZZ
from splitrig.conformance._verdicts.shrink import shrink
from splitrig.conformance._verdicts.suite import PlayedRound, Suite
from splitrig.conformance._verdicts.trial import RoundFault
from splitrig.flows import Run
from splitrig.pdserver import FleetError

ONE_SIDED = "not asked, as these requests are aimed at one side of the split"

_MOST_FUZZ_FINDINGS = 8

Faulty = tuple[Suite, PlayedRound]


def _staged(
    run: Run, faulty: Iterable[Faulty], unsplit: bool = False
) -> Iterator[tuple[Suite, Stage, PlayedRound]]:
    """Yield each faulty round with a fleet of its configuration, starting each fleet once."""
    for suite, own in itertools.groupby(faulty, lambda pair: pair[0]):
        configuration = suite.configuration
        with run.lane(f"{'unsplit' if unsplit else 'shrinking'}/{configuration.name}") as lane:
            alone = Stage(lane, configuration, unsplit=True) if unsplit else None
            with alone or stage_for(lane, configuration) as stage:
                yield from ((suite, stage, one) for _, one in own)


def explain(run: Run, faulty: Sequence[Faulty], seconds: float) -> None:
    """Shrink the first faulty round of each scenario, save it, and try it on an unsplit engine.

    In fuzzing it takes the first of each kind of fault. Shrinking gets ``seconds`` in all.
    """
    firsts: dict[str, Faulty] = {}
    for suite, one in faulty:
        scenario = one.outcome.scenario
        name = f"{scenario}-{one.faults[0].kind}" if scenario == FUZZ else scenario
        firsts.setdefault(name, (suite, one))
    most = _MOST_FUZZ_FINDINGS if run.job.flags["fuzz"] else None
    chosen = dict(itertools.islice(firsts.items(), most))
    for name, (_, one) in chosen.items():
        _save(run, name, one)  # whole, should the rest of this be interrupted
    deadline, left = time.monotonic() + seconds, len(chosen)
    for name, (suite, stage, one) in zip(chosen, _staged(run, chosen.values()), strict=True):
        run.step(f"shrinking the failure of {name}")
        share, left = (deadline - time.monotonic()) / left, left - 1
        _shrink(suite, stage, one, time.monotonic() + share)
        _save(run, name, one)
    if "engine" not in run.placement.offers(run.spec):  # we may start no other
        return
    run.step("asking one unsplit engine")
    for suite, stage, one in _staged(run, chosen.values(), unsplit=True):
        one.outcome.reports[0].unsplit = _control(suite, stage, one)


def _shrink(suite: Suite, stage: Stage, one: PlayedRound, deadline: float) -> None:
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


def is_one_sided(steps: list[Step]) -> bool:
    """Tell whether a round is aimed at one side of the split, so that one engine cannot play it."""
    return does_harm(steps) or any(send.is_cut for send in sends_in(steps))


def verdict_without_split(found: Sequence[RoundFault]) -> str:
    """Say what it means that an unsplit engine has these faults of the failure's kind."""
    if found:
        return f"One engine without the split is wrong too, so this is no PD bug: {found[0].text}"
    return "Without the split, this request is answered correctly."


def _control(suite: Suite, stage: Stage, one: PlayedRound) -> str:
    """Play a round on one unsplit engine, and say whether the fault shows there too."""
    if is_one_sided(one.steps):
        return ONE_SIDED
    try:
        found = suite.new_in(suite.attempt(stage, one.steps))
    except FleetError as error:
        return f"it did not start: {str(error).partition(chr(10))[0]}"
    return verdict_without_split([p for p in found if p.kind == one.outcome.reports[0].kind])


def _save(run: Run, name: str, one: PlayedRound) -> None:
    """Write a round's replay file, and put the command for it in its report."""
    replay = Replay(
        scenario=one.outcome.scenario,
        configuration=one.configuration.name,
        steps=one.steps,
        triggers=one.triggers,
    )
    path = run.dir / "replays" / f"{name}.json"
    write_replay(path, replay, run.watch.secrets)
    one.outcome.reports[0].replay = replay_command(path, run.job.masked)
