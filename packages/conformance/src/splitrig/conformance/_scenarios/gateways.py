"""Requests as gateways other than the router send them: straight to both engines."""

from collections.abc import Iterator
from typing import Any

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import (
    CHAT,
    MESSAGES,
    RESPONSES,
    Gateway,
    Round,
    Route,
    Send,
    Step,
    Wait,
)

_ONE_TOKEN = {"sampling_params": {"max_new_tokens": 1, "temperature": 0}}


def on_routes(draw: Draw, *routes: Route) -> list[Step]:
    """Return a short greedy chat, and the same on each of these routes.

    The chat comes in two lengths, as SGLang may take two tokens off the limit of a response.
    """
    messages = [{"role": "user", "content": draw.text(6)}]
    chat = {"model": "any", "messages": messages, "max_tokens": 5, "temperature": 0}
    response = {"input": messages, "max_output_tokens": 5, "temperature": 0, "store": False}
    twins = [chat | {"max_tokens": most, "logprobs": True, "top_logprobs": 2} for most in (3, 5)]
    sends = [Send(response if route == RESPONSES else chat, route, direct=True) for route in routes]
    return [*(Send(twin, CHAT, direct=True) for twin in twins), *sends]


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield rounds of requests in either order, on other routes, and with sides that disagree."""
    lengths = (9, fleet.chunk + 20)
    apart = [
        draw.send(n, 3, direct=Gateway(side)) for side in ("prefill", "decode") for n in lengths
    ]
    ranks = range(fleet.prefill_replicas)
    routing: list[dict[str, Any]] = [{"routing_key": draw.text(2), "priority": 0}]
    routing += [{"disagg_prefill_dp_rank": rank} for rank in ranks]
    routed = [
        draw.send(9, 3, direct=Gateway(fields=own, prefill=_to_rank(own) | _ONE_TOKEN))
        for own in routing
    ]
    used = Gateway(room="used" if fleet.rank_by_room else None)  # or it meets a known fault
    again = [draw.send(n, 3, direct=used) for n in lengths]
    probe = draw.send(3, 2, logprobs=False, direct=Gateway(probe=True))
    triggers = [f"reply when {side} got it first" for side in ("prefill", "decode")]
    yield Round([*apart, *routed, probe, *again], triggers)
    if fleet.dp_attention:  # it is there for its ranks, which the rest does not test
        return
    yield Round(
        on_routes(draw, RESPONSES, MESSAGES),
        [f"reply to {route}" for route in (RESPONSES, MESSAGES)],
    )
    # Prefill knows of no grammar, so decode's refuses the first token.
    refused = draw.send(9, 5, regex="~{9}", direct=Gateway(prefill=_ONE_TOKEN, clashes=True))
    yield Round([draw.send(20, 8), refused, Wait(), draw.send(40, 2)])


def _to_rank(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the field that sends a request to the rank of prefill that decode is told of."""
    rank = fields.get("disagg_prefill_dp_rank")
    return {} if rank is None else {"routed_dp_rank": rank}
