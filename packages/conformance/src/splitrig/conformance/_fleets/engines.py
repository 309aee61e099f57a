"""Calls to all the engines of a fleet at once: to read their queues, pause or update them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from splitrig.conformance._plugin import census
from splitrig.conformance._plugin.audit import DEAD_THREAD
from splitrig.envhelpers import UnfitError, in_background
from splitrig.pdserver import Client, Fleet, Member, RequestError
from splitrig.pdserver.seams import Watch

_QUICK_ANSWER_SECONDS, _ANSWER_SECONDS, _COMPILE_SECONDS = 30, 120, 3600


class FleetFault(Exception):
    """The fleet cannot go on with this round, nor be trusted with the next."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind


@dataclass
class Census:
    """What all the schedulers hold and have counted at one moment, as our plugin reports it."""

    met: Counter[str] = field(default_factory=Counter)
    aborted: dict[str, int] = field(default_factory=dict)  # by request id, the tokens that it had
    held: dict[tuple[str, str], int] = field(default_factory=dict)  # the same, by queue and id
    # By request id, the tokens that prefill did not compute, and those that decode had cached.
    reused: dict[str, tuple[int, int]] = field(default_factory=dict)
    struck: set[str] = field(default_factory=set)  # the requests whose fault has struck
    working: bool = False  # whether a write is under way
    busy: list[str] = field(default_factory=list)  # why engines are not idle yet
    findings: set[tuple[str, str, str]] = field(default_factory=set)  # the audit's
    longest_prompt: dict[str, int] = field(default_factory=dict)  # by role

    @property
    def steps(self) -> int:
        """How many forward passes the engines have made."""
        return self.met["prefill step"] + self.met["decode step"]

    def __str__(self) -> str:
        queues = Counter(queue for queue, _ in self.held)
        held = ", ".join(f"{n} in {queue}" for queue, n in queues.items())
        deaths = sorted(text for kind, text, _ in self.findings if kind == DEAD_THREAD)
        idle = ["no request in a queue", *dict.fromkeys(self.busy)]
        return "; ".join([*([held] if held else idle), *deaths])


class Engines:
    """The engines of a fleet, called together. A call that fails raises ``FleetFault``."""

    # A hang is engines that answer and take no step. So a slow host or model is no hang.
    still_seconds = 6.0
    ours = True  # nobody else sends them requests

    def __init__(self, fleet: Fleet, watch: Watch, quick: bool) -> None:
        """``quick`` engines serve a tiny model on a CPU, so no step of theirs is long."""
        self._seconds = _QUICK_ANSWER_SECONDS if quick else _ANSWER_SECONDS
        self.fleet, self._watch, self._members = fleet, watch, fleet.engines
        self.switched = False  # whether the two engines have traded roles

    def of(self, side: str) -> Member:
        """Return the first engine that has this role now."""
        return self.fleet[self.fleet.pairs()[0][(side == "decode") != self.switched]]

    def transfer_fields(self) -> dict[str, object]:
        """Return what a gateway adds to a request, so that decode finds prefill's KV."""
        prefill = self.of("prefill")
        if not self.switched:
            return prefill.transfer_fields()
        port = prefill.client.server_info()["disaggregation_bootstrap_port"]
        return prefill.transfer_fields() | {"bootstrap_port": port}

    def served_name(self) -> str:
        """Return the name under which the engines serve their model."""
        return str(self.of("decode").client.server_info()["served_model_name"])

    def abort(self, rid: str | None, at: str | None = None) -> None:
        """Abort a request on all engines, or ``at`` those of one side."""
        members = [m for m in self._members if not at or (m.role == at) != self.switched]
        self._call(members, partial(Client.abort, rid=rid), "an abort")

    def kill(self, member: Member) -> None:
        """Kill an engine, and leave it out of all calls."""
        self.fleet.kill(member.name)
        self._members = [other for other in self._members if other is not member]

    def revive(self, member: Member) -> None:
        """Start an engine again as a supervisor would, which tells nobody."""
        self.fleet.restart(member.name, unannounced=True)
        self._members = self.fleet.engines

    def switch(self) -> None:
        """Have each engine take the other role."""
        for member in self._members:
            role = "decode" if (member.role == "prefill") != self.switched else "prefill"
            self._call([member], partial(Client.switch_role, role=role), "a switch of roles")
        self.switched = not self.switched

    def pause(self, mode: str) -> None:
        """Pause all engines in one of SGLang's modes."""
        self._call(self._members, partial(Client.pause, mode=mode), "a pause")

    def resume(self) -> None:
        """Let all engines continue after a pause."""
        self._call(self._members, partial(Client.resume, empty_cache=False), "the end of a pause")

    def update_weights(self, checkpoint: Path, version: str, flush: bool) -> None:
        """Have all engines load a checkpoint, and with ``flush`` empty their caches."""
        load = partial(
            Client.update_weights, checkpoint=checkpoint, version=version, flush_cache=flush
        )
        self._call(self._members, load, "an update of the weights")

    def flush(self) -> None:
        """Empty the cache of every engine."""
        self._call(self._members, Client.flush_cache, "a flush")

    def try_flush(self) -> None:
        """Ask each engine to empty its cache, which it may refuse."""
        self._call(self._members, Client.flush_cache, "a flush", fine=400)

    def census(self, order: str = "", rid: str | None = None) -> Census:
        """Ask every scheduler what it holds and has counted, after an order to our plugin."""
        whole, path = Census(), f"{census.ROUTE}?{urlencode({'order': order, 'rid': rid or ''})}"
        replies = self._call(self._members, partial(Client.get, path=path), "the census")
        for member, reply in zip(self._members, replies, strict=True):
            for own in reply:
                whole.met.update(own["met"])
                whole.aborted |= own["aborted"]
                whole.held |= {(queue, rid): tokens for queue, rid, tokens in own["held"]}
                whole.reused |= own["reused"]
                whole.longest_prompt[member.role] = own["longest_prompt"]
            for rank in (rank for own in reply for rank in own["ranks"]):
                whole.struck.update(rank["struck"])
                whole.working |= rank["working"]
                whole.busy += [f"{member.name}: {why}" for why in rank["awaited"]]
                whole.findings |= {
                    (kind, f"{member.name}: {text}", rid) for kind, text, rid in rank["findings"]
                }
        return whole

    def _call(
        self, members: Sequence[Member], method: Callable[..., Any], what: str, fine: int = 200
    ) -> list[Any]:
        """Call a method of each member's client. A refusal with the status ``fine`` gives None."""

        def ask(member: Member) -> Any:
            try:
                return method(member.client, timeout=_COMPILE_SECONDS)
            except RequestError as error:
                if error.status == 404 and census.ROUTE in str(error):
                    raise UnfitError(
                        f"{member.name} serves HTTP from a process that has not loaded splitrig's "
                        "plugins, as SGLang 0.5.22 does with --tokenizer-worker-num; leave out "
                        "the flag that asks for that"
                    ) from None
                if error.status != fine:
                    raise FleetFault("refused", f"{member.name}: {error}") from None

        calls = [in_background(partial(ask, member)) for member in members]
        try:
            for member, call in zip(members, calls, strict=True):
                # A scheduler answers nothing while it compiles a kernel that a request needs.
                while not self._watch.done(call, self._seconds):
                    if not member.compiling():
                        text = f"{member.name} did not answer {what} in {self._seconds} s"
                        raise FleetFault("stuck", text)
            return [call.result() for call in calls]
        finally:
            for call in calls:
                call.give_up()


class Shared(Engines):
    """Engines that have our plugin, and serve others too."""

    ours = False


class Unwatched(Shared):
    """Engines that lack our plugin, so that only their replies show that they are at work."""

    still_seconds = float(_ANSWER_SECONDS)

    def census(self, order: str = "", rid: str | None = None) -> Census:
        return Census()

    def flush(self) -> None:
        self.try_flush()  # nothing tells when they are idle


class Unflushed(Unwatched):
    """Engines that lack our plugin, and whose caches we may not empty."""

    def flush(self) -> None:
        pass
