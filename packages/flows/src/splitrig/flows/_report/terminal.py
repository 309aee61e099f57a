"""Shows a run on the terminal: its progress on stderr, and its verdict on stdout."""

import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from splitrig.flows._record import events as ev
from splitrig.flows._record.result import Result, headlines, titled
from splitrig.flows._report.lines import inert
from splitrig.flows._report.rows import rows_of

_MARKS = {True: ("pass", "green"), False: ("FAIL", "bold red"), None: ("n/a ", "yellow")}
_VERDICTS = {"pass": "bold green", "fail": "bold red", "unfit": "bold yellow"}

Remarks = Callable[[ev.Event], Iterable[str]]  # more lines to show after an event


def _text(value: object, style: str = "") -> Text:
    """Return the value as text that neither Rich, a terminal nor a CI runner acts on."""
    return Text(inert(value), style)


class ProgressDisplay:
    """Prints a run's events as they come: a ticking line on a terminal, or a line for each step."""

    def __init__(self, remarks: Remarks | None = None) -> None:
        self._remarks = remarks
        self._console = Console(stderr=True, soft_wrap=True)
        self._step, self._detail, self._since = "", "", time.monotonic()
        self._live = Live(
            console=self._console,
            get_renderable=self._current,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def _current(self) -> Text:
        """Return the ticking line, with the current step and the time that it has taken."""
        if not self._step:
            return Text()
        return _text(
            f"{time.monotonic() - self._since:6.0f} s  {self._step}  {self._detail}", "cyan"
        )

    def _say(self, line: str, style: str = "") -> None:
        """Print a line to stderr, and go quiet if the terminal has gone."""
        try:
            self._console.print(_text(line, style))
        except (OSError, SystemExit):  # the terminal is gone; the record goes on
            self._console.quiet = True

    def __call__(self, event: ev.Event) -> None:
        """Show one event, if it is of a kind that people want to see."""
        terminal = self._console.is_terminal
        match event:
            case ev.Start() if event.profile_reason:
                profile = f"profile {event.profile} ({event.profile_reason})"
                self._say(f"{titled(event)}, {profile}", "bold")
            case ev.Step() | ev.End():
                if terminal and self._step:
                    self._say(f"{time.monotonic() - self._since:6.1f} s  {self._step}")
                self._step, self._detail = event.text if isinstance(event, ev.Step) else "", ""
                self._since = time.monotonic()
                if self._step and not terminal:
                    self._say(f"[{event.t:6.1f} s] {self._step}")
            case ev.Progress(fault=True):
                self._say(f"{'' if terminal else f'[{event.t:6.1f} s] '}found: {event.text}", "red")
            case ev.Progress() if terminal:
                self._detail = event.text
            case ev.Progress():
                self._say(f"{'':10} {event.text}")
            case ev.Note():
                self._say(f"{'':10}{'' if terminal else ' '}{event.topic}: {event.text}", "dim")
            case ev.TrainerReport(kind="rollout", data={"spreads": [_, *_] as spreads} as data):
                self._say(
                    f"{'':10}{'' if terminal else ' '}rollout {data['index'] + 1}: mean reward "
                    f"{statistics.fmean(data['rewards']):.3g}, with a spread in "
                    f"{sum(map(bool, spreads))} of {len(spreads)} groups"
                )
            case ev.Warned():
                self._say(f"warning: {event.text}", "yellow")
        if self._remarks:
            for line in self._remarks(event):
                self._say(line, "yellow")


def _refused(result: Result) -> bool:
    """Tell whether the run ended on wrong input or an unfit host, so no checks are shown."""
    unfit = result.verdict == "unfit" and not result.checks
    return unfit or (result.error is not None and result.error.kind == "input")


def print_error(result: Result, directory: Path) -> None:
    """Print the run's first error to stderr, with the end of its log and any hints."""
    if not (error := result.error):
        return
    console = Console(stderr=True, soft_wrap=True)
    console.print(_text(f"\nsplitrig: {error.message}", "bold red"))
    for line in error.tail.splitlines():
        console.print(_text(f"  | {line}", "dim"))
    for hint in error.hints:
        console.print(_text(f"hint: {hint}"))
    if not _refused(result) and error.kind != "unjudged":
        console.print(_text(f"for more, see {error.log or directory / 'logs'}"))


def print_result(result: Result, directory: Path) -> None:
    """Print a line for each check, and then the verdict and the path of the report."""
    console = Console(soft_wrap=True)
    rows = [] if _refused(result) else rows_of(result)
    width = max((len(row.name) for row in rows), default=0)
    console.print()
    for row in rows:
        console.print(Text.assemble(_MARKS[row.ok], _text(f"  {row.name:{width}}  {row.summary}")))
    verdict = result.verdict
    about = [f"profile {result.profile}"] if result.profile else []
    if result.simulated:
        about.append(f"simulated {' and '.join(result.simulated_parts)}")
    about.append(f"{result.timings['total']:.0f} s")
    report = directory / "report.html"
    shown = report if report.exists() else directory
    left_out = f"; left out: {', '.join(result.left_out)}" if result.left_out else ""
    said = "; ".join([", ".join(about), *headlines(result)])
    line = _text(f"  {titled(result)} ({said}{left_out})  {shown}")
    console.print(Text.assemble((verdict.upper(), _VERDICTS[verdict]), line))
