"""Converts the records of a7087b7, which hold untyped evidence and no findings.

Their evidence lies under plain keys, most of which are now the names of fields. It is packed into
today's classes and judged by today's checks, with the rules of that release wherever they differed,
so that the old verdict stands.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from splitrig.envhelpers import InputError
from splitrig.flows._builtin import (
    _weight_checks,
    elastic_pd,
    external_pd,
    gpu_hygiene,
    pd_faults,
    pd_smoke,
    refusal_probe,
)
from splitrig.flows._builtin.elastic_ep.evidence import Growth
from splitrig.flows._builtin.elastic_ep.flow import elastic_ep
from splitrig.flows._checks.probes import ROUNDED_MEAN_GAP, agreement, gaps
from splitrig.flows._checks.traffic import Baseline, Sent
from splitrig.flows._core import shared_checks
from splitrig.flows._core.evidence import Check, Finding, judge, key_of, wanted_by
from splitrig.flows._migrations import elastic_ep as old_elastic_ep
from splitrig.flows._record.events import Error, Event, Expect, Seen, Start, of_kind
from splitrig.oracle import Review
from splitrig.oracle._siblings import FLOAT32_WORST_GAP

_FLOWS = (
    elastic_ep,
    elastic_pd.elastic_pd,
    external_pd.external_pd,
    gpu_hygiene.gpu_hygiene,
    pd_faults.pd_faults,
    pd_smoke.pd_smoke,
    refusal_probe.refusal_probe,
)
_CHECKS: dict[str, dict[str, Check]] = {"up": {}} | {flow.name: flow.checks for flow in _FLOWS}
_SHARED: dict[str, Check] = shared_checks.EXPECTABLE | {"nothing_left": shared_checks.nothing_left}
_ADDED_SINCE = (
    *("trainer_agrees", "steps_bounded", "learns", "matrices_updated"),
    *("versions_whole", "resumed_samples", "experts_replayed", "restart_caught_up"),
    *("experts_in_place", "experts_moved", "new_ranks_work", "joiner_dies", "known_faults"),
)
_NESTED: dict[type, str] = {
    gpu_hygiene.Held: "held",
    gpu_hygiene.Killed: "killed",
    gpu_hygiene.Next: "next",
}
_PHASES = {"serving on 1+2": elastic_pd.GROWN, "serving on 1+1": elastic_pd.DRAINED}
_STEPS = 3  # of every training run
_DAMAGE = (AttributeError, LookupError, TypeError, ValueError)


def _kinds_of(checks: dict[str, Check]) -> list[type]:
    """Return the classes of evidence that these checks take, each once."""
    return list(dict.fromkeys(kind for check in checks.values() for kind, _ in wanted_by(check)))


EVIDENCE = [kind for checks in (*_CHECKS.values(), _SHARED) for kind in _kinds_of(checks)]


def from_untyped(events: Sequence[Event]) -> list[Event]:
    """Convert a record of a7087b7: give its evidence types, and run its checks again."""
    start, last = of_kind(events, Start)[0], events[-1]
    if start.flow not in _CHECKS:
        raise InputError(f"the record names no checks, and {start.flow!r} is no built-in flow")
    old = {event.key: _with_nans(event.value) for event in of_kind(events, Seen)}
    checks = {name: c for name, c in _CHECKS[start.flow].items() if name not in _ADDED_SINCE}
    if "engines_at_version" in checks and old.get("rollout_versions") is None:  # slime showed none
        checks["engines_at_version"] = _weight_checks.final_versions
    if start.flow == "elastic_ep":
        checks["ranks"] = old_elastic_ep.ranks
    shared = [*(event.check for event in of_kind(events, Expect)), "nothing_left"]
    checks |= {name: check for name, check in _SHARED.items() if name in shared}

    times, seen = {event.key: event.t for event in of_kind(events, Seen)}, []
    for kind in dict.fromkeys([*_kinds_of(checks), Baseline]):  # the report shows a baseline
        fields = dataclasses.fields(kind)
        t = max((times[field.name] for field in fields if field.name in times), default=last.t)
        with contextlib.suppress(*_DAMAGE):  # its checks then fail, for lack of evidence
            for value in _values(kind, old):
                if all(field.name in value for field in fields if _required(field)):
                    own = {field.name: value[field.name] for field in fields if field.name in value}
                    seen.append(Seen(key=key_of(kind), value=own, t=t))

    findings = [msgspec.structs.replace(found, t=last.t) for found in judge(seen, checks)]
    if [error.kind for error in of_kind(events, Error)][:1] == ["unfit"]:
        findings = []  # that release never judged such a run
    seen = [one for one in seen if one.key != key_of(old_elastic_ep.ProbedGrowth)]  # as Growth
    kept = [event for event in events[1:] if not isinstance(event, Seen) or "." in event.key]
    ending = [kept.pop()] if kept and kept[-1] is last else []
    return [msgspec.structs.replace(start, checks=list(checks)), *kept, *seen, *findings, *ending]


def _required(field: dataclasses.Field[Any]) -> bool:
    """Tell whether a dataclass's field has no default."""
    return field.default is field.default_factory is dataclasses.MISSING


def _values(kind: type, old: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the fields of each instance of ``kind`` that the old evidence amounts to."""
    if kind in _NESTED:
        yield old.get(_NESTED[kind], {})
    elif kind is refusal_probe.Case:
        yield from ({"report": old[case]} for case in refusal_probe.CASES if case in old)
    elif issubclass(kind, Growth):
        for shape in old.get("shapes", ()):
            growth = {k.partition(" ")[2]: v for k, v in old.items() if k.startswith(f"{shape} ")}
            for step in growth.get("scalings", ()):  # only one that had arrived was recorded
                step |= {"size": step["new"], "phase": "serving_expanded"}
            yield {"shape": shape, **growth}
    elif kind is elastic_pd.Drained and (state := old.get("drained")):
        yield {"at": "inf", "listed": state["alive"], "engines": state["engines"]}
    elif kind is _weight_checks.Checkpoints:
        if found := old.get("checkpoints"):
            yield {"hosts": {"": found["local"]} if "local" in found else None, **found}
    elif kind is Review:
        if "reference" in old:
            yield _review(_scored(old), _in_float32(old))
    elif kind is _weight_checks.Served:
        if right := old.get("reference_after"):
            served = [probe["logprobs"] for probe in old["probes_after"]]
            yield {"review": _review([(served, right["last"])], float32=False), **old}
    elif kind is shared_checks.Link and (link := old.get("link")):
        yield {"sender": link["from"], "receiver": link["to"], **link}
    elif kind is Sent and "requests" in old:
        phases = ({"phase": _PHASES.get(it["phase"], it["phase"])} for it in old["requests"])
        yield {"requests": [it | phase for it, phase in zip(old["requests"], phases, strict=True)]}
    elif kind in (_weight_checks.Trained, _weight_checks.Published):
        yield old | {"rollout_versions": old.get("rollout_versions") or [], "last_version": _STEPS}
    else:
        yield {"limit": old.get("deadline"), "kv_bytes": 1, **old}


def _in_float32(old: dict[str, Any]) -> bool:
    """Tell whether every engine of the old run computed in float32."""
    return all(engine["dtype"] in ("float32", "float") for engine in old["engines"].values())


def _scored(old: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Pair the served logprobs with the reference's, in the groups that were judged together."""
    if "probes" in old:
        return [([probe["logprobs"] for probe in old["probes"]], old["reference"])]
    right = {(s["prompt"], *s["output_ids"]): s["logprobs"] for s in old["reference"]}
    answers = (request for request in old["requests"] if request.get("output_ids") is not None)
    return [([a["logprobs"]], [right.get((a["prompt"], *a["output_ids"]), [])]) for a in answers]


def _review(groups: Sequence[tuple[Any, Any]], float32: bool) -> dict[str, Any]:
    """Return the fields of a ``Review`` that judges logprobs alone, by a7087b7's limits."""
    faults, found = [], []
    for number, group in enumerate(groups):
        try:
            own = gaps(*([[*map(float, row)] for row in rows] for rows in group))
            finding = agreement(own, float32)
        except ValueError as error:
            own, finding = [], Finding(False, str(error))
        found.append(own)
        if not finding.ok:
            faults.append({"kind": "logprob", "text": finding.summary, "answer": number})
    limits = {"worst": FLOAT32_WORST_GAP} if float32 else {"worst": "inf", "mean": ROUNDED_MEAN_GAP}
    return {"faults": faults, "limits": limits, "gaps": found}


def _with_nans(value: Any, among_logprobs: bool = False) -> Any:
    """Return the value with "nan" for each null logprob, which is how a7087b7 wrote a NaN."""
    if isinstance(value, dict):
        return {key: _with_nans(item, key == "logprobs") for key, item in value.items()}
    if isinstance(value, list):
        return [_with_nans(item, among_logprobs or isinstance(item, list)) for item in value]
    return "nan" if value is None and among_logprobs else value
