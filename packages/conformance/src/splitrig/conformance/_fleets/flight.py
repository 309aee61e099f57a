"""One request on its way, and what came back."""

import base64
import contextlib
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from splitrig.conformance._fleets.engines import Engines
from splitrig.conformance._requests.steps import RESPONSES, Send
from splitrig.envhelpers import in_background
from splitrig.flows.checks import Version
from splitrig.pdserver import Client, RequestError

ROUND_SECONDS = 900.0

# SGLang's word for a request without a peer. No engine can take it for an address, given that port.
_NO_PEER = {"bootstrap_host": "2.2.2.2", "bootstrap_port": 99999}


@dataclass(eq=False)
class Flight:
    """A request that has been posted, with the events and the status that have come back."""

    send: Send
    rid: str | None  # None if it is for several completions, or on a route that takes no id
    versions: list[Version]
    events: list[Any] = field(default_factory=list)
    status: int | None = None
    error: str | None = None
    ended: bool = False
    aborted: bool = False  # it was told to abort, or its client hung up
    due_to_end_at: int | None = None  # the tokens that it had when it was aborted
    tokens: int = 0  # the most that it was seen to have in an engine
    reused: tuple[int, int] | None = None  # the tokens that prefill's cache had, and decode's
    tags: set[str] = field(default_factory=set)  # what befell it, to tell faults apart by
    doom: str = ""  # why it may fail. It must then end promptly,
    silent: bool = False  # unless nothing tells the engines of that, so that it takes a timeout
    unsettled: bool = False  # a write or an answer was lost, so its pages may take one too
    gap: threading.Event | None = None  # until it is set, one side has not been sent the request

    def start(self, engines: Engines, rooms: dict[str, object]) -> Future[None]:
        """Post the request from a thread of its own. ``rooms`` has those that the round names."""
        way, fleet = self.send.gateway, engines.fleet
        body = {**self.send.body, "rid": self.rid} if self.rid else self.send.body
        router, sides = fleet.members[0].client, {}
        if router.model:  # an attached router may route by it
            body = {**body, "model": router.model}
        if (self.send.direct or engines.switched) and len(fleet.engines) > 1:
            sides = {side: engines.of(side).client for side in ("prefill", "decode")}
            body = {**body, **engines.transfer_fields(), **way.fields}
            if self.send.path == RESPONSES:  # the one route that checks it
                body["model"] = engines.served_name()
            if way.probe:
                body |= _NO_PEER
            if way.room:
                body["bootstrap_room"] = rooms.setdefault(way.room, body["bootstrap_room"])
            if way.first and not way.alone:
                self.gap = threading.Event()
        self._dropped = False
        self._work = in_background(lambda: self._post(router, sides, body))
        return self._work

    def drop(self) -> None:
        """Close the connection, and record nothing more."""
        self._dropped = True
        self._work.give_up()
        if self.gap:
            self.gap.set()

    def _post(self, router: Client, sides: Mapping[str, Client], body: dict[str, Any]) -> None:
        """Post the request, and record its reply or its error."""
        status: int | None = 200
        said = None
        try:
            if sides:
                self._post_to_both(sides, body)
            elif not body.get("stream"):
                self._add(router.post(self.send.path, body, timeout=ROUND_SECONDS))
            else:
                for event in router.events(self.send.path, body, timeout=ROUND_SECONDS):
                    self._add(event)
        except RequestError as error:
            status = error.status
            said = f"{status} {error.said}" if status else f"a broken reply: {error}"
        if not self._dropped:
            self.status, self.error, self.ended = status, said, True

    def _add(self, event: object) -> None:
        """Record one event of the reply, unless the request has been dropped."""
        if not self._dropped:
            self.events.append(event)

    def _post_to_both(self, sides: Mapping[str, Client], body: dict[str, Any]) -> None:
        """Post to a prefill and a decode engine as a gateway does, and record decode's reply.

        Either side's error is raised, but only once both have answered: a gateway that hung up on
        the other would hide that the engines do not tell each other.
        """
        way = self.send.gateway

        def post(side: str) -> Any:
            if self.gap and side != way.first:
                self.gap.wait()
            if self._dropped or (way.alone and side != way.first):
                return None
            own = body | way.prefill if side == "prefill" else body
            return sides[side].post(self.send.path, own, timeout=ROUND_SECONDS)

        with contextlib.ExitStack() as stack:
            if way.unreachable:  # while we hold the port, nobody else can listen on it
                deaf = stack.enter_context(socket.socket())
                deaf.bind(("127.0.0.1", 0))
                body["bootstrap_host"], body["bootstrap_port"] = deaf.getsockname()
            prefills = in_background(lambda: post("prefill"))
            stack.callback(prefills.give_up)
            try:
                reply = post("decode")
            finally:
                failed = not self._dropped and prefills.exception()
            first = None if failed or self._dropped else prefills.result()
        if isinstance(first, dict) and isinstance(reply, dict) and "meta_info" in first:
            _add_the_prompts(first["meta_info"], reply["meta_info"], body)
        if reply is not None and not way.probe:
            self._add(reply)
        if failed:
            raise failed


def _add_the_prompts(prefill: dict[str, Any], decode: dict[str, Any], body: Any) -> None:
    """Add to decode's ``meta_info`` what only prefill knows: the prompt's logprobs and experts."""
    if logprobs := prefill.get("input_token_logprobs"):
        decode["input_token_logprobs"] = logprobs
    if prefill.get("routed_experts"):
        start = body.get("routed_experts_start_len", 0)
        decode["routed_experts"] = joined_experts(prefill, decode, start)


def joined_experts(prefill: dict[str, Any], decode: dict[str, Any], start: int) -> str:
    """Return the experts of the prompt from prefill's ``meta_info``, and the rest from decode's.

    Since SGLang 1.0, decode returns its own rows alone. Before, junk for the prompt comes first.
    """
    first, rest = (base64.b64decode(meta.get("routed_experts") or "") for meta in (prefill, decode))
    row = len(first) // max(1, prefill["prompt_tokens"] - start)
    if len(rest) != row * (decode["completion_tokens"] - 1):
        rest = rest[len(first) :]
    return base64.b64encode(first + rest).decode()
