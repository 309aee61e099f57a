"""An expert-parallel deployment grows under traffic, and computes what it did before."""

import asyncio
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from splitrig.envhelpers import InputError, UnfitError, visible_devices
from splitrig.flows._assets.gsm8k import Score, clears, holds_up, take_exam
from splitrig.flows._assets.gsm8k_data import (
    Exam,
    cached_test_set,
    fetch_test_set,
    generate_exam,
    read_exam,
)
from splitrig.flows._core.flow import Check, Finding, Flow, Job, Progress, Seen
from splitrig.flows._core.parameters import ENGINE
from splitrig.flows._core.run import Run
from splitrig.flows._core.serving import fleet_spec, open_site, watching_rdma
from splitrig.pdserver import FleetError, RequestError
from splitrig.pdserver._engines.sglang.argv import ProcessPlan
from splitrig.pdserver._engines.sglang.elastic_ep import (
    SCALE_SECONDS,
    Deployment,
    lease_plans,
    require_elastic_ep,
)
from splitrig.pdserver._engines.sglang.elastic_ep_plan import SHAPES, ElasticPlan, read_settings
from splitrig.pdserver._engines.sglang.survey import survey
from splitrig.pdserver._placement.site import Site

QUESTIONS = 256
ACCURACY_FLOOR = 0.5
# The mean logprob gap that a rank may have from the first rank's before scaling. It is wide,
# because experts move between GPUs and the models are served in 8 or 16 bits.
GAP_LIMIT = 0.25


def _shapes(job: Job) -> list[str]:
    if job.options.shape:
        return [job.options.shape]
    if job.profile.device == "cpu":
        return list(SHAPES)
    count = max(len(visible_devices(job.environ)), min(sizes[-1] for sizes in SHAPES.values()))
    return [shape for shape, sizes in SHAPES.items() if sizes[-1] <= count]


def _gpus(job: Job) -> dict[str, int]:
    if job.profile.device == "cpu":
        return {}
    return {"ranks": max(SHAPES[shape][-1] for shape in _shapes(job))}


def _lacks(job: Job) -> list[str]:
    if job.profile.device == "cpu" and not job.simulated_engine:
        return ["has elastic EP only with --engine sim"]
    return []


def _exam(job: Job) -> Exam:
    count = job.options.questions or QUESTIONS
    if job.simulated_engine:
        return generate_exam(count)
    return read_exam(job.options.gsm8k or cached_test_set(job.environ), count)


def _validate(job: Job) -> None:
    read_settings(job.environ)
    if (timeout := job.options.scale_timeout) is not None and not 0 < timeout <= 86_400:
        raise InputError(f"--scale-timeout is {timeout:g}; give seconds, above 0 and up to a day")
    if job.simulated_engine and job.options.gsm8k:
        raise InputError("the simulator can answer only generated problems; leave out --gsm8k")
    if job.simulated_engine or job.options.gsm8k:
        _exam(job)


def _require(job: Job) -> None:
    found = survey(fleet_spec(job), job.environ)
    require_elastic_ep(found.install)
    if found.problems:
        raise UnfitError(found.problems[0])
    _exam(job)


def _prepare(job: Job, progress: Progress) -> None:
    if not job.simulated_engine and not job.options.gsm8k:
        progress(f"GSM8K is in {fetch_test_set(job.environ)}")


def _plans(run: Run) -> tuple[Site, dict[str, ElasticPlan]]:
    site = open_site(run, fleet_spec(run.job, run.model))
    settings = read_settings(run.job.environ)
    return site, lease_plans(site, settings, _shapes(run.job), run.gpus.get("ranks", ()))


def plan(run: Run) -> list[ProcessPlan]:
    return [process for planned in _plans(run)[1].values() for process in planned.processes]


def drive(run: Run) -> None:
    site, plans = _plans(run)
    exam = _exam(run.job)
    run.note("questions", f"{len(exam.prompts)} from {exam.source}")
    run.see("shapes", list(plans))
    for shape, sizes in SHAPES.items():
        if shape not in plans and not run.options.shape:
            run.warn(f"the shape {shape} is left out: it needs {sizes[-1]} GPUs")
    with watching_rdma(run, {"ranks": site}):
        for shape, planned in plans.items():
            deployment = Deployment(planned, site, run.logs, run.watch)
            try:
                _drive_shape(run, shape, deployment, exam)
                run.watch.check()
            finally:
                deployment.stop()


def _drive_shape(run: Run, shape: str, deployment: Deployment, exam: Exam) -> None:
    probes, scalings = [], []

    def probe_ranks(size: int, when: str) -> None:
        for rank in range(size):
            try:
                logprobs = deployment.prompt_logprobs(rank)
            except RequestError as error:
                raise FleetError(f"{shape}: rank {rank} does not serve {when}: {error}") from error
            probes.append({"rank": rank, "when": when, "logprobs": logprobs})
        run.see(f"{shape} probes", list(probes))

    def examine(when: str) -> None:
        run.step(f"{shape}: GSM8K {when} scaling")
        score = run.watch.call(
            lambda: asyncio.run(take_exam(deployment.client.url, str(run.model), exam)),
            None,
            "GSM8K",
        )
        run.see(f"{shape} {when}", dataclasses.asdict(score))

    run.step(f"{shape}: starting the primary")
    deployment.start()
    probe_ranks(SHAPES[shape][0], "before scaling")
    examine("before")
    for step in deployment.plan.steps:
        run.step(f"{shape}: scaling from {step.old} to {step.new}")
        scaling = deployment.scale(step, timeout=run.options.scale_timeout or SCALE_SECONDS)
        scalings.append({"old": step.old, "new": step.new, **dataclasses.asdict(scaling)})
        probe_ranks(step.new, f"at size {step.new}")
    run.see(f"{shape} scalings", scalings)
    examine("after")
    probe_ranks(SHAPES[shape][-1], "after GSM8K")


def _each_shape(judge: Callable[[Seen, str], Finding]) -> Check:
    """A check that every shape must pass. When it fails, its summary has only those that did."""

    def check(seen: Seen) -> Finding:
        found = {shape: judge(seen, shape) for shape in seen["shapes"]}
        failed = {shape: finding for shape, finding in found.items() if not finding.ok}
        summary = "; ".join(f"{shape}: {f.summary}" for shape, f in (failed or found).items())
        return Finding(not failed, summary, {shape: f.details for shape, f in found.items()})

    return check


def scaled(seen: Seen, shape: str) -> Finding:
    steps = seen[f"{shape} scalings"]
    summary = ", ".join(f"to {step['new']} ranks in {step['seconds']:.1f} s" for step in steps)
    reached = tuple(step["new"] for step in steps) == SHAPES[shape][1:]
    return Finding(reached, summary, {"phases": [step["phases"] for step in steps]})


def traffic(seen: Seen, shape: str) -> Finding:
    sent = [step["traffic"] for step in seen[f"{shape} scalings"]]
    counts = {key: sum(part[key] for part in sent) for key in ("served", "failed")}
    longest = max(part["longest"] for part in sent)
    summary = f"{counts['served']} served, {counts['failed']} failed, longest wait {longest:.1f} s"
    if errors := [part["first_error"] for part in sent if part["failed"]]:
        summary += f" (the first: {errors[0]})"
    return Finding(counts["served"] > 0 and not errors, summary, counts | {"longest": longest})


def ranks(seen: Seen, shape: str) -> Finding:
    seen[f"{shape} scalings"]  # without it, the new ranks were never probed
    first, *others = seen[f"{shape} probes"]
    gaps = {
        f"rank {probe['rank']} {probe['when']}": _gap(first["logprobs"], probe["logprobs"])
        for probe in others
    }
    if off := [f"{name} by {gap:.3g}" for name, gap in gaps.items() if gap > GAP_LIMIT]:
        return Finding(False, f"logprobs differ by over {GAP_LIMIT}: {', '.join(off)}", gaps)
    count = len({probe["rank"] for probe in (first, *others)})
    return Finding(True, f"{count} ranks agree within {max(gaps.values()):.2g}", gaps)


def _gap(expected: Sequence[float | None], found: Sequence[float | None]) -> float:
    def differences() -> Iterator[float]:
        for a, b in zip(expected, found, strict=True):
            yield abs(a - b) if isinstance(a, float) and isinstance(b, float) else math.inf

    gap = statistics.fmean(differences())
    return math.inf if math.isnan(gap) else gap


def _score(seen: Seen, key: str) -> Score:
    return Score(tuple(seen[key]["marks"]), seen[key]["first_error"])


def accuracy(seen: Seen, shape: str) -> Finding:
    score = _score(seen, f"{shape} after")
    return Finding(*clears(score, ACCURACY_FLOOR), score.to_json())


def baseline(seen: Seen, shape: str) -> Finding:
    before, after = (_score(seen, f"{shape} {when}") for when in ("before", "after"))
    return Finding(*holds_up(before, after), {"before": before.to_json(), "after": after.to_json()})


FLOW = Flow(
    name="elastic_ep",
    summary="an expert-parallel deployment grows under traffic and keeps its accuracy",
    drive=drive,
    plan=plan,
    checks={
        judge.__name__: _each_shape(judge) for judge in (scaled, traffic, ranks, accuracy, baseline)
    },
    options=ENGINE - {"launch"} | {"shape", "gsm8k", "questions", "scale_timeout"},
    minutes=120,
    variants={"cpu": [{"engine": "sim"}], "gpu": [{"shape": shape} for shape in SHAPES]},
    gpus=_gpus,
    model=lambda job: read_settings(job.environ).model,
    lacks=_lacks,
    require=_require,
    validate=_validate,
    prepare=_prepare,
)
