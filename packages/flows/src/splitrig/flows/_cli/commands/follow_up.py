"""``splitrig bisect`` and ``splitrig repro``, which follow up on a failure of ``pd_conformance``.

Each is a flow of that package, which is run with the fleet's flags of the run that failed.
"""

import importlib.metadata
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._cli.output import JsonFlag
from splitrig.flows._core.flags import COMMON, ENGINE, FLEET
from splitrig.flows._report.lines import say

FLAGS = {name: (COMMON | ENGINE)[name] for name in ("profile", "sglang_src", "engine_python")}

_GROUP = "splitrig.follow_ups"
_Check = Annotated[
    str | None, typer.Option(help="The failed check, or a known fault. Default: the first failure.")
]
_Yes = Annotated[
    bool, typer.Option("--yes", help="Trust a moved or downloaded record, and ask nothing.")
]


def bisect(
    named: Mapping[str, Any],
    run: Annotated[Path, typer.Argument(help="The failed run's directory, such as runs/latest.")],
    good: Annotated[str, typer.Option(help="An earlier revision, which does not have the fault.")],
    check: _Check = None,
    as_json: JsonFlag = False,
    yes: _Yes = False,
) -> None:
    """Find the commit of SGLang that brought a failure of pd_conformance.

    It works in a clone of its own, skips commits that cannot start, and repeats a failure that does
    not always show. It exits 0 if it names one commit.
    """
    _follow_up("bisect", run, {**named, "good": good, "check": check}, as_json, yes)


def repro(
    named: Mapping[str, Any],
    run: Annotated[str, typer.Argument(help="A failed run's directory, or a known fault's name.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("repro"),
    check: _Check = None,
    as_json: JsonFlag = False,
    yes: _Yes = False,
) -> None:
    """Write a bug report for SGLang, with a script that shows the fault without splitrig.

    It runs that script, and exits 0 if the fault shows. Nothing is posted anywhere.
    """
    given = {**named, "out": out, "check": check}
    if run.isidentifier() and not (check or os.path.lexists(run)):
        _follow_up("repro", None, given | {"check": run}, as_json, yes)
    else:
        _follow_up("repro", Path(run), given, as_json, yes)


def _follow_up(
    name: str, run: Path | None, given: dict[str, Any], as_json: bool, yes: bool
) -> None:
    """Run a follow-up flow. Its record goes to a folder beside the run, so ``latest`` stays."""
    from splitrig.flows._cli.perform import perform
    from splitrig.flows._cli.repeat import go_to_project, options_of, take_flags
    from splitrig.flows._migrations.records import read_run
    from splitrig.flows._record.events import Start, of_kind

    if not (points := importlib.metadata.entry_points(group=_GROUP, name=name)):
        raise UnfitError(f"splitrig {name} needs the package splitrig-conformance; install it")
    flow, runs = points[name].load(), COMMON["runs_dir"].default
    given = {
        key: value.expanduser().absolute() if isinstance(value, Path) else value
        for key, value in given.items()
        if value is not None
    }
    if run:
        run = run.expanduser().resolve()
        start, runs = of_kind(read_run(run), Start)[0], run.parent
        if start.flow != "pd_conformance" or "attach" in start.options:
            raise InputError(f"{run} is no run of pd_conformance on fleets of its own; name one")
        carried = {*FLEET, "profile", "assume_harmless"} - given.keys()
        options = {key: value for key, value in options_of(start, None).items() if key in carried}
        trusted = go_to_project(start, run, yes)
        say(f"splitrig: following up on {start.id}, whose fleet was that of:", stderr=True)
        given = take_flags(flow, ["run", start.flow], options, trusted) | given | {"of": run}
    perform(flow, given | {"runs_dir": runs / name}, as_json)
