"""Traces each token of a trainer's samples to the engines' own record of having generated it."""

from collections import defaultdict
from dataclasses import dataclass, replace

from splitrig.flows._core.evidence import Finding
from splitrig.flows._core.run import Run
from splitrig.flows._training.base import Trainer
from splitrig.flows._training.reports import Sample, Training
from splitrig.pdserver.seams import Answer, Journal


@dataclass(frozen=True, order=True)
class Origin:
    """The two engines that served a request, and the version of the weights that each had."""

    prefill: str  # empty if none noted the request
    prefill_version: str
    decode: str
    version: str


@dataclass(frozen=True)
class Stretch:
    """The tokens of a reply that one request gave. A resumed sample has several stretches."""

    start: int  # in the reply
    tokens: int
    budget: int | None  # the most that the request asked for
    origin: Origin


Trace = list[list[list[Stretch]]]  # by rollout and sample


def trace(training: Training, journal: Journal) -> Trace:
    """Return the stretches of each sample, as far as the journal has its requests."""
    prefills = {answer.room: answer for answer in journal.answers["prefill"]}
    decodes = defaultdict(list)
    for answer in journal.answers["decode"]:
        decodes[answer.prompt].append(answer)
    lengths = {answer.prompt_tokens for answer in journal.answers["decode"]}

    def answer_at(sample: Sample, at: int) -> Answer | None:
        """Return the reply that went on from this token. Of equal ones, take the likeliest."""
        ids = sample.token_ids
        found = decodes.get(journal.digest(ids[:at]), ()) if at in lengths else ()
        fitting = (a for a in found if a.output and a.output == ids[at : at + len(a.output)])
        return max(
            fitting,
            key=lambda a: (len(a.output), a.version in sample.weight_versions),
            default=None,
        )

    def stretches(sample: Sample) -> list[Stretch]:
        first = at = len(sample.token_ids) - sample.generated
        found = []
        while at < len(sample.token_ids):
            if not (decode := answer_at(sample, at)):
                at += 1  # such as a tool's output
                continue
            prefill = prefills.get(decode.room) or replace(decode, engine="")
            origin = Origin(
                prefill.engine, str(prefill.version), decode.engine, str(decode.version)
            )
            found.append(Stretch(at - first, len(decode.output), decode.budget, origin))
            at += len(decode.output)
        return found

    return [list(map(stretches, rollout)) for rollout in training.rollouts]


def origins_of(run: Run, training: Training) -> tuple[list[list[Origin]], int]:
    """Return who served each rollout, and how many tokens of the samples no engine noted."""
    traced = trace(training, run.use(Trainer).journal(run))
    rollouts = [[stretch for each in samples for stretch in each] for samples in traced]
    tokens = sum(len(sample.engine_logprobs) for each in training.rollouts for sample in each)
    noted = sum(stretch.tokens for each in rollouts for stretch in each if stretch.origin.prefill)
    origins = [sorted({stretch.origin for stretch in each}) for each in rollouts]
    return origins, max(0, tokens - noted)


@dataclass(frozen=True)
class Resumed:
    """Evidence of the samples that were cut off in one rollout and went on in a later one."""

    budget: int  # the most tokens that a reply may have
    samples: dict[str, list[Stretch]]  # by their place, as in "sample 3 of rollout 2"


def resumed_of(training: Training, traced: Trace) -> Resumed:
    """Return the evidence of the samples that took more than one request."""
    return Resumed(
        training.budget or 0,
        {
            f"sample {number} of rollout {rollout}": stretches
            for rollout, samples in enumerate(traced, 1)
            for number, stretches in enumerate(samples, 1)
            if len(stretches) > 1
        },
    )


def resumed_samples(seen: Resumed) -> Finding:
    """Check that no resumed sample asked the engines for more tokens than it had left."""
    for name, stretches in seen.samples.items():
        for stretch in stretches:
            if stretch.start + (asked := stretch.budget or stretch.tokens) > seen.budget:
                return Finding(
                    False,
                    f"{name} had {stretch.start} of its {seen.budget} tokens, and was resumed with "
                    f"a request for {asked} more, of which it got {stretch.tokens}",
                )
    across = sum(len({s.origin.version for s in each}) > 1 for each in seen.samples.values())
    if not across:
        return Finding.skipped(
            "no sample that was trained on spans an update; give more --steps, or a larger "
            "--over-sampling-batch-size"
        )
    summary = f"{len(seen.samples)} samples were resumed, {across} of them across an update, and "
    details = {"resumed": len(seen.samples), "across": across}
    return Finding(True, f"{summary}each kept to its {seen.budget} tokens", details)
