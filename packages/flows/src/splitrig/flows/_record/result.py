"""Works out a run's verdict from its events. Nothing here looks at the host."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from splitrig.flows._record import events as ev
from splitrig.flows._record.events import Event, Judged, of_kind

CLEANING_UP = "cleaning up"  # the last step of every run


class Result(msgspec.Struct, kw_only=True):
    """A run's verdict, its findings and its first error, as ``result.json`` holds them."""

    format: int
    id: str
    flow: str
    profile: str | None
    name: str | None = None
    verdict: Literal["pass", "fail", "unfit", "running"]
    simulated: bool
    simulated_parts: list[str]
    checks: list[Judged]
    left_out: list[str] = []  # checks, or parts of them, that did not run
    error: ev.Error | None
    timings: dict[str, float]
    notes: dict[str, str]
    hosts: list[ev.Host]


def not_reached(name: str, why: str) -> Judged:
    """Return the finding of a check that never got its evidence, which counts as a failure."""
    return Judged(name=name, ok=False, evidence={"summary": f"not run: {why}", "reached": False})


def was_reached(check: Judged) -> bool:
    """Tell whether the check got the evidence that it needs."""
    return bool(check.evidence.get("reached", True))


def stopping_point(events: Sequence[Event]) -> tuple[Event, ev.Step | None]:
    """Return the first error, or else the last event, and the step that it fell in."""
    index = next((n for n, e in enumerate(events) if isinstance(e, ev.Error)), len(events) - 1)
    steps = of_kind(events[: index + 1], ev.Step)
    return events[index], steps[-1] if steps else None


def _early_end(events: Sequence[Event]) -> str:
    """Say where a run that has an error broke off."""
    _, step = stopping_point(events)
    if step is None or step.text == CLEANING_UP:
        return "the run ended early"
    return f'the step "{step.text:.100}" did not finish'


def summarise(events: Sequence[Event]) -> Result:
    """Return the result of the run that recorded these events.

    A check that the run announced fails if it has no finding. A run that ended because its host is
    unfit gets the verdict ``unfit`` and no checks, unless a check had already failed on its
    evidence. If one of splitrig's hooks failed in a process, the run is unfit even then, as its
    evidence cannot be trusted.
    """
    start, errors = of_kind(events, ev.Start)[0], of_kind(events, ev.Error)
    if not isinstance(events[-1], ev.End):
        errors.append(ev.Error(kind="killed", message="the record stops short: the run was killed"))
    checks = of_kind(events, Judged)
    for name in [*start.checks, *(event.check for event in of_kind(events, ev.Expect))]:
        if all(check.name != name for check in checks):
            checks.append(not_reached(name, "its finding is not in the record"))
    if errors:
        why = _early_end(events)
        checks = [check if was_reached(check) else not_reached(check.name, why) for check in checks]
    refuted = any(check.ok is False and was_reached(check) for check in checks)
    unfit = bool(errors) and errors[0].kind == "unfit" and bool(errors[0].process or not refuted)
    unjudged = [error.kind for error in errors] == ["unjudged"]
    failed = bool(errors) or any(check.ok is False for check in checks)
    simulated = sorted({event.part for event in of_kind(events, ev.Simulated)})
    timings: dict[str, float] = {}
    for step, end in spans(events):
        timings[step.text] = round(timings.get(step.text, 0.0) + end - step.t, 3)
    return Result(
        format=start.format,
        id=start.id,
        flow=start.flow,
        profile=start.profile,
        name=start.name,
        verdict="unfit" if unfit or unjudged else "fail" if failed else "pass",
        simulated=bool(simulated),
        simulated_parts=simulated,
        checks=[] if unfit else checks,
        left_out=[] if unfit else _left_out(checks),
        error=errors[0] if errors else None,
        timings={**timings, "total": events[-1].t},
        notes={note.topic: note.text for note in of_kind(events, ev.Note)},
        hosts=of_kind(events, ev.Host),
    )


def _left_out(checks: Sequence[Judged]) -> list[str]:
    """Name the checks that did not run, and whatever the others list under ``left_out``."""
    names = []
    for check in checks:
        listed = check.evidence.get("left_out")
        if check.ok is None:
            names.append(check.name)
        elif isinstance(listed, list):
            names += map(str, listed)
    return list(dict.fromkeys(names))


def spans(events: Sequence[Event]) -> list[tuple[ev.Step, float]]:
    """Return each step with the time at which it ended."""
    steps = of_kind(events, ev.Step)
    return list(zip(steps, [event.t for event in (*steps[1:], events[-1])], strict=False))


def titled(run: ev.Start | Result) -> str:
    """Return the flow's name, followed by the label that ``--name`` gave, if any."""
    return f"{run.flow} [{run.name}]" if run.name else run.flow


def headlines(result: Result) -> list[str]:
    """Return what the checks give under ``headline``, to be shown with the verdict."""
    return [str(text) for check in result.checks if (text := check.evidence.get("headline"))]


def first_cause(result: Result) -> str | None:
    """Return why a run did not pass: its first error, or else its first failed check."""
    failed = (f"{c.name}: {c.evidence['summary']}" for c in result.checks if c.ok is False)
    return result.error.message if result.error else next(failed, None)


def exit_status(result: Result) -> int:
    """Return the exit status for a result: 0 passed, 1 failed, 2 wrong input, 3 unfit host."""
    if result.error and result.error.kind == "input":
        return 2
    return {"pass": 0, "unfit": 3}.get(result.verdict, 1)


def to_json(result: Result) -> dict[str, Any]:
    """Convert a result into the data of ``result.json``, whose events have no tag and no times."""
    data: dict[str, Any] = msgspec.to_builtins(result)
    events = [*data["checks"], *data["hosts"], data["error"] or {}]
    for event, key in itertools.product(events, ("event", "time", "t")):
        event.pop(key, None)
    if result.name is None:
        del data["name"]
    return data
