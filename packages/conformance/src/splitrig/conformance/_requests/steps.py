"""What a scenario is made of. Steps are plain data, so they can be saved, shrunk and replayed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

import msgspec

GENERATE: Final = "/generate"
COMPLETIONS: Final = "/v1/completions"
CHAT: Final = "/v1/chat/completions"
RESPONSES: Final = "/v1/responses"
MESSAGES: Final = "/v1/messages"

# Each with the value that turns it off. SGLang has a least number of tokens among its penalties.
_PENALTIES = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_new_tokens", "min_tokens"), 0),
    "repetition_penalty": 1,
}

Mode = Literal["abort", "retract", "in_place"]
Side = Literal["prefill", "decode"]
TWINNED = (RESPONSES, MESSAGES)  # their replies name no tokens, so the oracle cannot judge them
Route = Literal[
    "/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
]


class Gateway(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a request is sent straight to both engines, as gateways other than the router do."""

    first: Side | None = None  # the other side gets it only once the fleet stands still
    alone: bool = False  # the other side never gets it
    unreachable: bool = False  # it names a port at which no prefill listens
    probe: bool = False  # as in SGLang's health checks, no KV moves, and the answer means nothing
    room: str | None = None  # those that name the same share a room: in turn, unless they clash
    fields: dict[str, Any] = {}  # for routing. They are added, and must not change the answer
    prefill: dict[str, Any] = {}  # these fields differ in prefill's copy
    clashes: bool = False  # with its other copy or with another request, so that it may fail


class _Step(
    msgspec.Struct,
    frozen=True,
    omit_defaults=True,
    forbid_unknown_fields=True,
    tag_field="step",
    tag=str.lower,
):
    """The base of all steps, which sets how they are saved as JSON."""


class Send(_Step, frozen=True):
    """Post a request to the router, and go on without waiting for its reply.

    It can be aborted, hung up on or slowed down in any queue that ``queues.QUEUES`` names, and be
    struck by one of ``faults.FAULTS``.
    """

    body: dict[str, Any]
    path: Route = "/generate"
    abort_in: str | None = None  # if it is ever found there
    hang_up_in: str | None = None
    slow_in: list[str] = []
    too_long_for: Side | None = None  # so it is due to be refused
    direct: bool | Gateway = False  # it goes straight to both engines
    fault: str | None = None
    # The abort reaches this side alone: when it is found in `abort_in`, or once its fault strikes.
    abort_at: Side | None = None
    abort_after: int | None = None  # both sides are told, so many steps after it has arrived

    @property
    def gateway(self) -> Gateway:
        return self.direct if isinstance(self.direct, Gateway) else Gateway()

    @property
    def aborts(self) -> bool:
        return bool(self.abort_in or self.abort_at) or self.abort_after is not None

    @property
    def is_cut(self) -> bool:
        """Whether it is meant to be ended early, by an abort or by one side's refusal."""
        return self.aborts or bool(self.too_long_for)

    @property
    def harms(self) -> bool:
        """Whether it breaks something on purpose, which other users of the fleet would feel."""
        way = self.gateway
        return bool(self.fault or self.abort_at or way.alone or way.unreachable or way.clashes)

    @property
    def steered(self) -> bool:
        """Whether it needs the engines to be watched closely, through our plugin."""
        late = self.gateway.first or self.hang_up_in or self.too_long_for
        return bool(self.harms or self.aborts or late)


class Wait(_Step, frozen=True):
    """Wait for every reply so far, or with ``running`` until decode runs every open request.

    With ``idle``, or after a request that does harm, also wait until the engines are idle.
    """

    running: bool = False
    idle: bool = False


class Update(_Step, frozen=True):
    """Wait for every reply, and change the weights."""


class Pause(_Step, frozen=True):
    """Once all that is under way runs on decode: pause the engines, maybe update, and go on.

    If ``early``, it is enough that both sides have each request. KV may then be on its way, which
    a retracting pause leaves as it is, so that mode cannot update.
    """

    mode: Mode
    update: bool = True
    early: bool = False
    meanwhile: list[Send] = []


class Kill(_Step, frozen=True):
    """Once every late write is withheld: kill an engine, wait for every reply, and start it again.

    If ``unnoticed``, it is back before the other side has missed a heartbeat.
    """

    side: Side
    unnoticed: bool = False


class Switch(_Step, frozen=True):
    """Wait for every reply, and have the two engines trade roles. Requests then go direct."""


Step = Send | Wait | Update | Pause | Kill | Switch


@dataclass(frozen=True)
class Round:
    """Steps that begin and end on idle engines, with empty caches and the first weights.

    A *trigger* is a situation that the round exists to bring about, such as a retraction.
    """

    steps: list[Step]
    triggers: Collection[str] = ()  # what must happen in it, or it has proved nothing


def sends_in(steps: list[Step]) -> list[Send]:
    """Return all the requests of these steps in order, those sent during a pause included."""
    nested = (
        [s] if isinstance(s, Send) else s.meanwhile if isinstance(s, Pause) else [] for s in steps
    )
    return [send for own in nested for send in own]


def changes_weights(steps: Sequence[Step]) -> bool:
    """Tell whether any of these steps loads other weights."""
    return any(isinstance(s, Update) or (isinstance(s, Pause) and s.update) for s in steps)


def does_harm(steps: Sequence[Step]) -> bool:
    """Tell whether any of these steps breaks something on purpose."""
    sends = sends_in(list(steps))
    return any(isinstance(s, Kill | Switch) for s in steps) or any(s.harms for s in sends)


def options_of(send: Send) -> dict[str, Any]:
    """Return a request's fields and its sampling parameters, in one dict."""
    return {**send.body, **(send.body.get("sampling_params") or {})}


def tags_of(send: Send) -> set[str]:
    """Return the words that say what is particular about a request, to match known faults by."""
    options = options_of(send)
    prompt = options.get("input_ids") or options.get("text") or options.get("prompt") or ""
    way = send.gateway
    facts = {
        send.path: True,
        "text": "text" in options,
        "list": not isinstance(prompt, str) and not isinstance(prompt[0], int),
        "sampled": options.get("temperature") != 0,
        "logit_bias": options.get("logit_bias"),
        "stream": options.get("stream"),
        "prompt logprobs": options.get("logprob_start_len", -1) >= 0 or options.get("echo"),
        "echo": options.get("echo"),
        "n": options.get("n", 1) > 1,
        "no output": options.get("max_new_tokens") == 0,
        "over 128 alternatives": options.get("top_logprobs_num", 0) > 128,
        "grammar": options.get("regex") or options.get("json_schema"),
        "penalty": any(options.get(name) not in (None, off) for name, off in _PENALTIES.items()),
        f"abort in {send.abort_in}": send.abort_in,
        "adapter": options.get("lora_path") or ":" in options.get("model", ""),
        "image": options.get("image_data"),
        "tools": options.get("tools"),
        "hang-up": send.hang_up_in,
        f"too long for {send.too_long_for}": send.too_long_for,
        f"abort at {send.abort_at} alone": send.abort_at,
        f"fault {send.fault}": send.fault,
        "shared room": way.room and way.clashes,
        "unequal prompts": "input_ids" in way.prefill,
    }
    return {tag for tag, holds in facts.items() if holds}
