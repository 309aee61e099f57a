"""``splitrig prepare-models``."""

import os
import sys
from typing import Annotated, Any

import typer

from splitrig.flows._cli.output import JsonFlag, print_json
from splitrig.flows._core.parameters import Options, with_options


def register(app: typer.Typer) -> None:
    app.command()(prepare_models)


@with_options(
    {
        "profile",
        "model",
        "prompts",
        "lease_timeout",
        "slime_dir",
        "slime_python",
        "megatron_dir",
        "train_arg",
    }
)
def prepare_models(
    flow: Annotated[str, typer.Option(help="The flow to prepare for.")] = "external_pd",
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Fetch and verify what a flow needs, so that it runs without the network."""
    from splitrig.flows._core.flow import find_flow
    from splitrig.flows._core.runner import prepare
    from splitrig.flows._core.settle import candidates, settle

    wanted, given = find_flow(flow), Options(**options)
    jobs = candidates(wanted, given, os.environ, dry=False)
    # A machine without the GPUs may fill the cache of one that has them.
    job = jobs[0] if len(jobs) == 1 else settle(wanted, given, os.environ)[0]
    wanted.validate(job)
    model = prepare(job, lambda line: print(line, file=sys.stderr, flush=True))
    if as_json:
        print_json({"flow": flow, "profile": job.profile.name, "model": model and str(model)})
    else:
        print(f"{flow}, profile {job.profile.name}, is prepared" + (f": {model}" if model else ""))
