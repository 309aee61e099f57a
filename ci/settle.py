"""Prints the venv that ``splitrig run ARGS`` needs, before anything large is installed.

It prints null for a call that will start nothing, be it a wrong call or an unfit host:
``splitrig`` itself then says so, from the small venv.
"""

import contextlib
import io
import json
import os
import sys
from typing import Any

import typer

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._core.flow import Job, find_flow
from splitrig.flows._core.parameters import ALL, Options, with_options
from splitrig.flows._core.settle import settle


def needs(job: Job) -> dict[str, Any]:
    options, extras = job.options, []
    name = f"{job.flow.name}-{job.profile.name}"
    if job.simulated_engine:
        name += "-sim"
    elif "engine" not in job.flow.options:
        extras.append("cuda")
    elif job.profile.name != "slime":  # whose engines and Ray are the user's own
        extras.append("engine" if job.profile.device == "cpu" else "engine-cuda")
    if options.ray_address or (options.launcher == "ray" and job.profile.name != "slime"):
        name += "-ray"
        extras.append("ray")
    return {"venv": name, "extras": extras}


def main() -> None:
    found = []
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
        found.append({**needs(job), "dry": dry})

    with (
        contextlib.suppress(InputError, UnfitError, SystemExit),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        app(sys.argv[1:])
    print(json.dumps(found[0] if found else None))


if __name__ == "__main__":
    main()
