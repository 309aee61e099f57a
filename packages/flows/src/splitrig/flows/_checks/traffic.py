"""Steady traffic through a fleet's router, and the judging of what came back.

A request is recorded as ``phase`` (when it was sent), ``prompt`` (an index into the baseline),
``began`` and ``seconds``; then ``error``, or ``output_ids``, ``logprobs`` and ``weight_version``.
"""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from splitrig.flows._checks.oracle import (
    PROBES,
    Reference,
    Sequences,
    agreement,
    describe_engines,
    gaps,
    in_float32,
)
from splitrig.flows._core.flow import Finding, Seen
from splitrig.flows._core.run import Run
from splitrig.pdserver import Fleet, RequestError
from splitrig.pdserver._fleet.watch import in_background

Request = dict[str, Any]

TOKENS = 6
_LANES = 2
_PATIENCE_SECONDS = 180.0


def ask_baseline(run: Run, fleet: Fleet, like: Sequences | None = None) -> Sequences:
    """A greedy answer to each prompt, one at a time; a request that fails is sent again."""

    def ask(prompt: str | Sequence[int]) -> dict[str, Any]:
        answer = run.watch.until(
            lambda: fleet.generate(prompt, max_new_tokens=TOKENS), _PATIENCE_SECONDS, "an answer"
        )
        return dataclasses.asdict(answer)

    return [ask(like[i]["input_ids"] if like else text) for i, (text, _) in enumerate(PROBES)]


class Traffic:
    """Lanes that each send a request when their last has ended, or has reached ``deadline``."""

    def __init__(self, run: Run, fleet: Fleet, baseline: Sequences, deadline: float) -> None:
        self.baseline = baseline
        self._run, self._router, self._deadline = run, fleet["router"].client, deadline
        self._pace = 0.05 if run.job.simulated_engine else 0.5  # refusals come back at once
        self._began = time.monotonic()
        self._phase = "before"
        self._turns = itertools.cycle(range(len(baseline)))
        self._requests: list[Request] = []
        self._lock = threading.Lock()
        self._over = threading.Event()

    def now(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def begin(self, phase: str) -> None:
        """Begin a step of the run; requests sent from now on carry its name."""
        self._run.step(phase)
        self._phase = phase

    def requests(self) -> list[Request]:
        """All so far. One that is under way has no ``seconds``."""
        with self._lock:
            return [dict(request) for request in self._requests]

    def until(self, reached: Callable[[list[Request]], object], what: str) -> None:
        self._run.watch.until(lambda: reached(self.requests()), _PATIENCE_SECONDS, what)

    def await_ended(self, count: int) -> None:
        """Wait until ``count`` requests of this phase have ended, well or badly."""
        self.until(
            lambda sent: sum(r["phase"] == self._phase and "seconds" in r for r in sent) >= count,
            f"{count} requests to end",
        )

    def await_sent(self) -> None:
        """Wait until there is a request of this phase for each lane."""
        self.until(
            lambda sent: sum(r["phase"] == self._phase for r in sent) >= _LANES, "new requests"
        )

    def _lane(self) -> None:
        while not self._over.is_set():
            with self._lock:
                request: Request = {"phase": self._phase, "prompt": next(self._turns)}
                request["began"] = self.now()
                self._requests.append(request)
            began = time.monotonic()
            outcome = self._send(self.baseline[request["prompt"]]["input_ids"])
            seconds = time.monotonic() - began
            with self._lock:
                request.update(outcome, seconds=round(seconds, 3))
            self._over.wait(self._pace - seconds)

    def _send(self, input_ids: Sequence[int]) -> Request:
        try:
            answer = self._router.generate(input_ids, max_new_tokens=TOKENS, timeout=self._deadline)
        except RequestError as error:
            return {"error": str(error), "status": error.status}
        return {key: getattr(answer, key) for key in ("output_ids", "logprobs", "weight_version")}


@contextlib.contextmanager
def steady_traffic(run: Run, fleet: Fleet, deadline: float) -> Iterator[Traffic]:
    """Record the engines and a baseline, then keep requests coming until the block ends."""
    run.step("taking a baseline")
    run.see("engines", describe_engines(run, fleet))
    traffic = Traffic(run, fleet, ask_baseline(run, fleet), deadline)
    run.see("baseline", traffic.baseline)
    run.see("deadline", deadline)
    lanes = [in_background(traffic._lane) for _ in range(_LANES)]
    try:
        traffic.await_ended(_LANES)
        yield traffic
        traffic._over.set()
        for lane in lanes:
            run.watch.wait(lane, deadline + _PATIENCE_SECONDS, "the last requests to end")
    finally:
        traffic._over.set()
        run.see("requests", traffic.requests())


def answered(requests: Sequence[Request]) -> list[Request]:
    return [request for request in requests if "output_ids" in request]


def record_reference(run: Run, reference: Reference, traffic: Traffic) -> None:
    """Have Transformers score each distinct answer of the traffic."""
    run.step("asking the reference model")
    distinct = dict.fromkeys((r["prompt"], r["output_ids"]) for r in answered(traffic.requests()))
    sequences = [
        {**traffic.baseline[prompt], "prompt": prompt, "output_ids": output_ids}
        for prompt, output_ids in distinct
        if output_ids
    ]
    scores = reference.logprobs({"base": run.model}, sequences)["base"]
    run.see(
        "reference",
        [
            {"prompt": sequence["prompt"], "output_ids": sequence["output_ids"], "logprobs": score}
            for sequence, score in zip(sequences, scores, strict=True)
        ],
    )


def judge_answers(seen: Seen, answers: Sequence[Request]) -> Finding:
    """Each answer alone must agree with the reference: one wrong among many right is a failure."""
    if not answers:
        return Finding(False, "no request was answered")
    known = {(r["prompt"], tuple(r["output_ids"])): r["logprobs"] for r in seen["reference"]}
    float32 = in_float32(seen["engines"])
    every_gap, wrong = [], []
    for answer in answers:
        if (count := len(answer["output_ids"])) != TOKENS:
            wrong.append((answer, f"{count} tokens, not {TOKENS}"))
            continue
        found = gaps([answer], [known[answer["prompt"], tuple(answer["output_ids"])]])
        every_gap += found
        if not (finding := agreement(found, float32)).ok:
            wrong.append((answer, finding.summary))
    if wrong:
        first, why = wrong[0]
        summary = (
            f"{len(wrong)} of {len(answers)} answers are wrong; "
            f"the first, sent in '{first['phase']}': {why}"
        )
        return Finding(False, summary, {"answers": len(answers), "wrong": len(wrong)})
    overall = agreement(every_gap, float32)
    summary = f"{len(answers)} answers match the reference: {overall.summary}"
    return Finding(True, summary, {"answers": len(answers), **overall.details})


def answers_right(seen: Seen) -> Finding:
    return judge_answers(seen, answered(seen["requests"]))


def same_answers(
    before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]], float32: bool
) -> Finding:
    """Compare logprobs as far as the tokens agree. Only rounding may part them, at a near tie."""
    found = []
    for old, new in zip(before, after, strict=True):
        same = [a == b for a, b in zip(old["output_ids"], new["output_ids"], strict=True)]
        if float32 and not all(same):
            return Finding(False, f"other tokens: {new['text']!r} for {old['text']!r}")
        count = [*same, False].index(False) + 1  # the two tokens of a tie are equally likely
        found += gaps([{"logprobs": new["logprobs"][:count]}], [old["logprobs"][:count]])
    return agreement(found, float32)
