"""The flow's evidence, and its checks."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from splitrig.flows import Finding


@dataclass
class Failure:
    """The first new problem of one kind in a round."""

    kind: str
    text: str
    request: str
    alike: int  # problems of this kind in the round
    unsplit: str = ""
    smallest: str = ""
    replay: str = ""


@dataclass
class Outcome:
    """Of one round."""

    scenario: str
    configuration: str
    engines: str
    requests: int = 0
    tokens: int = 0
    worst_gap: float = 0.0
    met: dict[str, int] = field(default_factory=dict)  # of the triggers that it was to meet
    blind: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    in_baseline: list[str] = field(default_factory=list)
    left_out: str = ""  # the known fault for which it was not played
    unplayable: str = ""  # why an attached fleet could not be given it

    @property
    def played(self) -> bool:
        return not (self.left_out or self.unplayable)


@dataclass
class Results:
    chosen: list[str]
    strict: bool
    outcomes: list[Outcome] = field(default_factory=list)
    started: dict[str, str] = field(default_factory=dict)  # by configuration, its engines
    not_started: dict[str, str] = field(default_factory=dict)  # and why
    not_run: dict[str, str] = field(default_factory=dict)
    listed: dict[str, str] = field(default_factory=dict)  # by known fault: known, fixed or not run
    gaps: dict[str, list[float]] = field(default_factory=dict)  # the report plots these
    complete: bool = False
    attached: bool = False  # then nobody chose the fleet's limits to suit the triggers


def scenario_check(name: str) -> Callable[[Results], Finding]:
    def check(seen: Results) -> Finding:
        own = [outcome for outcome in seen.outcomes if outcome.scenario == name]
        if name not in seen.chosen:
            return Finding.skipped("it was not chosen")
        return _judge(own, seen, seen.listed if name == "known_faults" else {})

    return check


def _judge(own: list[Outcome], seen: Results, listed: dict[str, str]) -> Finding:
    played = [outcome for outcome in own if outcome.played]
    if failed := [outcome for outcome in played if outcome.failures]:
        return _failed(failed)
    if not seen.complete:
        return Finding(False, "not reached: the run ended early", {"reached": False})
    for outcome in () if seen.attached else played:
        if unmet := [trigger for trigger, count in outcome.met.items() if not count]:
            blind = "".join(f"; the census failed in {error}" for error in outcome.blind)
            return Finding(
                False,
                f"it proved nothing in {outcome.configuration}, "
                f"where it met no {', no '.join(unmet)}{blind}",
            )
    known = sorted({name for outcome in played for name in outcome.known})
    left_out = sorted({outcome.left_out for outcome in own} - {""})
    unplayable = sorted({outcome.unplayable for outcome in own} - {""})
    if not played:
        why = f"it is known to end in {', '.join(left_out)}" + "; --thorough runs it" * (
            not seen.attached
        )
        other = "; ".join(unplayable) or "no configuration that ran has it"
        return Finding.skipped(why if left_out and not unplayable else other)
    requests, tokens = (sum(getattr(o, key) for o in played) for key in ("requests", "tokens"))
    met = sum((Counter(outcome.met) for outcome in played), Counter[str]())
    unmet = sorted({trigger for outcome in played for trigger in outcome.met} - met.keys())
    if unmet and not met and not (seen.strict and known):
        shown = f"nothing shows that they met its triggers: {', '.join(unmet)}"
        return Finding.skipped(f"its {requests} requests had no new fault, but {shown}")
    baseline = sorted({kind for outcome in played for kind in outcome.in_baseline})
    notes = {
        "known": known,
        "fixed": [name for name, state in listed.items() if state == "fixed"],
        "left out" if seen.attached else "left to --thorough": left_out,
        "not shown": unmet,
        "not played": unplayable,
        "also in the baseline": baseline,
    }
    where = list(dict.fromkeys(outcome.configuration for outcome in played))
    summary = f"{requests} requests in {len(where)} configuration{'s' * (len(where) > 1)}"
    summary += "".join(f"; {label}: {', '.join(names)}" for label, names in notes.items() if names)
    details = {
        "configurations": where,
        "tokens": tokens,
        "worst_gap": max(o.worst_gap for o in played),
        "met": dict(met),
    }
    return Finding(
        not (seen.strict and known), summary, details | {k: v for k, v in notes.items() if v}
    )


def _failed(failed: list[Outcome]) -> Finding:
    pairs = [(outcome, failure) for outcome in failed for failure in outcome.failures]
    outcome, first = next((pair for pair in pairs if pair[1].replay), pairs[0])
    where = dict.fromkeys(outcome.configuration for outcome in failed)
    lines = {
        "in": f"{outcome.configuration} ({outcome.engines})",
        "request": first.request,
        "also in": ", ".join(name for name in where if name != outcome.configuration),
        "unsplit": first.unsplit,
        "smallest": first.smallest,
        "replay": first.replay,
        "other kinds": ", ".join(sorted({f.kind for _, f in pairs} - {first.kind})),
    }
    summary = first.text + "".join(f"\n{'':8}{k}: {v}" for k, v in lines.items() if v)
    each = [{"configuration": o.configuration, **dataclasses.asdict(f)} for o, f in pairs]
    return Finding(False, summary, {"failures": each[:20]})


def configurations(seen: Results) -> Finding:
    details = {"ran": seen.started, "not_run": seen.not_run}
    if seen.not_started:
        return Finding(
            False,
            "; ".join(f"{name} did not start: {why}" for name, why in seen.not_started.items()),
            details,
        )
    if seen.attached:  # a pass here would make a run green in which no scenario showed anything
        return Finding.skipped("an attached fleet is the only one", details)
    summary = ", ".join(seen.started) or "none ran"
    summary += "".join(f"; {name} was not run: {why}" for name, why in seen.not_run.items())
    played = any(outcome.played for outcome in seen.outcomes)
    return Finding(played, summary if played else f"no round was played: {summary}", details)
