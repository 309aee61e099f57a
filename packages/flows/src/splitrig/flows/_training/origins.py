"""Traces each token of a trainer's samples to the engines' own record of having generated it."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import count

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


@dataclass(frozen=True, order=True)
class _Chain:
    """Replies that follow one another in a sample. Of two chains, the greater fits it better."""

    tokens: int = 0
    same_logprobs: int = 0
    brevity: int = 0
    stretches: tuple[Stretch, ...] = field(default=(), compare=False)

    def followed_by(self, stretch: Stretch, same_logprobs: int) -> "_Chain":
        """Return the chain with one more reply."""
        counts = self.tokens + stretch.tokens, self.same_logprobs + same_logprobs, self.brevity - 1
        return _Chain(*counts, (*self.stretches, stretch))


Trace = list[list[list[Stretch]]]  # by rollout and sample


def trace(training: Training, journal: Journal) -> Trace:
    """Return the stretches of each sample, as far as the journal has its requests."""
    prefills = {answer.room: answer for answer in journal.answers["prefill"]}
    decodes = defaultdict(list)
    for answer in journal.answers["decode"]:
        decodes[answer.prompt].append(answer)
    lengths = {answer.prompt_tokens for answer in journal.answers["decode"]}

    def stretch_of(decode: Answer, start: int) -> Stretch:
        prefill = prefills.get(decode.room) or replace(decode, engine="")
        origin = Origin(prefill.engine, str(prefill.version), decode.engine, str(decode.version))
        return Stretch(start, len(decode.output), decode.budget, origin)

    def stretches(sample: Sample) -> list[Stretch]:
        """Return the chain of replies that explains the most of a sample's tokens.

        Samples of one prompt may have the same tokens, so their logprobs decide between chains.
        """
        ids, first = sample.token_ids, len(sample.token_ids) - sample.generated
        given = dict(zip(sample.places or count(), sample.engine_logprobs, strict=False))
        best = {first: _Chain()}  # by where it ends
        for at in range(first, len(ids)):
            found = decodes.get(journal.digest(ids[:at]), ()) if at in lengths else ()
            chain = best[at]
            for reply in (a for a in found if a.output and a.output == ids[at:][: len(a.output)]):
                same = sum(given.get(n) == lp for n, lp in enumerate(reply.logprobs, at - first))
                longer = chain.followed_by(stretch_of(reply, at - first), same)
                end = at + len(reply.output)
                best[end] = max(best.get(end, longer), longer)
            best[at + 1] = max(best.get(at + 1, chain), chain)  # as for a tool's output
        return list(best[len(ids)].stretches)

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
