"""Logprobs as the oracle: what a fleet computed, beside Transformers on the same tokens."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from splitrig.flows._core.evidence import Finding
from splitrig.flows._core.run import Run
from splitrig.pdserver import Fleet, Generation, Member

# A right float32 fleet is within about 1e-5 on every token; one stale tensor gives 0.03. In
# bfloat16 rounding alone gives a mean of 0.02, so the bound there is slime's own.
FLOAT32_WORST_GAP = 1e-3
ROUNDED_MEAN_GAP = 0.1

PROBES = (
    ("The three longest rivers of the world, and the seas that they reach, are", 0.0),
    ("Mira packs 14 boxes with 6 pears each and sells 23 of the pears. She has", 0.0),
    ("def mean(values):\n    # Return the arithmetic mean of a list of numbers.\n", 0.8),
)
_PROBE_TOKENS = 12
_ASK_SECONDS = 300


@dataclass(frozen=True)
class EngineFacts:
    """What an engine says of itself."""

    url: str
    mode: str | None
    dtype: str | None
    model_path: str | None
    weight_version: str | None


@dataclass(frozen=True)
class Probed:
    engines: dict[str, EngineFacts]
    probes: list[Generation]


@dataclass(frozen=True)
class Scored:
    reference: list[list[float]]  # the right logprobs of each probe


def probe(run: Run, fleet: Fleet, like: Sequence[Generation] = ()) -> list[Generation]:
    """Generate through the router. With ``like``, from its token ids, which a cache may hold.

    In a larger fleet the router might pass an engine over, so each is also asked directly.
    """
    routes = [*[None] * len(PROBES), *(fleet.pairs() if len(fleet.engines) > 2 else ())]

    def ask(index: int) -> Generation:
        text, temperature = PROBES[index % len(PROBES)]
        prompt = like[index].input_ids if like else text
        return fleet.generate(
            prompt, max_new_tokens=_PROBE_TOKENS, temperature=temperature, via=routes[index]
        )

    return run.watch.gather([partial(ask, i) for i in range(len(routes))], _ASK_SECONDS, "probes")


def describe_engines(run: Run, fleet: Fleet) -> dict[str, EngineFacts]:
    def describe(engine: Member) -> tuple[str, EngineFacts]:
        server, model = engine.client.get("/server_info"), engine.client.get("/model_info")
        said = (server.get("disaggregation_mode"), server.get("dtype"), model.get("model_path"))
        return engine.name, EngineFacts(engine.url, *said, model.get("weight_version"))

    calls = [partial(describe, engine) for engine in fleet.engines]
    return dict(run.watch.gather(calls, _ASK_SECONDS, "the engines to describe themselves"))


def gaps(found: Iterable[Sequence[float]], right: Iterable[Sequence[float]]) -> list[float]:
    """How far each logprob of each answer is from the right one; infinite if one is no number."""
    return [
        abs(ours - theirs) if math.isfinite(ours - theirs) else math.inf
        for answer, expected in zip(found, right, strict=True)
        for ours, theirs in zip(answer, expected, strict=True)
    ]


def in_float32(engines: Mapping[str, EngineFacts]) -> bool:
    return all(engine.dtype in ("float32", "float") for engine in engines.values())


def agreement(found: Sequence[float], float32: bool) -> Finding:
    """Whether these gaps are what right engines give, in float32 or in a rounder type."""
    mean, worst = statistics.fmean(found), max(found)
    kind, gap, bound = (
        ("worst", worst, FLOAT32_WORST_GAP) if float32 else ("mean", mean, ROUNDED_MEAN_GAP)
    )
    return Finding(
        gap <= bound,
        f"{kind} gap {gap:.1e} over {len(found)} tokens (limit {bound:g})",
        {"tokens": len(found), "mean_gap": mean, "worst_gap": worst, "limit": bound},
    )


def kv_transfer(seen: Probed, scored: Scored) -> Finding:
    """Prefill makes only the first token. Decode makes the rest, from the KV that it was sent."""
    engines, sequences = seen.engines, [probe.logprobs for probe in seen.probes]
    modes = {name: engine.mode for name, engine in engines.items()}
    if set(modes.values()) != {"prefill", "decode"}:
        return Finding(False, f"the engines are not split into prefill and decode: {modes}")
    if min(map(len, sequences)) < 2:
        return Finding(False, "a reply has under two tokens, so decode computed nothing")
    found = agreement(gaps(sequences, scored.reference), in_float32(engines))
    verb = "match" if found.ok else "differ from"
    summary = f"logprobs through router, prefill and decode {verb} the reference: {found.summary}"
    return Finding(found.ok, summary, {**found.details, "engines": modes})
