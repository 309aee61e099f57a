"""Checks a trainer against the engines' logprobs, and against what its optimizer can do."""

import json
import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from splitrig.envhelpers._siblings import log_tail
from splitrig.flows._checks.probes import gaps
from splitrig.flows._core.evidence import Finding
from splitrig.flows._core.run import Run
from splitrig.flows._training.experts import expert_of, trained_experts
from splitrig.flows._training.learning import splitrig_task as task
from splitrig.flows._training.reports import Adam, Sample, Training
from splitrig.flows._training.versions import first_few, trained_tensors
from splitrig.oracle import Limits, Model
from splitrig.oracle._siblings import FALSE_ALARM, Scored, calibrate
from splitrig.pdserver import Fleet, FleetError
from splitrig.pdserver.seams import ProcessPlan

_SECONDS = 1800
_FINEST_FIRST = ("float32", "float16", "bfloat16")
_ARITHMETIC = 1.01  # a margin on Adam's reach, as its own arithmetic is rounded
_CALIBRATED_TOKENS = 96  # of a reply: the reference runs on a CPU, even for a large model
_EXAM = range(1000, 1128)  # questions that no trainer is given
_AT_ONCE = 16


@dataclass(frozen=True)
class StepGap:
    """How far the trainer's logprobs were from the engines' in one training step."""

    tokens: int
    mean: float
    worst: float

    @classmethod
    def of(cls, found: Sequence[float], temperature: float) -> "StepGap":
        """Sum up a step's gaps, scaled to a temperature of 1."""
        scaled = [gap * min(1.0, temperature or 1) for gap in found]
        return cls(len(scaled), statistics.fmean(scaled or [0]), max(scaled, default=0))


@dataclass(frozen=True)
class Agreement:
    """Evidence of the gap between the trainer's and the engines' logprobs, and its limits."""

    trainer_gaps: list[StepGap]  # at a temperature of 1
    trainer_limits: Limits
    # A token of older weights than the trainer's has two gaps: each side's, to the reference.
    older: int = 0  # such tokens
    unjudged: int = 0  # of those, too many for the reference or of weights that nobody was sent


@dataclass(frozen=True)
class Move:
    """How far one version of the weights lies from the base model."""

    tensors: int  # that were compared
    furthest: dict[str, float]  # from the base, beyond rounding and weight decay
    unmoved: list[str]  # that are still the base's, although their steps should show
    reach: float | None  # the furthest that Adam can have moved; None for another optimizer
    changed: int | None = None  # of the tensors that are trained
    hidden: int = 0  # that are still the base's, as they would be after right steps too
    idle: list[str] = field(default_factory=list)  # of experts that perhaps no token chose


@dataclass(frozen=True)
class Moved:
    """Evidence of how far each published version moved the weights."""

    moves: list[Move]  # for each version


@dataclass(frozen=True)
class Rewards:
    """Evidence of the engines' reward on the task of ``--learn``, before and after training."""

    rewards_before: list[float]
    rewards_after: list[float]  # for the same questions


def agreement_of(training: Training, model: Model, dtype: str) -> Agreement:
    """Measure the gap between the trainer's and the engines' logprobs at each training step.

    ``dtype`` is what the engines compute in. The limits are calibrated for the coarser of that and
    the trainer's type.
    """
    samples = [sample for rollout in training.rollouts for sample in rollout]
    coarser = max(dtype, training.dtype, key=_FINEST_FIRST.index)
    limits = calibrate(model, coarser, [_beginning(sample) for sample in samples])
    steps = []
    for rollout in training.rollouts:
        found = gaps((s.engine_logprobs for s in rollout), (s.trainer_logprobs for s in rollout))
        steps.append(StepGap.of(found, training.temperature))
    return Agreement(steps, limits)


def _beginning(sample: Sample) -> Scored:
    """Return a sample's tokens with a long reply cut short, and how many of them are the reply."""
    kept = min(sample.generated, _CALIBRATED_TOKENS)
    return tuple(sample.token_ids[: len(sample.token_ids) - sample.generated + kept]), kept


def trainer_agrees(seen: Agreement) -> Finding:
    """Check that at every step the trainer's logprobs match the engines' within the limits."""
    steps, limits = seen.trainer_gaps, seen.trainer_limits
    details: dict[str, object] = {"steps": steps, "limit": limits.worst, "mean_limit": limits.mean}
    for number, step in enumerate(steps or [StepGap(0, 0, 0)], 1):
        if not step.tokens:
            return Finding(False, f"the trainer showed no logprobs at step {number}", details)
        if step.mean > limits.mean_of(step.tokens) or step.worst > limits.worst:
            return Finding(
                False,
                f"at step {number} the trainer's logprobs are {step.mean:.2g} from the engines' on "
                f"average (limit {limits.mean_of(step.tokens):.2g}) and {step.worst:.2g} at worst "
                f"(limit {limits.worst:.2g}), so the two did not compute the same model",
                details,
            )
    mean, worst = max(step.mean for step in steps), max(step.worst for step in steps)
    summary = f"at all {len(steps)} steps, the trainer's logprobs match the engines': "
    summary += f"worst gap {worst:.1e} (limit {limits.worst:.2g})"
    if limits.mean != limits.worst:
        summary += f", mean {mean:.1e} (limit {limits.mean:.2g})"
    if seen.older:
        summary += f"; {seen.older} tokens of older weights were judged by the version that served"
    if seen.unjudged:
        details["left_out"] = [f"the logprobs of {seen.unjudged} tokens of older weights"]
    return Finding(True, summary, details)


def replay(
    run: Run,
    deltas: Path,
    local: Path,
    versions: int,
    training: Training,
    steps: Sequence[int] | None = None,
    model: Model | None = None,
) -> Moved:
    """Bring the base model to each of ``versions`` in ``local``, and measure each version's move.

    ``steps`` says how many training steps each version has had: by default, its number. The
    reference ``model`` tells which experts were trained. Raise ``FleetError`` if the deltas do not
    apply.
    """
    optimizer, out, asked = training.optimizer, run.work / "moves.json", run.work / "versions.json"
    adam, counts = optimizer or Adam(0, (0, 0.5), 0), (steps or range(1, versions + 1))[:versions]
    reaches = [adam.reach(count) for count in counts]
    options: list[dict[str, object]] = [
        {"dtype": training.dtype, "decay": share, "bias": adam.bias_rate * adam.per_rollout * count}
        for count, (_, share) in zip(counts, reaches, strict=True)
    ]
    if counts[-1] and not training.frozen:
        options[-1] |= {"lr": adam.lr, "trained": trained_tensors(run.model)}
    asked.write_text(json.dumps(options))
    flags = {"base": run.model, "source": deltas, "local": local, "out": out, "versions": asked}
    argv = [sys.executable, "-P", "-m", f"{__package__}.moves"]
    argv += [f"--{name}={value}" for name, value in flags.items()]
    process = run.start(ProcessPlan("replay", tuple(argv), run.placement.env()))
    run.watch.excuse(process)  # its failure means bad deltas, and is reported below
    if run.watch.wait(process.exited, _SECONDS * versions, "the replay"):
        raise FleetError(f"the published deltas do not replay: {log_tail(process.log)}")
    *_, last = measured = json.loads(out.read_text())
    if model and last["idle"]:
        trained = trained_experts(training.rollouts[: counts[-1]], model)
        last["unmoved"] += [name for name in last["idle"] if expert_of(name) in trained]
    found = zip(measured, reaches, strict=True)
    return Moved([Move(**each, reach=reach if optimizer else None) for each, (reach, _) in found])


def steps_bounded(seen: Moved) -> Finding:
    """Check that no weight moved further from the base model than Adam can move it.

    A tensor that was exported under another's name lies much further off.
    """
    for version, move in enumerate(seen.moves, 1):
        details = {"version": version, "reach": move.reach, "furthest": move.furthest}
        if move.reach is None or not move.tensors:
            why = "the optimizer is not Adam" if move.tensors else "every tensor is quantised"
            return Finding.skipped(f"no bound on a step is known, as {why}", details)
        if far := [item for item in move.furthest.items() if item[1] > _ARITHMETIC * move.reach]:
            named = first_few([f"{name} by {moved:.2g}" for name, moved in far])
            return Finding(
                False,
                f"version {version} moved {named}; the "
                f"optimizer can move a weight by {move.reach:.2g}, so the export is wrong",
                details,
            )
    summary = (
        f"in {version} versions none of {move.tensors} tensors moved too far: "
        f"{max(move.furthest.values()):.1e} beyond rounding, where Adam can reach {move.reach:.1e}"
    )
    return Finding(True, summary, details)


def matrices_updated(seen: Moved) -> Finding:
    """Check that training changed every tensor in which its steps cannot all be rounded away."""
    move = seen.moves[-1]
    if move.unmoved:
        named = first_few(move.unmoved)
        summary = f"the last version still has the base's {named}, so the export drops updates"
        return Finding(False, summary, {"unmoved": move.unmoved})
    if move.changed is None:
        return Finding(True, "every matrix of the last version differs from the base's")
    if not move.changed:
        return Finding.skipped("some weights are frozen, or no step is large enough to show")
    if move.hidden and move.reach is None:
        return Finding.skipped("the optimizer is not Adam, so it is not known which steps show")
    details: dict[str, object] = {"changed": move.changed, "hidden": move.hidden}
    if idle := len({*map(expert_of, move.idle)}):
        details["left_out"] = [f"the updates of {idle} experts that few tokens chose, or none"]
    summary = f"{move.changed} tensors of the last version differ from the base's"
    if move.hidden:
        summary += f"; right steps would not show in another {move.hidden}"
    return Finding(True, summary, details)


def task_rewards(run: Run, fleet: Fleet, model: Model) -> list[float]:
    """Ask the engines the test questions of ``--learn``, and return the reward of each reply."""
    chats = ([{"role": "user", "content": task.question(number)}] for number in _EXAM)
    ask = partial(fleet.generate, max_new_tokens=task.REPLY_TOKENS, temperature=1.0)
    calls = [partial(ask, model.encode(chat)) for chat in chats]
    return [
        task.reward(reply.text)
        for start in range(0, len(calls), _AT_ONCE)
        for reply in run.watch.gather(calls[start : start + _AT_ONCE], _SECONDS, "the task")
    ]


def learns(seen: Rewards) -> Finding:
    """Check that the engines' reward rose by more than chance could explain.

    Without learning, each question's reward would be as likely to fall as to rise, so Hoeffding's
    inequality bounds the mean rise.
    """
    before, after = seen.rewards_before, seen.rewards_after
    rises = [late - early for early, late in zip(before, after, strict=True)]
    chance = math.sqrt(-2 * math.log(FALSE_ALARM) * sum(rise**2 for rise in rises)) / len(rises)
    means = statistics.fmean(before), statistics.fmean(after)
    return Finding(
        means[1] - means[0] > chance,
        f"the engines' reward went from {means[0]:.2f} to {means[1]:.2f} on {len(rises)} new "
        f"questions; chance could give a rise of {chance:.2f}",
        {"before": means[0], "after": means[1], "chance": chance},
    )
