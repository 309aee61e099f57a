"""Plays a round, and turns what happened into problems."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from splitrig.flows._builtin.conformance.flight import Flight
from splitrig.flows._builtin.conformance.stage import Stage
from splitrig.flows._builtin.conformance.steps import (
    GENERATE,
    Send,
    Step,
    options_of,
    sends_in,
    tags_of,
)
from splitrig.flows.checks import Exchange, Fault, Reference

_TOKENS_AFTER_ABORT = 2  # under the overlap scheduler, one more is being made already
_TOKENS_AFTER_HANG_UP, _NEAR_THE_END = 100, 10  # slow ones: SGLang takes two seconds to notice
_SHOWN_TOKENS = 8


@dataclass
class Problem:
    kind: str
    text: str
    tags: list[str]  # of its request, or of all in the round; and of its fleet
    number: int | None  # of its request in the round
    request: str
    gaps: list[float]

    @property
    def identity(self) -> tuple[object, ...]:
        """What is the same when another SGLang has this problem too."""
        exception = self.text.split(": ")[1:2] if self.kind == "died" else []
        return (self.kind, self.number, *exception)


@dataclass(frozen=True)
class Trial:
    problems: list[Problem]
    met: Counter[str]
    blind: set[str]
    broken: bool
    gaps: list[list[float]]  # for each request that was answered


def try_round(stage: Stage, reference: Reference, steps: list[Step]) -> Trial:
    played = stage.play(steps)
    flights, met = played.flights, played.met
    answered = [n for n, flight in enumerate(flights) if flight.events and flight.ended]
    review = reference.review([_exchange(flights[n]) for n in answered], stage.dtype)
    gaps = dict(zip(answered, review.gaps, strict=True))
    found = [(None if f.answer is None else answered[f.answer], f) for f in review.faults]
    found += [(n, fault) for n, flight in enumerate(flights) for fault in _faults_of(flight)]
    found += [(fault.answer, fault) for fault in played.faults]
    of_fleet = {stage.backend, stage.configuration.name}
    of_fleet |= {"overlap"} if stage.overlap else set()
    problems = []
    for number, fault in found:
        sends = sends_in(steps) if number is None else [flights[number].send]
        tags = of_fleet.union(*map(tags_of, sends), ["retracted"] if fault.retracted else [])
        if number is not None:
            tags |= {f"status {flights[number].status}", *flights[number].tags}
        request = _describe(sends[0]) if len(sends) == 1 else ""
        problems.append(
            Problem(
                fault.kind,
                str(fault),
                sorted(tags),
                number,
                request,
                gaps.get(-1 if number is None else number, []),
            )
        )
    met.update(trigger for flight in flights for trigger in _triggers_of(flight))
    met["sampled first token"], met["sampled later token"] = review.sampled
    return Trial(problems, +met, played.blind, played.broken, review.gaps)


def _exchange(flight: Flight) -> Exchange:
    cut = flight.aborted or bool(flight.error or flight.send.too_long_for)
    return Exchange(flight.send.path, flight.send.body, flight.events, flight.versions, cut)


def _last_metas(flight: Flight) -> Sequence[dict[str, Any]]:
    last = flight.events[-1] if flight.events and flight.send.path == GENERATE else []
    replies = last if isinstance(last, list) else [last]
    metas = (reply.get("meta_info") for reply in replies if isinstance(reply, dict))
    return [m for m in metas if isinstance(m, dict) and isinstance(m.get("finish_reason"), dict)]


def _ending(meta: dict[str, Any]) -> str:
    return str(meta["finish_reason"].get("type"))


def _faults_of(flight: Flight) -> Iterator[Fault]:
    if flight.send.too_long_for:
        return  # any error is right, and the oracle judges any answer
    if flight.error and flight.aborted:
        # That is how one engine, too, answers for a request whose grammar was being compiled.
        if not (flight.status == 400 and "Aborted" in flight.error):
            yield Fault("abort_as_error", f"an abort came back as {flight.error}")
    elif flight.error:
        yield Fault("error", f"it got {flight.error}")
    elif flight.ended and not (flight.events or flight.error or flight.aborted):
        yield Fault("error", "it got an empty stream")
    if flight.send.hang_up_in and flight.aborted:
        most = options_of(flight.send).get("max_new_tokens", 0)
        if flight.tokens >= most - _NEAR_THE_END > _TOKENS_AFTER_HANG_UP:
            yield Fault(
                "hang_up_ignored", f"its client had gone, and it went on to {flight.tokens} tokens"
            )
    for meta in _last_metas(flight):
        count, due = meta.get("completion_tokens") or 0, flight.due_to_end_at
        if due is not None and count > due + _TOKENS_AFTER_ABORT:
            yield Fault(
                "abort_ignored", f"it was aborted after {due} tokens, and went on to {count}"
            )


def _triggers_of(flight: Flight) -> Iterator[str]:
    tags, metas = tags_of(flight.send), _last_metas(flight)
    if "n" in tags and flight.status:  # a refusal is a problem already
        yield "reply to n"
    if flight.events and not flight.error:
        yield from (f"reply to {tag}" for tag in tags & {flight.send.path, "list", "grammar"})
    if len(flight.events) > 2:
        yield f"stream in parts from {flight.send.path}"
    for meta in metas:
        if _ending(meta) == "stop" and meta.get("completion_tokens") in (1, 2):
            yield f"stop at token {meta['completion_tokens'] - 1}"
        if 0 < meta.get("spec_verify_ct", 0) < meta.get("completion_tokens", 0) - 1:
            yield "accepted draft"
        if meta.get("num_retractions") and _ending(meta) != "abort":
            yield "resumption"
            yield from (f"resumption with a {tag}" for tag in tags & {"grammar", "penalty"})


def _describe(send: Send) -> str:
    def short(value: Any) -> Any:
        if isinstance(value, list) and len(value) > _SHOWN_TOKENS:
            return f"{len(value)} tokens"
        return [*map(short, value)] if isinstance(value, list) else value

    body = json.dumps({name: short(value) for name, value in send.body.items()})
    cut = [f"aborted in {send.abort_in}"] if send.abort_in else []
    cut += [f"hung up in {send.hang_up_in}"] if send.hang_up_in else []
    return ", ".join([f"{send.path} {body:.500}", *cut])
