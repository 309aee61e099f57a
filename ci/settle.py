"""Prints the extras that ``splitrig run ARGS`` needs, before anything large is installed.

The line is empty for a call that will start nothing: a dry run, a wrong call or an unfit host.
"""

import contextlib
import io
import os
import sys
from typing import Any

import typer

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._core.flow import Job, find_flow
from splitrig.flows._core.parameters import ALL, Options, with_options
from splitrig.flows._core.settle import settle


def needs(job: Job) -> list[str]:
    options, extras = job.options, []
    if job.simulated_engine:
        pass
    elif "engine" not in job.flow.options:
        extras.append("cuda")
    elif job.profile.name != "slime":  # whose engines and Ray are the user's own
        extras.append("engine" if job.profile.device == "cpu" else "engine-cuda")
    if options.ray_address or (options.launcher == "ray" and job.profile.name != "slime"):
        extras.append("ray")
    return extras


def main() -> None:
    found: list[str] = []
    app = typer.Typer(add_completion=False)

    @app.command(add_help_option=False)
    @with_options(ALL)
    def run(
        flow: str,
        dry: bool = typer.Option(False, "--dry-run"),
        json_: bool = typer.Option(False, "--json"),
        **options: Any,
    ) -> None:
        job, _ = settle(find_flow(flow), Options(**options), os.environ, dry=dry)
        job.flow.validate(job)
        found.extend([] if dry else needs(job))

    with (
        contextlib.suppress(InputError, UnfitError, SystemExit),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        app(sys.argv[1:])
    print(",".join(found))


if __name__ == "__main__":
    main()
