"""Tells which experts of a mixture were trained, since one that no token chose need not change."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from splitrig.flows._training.reports import Sample, groups, spreads
from splitrig.oracle import Model

Expert = tuple[int, int]  # its layer, and its number there

_NAME = re.compile(r"\.layers\.(\d+)\..*experts\.(\d+)\.")
_SAMPLES, _REPLY_TOKENS = 16, 96  # at most: the reference runs on a CPU, even for a large model
_SURE = 8  # different tokens. Rounding may send a few to another expert, but not so many


def expert_of(tensor: str) -> Expert | None:
    """Return the expert that a tensor of this name belongs to, if any."""
    return (int(found[1]), int(found[2])) if (found := _NAME.search(tensor)) else None


def trained_experts(rollouts: Sequence[list[Sample]], model: Model) -> set[Expert]:
    """Return the experts to which the reference routes many of the tokens that had a gradient."""
    tokens: dict[Expert, set[int]] = defaultdict(set)
    for sample in _with_gradient(rollouts)[:_SAMPLES]:
        last_of_prompt = len(sample.token_ids) - sample.generated - 1
        ids = sample.token_ids[:-1][: last_of_prompt + _REPLY_TOKENS]
        chosen = model.chosen_experts(ids)
        places = range(sample.generated) if sample.places is None else sample.places
        for at in (last_of_prompt + place for place in places if place < _REPLY_TOKENS):
            for layer, experts in enumerate(chosen[at].tolist()):
                for expert in experts:
                    tokens[layer, expert].add(ids[at])
    return {expert for expert, seen in tokens.items() if len(seen) >= _SURE}


def _with_gradient(rollouts: Sequence[list[Sample]]) -> list[Sample]:
    """Return the samples whose reward differs from another's to the same question.

    If there are none, any gradient came from a term of the loss that every sample has.
    """
    every = [group for rollout in rollouts for group in groups(rollout)]
    differing = [group for group in every if any(spreads(group))]
    return list(chain.from_iterable(differing or every))
