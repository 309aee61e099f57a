"""``splitrig rerun``."""

from pathlib import Path
from typing import Annotated

import typer

from splitrig.flows._cli.output import JsonFlag


def rerun(
    run: Annotated[Path, typer.Argument(help="The run's directory, such as runs/latest.")],
    runs_dir: Annotated[
        Path | None, typer.Option(help="Gets the new run's directory. Default: runs.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Repeat a run with its options and seed, and say what differs in the code or the host.

    It shows the command first, and asks again for any secret that the record masked.
    """
    from splitrig.flows._cli.repeat import repeat

    repeat(run.expanduser().absolute(), runs_dir and runs_dir.expanduser().absolute(), as_json)
