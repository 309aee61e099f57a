"""``splitrig doctor``."""

import os
import sys
from typing import Any

import typer

from splitrig.flows._cli.flow_flags import with_flags
from splitrig.flows._cli.output import UNFIT, JsonFlag, print_json
from splitrig.flows._core.flags import ENGINE


def register(app: typer.Typer) -> None:
    app.command()(
        with_flags(doctor, {name: ENGINE[name] for name in ("engine_python", "sglang_src")})
    )


def doctor(named: dict[str, Any], as_json: JsonFlag = False) -> None:
    """Show what this host has, which flows it can run, and what the others lack.

    Exits with 3 when a part of the host cannot be read, such as a broken GPU driver.
    """
    from splitrig.flows._cli.examine import examine, report_lines

    report = examine(named, os.environ)
    if as_json:
        print_json(report)
    else:
        print("\n".join(report_lines(report)))
    if report["errors"]:
        sys.exit(UNFIT)
