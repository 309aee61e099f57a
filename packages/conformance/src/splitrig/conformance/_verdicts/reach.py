"""Keeps count of the changed statements that the engines have executed, and judges that."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from splitrig.conformance._plugin.probes import AT_IMPORT
from splitrig.conformance._trees.change import Change, Statement
from splitrig.flows import Finding

START = "start"  # stands for a scenario: all that a fleet executes before its first

Unit = tuple[str, str]  # a configuration and a scenario

_TIMES, _MOST_UNITS = 3, 8
_SHOWN_FILES, _SHOWN_LINES, _KEPT_FILES = 20, 12, 2000


@dataclass
class Reached:
    """Evidence of how much of a change the engines executed."""

    executed: int
    changed: int
    missed: dict[str, list[int]]  # by file, the lines at which the others begin
    unmeasured: list[str]
    required: float | None  # percent
    added: list[str]  # the configurations of --thorough that were played for the change
    untried: list[str]  # those that might have reached more
    complete: bool


class Reach:
    """Reads the files in ``folder``, in which each fleet marks the statements that it executes."""

    def __init__(self, change: Change, folder: Path) -> None:
        self._change, self._folder = change, folder
        self._hits: dict[Unit, set[int]] = {}

    def take(self, file: Path, unit: Unit) -> None:
        """Note what a fleet has executed since the last call, as the work of one scenario."""
        if file.exists():
            with file.open("r+b") as hits:
                marks = hits.read()
                self._hits[unit] = {number for number, mark in enumerate(marks) if mark}
                hits.seek(0)
                hits.write(bytes(len(marks)))

    def missed(self) -> list[Statement]:
        """Return the changed statements that no engine has executed yet."""
        if ("", START) not in self._hits:
            self.take(self._folder / AT_IMPORT, ("", START))
        hit = set[int]().union(*self._hits.values())
        return [own for number, own in enumerate(self._change.statements) if number not in hit]

    def telling(self, played: Sequence[Unit]) -> list[Unit]:
        """Choose the few scenarios that are likeliest to show what the change has fixed.

        Each statement gets the first three that executed it. A change that cannot be measured
        counts as executed by all.
        """
        everywhere = self._hits.get(("", START), set()) | (
            {-1} if self._change.unmeasured else set()
        )
        times, votes = Counter[int](), Counter[Unit]()
        for unit in played:
            at_start = self._hits.get((unit[0], START), ())
            hit = everywhere.union(at_start, self._hits.get(unit, ()))
            votes[unit] = sum(times[number] < _TIMES for number in hit)
            times.update(hit)
        return [unit for unit, _ in (+votes).most_common(_MOST_UNITS)]

    def evidence(
        self, required: float | None, added: Iterable[str], untried: Iterable[str], complete: bool
    ) -> Reached:
        """Return what the check needs."""
        missed, changed = self.missed(), len(self._change.statements)
        files = itertools.islice(itertools.groupby(missed, lambda own: own.file), _KEPT_FILES)
        lines = {file: sorted({own.line for own in group}) for file, group in files}
        unmeasured = self._change.unmeasured[:_KEPT_FILES]
        executed = changed - len(missed)
        return Reached(
            executed, changed, lines, unmeasured, required, [*added], [*untried], complete
        )


def _some(items: Sequence[object], most: int) -> str:
    """List the first few items, and say how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def change_reached(seen: Reached) -> Finding:
    """Check how many of the changed statements in functions the engines executed."""
    headline = f"{seen.executed:,} of {seen.changed:,} changed statements executed"
    files = list(seen.missed.items())
    lines = [
        f"not reached: {file}: {_some(own, _SHOWN_LINES)}" for file, own in files[:_SHOWN_FILES]
    ]
    if len(files) > _SHOWN_FILES:
        lines.append(f"and statements in {len(files) - _SHOWN_FILES:,} more files")
    others = {
        "also changed, where that cannot be measured": seen.unmeasured,
        "added for the change": seen.added,
        "--thorough may reach more, in": seen.untried,
    }
    lines += [f"{label}: {_some(names, _SHOWN_LINES)}" for label, names in others.items() if names]
    short = 100 * seen.executed < (seen.required or 0) * seen.changed
    summary = headline + (f", which is under the {seen.required:g}% required" if short else "")
    summary += "".join(f"\n{'':8}{line}" for line in lines)
    details = {"headline": headline, "executed": seen.executed, "changed": seen.changed}
    details |= {"not_reached": seen.missed, "not_measured": seen.unmeasured}
    if not seen.complete:
        return Finding.skipped(f"the run ended early, with {headline}")
    if seen.unmeasured:
        details["left_out"] = ["changes outside the statements of functions"]
    return Finding(not short, summary, details)
