"""Turns a run's findings into the rows that the terminal, the step summary and the page show."""

from dataclasses import dataclass, field
from typing import Any

from splitrig.flows._record.result import Result, was_reached

_MOST_NAMES = 20


@dataclass(frozen=True)
class Row:
    """One line of a table of checks."""

    name: str
    ok: bool | None  # None if it was not run
    summary: str
    details: dict[str, Any] = field(default_factory=dict)


def rows_of(result: Result) -> list[Row]:
    """Return a row for each check, then a shared one for those that an early end prevented."""
    rows, prevented = [], dict[str, list[str]]()
    for check in result.checks:
        details = dict(check.evidence)
        summary = str(details.pop("summary"))
        if was_reached(check):
            rows.append(Row(check.name, check.ok, summary, details))
        else:
            prevented.setdefault(summary, []).append(check.name)
    # With no error to blame, missing evidence is the failure, unless a check says otherwise.
    failed = {c.evidence["summary"] for c in result.checks if c.ok is False and not result.error}
    for why, names in prevented.items():
        ok = False if why in failed else None
        if len(names) == 1:
            rows.append(Row(names[0], ok, why))
        else:
            more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
            listed = ", ".join(names[:_MOST_NAMES]) + more
            rows.append(Row(f"{len(names):,} checks", ok, f"{why} ({listed})"))
    return rows
