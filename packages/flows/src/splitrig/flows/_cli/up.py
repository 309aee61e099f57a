"""``splitrig up``: a flow that holds its fleet until it is interrupted."""

import contextlib

from splitrig.flows._cli.output import print_json
from splitrig.flows._core.flow import Flow, profile_model
from splitrig.flows._core.parameters import FLEET
from splitrig.flows._core.run import Run
from splitrig.flows._core.serving import (
    fleet_gpus,
    fleet_spec,
    plan_serving,
    require_fleet,
    serving,
)
from splitrig.pdserver._fleet.fleet import FleetPlan


def _planned(run: Run) -> FleetPlan:
    return plan_serving(run, fleet_spec(run.job, run.model))


def _hold(run: Run) -> None:
    with serving(run, _planned(run)) as fleet, contextlib.suppress(KeyboardInterrupt):
        run.step(f"serving at {fleet.url}; Ctrl-C stops it")
        servers = [
            {"name": m.name, "role": m.role, "url": m.url, "pid": m.pid} for m in fleet.members
        ]
        print_json({"url": fleet.url, "servers": servers, "simulated": run.job.simulated_engine})
        run.watch.pause(None)


UP = Flow(
    name="up",
    summary="a fleet until interrupted",
    drive=_hold,
    plan=lambda run: _planned(run).processes,
    checks={},
    options=FLEET | {"prefill", "decode"},
    gpus=fleet_gpus,
    model=profile_model,
    require=require_fleet,
)
