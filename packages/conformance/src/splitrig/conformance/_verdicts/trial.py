"""Plays a round once, and lists its faults: the oracle's, and those of the fleet."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from splitrig.conformance._fleets.flight import Flight
from splitrig.conformance._fleets.lookout import Played
from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._requests.steps import (
    GENERATE,
    TWINNED,
    Gateway,
    Send,
    Step,
    options_of,
    sends_in,
    tags_of,
)
from splitrig.conformance._verdicts.twins import twin_faults
from splitrig.conformance._verdicts.window_pages import READS_UNSENT_PAGE, reads_unsent_page
from splitrig.flows.checks import Exchange
from splitrig.oracle import Oracle, ReplyFault

_TOKENS_AFTER_ABORT = 2  # under the overlap scheduler, one more is being made already
_TOKENS_AFTER_HANG_UP, _NEAR_THE_END = 100, 10  # slow ones: SGLang takes two seconds to notice
_DRAFTED = 8  # the most tokens that a step of speculation is taken to bring
_SHOWN_TOKENS = 8


@dataclass
class RoundFault:
    """A fault that showed in a round, with its request and the situation that it was in."""

    found: ReplyFault
    number: int | None  # of its request in the round; None if it is of no one request
    tags: set[str]  # of that request, or of all in the round; and of its fleet
    request: str
    gaps: list[float]
    breaks: bool = False  # whether the fleet had to be replaced after it

    @property
    def kind(self) -> str:
        return self.found.kind

    @property
    def text(self) -> str:
        return str(self.found)

    @property
    def cause(self) -> tuple[str, ...]:
        """A key that is the same whenever this fault comes again, in whichever request."""
        if self.kind == "died":  # the engine, and its exception without the numbers
            engine, _, exception = self.text.partition(": ")
            return self.kind, engine.split()[0], re.sub(r"\w*\d\w*", "", exception)
        return self.kind, *(tag for tag in self.tags if tag.startswith("status "))


@dataclass
class Trial:
    """The result of playing a round once. Requests are named by their index in the round."""

    faults: list[RoundFault] = field(default_factory=list)
    met: Counter[str] = field(default_factory=Counter)
    gaps: dict[int, list[float]] = field(default_factory=dict)  # of each answer that was judged
    refused: dict[int, str] = field(default_factory=dict)  # why the oracle could not judge one
    lost: set[int] = field(default_factory=set)  # those that the fleet's breaking left unanswered
    broken: bool = False
    caveat: str = ""  # the review's
    played: Played = field(default_factory=Played)


def try_round(stage: Stage, steps: list[Step]) -> Trial:
    """Play a round on a fleet, and have the oracle judge every reply that came."""
    played, sends, page = stage.play(steps), sends_in(steps), stage.configuration.page
    flights = _not_lost(played)
    answered = [
        n for n, flight in flights.items() if flight.events and flight.send.path not in TWINNED
    ]
    exchanges = [_exchange(flights[n]) for n in answered]
    review = Oracle(stage.reference, stage.dtype).review(*exchanges, partial=True)
    trial = Trial(
        refused={answered[n]: why for n, why in review.refused.items()},
        lost=set(range(len(sends))) - flights.keys(),
        broken=played.broken,
        caveat=review.caveat,
        played=played,
    )
    trial.gaps = {
        n: gaps for n, gaps in zip(answered, review.gaps, strict=True) if n not in trial.refused
    }
    found = [(None if f.answer is None else answered[f.answer], f) for f in review.faults]
    found += [(n, fault) for n, flight in flights.items() for fault in _faults_of(flight)]
    found += twin_faults(flights, exact=stage.dtype == "float32")
    found += [(fault.answer, fault) for fault in (*played.faults, *played.breaking)]
    for number, fault in found:
        number = 0 if len(sends) == 1 else number
        own = sends if number is None else [sends[number]]
        tags = stage.tags.union(*map(tags_of, own), ["retracted"] if fault.retracted else [])
        if number is not None and number < len(played.flights):
            tags |= played.flights[number].tags
            if reads_unsent_page(played.flights[number], played.flights, stage.window, page):
                tags.add(READS_UNSENT_PAGE)
        if number in flights:
            tags.add(f"status {flights[number].status}")
        gaps = [] if number is None else trial.gaps.get(number, [])
        request = _describe(own[0]) if len(own) == 1 else ""
        trial.faults.append(
            RoundFault(fault, number, tags, request, gaps, fault in played.breaking)
        )
    met = played.met.copy()
    met.update(trigger for flight in flights.values() for trigger in _triggers_of(flight, page))
    met["sampled first token"], met["sampled later token"] = review.sampled
    trial.met = +met
    return trial


def _not_lost(played: Played) -> dict[int, Flight]:
    """Return the requests that ended by themselves, and not because an engine died."""
    died = any(fault.kind == "died" for fault in played.breaking)
    return {
        number: flight
        for number, flight in enumerate(played.flights)
        if flight.ended and not (died and _cut_short(flight))
    }


def _cut_short(flight: Flight) -> bool:
    """Tell whether a request ended in an error or an abort."""
    return bool(flight.error) or any(_ending(meta) == "abort" for meta in _last_metas(flight))


def _exchange(flight: Flight) -> Exchange:
    """Return a request and its reply in the form that the oracle takes."""
    cut = flight.aborted or bool(flight.error or flight.doom)
    body = flight.send.body
    if flight.error and flight.send.direct:  # prefill failed, so the prompt's logprobs are missing
        body = {name: value for name, value in body.items() if name != "logprob_start_len"}
    return Exchange(flight.send.path, body, flight.events, flight.versions, cut)


def _last_metas(flight: Flight) -> Sequence[dict[str, Any]]:
    """Return the ``meta_info`` of each finished completion in a reply from ``/generate``."""
    last = flight.events[-1] if flight.events and flight.send.path == GENERATE else []
    replies = last if isinstance(last, list) else [last]
    metas = (reply.get("meta_info") for reply in replies if isinstance(reply, dict))
    return [m for m in metas if isinstance(m, dict) and isinstance(m.get("finish_reason"), dict)]


def _ending(meta: dict[str, Any]) -> str:
    """Return the type of a completion's finish reason."""
    return str(meta["finish_reason"].get("type"))


def _faults_of(flight: Flight) -> Iterator[ReplyFault]:
    """Yield the faults of a request that need no oracle: errors, and aborts that were ignored."""
    yield from _cache_faults(flight)
    if flight.doom and not flight.aborted:
        return  # any error is right, and the oracle judges any answer
    if flight.error and flight.aborted:
        # That is how one engine, too, answers for a request whose grammar was being compiled.
        refused = flight.status == 400 and "Aborted" in flight.error
        if not (refused and "grammar" in tags_of(flight.send)):
            yield ReplyFault("abort_as_error", f"an abort came back as {flight.error}")
    elif flight.error:
        yield ReplyFault("error", f"it got {flight.error}")
    elif flight.ended and not (flight.events or flight.aborted or flight.send.gateway.probe):
        yield ReplyFault("error", "it got an empty stream")
    if flight.send.hang_up_in and flight.aborted:
        most = options_of(flight.send).get("max_new_tokens", 0)
        if flight.tokens >= most - _NEAR_THE_END > _TOKENS_AFTER_HANG_UP:
            yield ReplyFault(
                "hang_up_ignored", f"its client had gone, and it went on to {flight.tokens} tokens"
            )
    for meta in _last_metas(flight):
        count, due = meta.get("completion_tokens") or 0, flight.due_to_end_at
        most = _TOKENS_AFTER_ABORT * (_DRAFTED if meta.get("spec_verify_ct") else 1)
        if due is not None and count > due + most:
            text = f"it was aborted after {due} tokens, and went on to {count}"
            yield ReplyFault("abort_ignored", text, size=count - due)


def _cache_faults(flight: Flight) -> Iterator[ReplyFault]:
    """Yield a fault unless a reply counts as cached what either side's cache really had."""
    if flight.reused is None or min(flight.reused) < 0 or "retract pause" in flight.tags:
        return  # prefill has computed it twice
    for meta in (meta for meta in _last_metas(flight) if _ending(meta) != "abort"):
        said, tiers = meta.get("cached_tokens"), meta.get("cached_tokens_details") or {}
        counts = [count for count in tiers.values() if isinstance(count, int)]
        if said != (right := max(flight.reused)) or (counts and sum(counts) != right):
            text = f"expected {right} cached tokens, got {said}{f', as {tiers}' if tiers else ''}"
            yield ReplyFault("cached_tokens", text)


def _triggers_of(flight: Flight, page: int) -> Iterator[str]:
    """Yield the triggers that this request's reply shows to have been met."""
    tags, metas = tags_of(flight.send), _last_metas(flight)
    if "n" in tags and flight.status:  # a refusal is a fault already
        yield "reply to n"
    if flight.events and not flight.error:
        yield from (f"reply to {tag}" for tag in tags & {flight.send.path, "list", "grammar"})
        if f"{(first := flight.send.gateway.first)} first" in flight.tags:
            yield f"reply when {first} got it first"
    if len(flight.events) > 2:
        yield f"stream in parts from {flight.send.path}"
    for meta in metas:
        if (meta.get("prompt_tokens") or 0) > page:
            yield "prompt of several pages"
        if _ending(meta) == "stop" and meta.get("completion_tokens") in (1, 2):
            yield f"stop at token {meta['completion_tokens'] - 1}"
        if 0 < meta.get("spec_verify_ct", 0) < meta.get("completion_tokens", 0) - 1:
            yield "accepted draft"
        if meta.get("num_retractions") and _ending(meta) != "abort":
            yield "resumption"
            yield from (f"resumption with a {tag}" for tag in tags & {"grammar", "penalty"})


def _describe(send: Send) -> str:
    """Describe a request in one line, for the message of a failure."""

    def short(value: Any) -> Any:
        if isinstance(value, list) and len(value) > _SHOWN_TOKENS:
            return f"{len(value)} tokens"
        return [*map(short, value)] if isinstance(value, list) else value

    body = json.dumps({name: short(value) for name, value in send.body.items()})
    text = f"{send.path} {body:.500}"
    if send.abort_in:
        text += f", aborted in {send.abort_in}"
    if send.abort_at:
        text += f", with an abort at {send.abort_at} alone"
    if send.fault:
        text += f", with the fault {send.fault}"
    if isinstance(send.direct, Gateway):
        text += f", sent direct as {json.dumps(msgspec.to_builtins(send.direct)):.200}"
    if send.hang_up_in:
        text += f", hung up in {send.hang_up_in}"
    return text
