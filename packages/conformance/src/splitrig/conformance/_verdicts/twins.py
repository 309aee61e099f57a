"""Judges replies that name no tokens, by a *twin*: the same chat, whose reply the oracle judges."""

from collections.abc import Iterator, Mapping
from typing import Any

from splitrig.conformance._fleets.flight import Flight
from splitrig.conformance._requests.steps import CHAT, TWINNED
from splitrig.oracle import ReplyFault

# Where the two best tokens are closer than this, in nats, rounding may choose either.
_CLOSE, _CLOSE_IN_FLOAT32 = 0.5, 1e-3


def twin_faults(flights: Mapping[int, Flight], exact: bool) -> Iterator[tuple[int, ReplyFault]]:
    """Yield each reply on such a route whose text or usage is no twin's, with the fault."""
    answered = {n: flight for n, flight in flights.items() if flight.events and not flight.doom}
    chats = [flight for flight in answered.values() if flight.send.path == CHAT]
    for number, flight in answered.items():
        if flight.send.path not in TWINNED:
            continue
        messages = flight.send.body.get("input") or flight.send.body.get("messages")
        twins = [chat.events[0] for chat in chats if chat.send.body["messages"] == messages]
        if not twins:
            continue
        clear = min(map(_least_lead, twins)) > (_CLOSE_IN_FLOAT32 if exact else _CLOSE)
        right, got = [*map(_said_in_a_chat, twins)], _said(flight.events[0])
        # After a close call the answers may differ, and only the prompt's length is sure.
        if not got or (got not in right if clear else got[1] != right[0][1]):
            text = f"expected the text and usage of a chat, {right!r:.200}, got {got!r:.200}"
            yield number, ReplyFault("text", text)


def _said_in_a_chat(chat: Any) -> tuple[str, int, int]:
    """Return a chat's text without spaces, and its tokens in and out."""
    message, usage = chat["choices"][0]["message"], chat["usage"]
    text = (message.get("reasoning_content") or "") + (message.get("content") or "")
    return "".join(text.split()), usage["prompt_tokens"], usage["completion_tokens"]


def _least_lead(chat: Any) -> float:
    """Return by how little a chat's best token ever led the next, or 0 if it does not say."""
    rows = (chat["choices"][0].get("logprobs") or {}).get("content") or ()
    tops = [[top["logprob"] for top in row["top_logprobs"]] for row in rows]
    return min((top[0] - top[1] if len(top) > 1 else 0.0 for top in tops), default=0.0)


def _said(reply: Any) -> tuple[str, int, int] | None:
    """Return a reply's text without spaces and its tokens in and out, or None if it has none."""
    try:
        items = reply.get("output", [reply])
        parts = [part for item in items for part in item.get("content") or ()]
        text = "".join(part.get("text") or part.get("thinking") or "" for part in parts)
        usage = reply["usage"]
        tokens_in = usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0)
        return "".join(text.split()), tokens_in, usage["output_tokens"]
    except (AttributeError, LookupError, TypeError):
        return None
