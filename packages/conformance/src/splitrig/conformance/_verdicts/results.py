"""The evidence that ``pd_conformance`` records, and the checks that judge it."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from splitrig.conformance._scenarios import NEEDS
from splitrig.flows import Finding
from splitrig.oracle import Review

_STATES = ("not run", "fixed", "known")  # of a known fault; each overrules those before it


@dataclass
class FaultReport:
    """The first new fault of one kind in a round, with what a maintainer needs to repeat it."""

    kind: str
    text: str
    request: str
    alike: int  # faults of this kind in the round
    unsplit: str = ""
    smallest: str = ""
    replay: str = ""


@dataclass
class Outcome:
    """What came of one round: how much was judged, which triggers it met, and its faults."""

    scenario: str
    configuration: str
    engines: str
    architecture: str = ""
    features: list[str] = field(default_factory=list)
    requests: int = 0
    tokens: int = 0
    worst_gap: float = 0.0
    sound: list[int] = field(default_factory=list)  # the requests whose answers show something
    lost: int = 0  # requests that were never answered, as the fleet broke too often
    refused: list[str] = field(default_factory=list)  # why the oracle could not judge some answers
    caveat: str = ""  # how they were judged, if not by Transformers within its usual limits
    met: dict[str, int] = field(default_factory=dict)  # of the triggers that it was to meet
    strict: bool = True  # whether a trigger that it does not meet is a failure
    reports: list[FaultReport] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    in_baseline: list[str] = field(default_factory=list)
    new: str = ""  # whether the baseline lacks its failure, if there is a baseline
    left_out: str = ""  # the known fault for which it was not played
    unplayable: str = ""  # why its fleet could not be given it

    @property
    def played(self) -> bool:
        return not (self.left_out or self.unplayable)

    @property
    def unmet(self) -> list[str]:
        return [trigger for trigger, count in self.met.items() if not count]


@dataclass
class Results:
    """The outcome of every round of a run, and which fleets started."""

    strict: bool  # whether known faults fail
    outcomes: list[Outcome] = field(default_factory=list)
    started: dict[str, str] = field(default_factory=dict)  # by configuration, its engines
    not_started: dict[str, str] = field(default_factory=dict)  # and why
    refused: list[str] = field(default_factory=list)  # those that cannot serve, and said why
    not_run: dict[str, str] = field(default_factory=dict)
    listed: dict[str, str] = field(default_factory=dict)  # by known fault: known, fixed or not run
    gaps: dict[str, list[float]] = field(default_factory=dict)  # the report plots these
    complete: bool = False
    named: list[str] = field(default_factory=list)  # the configurations that the user asked for
    replay_format: int | None = None
    halted: bool = False  # by --fail-fast

    def add(self, other: "Results") -> None:
        """Take in the results of another configuration."""
        self.outcomes += other.outcomes
        self.started |= other.started
        self.not_started |= other.not_started
        self.refused += other.refused
        self.not_run |= other.not_run
        for name, state in other.listed.items():
            self.listed[name] = max(self.listed.get(name, state), state, key=_STATES.index)
        for name, own in other.gaps.items():
            self.gaps[name] = max(self.gaps.get(name, []), own, key=lambda g: max(g, default=0))


def scenario_check(name: str) -> Callable[[Results], Finding]:
    """Return the check that judges all the rounds of one scenario."""

    def check(seen: Results) -> Finding:
        return _judge(name, [o for o in seen.outcomes if o.scenario == name], seen)

    return check


def _judge(name: str, own: list[Outcome], seen: Results) -> Finding:
    """Give the finding for a scenario, from the outcomes of its rounds."""
    played = [outcome for outcome in own if outcome.played]
    if failed := [outcome for outcome in played if outcome.reports]:
        return _failed(failed, seen.gaps.get(name, []))
    if why := next(filter(None, map(proves_nothing, played)), None):
        return Finding(False, why)
    if not seen.complete:
        return _cut_short(seen)
    met = sum((Counter(outcome.met) for outcome in played), Counter[str]())
    notes = {
        "known": _all(outcome.known for outcome in played),
        "fixed": [fault for fault, state in seen.listed.items() if state == "fixed"]
        if name == "known_faults"
        else [],
        "left to --thorough": _all([outcome.left_out] for outcome in own),
        "not shown": [trigger for trigger in _all(o.met for o in played) if not met[trigger]],
        "not played": _all([outcome.unplayable] for outcome in own),
        "not judged": _all(outcome.refused for outcome in played),
        "judged": _all([outcome.caveat] for outcome in played),
        "also in the baseline": _all(outcome.in_baseline for outcome in played),
    }
    notes = {label: names for label, names in notes.items() if names}
    listed = "".join(f"; {label}: {', '.join(names)}" for label, names in notes.items())
    details = {
        "configurations": list(dict.fromkeys(outcome.configuration for outcome in played)),
        "tokens": sum(outcome.tokens for outcome in played),
        "worst_gap": max((outcome.worst_gap for outcome in played), default=0),
        "met": dict(met),
        **notes,
    }
    requests, places = sum(o.requests for o in played), len({o.configuration for o in played})
    summary = f"{requests} requests in {places} configuration{'' if places == 1 else 's'}{listed}"
    if seen.strict and "known" in notes:
        return Finding(False, summary, details)
    if not own:
        lacking = f"no fleet of this run has {NEEDS[name]}" if name in NEEDS else ""
        return Finding.skipped(lacking or "no configuration that ran has it")
    if not played:
        return Finding.skipped(listed.removeprefix("; "), details)
    if "not judged" in notes:
        return Finding.skipped(f"the oracle refused some of its answers: {summary}", details)
    if name != "known_faults" and not any(outcome.sound for outcome in played):
        return Finding.skipped(f"none of its answers shows anything: {summary}", details)
    # A replay must meet all of its triggers, or a fault that was never provoked would look fixed.
    if "not shown" in notes and (seen.replay_format or not met) and "known" not in notes:
        return Finding.skipped(f"it did not meet its triggers: {summary}", details)
    left_out = [f"part of {name}"] if notes.keys() - {"known", "fixed", "judged"} else []
    if any(outcome.caveat == Review.FLIPPED for outcome in played):
        left_out.append("errors as small as a flipped choice of experts")
    if seen.replay_format == 1:
        left_out.append("the triggers, which a replay of format 1 lacks")
    return Finding(True, summary, details | {"left_out": left_out} if left_out else details)


def _cut_short(seen: Results) -> Finding:
    """Return the finding of a check whose rounds were not all played."""
    if seen.halted:
        return Finding.skipped("--fail-fast ended the run", {"reached": False})
    return Finding(False, "not run: the run ended early", {"reached": False})


def failure_of(outcome: Outcome) -> str:
    """Say how a round has failed, or return an empty text."""
    return outcome.reports[0].text if outcome.reports else proves_nothing(outcome)


def _all(groups: Iterable[Iterable[str]]) -> list[str]:
    """Merge groups of names into one sorted list, without empty names or repeats."""
    return sorted({item for group in groups for item in group if item})


def proves_nothing(outcome: Outcome) -> str:
    """Say why a round that has no new fault fails all the same, or return an empty text."""
    where, new = outcome.configuration, f"; new: {outcome.new}" if outcome.new else ""
    if outcome.lost:
        return f"{outcome.lost} requests in {where} were never answered, as the fleet kept breaking"
    if outcome.strict and outcome.unmet:
        return f"it proved nothing in {where}, where it met no {', no '.join(outcome.unmet)}{new}"
    return ""


def _failed(failed: list[Outcome], plotted: list[float]) -> Finding:
    """Return the finding for rounds that have new faults, with the first one in full."""
    pairs = [(outcome, failure) for outcome in failed for failure in outcome.reports]
    outcome, first = next((pair for pair in pairs if pair[1].replay), pairs[0])
    where = dict.fromkeys(outcome.configuration for outcome in failed)
    lines = {
        "in": f"{outcome.configuration} ({outcome.engines})",
        "request": first.request,
        "new": outcome.new,
        "worst gap": f"{max(plotted):.1e}" if plotted else "",
        "also in": ", ".join(name for name in where if name != outcome.configuration),
        "unsplit": first.unsplit,
        "smallest": first.smallest,
        "replay": first.replay,
        "other kinds": ", ".join(sorted({f.kind for _, f in pairs} - {first.kind})),
    }
    summary = first.text + "".join(f"\n{'':8}{k}: {v}" for k, v in lines.items() if v)
    each = [
        {"configuration": o.configuration, **dataclasses.asdict(f)}
        | ({"new": o.new} if o.new else {})
        for o, f in pairs
    ]
    return Finding(False, summary, {"failures": each[:20]})


def grid(outcomes: list[Outcome]) -> list[str]:
    """Return the lines of a table of how many replies were judged, by scenario and kind of fleet.

    The columns are the architectures that ran, and then the features.
    """
    judged = Counter[tuple[str, str]]()
    for outcome in outcomes:
        for column in (outcome.architecture, *outcome.features):
            judged[outcome.scenario, column] += len(outcome.sound)
    scenarios = dict.fromkeys(outcome.scenario for outcome in outcomes)
    columns = [*dict.fromkeys(outcome.architecture for outcome in outcomes)]
    columns += dict.fromkeys(feature for outcome in outcomes for feature in outcome.features)
    rows = [["replies judged", *columns]]
    rows += [[name, *(str(judged[name, c] or "-") for c in columns)] for name in scenarios]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]


def configurations(seen: Results) -> Finding:
    """Check that every fleet started, and that each one that the user named was judged."""
    details = {"ran": seen.started, "not_run": seen.not_run}
    if seen.not_started:
        return Finding(
            False,
            "; ".join(f"{name} did not start: {why}" for name, why in seen.not_started.items()),
            details,
        )
    summary = ", ".join(seen.started) or "none ran"
    summary += f"; rightly refused to serve: {', '.join(seen.refused)}" if seen.refused else ""
    summary += "".join(f"; {name} was not run: {why}" for name, why in seen.not_run.items())
    if not seen.complete:
        return _cut_short(seen)
    used = {outcome.configuration for outcome in seen.outcomes if outcome.sound or outcome.known}
    used = used - seen.not_run.keys() | set(seen.refused)
    for name in seen.named:
        if name not in used:
            why = seen.not_run.get(name, "none of the chosen scenarios was judged in it")
            return Finding.skipped(f"{name}: {why}", details)
    if not used:
        return Finding.skipped(f"no answer was judged: {summary}", details)
    left_out = [f"the configuration {name}" for name in seen.not_run]
    summary += "".join(f"\n{'':8}{line}" for line in grid(seen.outcomes))
    return Finding(True, summary, details | {"left_out": left_out} if left_out else details)
