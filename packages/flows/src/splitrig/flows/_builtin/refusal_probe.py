"""The refusal probe as a flow: one check a case."""

import functools
import importlib.util
from typing import Any

from splitrig.envhelpers import UnfitError, device_environment, visible_devices
from splitrig.flows._core.flow import Finding, Flow, Job, Seen
from splitrig.flows._core.run import Run
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.probes import probe_refusals, refusal_commands
from splitrig.probes._refusals.cases import CASES


def plan(run: Run) -> list[ProcessPlan]:
    gpus = run.gpus["probe"]
    return [
        ProcessPlan(name, argv, device_environment(gpus), gpus=gpus)
        for name, argv in refusal_commands(run.logs).items()
    ]


def drive(run: Run) -> None:
    upcoming = iter(CASES)

    def record(case: dict[str, Any]) -> None:
        run.see(case["case"], case)
        if name := next(upcoming, None):
            run.step(name)

    run.step(next(upcoming))
    probe_refusals(run.lease, logs=run.logs, on_case=record)


def case_passed(name: str, seen: Seen) -> Finding:
    case = seen[name]
    if not case["ok"]:
        return Finding(False, "; ".join(case["problems"]), case)
    descriptors, mappings = case["region_held"]
    summary = (
        f"{case['ok_rounds']} rounds right; held: descriptors {descriptors}, mappings {mappings}, "
        f"registrations {case['registered']}"
    )
    reason = case["async_fallback_reason"]
    return Finding(True, f"{summary}; fell back: {reason}" if reason else summary, case)


def _lacks(job: Job) -> list[str]:
    simulated = any(device.vendor == "sim" for device in visible_devices(job.environ))
    return ["needs a real GPU, and SPLITRIG_SIM_GPUS is set"] if simulated and not job.dry else []


def _require(job: Job) -> None:
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise UnfitError("refusal_probe needs cuda-bindings: install splitrig's `cuda` extra")


FLOW = Flow(
    name="refusal_probe",
    summary="every refusal of a GPU hand-off releases its shared, CUDA-registered region",
    drive=drive,
    plan=plan,
    checks={name: functools.partial(case_passed, name) for name in CASES},
    profiles=("gpu",),
    minutes=10,
    gpus=lambda job: {"probe": 1},
    lacks=_lacks,
    require=_require,
)
