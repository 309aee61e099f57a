"""``splitrig run`` and ``splitrig up``."""

import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from splitrig.flows._cli.output import JsonFlag, print_json
from splitrig.flows._core.parameters import ALL, COMMON, FLEET, Options, with_options


def register(app: typer.Typer) -> None:
    app.command()(run)
    app.command()(up)


@with_options(ALL)
def run(
    flow: Annotated[str, typer.Argument(help="`splitrig doctor` lists the flows.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and start nothing.")
    ] = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Run one flow, and keep its record."""
    from splitrig.flows._core import runner as _runner
    from splitrig.flows._core.flow import find_flow
    from splitrig.flows._record import terminal as _terminal
    from splitrig.flows._record.result import exit_status, to_json
    from splitrig.flows._record.step_summary import step_summary

    if dry_run:
        plan = _runner.dry_run(find_flow(flow), Options(**options), os.environ)
        (print_json if as_json else _print_plan)(plan)
        return
    with _terminal.Progress() as progress:
        result, directory = _runner.execute(
            find_flow(flow), Options(**options), os.environ, progress
        )
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with contextlib.suppress(OSError), Path(summary).open("a", encoding="utf-8") as file:
            file.write(step_summary(result))
    _terminal.print_error(result, directory)
    if as_json:
        print_json(to_json(result))
    else:
        _terminal.print_result(result, directory)
    sys.exit(exit_status(result))


@with_options(COMMON | FLEET | {"prefill", "decode"})
def up(as_json: JsonFlag = False, **options: Any) -> None:
    """Keep a fleet up until interrupted. Prints one line of JSON when it is ready."""
    from splitrig.flows._cli.up import UP
    from splitrig.flows._core import runner as _runner
    from splitrig.flows._record import terminal as _terminal
    from splitrig.flows._record.result import exit_status, first_cause

    with _terminal.Progress() as progress:
        result, directory = _runner.execute(UP, Options(**options), os.environ, progress)
    _terminal.print_error(result, directory)
    if result.error is None and (cause := first_cause(result)):
        print(f"splitrig: {cause}", file=sys.stderr)
    sys.exit(exit_status(result))


def _print_plan(plan: dict[str, Any]) -> None:
    simulated = ", simulated" if plan["simulated"] else ""
    print(f"# {plan['flow']}, profile {plan['profile']} ({plan['profile_reason']}){simulated}")
    for warning in plan["warnings"]:
        print(f"# warning: {warning}")
    for process in plan["processes"]:
        print(f"\n# {process['name']}")
        for name, value in process["env"].items():
            print(f"{name}={shlex.quote(value)} \\")
        print(shlex.join(process["argv"]))
