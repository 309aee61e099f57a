"""Defines what a trainer reports of its work, for the checks to judge."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    """One reply of a rollout, with the logprobs that the engines and the trainer gave it."""

    question: str
    response: str
    reward: float
    weight_versions: list[str | None]  # that the engines gave with it
    token_ids: list[int]  # of the prompt and the reply
    generated: int  # how many of them are the reply
    engine_logprobs: list[float]
    trainer_logprobs: list[float]  # of the same tokens, before it learnt from them
    places: list[int] | None = None  # of those tokens in the reply, if some have no logprobs
    experts: list[int] | None = None  # that the trainer replays: by token, layer and choice


def groups(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Return the samples of each question."""
    found = defaultdict(list)
    for sample in samples:
        found[sample.question].append(sample)
    return list(found.values())


def spreads(samples: Iterable[Sample]) -> list[float]:
    """Return, for the samples of each question, how far the best reward is above the worst."""
    rewards = ([sample.reward for sample in group] for group in groups(samples))
    return [max(each) - min(each) for each in rewards]


@dataclass(frozen=True)
class Adam:
    """The settings of an Adam optimizer, which bound how far it can move a weight."""

    lr: float  # the highest of the run
    betas: tuple[float, float]
    weight_decay: float
    per_rollout: int = 1  # updates
    bias_rate: float = 0.0  # how far each update may shift a router's bias, beside the optimizer

    def reach(self, rollouts: int) -> tuple[float, float]:
        """Return the furthest that Adam can move a weight in this many rollouts, on any gradients.

        The first value is an amount, and the second a share of the weight's size, from weight
        decay. An update is the learning rate times a mean of the gradients, over the root of a mean
        of their squares. The Cauchy-Schwarz inequality bounds that ratio by the weights of the two
        means.
        """
        (first, second), updates = self.betas, rollouts * self.per_rollout
        total = series = 0.0
        for step in range(1, updates + 1):
            series = 1 + series * first**2 / second if second else math.inf
            means = (1 - first) / (1 - first**step), (1 - second) / (1 - second**step)
            total += self.lr * means[0] * math.sqrt(series / means[1])
        return total, self.lr * self.weight_decay * updates


@dataclass(frozen=True)
class Training:
    """What a trainer reports when it has finished: its rollouts, precision and optimizer."""

    rollouts: list[list[Sample]]
    temperature: float  # at which both sides gave their logprobs
    dtype: str  # that the trainer computes in
    optimizer: Adam | None  # None for another kind, whose steps are then not judged
    failure: Exception | None = None  # that ended it early; what it had published is still judged
    budget: int | None = None  # the most tokens that a reply may have
    frozen: bool = False  # whether some weights are left untrained on purpose
    still: int = 0  # how many of the first steps need not change a weight, as in a warm-up

    @property
    def has_spread(self) -> bool:
        """Tell whether the rewards of any question's samples differed, in any rollout."""
        return any(any(spreads(rollout)) for rollout in self.rollouts)
