"""A 1+1 fleet grows to 1+2 under traffic and drains back, and loses no request."""

import dataclasses
from collections import Counter
from pathlib import Path

from splitrig.flows._checks.oracle import Reference
from splitrig.flows._checks.traffic import (
    answered,
    answers_right,
    judge_answers,
    record_reference,
    steady_traffic,
)
from splitrig.flows._core.flow import Finding, Flow, Job, Seen, profile_model
from splitrig.flows._core.parameters import FLEET
from splitrig.flows._core.run import Run
from splitrig.flows._core.serving import fleet_spec, plan_serving, require_fleet, serving
from splitrig.pdserver import FleetSpec
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._fleet.client import REQUEST_SECONDS
from splitrig.pdserver._fleet.fleet import FleetPlan
from splitrig.pdserver._fleet.spec import engine_gpus, gpu_roles

# The router does not say who answered, but a reply carries its decode engine's weight version.
JOINER_LABEL = "splitrig-joiner"
_JOINER_ARGS = ("--weight-version", JOINER_LABEL)
GROWING, GROWN, DRAINING, DRAINED = (
    "adding a decode",
    "serving on 1+2",
    "draining",
    "serving on 1+1",
)
_REQUESTS_WHEN_GROWN = 8
_REQUESTS_WHEN_DRAINED = 3


def _spec(job: Job, model: str | Path = "") -> FleetSpec:
    spec = fleet_spec(job, model, router_args=["--disable-retries"])  # a retry would hide a loss
    return dataclasses.replace(spec, spare_gpus=engine_gpus(spec, "decode"))


def _parts(run: Run) -> tuple[FleetPlan, Reference]:
    planned = plan_serving(run, _spec(run.job, run.model))
    return planned, Reference(run, planned.sites["router"].host)


def plan(run: Run) -> list[ProcessPlan]:
    planned, reference = _parts(run)
    spec = dataclasses.replace(planned.spec, decode_args=[*planned.spec.decode_args, *_JOINER_ARGS])
    joiner = planned.sites["decode"].plan_engine(spec, "decode-1", "decode")
    return [*planned.processes, joiner, *reference.plans]


def drive(run: Run) -> None:
    planned, reference = _parts(run)
    reference.start()
    with serving(run, planned) as fleet, steady_traffic(run, fleet, REQUEST_SECONDS) as traffic:
        traffic.begin(GROWING)
        traffic.await_sent()
        joiner = fleet.add("decode", args=_JOINER_ARGS)
        traffic.begin(GROWN)
        traffic.await_ended(_REQUESTS_WHEN_GROWN)
        traffic.begin(DRAINING)
        traffic.await_sent()  # they take turns, so the drain begins with one on the new engine
        fleet.drain(joiner.name)
        traffic.begin(DRAINED)
        traffic.await_ended(_REQUESTS_WHEN_DRAINED)
        run.see("drained", {"alive": joiner.alive, "engines": [e.name for e in fleet.engines]})
    record_reference(run, reference, traffic)


def no_request_lost(seen: Seen) -> Finding:
    ended = [request for request in seen["requests"] if "seconds" in request]
    phases = Counter(request["phase"] for request in ended)
    if lost := [request for request in ended if "error" in request]:
        summary = (
            f"{len(lost)} of {len(ended)} requests were lost; "
            f"the first, sent in '{lost[0]['phase']}': {lost[0]['error']}"
        )
        return Finding(False, summary, {"requests": phases, "lost": len(lost)})
    for phase in (GROWING, GROWN, DRAINING, DRAINED):
        if not phases[phase]:
            return Finding(False, f"no request was sent in '{phase}'", {"requests": phases})
    summary = f"all {len(ended)} requests were answered, with the router's retries off"
    return Finding(True, summary, {"requests": phases, "lost": 0})


def joiner_served(seen: Seen) -> Finding:
    answers = answered(seen["requests"])
    own = [answer for answer in answers if answer["weight_version"] == JOINER_LABEL]
    if not own:
        return Finding(False, f"none of {len(answers)} answers came from the new engine")
    found = judge_answers(seen, own)
    return Finding(found.ok, f"from the new engine, {found.summary}", found.details)


def drained(seen: Seen) -> Finding:
    state = seen["drained"]
    late = [answer for answer in answered(seen["requests"]) if answer["phase"] == DRAINED]
    if state["alive"] or any(answer["weight_version"] == JOINER_LABEL for answer in late):
        return Finding(False, "the new engine is still there after its drain", state)
    summary = f"{' and '.join(state['engines'])} answered {len(late)} requests after the drain"
    return Finding(bool(late), summary, state)


FLOW = Flow(
    name="elastic_pd",
    summary="a fleet grows by a decode engine under traffic and drains back, losing nothing",
    drive=drive,
    plan=plan,
    checks={
        "no_request_lost": no_request_lost,
        "answers_right": answers_right,
        "joiner_served": joiner_served,
        "drained": drained,
    },
    options=FLEET,
    minutes=20,
    gpus=lambda job: gpu_roles(_spec(job)),
    model=profile_model,
    require=require_fleet,
)
