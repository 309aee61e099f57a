"""``splitrig matrix``: print a CI matrix of the flows and profiles."""

from typing import Annotated

import typer

from splitrig.flows._cli.output import JsonFlag, print_json


def matrix(
    flow: Annotated[
        list[str] | None, typer.Option(help="Only these flows; repeat, or a,b.")
    ] = None,
    profile: Annotated[
        list[str] | None, typer.Option(help="Only these profiles; repeat, or a,b.")
    ] = None,
    min_gpus: Annotated[
        int, typer.Option(min=0, help="Only jobs with at least this many GPUs.")
    ] = 0,
    max_gpus: Annotated[
        int | None, typer.Option(min=0, help="Only jobs with at most this many GPUs.")
    ] = None,
    as_json: JsonFlag = False,
    flags: Annotated[
        list[str] | None, typer.Argument(metavar="[-- FLAGS]", help="Flags for every job's run.")
    ] = None,
) -> None:
    """Print a GitHub Actions matrix of the flows and profiles, as one line of JSON."""
    from splitrig.flows._cli import ci_jobs as _matrix

    print_json(_matrix.matrix(_names(flow), _names(profile), min_gpus, max_gpus, flags or ()))


def _names(values: list[str] | None) -> list[str]:
    """Return the names in a repeatable flag, whose values may also be separated by commas."""
    return [name.strip() for value in values or () for name in value.split(",")]
