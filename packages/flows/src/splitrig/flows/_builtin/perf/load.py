"""The requests that fleets are timed by."""

import contextlib
import json
import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from splitrig.flows import Run
from splitrig.pdserver import Client, Fleet, RequestError

_VOCABULARY = range(100, 250)  # ordinary tokens in any tokenizer
_PROMPT, _ANSWER = 128, 24
_TOGETHER = 8  # requests
# Requests at once, and tokens for each. A tree serves each part without a break. The first request
# is not counted: it makes the two whose times are subtracted follow the same kind of answer, and so
# pay alike for whatever the tree does after one.
_ROUND = [(1, _ANSWER), (1, _ANSWER), (1, 1)], [(_TOGETHER, _ANSWER)]
_SECONDS = 600
_TURN_SECONDS = 6  # at least: a shared core's speed changes from one second to the next


@dataclass(frozen=True)
class Timing:
    """In seconds, so that more is slower throughout."""

    first_token: float
    between_tokens: float
    per_token_in_a_batch: float


def _ask(router: Client, prompt: list[int], tokens: int) -> float:
    """The seconds until its stream has ended."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    began = time.perf_counter()
    stream = str(router.post("/generate", body, timeout=_SECONDS))
    seconds = time.perf_counter() - began
    try:
        *_, last = (line for line in stream.splitlines() if line.startswith("data: {"))
        whole = json.loads(last.removeprefix("data: "))["meta_info"]["completion_tokens"] == tokens
    except (ValueError, LookupError, TypeError):
        whole = False
    if not whole:  # an answer that is cut short would pass for a fast one
        raise RequestError(f"a request for {tokens} tokens ended with {stream[-300:]!r}")
    return seconds


def time_fleets(run: Run, fleets: Mapping[str, Fleet], seed: str) -> dict[str, Timing]:
    """By tree. Each gets the same rounds in turn, and no prompt twice, so no cache helps."""
    draws = {tree: random.Random(seed) for tree in fleets}
    rounds: dict[str, list[list[float]]] = {tree: [] for tree in fleets}

    def send(tree: str, count: int, tokens: int) -> float:
        prompts = (draws[tree].choices(_VOCABULARY, k=_PROMPT) for _ in range(count))
        calls = [partial(_ask, fleets[tree]["router"].client, prompt, tokens) for prompt in prompts]
        try:
            return max(run.watch.gather(calls, 2 * _SECONDS, f"the {tree} tree's answers"))
        except RequestError as error:
            error.add_note(f"That was the {tree} tree's fleet.")
            raise

    order = list(fleets)
    for tree in order:
        send(tree, _TOGETHER, 2)  # the first requests pay for connections, buffers and kernels
    until = time.perf_counter() + _TURN_SECONDS * len(fleets)
    while time.perf_counter() < until:
        for tree in order:
            rounds[tree].append([])
        for part in _ROUND:
            for tree in order:
                with _frozen([fleet for other, fleet in fleets.items() if other != tree]):
                    rounds[tree][-1] += [send(tree, *kind) for kind in part]
        order.reverse()
    return {tree: _timing(rounds[tree]) for tree in fleets}


@contextlib.contextmanager
def _frozen(fleets: Sequence[Fleet]) -> Iterator[None]:
    """Or a tree that spins while it is idle would slow the other, and look no worse than it."""
    members = [(fleet, member.name) for fleet in fleets for member in fleet.members]
    for fleet, name in members:
        fleet.freeze(name)
    yield  # an error ends the fleets, frozen or not
    for fleet, name in members:
        fleet.thaw(name)


def _timing(rounds: Sequence[Sequence[float]]) -> Timing:
    _, whole, first, batch = map(statistics.fmean, zip(*rounds, strict=True))
    return Timing(first, max(whole - first, 1e-6) / (_ANSWER - 1), batch / (_TOGETHER * _ANSWER))
