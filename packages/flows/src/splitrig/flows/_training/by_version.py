"""Judges a trainer's samples by the reference model, with the weights that served each token.

That is needed where the trainer's own weights are newer than those, and for the experts that it
replays.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from splitrig import weightsync
from splitrig.flows._checks.probes import gaps
from splitrig.flows._checks.reference import Reference
from splitrig.flows._core.evidence import Finding
from splitrig.flows._core.run import Run
from splitrig.flows._training.base import Trainer
from splitrig.flows._training.checks import Agreement, StepGap, agreement_of
from splitrig.flows._training.origins import Stretch, Trace, resumed_of, trace
from splitrig.flows._training.reports import Sample, Training
from splitrig.flows._training.versions import folder_of_versions
from splitrig.oracle import Limits
from splitrig.pdserver import Generation
from splitrig.weightsync._siblings import version_dir

_SECONDS = 1800
_WORK = 1e12  # tokens times bytes of weights, for each rollout: the reference runs on a CPU

Task = Callable[[Path], None]  # gets a version's checkpoint


@dataclass(frozen=True)
class Replayed:
    """Evidence of how the experts that the trainer replayed compare with the router's choice."""

    tokens: int
    faults: list[str]
    unjudged: int = 0  # samples, too many for the reference


@dataclass
class _Questions:
    """Collects what the reference must compute with each version, and then has it do so."""

    run: Run
    tasks: dict[int, list[Task]] = field(default_factory=lambda: defaultdict(list))

    def affordable(self, samples: list[Sample]) -> int:
        """Return how many of these samples the reference can take on. It takes at least one."""
        size = sum(file.stat().st_size for file in self.run.model.glob("*.safetensors"))
        work = np.cumsum([len(sample.token_ids) * size for sample in samples])
        return max(1, int(np.sum(work <= _WORK)))

    def ask(self) -> None:
        """Do the tasks, version by version."""
        for version in sorted(self.tasks):
            checkpoint = self._checkpoint(version)
            for task in self.tasks[version]:
                task(checkpoint)

    def _checkpoint(self, version: int) -> Path:
        """Return a version's checkpoint, which holds until the next is asked for."""
        run, trainer = self.run, self.run.use(Trainer)
        if not version:
            return run.model
        if trainer.schedule.sync != "delta":
            return version_dir(folder_of_versions(trainer), version)
        local = run.work / "each"
        pull = partial(weightsync.pull, run.model, trainer.deltas, local, version)
        run.watch.call(pull, _SECONDS, f"version {version} to be replayed")
        if not (link := local.with_name(f"each-{version}")).exists():
            link.symlink_to(local)  # the reference knows weights by their path
        return link


def review_samples(run: Run, training: Training, dtype: str) -> None:
    """Record the evidence of ``trainer_agrees``, ``resumed_samples`` and ``experts_replayed``.

    ``dtype`` is what the engines compute in. Call ``read_back`` first.
    """
    trainer = run.use(Trainer)
    traced = trace(training, trainer.journal(run))
    run.see(agreement := agreement_by_version(run, training, traced, dtype))
    if "resumed_samples" in trainer.named_checks():
        run.see(resumed_of(training, traced))
    if "experts_replayed" in trainer.named_checks():
        run.see(replayed_of(run, training, agreement.trainer_limits))


def _labels(sample: Sample, stretches: list[Stretch]) -> Iterator[tuple[int, str | None]]:
    """Yield the place of each token that has logprobs, and the version that served it.

    Where the engines have no record of it, the trainer's word counts if it names just one.
    """
    said = sample.weight_versions[0] if len(set(sample.weight_versions)) == 1 else None
    served = {s.start + n: s.origin.version for s in stretches for n in range(s.tokens)}
    for place in sample.places or range(len(sample.engine_logprobs)):
        yield place, served.get(place, said)


def agreement_by_version(run: Run, training: Training, traced: Trace, dtype: str) -> Agreement:
    """Measure the gaps between the trainer and the engines, as ``agreement_of`` does.

    Where the schedule lets older weights serve a token, the engines' logprob is compared with the
    reference's by those weights, and the trainer's with the reference's by its own.
    """
    reference, schedule = run.use(Reference), run.use(Trainer).schedule
    plain = agreement_of(training, reference.model, dtype)
    if not schedule.lags:
        return plain
    questions, older, unjudged = _Questions(run), 0, 0
    found: list[list[float]] = [[] for _ in training.rollouts]

    def score(step: int, sample: Sample, given: dict[int, float], checkpoint: Path) -> None:
        """Add the gaps of these logprobs of a sample, by their place, to the reference's."""
        ids, cut = tuple(sample.token_ids), len(sample.token_ids) - sample.generated
        reply = Generation("", ids[:cut], ids[cut:], (), training.temperature, None)
        (right,) = reference.logprobs_by({"": checkpoint}, [reply])[""]
        found[step] += gaps([list(given.values())], [[right[place] for place in given]])

    for step, (samples, stretches) in enumerate(zip(training.rollouts, traced, strict=True)):
        pairs = sorted(zip(samples, stretches, strict=True), key=lambda pair: -len(pair[1]))
        room, own = questions.affordable([s for s, _ in pairs]), schedule.newest_after(step)
        for sample, each in pairs:
            by_version, late = defaultdict[int, dict[int, float]](dict), 0
            logprobs = zip(sample.engine_logprobs, sample.trainer_logprobs, strict=True)
            for (place, label), (served, trained) in zip(
                _labels(sample, each), logprobs, strict=True
            ):
                version = schedule.number(label)
                if version is not None and schedule.steps_of(version) == step:
                    found[step] += gaps([[served]], [[trained]])
                elif version is None or room <= 0:
                    unjudged += 1
                else:
                    late += 1
                    by_version[version][place] = served
                    if schedule.steps_of(own) == step:
                        by_version[own][place] = trained
                    else:
                        unjudged += 1
            for version, given in by_version.items():
                questions.tasks[version].append(partial(score, step, sample, given))
            older, room = older + late, room - bool(late)
    questions.ask()
    steps = [StepGap.of(each, training.temperature) for each in found]
    return dataclasses.replace(plain, trainer_gaps=steps, older=older, unjudged=unjudged)


def replayed_of(run: Run, training: Training, limits: Limits) -> Replayed:
    """Have the reference's routers judge the experts that the trainer replayed for each sample.

    A resumed sample has all its experts from its last request, and so from the last version.
    """
    model, schedule = run.use(Reference).model, run.use(Trainer).schedule
    questions, faults, judged, unjudged = _Questions(run), [], [], 0

    def judge(name: str, sample: Sample, checkpoint: Path) -> None:
        ids, experts = sample.token_ids[:-1], sample.experts or []
        if len(experts) != (due := len(ids) * int(np.prod(model.routing))):
            faults.append(f"{name} has {len(experts)} experts, where its tokens take {due}")
            return
        shortfalls = model.given(experts=experts).shortfalls(ids, checkpoint)
        judged.append(len(ids))
        if len(wrong := np.flatnonzero(~(shortfalls <= limits.mean))):
            of_prompt = int(np.sum(wrong < len(sample.token_ids) - sample.generated))
            faults.append(
                f"{len(wrong)} tokens of {name}, {of_prompt} of them in its prompt, have experts "
                "that the engines' routers would not choose"
            )

    for step, samples in enumerate(training.rollouts):
        unjudged += len(samples[(count := questions.affordable(samples)) :])
        for number, sample in enumerate(samples[:count], 1):
            version = schedule.number([None, *sample.weight_versions][-1])
            task = partial(judge, f"sample {number} of rollout {step + 1}", sample)
            questions.tasks[schedule.due(step) if version is None else version].append(task)
    questions.ask()
    return Replayed(sum(judged), faults, unjudged)


def experts_replayed(seen: Replayed) -> Finding:
    """Check that each token's replayed experts are those that the weights which served it chose."""
    if seen.faults:
        return Finding(False, f"{seen.faults[0]}; {len(seen.faults)} samples are wrong in all")
    left_out = {"left_out": [f"the experts of {seen.unjudged} samples"]} if seen.unjudged else {}
    summary = f"the experts of {seen.tokens} tokens, the prompts' too, are those that served them"
    return Finding(bool(seen.tokens), summary, left_out)
