"""Converts a result into Markdown, for the summary page of a GitHub Actions job."""

import re
from pathlib import Path

from splitrig.flows._record.result import Result, headlines
from splitrig.flows._report.rows import Row, rows_of
from splitrig.flows._report.text import visible

MOST_BYTES = 2**20  # GitHub shows nothing of a step's summary that is larger
_CELL_CHARACTERS = 1000
_PLAIN_NAME = re.compile(r"[\w.-]{1,100}", re.ASCII)


def _cell(text: object) -> str:
    """Return Markdown that shows the text as it is, on one line, also inside a table."""
    line = " ".join(visible(str(text)).split())
    if len(line) > _CELL_CHARACTERS:
        line = f"{line[:_CELL_CHARACTERS]} \N{HORIZONTAL ELLIPSIS}"
    return re.sub(r"[!-/:-@\[-`{-~]", lambda mark: f"&#{ord(mark[0])};", line)


def _name(text: str) -> str:
    """Return Markdown that shows any name as code, also inside a table."""
    return f"`{text}`" if _PLAIN_NAME.fullmatch(text) else f"<code>{_cell(text)}</code>"


def step_summary(result: Result, room: int = MOST_BYTES) -> str:
    """Return the result in Markdown, with as many checks as fit in ``room`` bytes."""
    about = ", ".join(filter(None, [result.profile, "simulated" if result.simulated else ""]))
    name = f" {_cell(f'[{result.name}]')}" if result.name else ""
    heading = f"### {result.verdict.upper()}: {_name(result.flow)}{name}"
    lines = [f"{heading} ({_cell(about).replace('&#44;', ',')})" if about else heading]
    if said := headlines(result):
        lines += ["", _cell("; ".join(said))]
    if result.left_out:
        lines += ["", _cell(f"Left out: {', '.join(result.left_out)}")]
    if result.error:
        lines += ["", _cell(result.error.message)]
    if result.checks:
        lines += ["", "| Check | Result | Evidence |", "|---|---|---|"]
        lines += _rows(rows_of(result), room - len("\n".join(lines).encode()))
    return "\n".join(lines) + "\n\n"


def _rows(checks: list[Row], room: int) -> list[str]:
    """Return the table's rows. Where there is no room for all, those that failed are kept first."""
    kept = {}
    for number, check in sorted(enumerate(checks), key=lambda it: (it[1].ok is not False, it[0])):
        mark = {True: "pass", False: "**fail**", None: "not run"}[check.ok]
        row = f"| {_name(check.name)} | {mark} | {_cell(check.summary)} |"
        if (room := room - len(row.encode()) - 1) < 0:
            break
        kept[number] = row
    rows = [kept[number] for number in sorted(kept)]
    if more := len(checks) - len(rows):
        rows += ["", f"{more:,} more checks are in the run's `report.html`."]
    return rows


def append_summary(path: Path, result: Result) -> None:
    """Append the result to a step's summary file.

    It takes at most a quarter of the room that is left, as more runs may follow.
    """
    with path.open("ab") as file:
        room = MOST_BYTES - path.stat().st_size
        if len(text := step_summary(result, room // 4).encode()) <= room:
            file.write(text)
