"""Requests and replies of SGLang's three routes, in one form."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splitrig.flows._checks.model import Model
from splitrig.pdserver import Generation

GENERATE, COMPLETIONS, CHAT = "/generate", "/v1/completions", "/v1/chat/completions"

Entry = tuple[float | None, int | None]  # a logprob, and its token if that can be told
Alternatives = Sequence[Entry] | None


@dataclass(frozen=True)
class Version:
    """Weights that were served during a request."""

    label: str | None  # what a reply should call them; None if that is not known
    checkpoint: Path | None = None  # None: those that the run began with
    # The output token that is the first by these weights is at least, and at most, this one.
    begins: tuple[int, float] = (0, math.inf)


@dataclass(frozen=True)
class Exchange:
    """A request as it was posted, and what came back."""

    path: str
    body: Mapping[str, Any]
    events: Sequence[Any]  # the reply's JSON, or that of each event of a stream
    versions: Sequence[Version] = (Version(None),)
    aborted: bool = False  # the caller cut it short, so it may end anywhere


@dataclass(frozen=True)
class Asked:
    """One completion that a request asks for. The options have SGLang's names and defaults."""

    prompt: Sequence[int]
    max_new_tokens: int = 128
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    regex: str | None = None
    json_schema: str | None = None

    logprobs: bool = False
    top_logprobs: int = 0
    named_logprobs: Sequence[int] = ()
    prompt_from: int | None = None  # where the prompt's logprobs begin

    @property
    def penalised(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def constrained(self) -> bool:
        return bool(self.regex or self.json_schema)


@dataclass
class Said:
    """One completion, with None for what the reply does not say."""

    ids: list[int | None] | None = None
    text: str = ""
    finish: str | None = None
    logprobs: list[Entry] = field(default_factory=list)
    tops: list[Alternatives] = field(default_factory=list)
    named: list[Alternatives] = field(default_factory=list)
    prompt_logprobs: list[Entry] = field(default_factory=list)
    prompt_tops: list[Alternatives] = field(default_factory=list)
    usage: tuple[int, int] | None = None  # of prompt and output
    cached: int = 0
    version: str | None = None
    retractions: int = 0


_OPTIONS = [option.name for option in dataclasses.fields(Asked)]
_OPTIONS = _OPTIONS[1 : _OPTIONS.index("logprobs")]
_UNJUDGED = ("min_new_tokens", "ebnf", "structural_tag", "stop_regex", "response_format", "tools")


def of_generation(answer: Generation) -> tuple[Asked, Said]:
    count = len(answer.output_ids)
    asked = Asked(answer.input_ids, count, answer.temperature, ignore_eos=True, logprobs=True)
    entries: list[Entry] = list(zip(answer.logprobs, answer.output_ids, strict=True))
    return asked, Said(list(answer.output_ids), answer.text, "length", entries)


def asked_by(path: str, body: Mapping[str, Any], model: Model) -> list[Asked]:
    given = dict(body.get("sampling_params") or {}) if path == GENERATE else dict(body)
    for option in filter(given.get, _UNJUDGED):
        raise ValueError(f"the oracle cannot judge a request that has {option}")
    options = {name: given[name] for name in _OPTIONS if given.get(name) is not None}
    options["logit_bias"] = {int(k): v for k, v in options.get("logit_bias", {}).items()}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if path == GENERATE:
        prompts = body.get("input_ids") or body["text"]
        if body.get("return_logprob"):
            start = body.get("logprob_start_len", -1)
            options |= {
                "logprobs": True,
                "top_logprobs": body.get("top_logprobs_num", 0),
                "named_logprobs": body.get("token_ids_logprob", ()),
                "prompt_from": start if start >= 0 else None,
            }
    else:
        prompts = [body["messages"]] if path == CHAT else body["prompt"]
        options["max_new_tokens"] = _max_tokens(body)
        options["logprobs"] = body.get("logprobs") not in (None, False)
        options["top_logprobs"] = body.get("top_logprobs" if path == CHAT else "logprobs") or 0
        options["prompt_from"] = 0 if body.get("echo") and options["logprobs"] else None
    if isinstance(prompts, str) or isinstance(prompts[0], int):
        prompts = [prompts]
    ids = [prompt if isinstance(prompt[0], int) else model.encode(prompt) for prompt in prompts]
    return [Asked(prompt, **options) for prompt in ids for _ in range(given.get("n", 1))]


def _max_tokens(body: Mapping[str, Any]) -> int:
    if (most := body.get("max_completion_tokens") or body.get("max_tokens")) is None:
        raise ValueError("the oracle cannot judge a request that lacks max_tokens")
    return int(most)


def said_in(exchange: Exchange, asked: Sequence[Asked], model: Model) -> list[Said]:
    """Raises ``LookupError``, ``TypeError`` or ``ValueError`` for a reply that is none."""
    found: dict[int, Said] = {}
    for event in exchange.events:
        if exchange.path == GENERATE:
            for index, one in enumerate(event if isinstance(event, list) else [event]):
                _add_native(found.setdefault(one.get("index", index), Said()), one)
            continue
        for choice in event["choices"]:
            _add_choice(found.setdefault(choice["index"], Said()), choice, model)
        for said in found.values():
            said.version = (event.get("metadata") or {}).get("weight_version")
            if (usage := event.get("usage")) and len(asked) == 1:
                said.usage = usage["prompt_tokens"], usage["completion_tokens"]
    completions = [found[index] for index in range(len(found))]
    for one, said in zip(asked, completions, strict=False) if exchange.path != GENERATE else ():
        if exchange.body.get("echo"):
            _take_out_echo(one, said, model)
        last = [token for _, token in said.logprobs[-1:]]
        stopped = said.finish == "stop" and not any(t in model.vocabulary.ends for t in last)
        if stopped and exchange.path == CHAT and exchange.body.get("stream") and not one.stop:
            said.logprobs.append((None, None))  # the end token has no text, and so no event
            said.tops.append(None)
        said.ids = [token for _, token in said.logprobs] if one.logprobs else None
    for said in completions:
        _refuse_odd(said, exchange, len(asked), model)
    return completions


def _refuse_odd(said: Said, exchange: Exchange, count: int, model: Model) -> None:
    rows = [said.logprobs, said.prompt_logprobs, *said.tops, *said.named, *said.prompt_tops]
    entries = [entry for row in rows for entry in row or ()]
    for token in [*(said.ids or ()), *(token for _, token in entries)]:
        if token is not None and not (
            isinstance(token, int) and 0 <= token < model.vocabulary.size
        ):
            raise ValueError(f"{token!r} is no token of this model")
    numbers = [said.cached, said.retractions, *(n for n, _ in entries if n is not None)]
    for number in (number for number in numbers if not isinstance(number, int | float)):
        raise TypeError(f"{number!r} stands where a number belongs")
    body, ended = exchange.body, said.finish in ("stop", "length")
    counted = not body.get("stream") or (body.get("stream_options") or {}).get("include_usage")
    if ended and counted and count == 1 and said.usage is None:
        raise ValueError("the usage is missing")
    if ended and exchange.path == GENERATE and said.version is None and exchange.versions[0].label:
        raise ValueError("the weight version is missing")


def _entries(entries: Sequence[Sequence[Any]] | None) -> list[Entry]:
    return [(entry[0], entry[1]) for entry in entries or ()]


def _add_native(said: Said, reply: Mapping[str, Any]) -> None:
    """An event of a stream holds all the tokens so far, or only the new ones."""
    meta, ids, before = reply["meta_info"], reply["output_ids"], said.ids or []
    if len(ids) >= meta["completion_tokens"]:
        if ids[: len(before)] != before[: len(ids)] or (ids and len(ids) < len(before)):
            raise ValueError(f"the stream took back tokens: {before}, then {ids}")
        entries = _entries(meta.get("output_token_logprobs"))[: len(said.logprobs)]
        if ids and (entries != said.logprobs or not (reply["text"] or "").startswith(said.text)):
            raise ValueError(f"the stream took back text or logprobs, after {said.text!r:.80}")
        if ids:
            before, said.text, said.logprobs, said.tops, said.named = [], "", [], [], []
    said.ids, said.text = [*before, *ids], said.text + (reply["text"] or "")
    said.logprobs += _entries(meta.get("output_token_logprobs"))
    said.tops += [_entries(row) for row in meta.get("output_top_logprobs") or ()]
    said.named += [_entries(row) for row in meta.get("output_token_ids_logprobs") or ()]
    said.prompt_logprobs = _entries(meta.get("input_token_logprobs")) or said.prompt_logprobs
    said.prompt_tops = [*map(_entries, meta.get("input_top_logprobs") or ())] or said.prompt_tops
    said.finish = (meta["finish_reason"] or {}).get("type")
    said.usage = meta.get("prompt_tokens"), meta["completion_tokens"]
    said.cached, said.retractions = meta.get("cached_tokens", 0), meta.get("num_retractions", 0)
    said.version = meta.get("weight_version")


def _add_choice(said: Said, choice: Mapping[str, Any], model: Model) -> None:
    token = model.vocabulary.token_of
    message = choice.get("message") or choice.get("delta") or {}
    said.text += choice.get("text") or message.get("content") or ""
    said.finish = choice.get("finish_reason") or said.finish
    listed = choice.get("logprobs") or {}
    for entry in listed.get("content") or ():
        said.logprobs.append((entry["logprob"], token(entry["token"])))
        said.tops.append([(top["logprob"], token(top["token"])) for top in entry["top_logprobs"]])
    pieces = listed.get("tokens") or ()
    said.logprobs += zip(listed.get("token_logprobs") or (), map(token, pieces), strict=True)
    for row in listed.get("top_logprobs") or ():
        ranked = sorted((row or {}).items(), key=lambda item: -item[1])
        whole = all(token(piece) is not None for piece, _ in ranked)  # or two became one key
        said.tops.append([(value, token(piece)) for piece, value in ranked] if whole else None)


def _take_out_echo(asked: Asked, said: Said, model: Model) -> None:
    count, text = len(asked.prompt), model.decode(asked.prompt)
    if not said.text.startswith(text):
        raise ValueError(f"{said.text!r} does not echo the prompt")
    said.text = said.text.removeprefix(text)
    if [token for _, token in said.logprobs[:count]] == list(asked.prompt):
        said.prompt_logprobs, said.logprobs = said.logprobs[:count], said.logprobs[count:]
        if len(said.tops) > len(said.logprobs):
            said.prompt_tops, said.tops = said.tops[:count], said.tops[count:]
