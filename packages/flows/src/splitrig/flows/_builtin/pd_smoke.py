"""The fleet comes up, and its logprobs agree with Transformers on the same tokens."""

from splitrig.flows._checks.oracle import Reference, describe_engines, kv_transfer, probe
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
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._fleet.fleet import FleetPlan


def _parts(run: Run) -> tuple[FleetPlan, Reference]:
    planned = plan_serving(run, fleet_spec(run.job, run.model))
    return planned, Reference(run, planned.sites["router"].host)


def plan(run: Run) -> list[ProcessPlan]:
    planned, reference = _parts(run)
    return [*planned.processes, *reference.plans]


def drive(run: Run) -> None:
    planned, reference = _parts(run)
    reference.start()
    with serving(run, planned) as fleet:
        run.step("generating")
        run.see("engines", describe_engines(run, fleet))
        probes = probe(run, fleet)
        run.see("probes", probes)
    run.step("asking the reference model")
    run.see("reference", reference.logprobs({"base": run.model}, probes)["base"])


FLOW = Flow(
    name="pd_smoke",
    summary="a prefill/decode fleet computes what Transformers does",
    drive=drive,
    plan=plan,
    checks={"kv_transfer": kv_transfer},
    options=FLEET | {"prefill", "decode"},
    gpus=fleet_gpus,
    model=profile_model,
    require=require_fleet,
)
