"""The files that show a record to people and to CI."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from splitrig.flows._core.judge import Result
from splitrig.flows._record.store import Event, write_whole

JUNIT = "junit.xml"
REPORT = "report.html"
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def write_views(directory: Path, events: Sequence[Event], result: Result) -> None:
    """At a run's end. A view that cannot be written is a warning: the verdict stands."""
    with _only_warning(JUNIT):
        write_junit(directory, result)
    with _only_warning(REPORT):
        write_report(directory, events, result)


@contextlib.contextmanager
def _only_warning(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            print(f"warning: {name} was not written: {error!r}", file=sys.stderr)


def write_report(directory: Path, events: Sequence[Event], result: Result) -> None:
    from splitrig.flows._record.html import render

    write_whole(directory / REPORT, render(directory, events, result))


def _xml(text: object) -> str:
    return _NOT_XML.sub("\ufffd", str(text))


def write_junit(directory: Path, result: Result) -> None:
    """One case a check, and one for the run itself, which an unfit host turns red."""
    from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

    parts = (result["flow"], result["profile"], result["simulated"] and "simulated")
    name = _xml(".".join(filter(None, parts)))
    suite = TestSuite(name)
    whole = TestCase("run", name, result["timings"]["total"])
    if error := result["error"]:
        problem = Error(_xml(error["message"]), _xml(error["kind"]))
        problem.text = _xml(error.get("tail", ""))
        whole.result = [problem]
    suite.add_testcase(whole)
    for check in result["checks"]:
        case = TestCase(_xml(check["name"]), name, 0)
        summary = _xml(check["evidence"]["summary"])
        case.system_out = summary
        if not check["ok"]:
            case.result = [Skipped(summary) if check["ok"] is None else Failure(summary)]
        suite.add_testcase(case)
    report = JUnitXml()
    report.add_testsuite(suite)
    report.update_statistics()
    report.write(buffer := io.BytesIO())
    write_whole(directory / JUNIT, buffer.getvalue().decode())


def _cell(text: object) -> str:
    """Text that Markdown shows as it is, inside a table."""
    return re.sub(
        r"[!-/:-@\[-`{-~]", lambda mark: f"&#{ord(mark[0])};", " ".join(_xml(text).split())
    )


def step_summary(result: Result) -> str:
    """The result in Markdown, for a GitHub Actions job's page."""
    simulated = ", simulated" if result["simulated"] else ""
    lines = [
        f"### {result['verdict'].upper()}: `{result['flow']}` ({result['profile']}{simulated})"
    ]
    if result["error"]:
        lines += ["", _cell(result["error"]["message"])]
    if result["checks"]:
        lines += ["", "| Check | Result | Evidence |", "|---|---|---|"]
    for check in result["checks"]:
        mark = {True: "pass", False: "**fail**", None: "not run"}[check["ok"]]
        lines.append(f"| `{check['name']}` | {mark} | {_cell(check['evidence']['summary'])} |")
    return "\n".join(lines) + "\n\n"
