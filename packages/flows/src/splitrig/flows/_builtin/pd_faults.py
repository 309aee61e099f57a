"""Kill decode, kill prefill and freeze decode under traffic: no wrong answer, and no hang."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from splitrig.flows._checks.oracle import Reference, in_float32
from splitrig.flows._checks.traffic import (
    Traffic,
    answered,
    answers_right,
    ask_baseline,
    record_reference,
    same_answers,
    steady_traffic,
)
from splitrig.flows._core.flow import Finding, Flow, Seen, profile_model
from splitrig.flows._core.parameters import FLEET
from splitrig.flows._core.run import Run
from splitrig.flows._core.serving import (
    fleet_gpus,
    fleet_spec,
    plan_serving,
    require_fleet,
    serving,
)
from splitrig.pdserver import Fleet
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._fleet.fleet import FleetPlan
from splitrig.pdserver._fleet.member import routed_to

FAULTS = (("kill", "decode-0"), ("kill", "prefill-0"), ("freeze", "decode-0"))
DEADLINE_SECONDS = 30.0  # ours, for the fleet to end a request in
_NOTICE_SECONDS = 60.0


@dataclass(frozen=True)
class _Limits:
    """The fleet's own, in seconds. SGLang's defaults are 300, 1800 and 5."""

    transfer: int
    request: int
    health: int


def _parts(run: Run) -> tuple[FleetPlan, Reference]:
    limits = _Limits(1, 1, 1) if run.job.simulated_engine else _Limits(10, 15, 3)
    env = {
        "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": str(limits.transfer),
        "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": str(limits.transfer),
        "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2",
    }
    router_args = (
        *("--request-timeout-secs", str(limits.request), "--disable-retries"),
        *("--health-check-interval-secs", "1", "--health-check-timeout-secs", str(limits.health)),
        *("--health-failure-threshold", "1", "--health-success-threshold", "1"),
        *("--cb-timeout-duration-secs", "2"),
    )
    spec = fleet_spec(run.job, run.model, prefill_env=env, decode_env=env, router_args=router_args)
    planned = plan_serving(run, spec)
    return planned, Reference(run, planned.sites["router"].host)


def plan(run: Run) -> list[ProcessPlan]:
    planned, reference = _parts(run)
    return [*planned.processes, *reference.plans]


def drive(run: Run) -> None:
    planned, reference = _parts(run)
    reference.start()
    faults: list[dict[str, Any]] = []
    with serving(run, planned) as fleet, steady_traffic(run, fleet, DEADLINE_SECONDS) as traffic:
        for verb, name in FAULTS:
            faults.append({"fault": f"{verb} {name}"})
            try:
                _break(run, fleet, traffic, faults[-1])
                _repair(run, fleet, traffic, faults[-1])
            finally:
                run.see("faults", faults)
    record_reference(run, reference, traffic)


def _break(run: Run, fleet: Fleet, traffic: Traffic, fault: dict[str, Any]) -> None:
    verb, name = fault["fault"].split()
    traffic.begin(fault["fault"])
    fault["began"] = traffic.now()
    (fleet.kill if verb == "kill" else fleet.freeze)(name)
    run.watch.until(
        lambda: fleet[name].url not in routed_to(fleet["router"]),
        _NOTICE_SECONDS,
        f"the router to notice that {name} is down",
    )
    noticed = fault["noticed"] = traffic.now()
    # The requests that the fault caught must end by themselves: a repair would end them too.
    traffic.until(
        lambda sent: (
            all("seconds" in request for request in sent if request["began"] <= noticed)
            and any("seconds" in request for request in sent if request["began"] > noticed)
        ),
        "the requests under way to end",
    )


def _repair(run: Run, fleet: Fleet, traffic: Traffic, fault: dict[str, Any]) -> None:
    verb, name = fault["fault"].split()
    traffic.begin(f"{'restart' if verb == 'kill' else 'thaw'} {name}")
    began = fault["repair_began"] = traffic.now()
    (fleet.restart if verb == "kill" else fleet.thaw)(name)
    traffic.until(
        lambda sent: any(request["began"] > began for request in answered(sent)),
        f"an answer after the repair of {name}",
    )
    fault["after"] = ask_baseline(run, fleet, traffic.baseline)


def no_hang(seen: Seen) -> Finding:
    deadline = seen["deadline"]
    ended = [request for request in seen["requests"] if "seconds" in request]
    hung = [request for request in ended if request["seconds"] >= deadline]
    slowest = max(request["seconds"] for request in ended)
    errors = Counter(f"{r['phase']}: {r['status'] or 'no reply'}" for r in ended if "error" in r)
    details = {"requests": len(ended), "hung": len(hung), "slowest": slowest, "errors": errors}
    if hung:
        summary = (
            f"{len(hung)} of {len(ended)} requests had not ended after {deadline:g} s; "
            f"the first was sent in '{hung[0]['phase']}'"
        )
    else:
        summary = (
            f"{len(ended)} requests ended, {errors.total()} of them in an error; "
            f"the slowest took {slowest:.1f} s (deadline {deadline:g})"
        )
    return Finding(not hung, summary, details)


def recovered(seen: Seen) -> Finding:
    """Each fault broke requests, and each repair brought answers back."""
    requests = [request for request in seen["requests"] if "seconds" in request]
    times, lines = {}, []
    for fault in _completed(seen):
        name, began, repair = fault["fault"], fault["began"], fault["repair_began"]
        caught = [r for r in requests if _end(r) >= began and r["began"] <= repair]
        failures = [_end(r) for r in caught if "error" in r]
        answers = [_end(r) for r in answered(requests) if r["began"] > repair]
        if not failures:
            return Finding(False, f"{name} broke no request, so it tested nothing")
        if not answers:
            return Finding(False, f"no request was answered after the repair of {name}")
        times[name] = spent = {
            "router_noticed": round(fault["noticed"] - began, 3),
            "first_error": round(min(failures) - began, 3),
            "recovered": round(min(answers) - repair, 3),
        }
        lines.append(
            f"{name} noticed in {spent['router_noticed']:.1f} s, "
            f"recovered in {spent['recovered']:.1f} s"
        )
    return _unless_cut_short(seen, Finding(True, "; ".join(lines), {"seconds": times}))


def same_after_repair(seen: Seen) -> Finding:
    worst = {}
    for fault in _completed(seen):
        found = same_answers(seen["baseline"], fault["after"], in_float32(seen["engines"]))
        if not found.ok:
            summary = f"the logprobs changed with the repair of '{fault['fault']}': {found.summary}"
            return Finding(False, summary, found.details)
        worst[fault["fault"]] = found.details["worst_gap"]
    gap = max(worst.values(), default=0.0)
    summary = f"after each of {len(worst)} repairs the logprobs are within {gap:.1e} of before"
    return _unless_cut_short(seen, Finding(True, summary, {"worst_gap": worst}))


def _end(request: dict[str, Any]) -> float:
    return float(request["began"] + request["seconds"])


def _completed(seen: Seen) -> list[dict[str, Any]]:
    return [fault for fault in seen["faults"] if "after" in fault]


def _unless_cut_short(seen: Seen, finding: Finding) -> Finding:
    if (done := len(_completed(seen))) < len(FAULTS):
        summary = f"the fleet did not recover from '{' '.join(FAULTS[done])}'"
        return Finding(False, summary, finding.details)
    return finding


FLOW = Flow(
    name="pd_faults",
    summary="killed and frozen engines cause errors, never wrong answers or hangs",
    drive=drive,
    plan=plan,
    checks={
        "answers_right": answers_right,
        "no_hang": no_hang,
        "recovered": recovered,
        "same_after_repair": same_after_repair,
    },
    options=FLEET,
    minutes=20,
    gpus=fleet_gpus,
    model=profile_model,
    require=require_fleet,
)
