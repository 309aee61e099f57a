"""The faults that releases of SGLang and its router are known to have."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from splitrig.flows._builtin.conformance.census import SENDING
from splitrig.flows._builtin.conformance.draw import DECODING, Draw
from splitrig.flows._builtin.conformance.steps import Pause, Send, Step, tags_of

_ALL = ("0.5.23", "1.0.1")


@dataclass(frozen=True)
class Known:
    """It accounts for a problem of its kind that has all of its tags, and for nothing else."""

    name: str
    kind: str
    tags: Collection[str]
    smallest: Callable[[Draw], list[Step]]
    releases: Collection[str] = _ALL
    configuration: str = "both_caches"  # one in which the smallest request shows it

    @property
    def deadly(self) -> bool:
        """Whether it costs a fleet."""
        return self.kind in ("hang", "died", "never_idle")


def _echo(draw: Draw) -> list[Step]:
    body = {"model": "any", "prompt": draw.text(3), "max_tokens": 1, "echo": True, "logprobs": 1}
    return [Send(body, "/v1/completions")]


def _several(draw: Draw) -> list[Step]:
    return [draw.send(2, 1, n=2)]


def _many(draw: Draw) -> list[Step]:
    return [draw.send(2, 1, top=129)]


def _retracted_early(draw: Draw, *slow_in: str, stream: bool | None = None) -> list[Step]:
    send = draw.send(2, 30, slow_in=[SENDING, *slow_in, *DECODING], stream=stream)
    return [send, Pause("retract", update=False)]


KNOWN = (
    Known("several_choices_hang", "hang", ["n"], _several, ["0.5.23"]),
    Known("several_choices_refused", "error", ["n", "status 400"], _several, ["1.0.1"]),
    Known("many_alternatives_kill_prefill", "died", ["over 128 alternatives"], _many, ["0.5.23"]),
    Known(
        "many_alternatives_refused",
        "error",
        ["over 128 alternatives", "status 400"],
        _many,
        ["1.0.1"],
    ),
    Known(
        "too_long_for_decode_waits",
        "stranded",
        ["too long for decode"],
        lambda d: [d.send(640, 1, too_long_for="decode")],
    ),
    Known(
        "too_long_for_prefill_waits",
        "stranded",
        ["too long for prefill"],
        lambda d: [d.send(448, 1, too_long_for="prefill")],
        configuration="decode_cache",
    ),
    Known(
        "overlap_penalises_late",
        "penalty_late",
        ["overlap"],
        lambda d: [d.send(2, 30, frequency_penalty=1.5)],
        ["0.5.23"],
        configuration="overlap",
    ),
    Known(
        "top_k_1_ignores_temperature",
        "temperature_ignored",
        [],
        lambda d: [d.send(2, 1, top_k=1, temperature=0.5)],
    ),
    Known(
        "logit_bias_ignored",
        "logit_bias_ignored",
        [],
        lambda d: [d.send(2, 1, logit_bias={str(d.prompt(1)[0]): 90})],
    ),
    Known(
        "first_named_logprobs_missing",
        "first_named_logprobs_missing",
        [],
        lambda d: [d.send(2, 1, named=d.prompt(1))],
    ),
    Known("logprob_of_no_token", "logprobs_misplaced", ["no output"], lambda d: [d.send(2, 0)]),
    Known(
        "stream_drops_prompt_logprobs",
        "prompt_logprobs_missing",
        ["stream"],
        lambda d: [d.send(2, 1, prompt_from=0, stream=True)],
    ),
    Known(
        "list_drops_prompt_logprobs",
        "prompt_logprobs_missing",
        ["list"],
        lambda d: [d.send([d.prompt(2)], 1, prompt_from=0)],
    ),
    Known("echo_drops_prompt_logprobs", "prompt_logprobs_missing", ["echo"], _echo),
    Known(
        "prompt_alternatives_dropped",
        "prompt_tops_missing",
        [],
        lambda d: [d.send(2, 1, prompt_from=0, top=1)],
    ),
    Known(
        "list_of_texts_refused",
        "error",
        ["list", "text", "status 422"],
        lambda d: [d.send([d.text(2)], 1)],
    ),
    Known(
        "abort_comes_back_as_error",
        "abort_as_error",
        ["status 500"],
        lambda d: [d.send(2, abort_in="decode.prealloc")],
    ),
    Known(
        "retraction_forgets_penalties",
        "penalty_forgotten",
        ["retracted"],
        lambda d: [
            d.send(2, 30, frequency_penalty=1.5, slow_in=DECODING),
            Pause("retract", update=False),
        ],
        ["0.5.23"],
    ),
    Known(
        "early_retraction_fails",
        "error",
        ["retracted while prefill has it", "status 500"],
        _retracted_early,
    ),
    Known(
        "early_retraction_ends_stream",
        "unfinished",
        ["retracted while prefill has it", "stream"],
        lambda d: _retracted_early(d, stream=True),
    ),
    Known(
        "early_retraction_hangs",
        "hang",
        ["retracted while prefill has it"],
        lambda d: _retracted_early(d, "decode.transfer"),
    ),
    Known(
        "last_token_reported_as_0",
        "prompt_last_id",
        [],
        lambda d: [d.send([*d.prompt(1), d.last_token], 1, prompt_from=0)],
    ),
)


def known_in(release: str) -> list[Known]:
    return [known for known in KNOWN if release in known.releases]


def account_for(kind: str, tags: Collection[str], listed: Iterable[Known]) -> str | None:
    return next((k.name for k in listed if k.kind == kind and set(k.tags) <= set(tags)), None)


def deadly_for(send: Send, listed: Iterable[Known]) -> str | None:
    return next((k.name for k in listed if k.deadly and set(k.tags) <= tags_of(send)), None)
