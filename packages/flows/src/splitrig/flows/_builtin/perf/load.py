"""The requests that one fleet is timed by."""

import json
import random
import statistics
import time
from dataclasses import dataclass
from functools import partial

from splitrig.flows import Run
from splitrig.pdserver import Client, Fleet, RequestError

_VOCABULARY = range(100, 250)  # ordinary tokens in any tokenizer
_PROMPT, _ANSWER = 128, 24
_ALONE, _TOGETHER = 4, 8  # requests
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


def time_fleet(run: Run, fleet: Fleet, seed: str) -> Timing:
    """No prompt is sent twice, so no cache helps."""
    draw, router = random.Random(seed), fleet["router"].client

    def send(count: int, tokens: int) -> float:
        prompts = (draw.choices(_VOCABULARY, k=_PROMPT) for _ in range(count))
        calls = [partial(_ask, router, prompt, tokens) for prompt in prompts]
        return max(run.watch.gather(calls, 2 * _SECONDS, "the timed requests"))

    send(_TOGETHER, 2)  # the first requests pay for connections, buffers and kernels
    firsts: list[float] = []
    wholes: list[float] = []
    batches: list[float] = []
    until = time.perf_counter() + _TURN_SECONDS
    while time.perf_counter() < until:
        for _ in range(_ALONE):
            firsts += send(1, 1), send(1, 1)
            wholes.append(send(1, _ANSWER))
        batches.append(send(_TOGETHER, _ANSWER))
    first, whole, batch = map(statistics.fmean, (firsts, wholes, batches))
    return Timing(first, max(whole - first, 1e-6) / (_ANSWER - 1), batch / (_TOGETHER * _ANSWER))
