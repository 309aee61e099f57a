"""Plays rounds again on the baseline, and tells which faults are new and which are fixed."""

from collections.abc import Collection, Sequence

from splitrig.conformance._verdicts.comparison import Comparison
from splitrig.conformance._verdicts.results import Results, failure_of
from splitrig.conformance._verdicts.suite import PlayedRound, Suite
from splitrig.conformance._verdicts.trial import RoundFault
from splitrig.flows import Run
from splitrig.pdserver import FleetError

_ABOUT = 2  # a fault of up to so many times the baseline's size is of about the same size


def shared_with(theirs: Sequence[RoundFault], ours: RoundFault, exact: bool) -> bool:
    """Tell whether the baseline has this fault, in the same request and about as badly.

    With ``exact``, as in float32, a greedy answer must also not go wrong any sooner.
    """
    alike = [fault for fault in theirs if fault.cause == ours.cause]
    same = [fault for fault in alike if fault.number == ours.number]
    if "sampled" in ours.tags:  # the two trees drew other tokens, so only the round compares
        return bool(same) and ours.found.size <= _ABOUT * max(p.found.size for p in alike)
    return any(
        ours.found.size <= _ABOUT * fault.found.size
        and not (exact and (ours.found.token or 0) < (fault.found.token or 0))
        for fault in same
    )


class Baseline:
    """Compares the rounds of one configuration with the same rounds on the baseline's ``suite``."""

    def __init__(self, suite: Suite, lane: str) -> None:
        self._lane = f"baseline/{lane}"
        self.suite, self.done, self.fixed = suite, set[PlayedRound](), list[str]()

    def starts(self, run: Run) -> bool:
        """Tell whether the baseline's fleet starts."""
        with run.lane(self._lane) as lane, self.suite.staged(lane) as stage:
            return stage is not None

    def breaks_too(self, ours: PlayedRound) -> bool:
        """Tell whether a round broke the fleets of both trees."""
        theirs = (one for one in self.suite.rounds if one.round is ours.round)
        return ours.broke and any(one.broke for one in theirs)

    def compare(self, run: Run, rounds: Sequence[PlayedRound]) -> None:
        """Play these rounds, unless that was done, and take from each the faults that it shares."""
        if not (rounds := [one for one in rounds if one not in self.done]):
            return
        self.done.update(rounds)
        name, results, why = self.suite.configuration.name, self.suite.results, ""
        try:
            with run.lane(self._lane) as lane, self.suite.staged(lane) as stage:
                for one in rounds if stage else ():
                    assert stage
                    lane.step(f"{one.outcome.scenario} in {name} on the baseline")
                    outcome = self.suite.play(stage, one.outcome.scenario, one.round, one.entry)
                    if outcome.played:
                        self._settle(one, self.suite.rounds[-1], stage.dtype == "float32")
                    else:
                        one.outcome.new = (
                            f"unknown, as the baseline cannot play it: {outcome.unplayable}"
                        )
        except FleetError as error:
            run.watch.check()
            why = str(error).partition("\n")[0]
        why = why or (results.not_run | results.not_started).get(name, "it refuses to")
        for one in rounds:
            one.outcome.new = one.outcome.new or f"unknown, as the baseline does not serve: {why}"

    def _settle(self, ours: PlayedRound, theirs: PlayedRound, exact: bool) -> None:
        """Excuse what both trees did wrong in a round, and note what the baseline alone did."""
        outcome, kinds = ours.outcome, {fault.kind for fault in ours.found}
        shared = [fault for fault in ours.faults if shared_with(theirs.found, fault, exact)]
        outcome.in_baseline = sorted({fault.kind for fault in shared})
        spoilt = {fault.number for fault in shared}
        outcome.sound = [number for number in outcome.sound if number not in spoilt]
        ours.keep([fault for fault in ours.faults if fault not in shared])
        outcome.strict &= not outcome.unmet or not {*outcome.unmet} <= {*theirs.outcome.unmet}
        outcome.new = "yes; the baseline does not have this fault"
        if theirs.outcome.lost:
            outcome.new = "unknown, as the baseline broke before it had answered every request"
        gone = [report for report in theirs.outcome.reports if report.kind not in kinds]
        if gone and not (ours.faults or outcome.lost or outcome.unmet):
            self.fixed.append(f"{outcome.scenario} in {outcome.configuration}: {gone[0].text}")


def comparison(
    label: str,
    ours: Results,
    baselines: Sequence[Baseline],
    lists: tuple[Collection[str], Collection[str]],
) -> Comparison:
    """Sum up a comparison. ``lists`` has the known faults of our release, and of the baseline's."""
    theirs = Results(False)
    for baseline in baselines:
        theirs.add(baseline.suite.results)
    both = {one.outcome.configuration for b in baselines for one in b.suite.rounds}
    changed: dict[str, list[str]] = {"new": [], "fixed": []}
    by_the_list: dict[str, list[str]] = {"new": [], "fixed": []}
    tried = [{one.entry.name for one in b.suite.rounds if one.entry} for b in baselines]
    for state, one, other, (own, others) in (
        ("new", ours, theirs, lists),
        ("fixed", theirs, ours, lists[::-1]),
    ):
        for name in sorted(own):
            shown, there = one.listed.get(name) == "known", other.listed.get(name)
            unlisted = name not in others and there != "known"
            if shown and (there == "fixed" or (unlisted and any(name in t for t in tried))):
                changed[state].append(name)
            elif unlisted and both:
                by_the_list[state].append(name)
    failing = [o.scenario for o in ours.outcomes if failure_of(o) and o.new.startswith("yes")]
    return Comparison(
        baseline=label,
        rounds=sum(outcome.played for outcome in ours.outcomes),
        compared=len({id(one.round) for baseline in baselines for one in baseline.suite.rounds}),
        failing=list(dict.fromkeys([*failing, *ours.not_started])),
        new=changed["new"],
        fixed=changed["fixed"] + [text for baseline in baselines for text in baseline.fixed],
        by_the_list=by_the_list,
        problem="; ".join(f"{name}: {why}" for name, why in theirs.not_started.items()),
        strict=ours.strict,
        complete=ours.complete,
    )
