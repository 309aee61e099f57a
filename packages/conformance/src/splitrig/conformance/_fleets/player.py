"""Plays the steps of one round against a fleet."""

import math
import secrets
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from splitrig.conformance._fleets.engines import Census, Engines, FleetFault
from splitrig.conformance._fleets.flight import Flight
from splitrig.conformance._fleets.lookout import (
    ABORTED_EARLY,
    BESIDE_FAILED_WRITE,
    PROMPT,
    WITH_KV,
    Lookout,
    Played,
)
from splitrig.conformance._plugin.audit import LOGGED_ERROR
from splitrig.conformance._plugin.queues import SENDING, request_id
from splitrig.conformance._requests.steps import (
    GENERATE,
    Kill,
    Pause,
    Send,
    Step,
    Switch,
    Update,
    tags_of,
)
from splitrig.flows.checks import Version
from splitrig.oracle import ReplyFault

_LOOKS_FOR_LEFTOVERS = 3  # a rank's part of a census is a step old, and a thread may be tidying up

Checkpoints = Callable[[bool, bool], Path]  # by whether its body differs, and whether its head does


class Player:
    """Plays the steps of one round, and fills ``played`` as it goes.

    So the caller still has what happened up to an engine's death. ``label`` is the version of the
    weights that the round begins and ends with.
    """

    def __init__(self, engines: Engines, checkpoints: Checkpoints, label: str) -> None:
        self.played = Played()
        self._engines, self._checkpoints = engines, checkpoints
        self._lookout = Lookout(engines, self.played)
        self._body = self._head = False
        self._first_label, self._label, self._updates = label, label, 0
        self._rooms: dict[str, object] = {}
        self._group: list[Flight] = []  # those sent since the last wait for all replies
        self._stale = False  # whether decode has the addresses of a prefill that is gone

    def play(self, steps: Sequence[Step]) -> None:
        """Play the steps in order, then wait for the fleet to go idle, audit it and reset it."""
        played = self.played
        try:
            # What befell others' engines before the round is none of its business.
            self._lookout.last = self._engines.census("" if self._engines.ours else "forget")
            for step in steps:
                self._take_step(step)
            self._settle(calm=not any(isinstance(step, Pause | Kill) for step in steps))
        except FleetFault as error:
            waiting = [n for n, flight in enumerate(played.flights) if not flight.ended]
            hung: Sequence[int | None] = waiting if error.kind == "hang" and waiting else [None]
            played.breaking += [ReplyFault(error.kind, str(error), number) for number in hung]
        finally:
            for flight in self._lookout.open():
                flight.drop()

    def _take_step(self, step: Step) -> None:
        """Play one step."""
        if isinstance(step, Send):
            self._send(step)
        elif isinstance(step, Pause):
            self._pause(step)
        elif isinstance(step, Kill):
            self._kill(step)
        elif isinstance(step, Switch):
            self._wait(idle=True)
            self._engines.switch()
            self.played.met["switch of roles"] += 1
        elif isinstance(step, Update):
            self._wait(idle=True)
            self._update(not self._body, self._head)
            self.played.met["update when idle"] += 1
        elif step.running:
            self._until_running()
        else:
            self._wait(step.idle or any(flight.send.harms for flight in self._group))

    def _wait(self, idle: bool) -> None:
        """Wait for every reply, and maybe until the engines are done with those requests."""
        if idle:
            self._lookout.until_idle()
        else:
            self._lookout.until_replies()
        if any(tag.endswith("_write.fails") for flight in self._group for tag in flight.tags):
            for flight in self._group:
                flight.tags.add(BESIDE_FAILED_WRITE)
        self._stale &= not self._group
        self._group = []

    def _send(self, send: Send) -> None:
        """Post a request in the background, with an id that carries its orders for our plugin."""
        if send.gateway.room in self._rooms and not send.gateway.clashes:
            self._wait(idle=True)  # until the room is free
        single = send.path == GENERATE and not tags_of(send) & {"list", "n"}
        rid = request_id(secrets.token_hex(6), send.abort_in, send.slow_in, send.fault)
        flight, way = Flight(send, rid if single else None, [self._version()]), send.gateway
        most = self._lookout.last.longest_prompt.get(str(send.too_long_for), math.inf)
        if len(send.body.get("input_ids", ())) > most:
            self.played.met[f"prompt too long for {send.too_long_for}"] += 1
        dooms = {
            f"it is too long for {send.too_long_for}": send.too_long_for,
            "its two copies, or two requests, clash": way.clashes,
            f"only {way.first} got it": way.alone,
            "decode cannot reach its prefill": way.unreachable,
            "its prefill has been replaced": self._stale,
        }
        flight.doom = next((doom for doom, holds in dooms.items() if holds), "")
        flight.silent = flight.unsettled = way.alone or way.unreachable or self._stale
        self.played.flights.append(flight)
        self._group.append(flight)
        self._lookout.replies.append(flight.start(self._engines, self._rooms))

    def _kill(self, step: Kill) -> None:
        """Kill an engine in the middle of the late writes, and start it again once they end."""
        lookout, member = self._lookout, self._engines.of(step.side)
        late = [flight for flight in lookout.open() if flight.send.fault]
        what = "the writes that were to be late did not begin"
        census = lookout.until(lambda c: all(f.rid in c.struck for f in late), "hang", what)
        for flight in lookout.open():
            queues = {queue for queue, rid in census.held if rid == flight.rid}
            if step.side == "decode" or not (queues and queues.issubset(WITH_KV)):
                flight.doom, flight.unsettled = f"{member.name} was killed", True
                flight.tags.add(BESIDE_FAILED_WRITE)
        if step.unnoticed:
            lookout.look("deafen")
        self._engines.kill(member)
        lookout.release()
        # Only heartbeats or the transport tell of a death, and they go by the clock.
        lookout.patience = math.inf
        lookout.until_replies()
        lookout.until(lambda c: not c.held, "never_idle", f"{member.name} was killed")
        lookout.patience = PROMPT
        self._engines.revive(member)
        if self._updates:  # it has come back with the first weights
            self._load(flush=True)
        self.played.met[f"{step.side} killed{' in mid-transfer' if late else ''}"] += 1
        self._group, self._stale = [], step.unnoticed

    def _version(self, begins: tuple[int, float] = (0, math.inf)) -> Version:
        """Describe the weights that are being served now."""
        return Version(self._label, self._checkpoints(self._body, self._head), begins)

    def _settle(self, calm: bool) -> None:
        """End a round: audit the idle engines, put the first weights back, and empty the caches.

        An idle engine looks for leaked KV itself, and dies if it finds any. An error in its log is
        a fault only if the round was ``calm``, and nothing went wrong for any request.
        """
        self._wait(idle=True)
        census = self._lookout.look()  # it has been idle for a whole turn of its loop
        for _ in range(_LOOKS_FOR_LEFTOVERS):
            if any(kind != LOGGED_ERROR for kind, _, _ in census.findings):
                census = self._lookout.until_idle()
        if lost := [text for kind, text, _ in census.findings if kind == "leak"]:
            raise FleetFault("leak", min(lost))
        calm &= self._engines.ours and not any(
            f.doom or f.aborted or f.error for f in self.played.flights
        )
        numbers = {flight.rid: number for number, flight in enumerate(self.played.flights)}
        for kind, text, rid in sorted(census.findings):
            if (not rid or rid in numbers) and (kind != LOGGED_ERROR or calm):
                self.played.faults.append(ReplyFault(kind, text, numbers.get(rid)))
        if self._engines.switched:
            self._engines.switch()
        if self._updates:
            self._update(False, False, self._first_label)
        self._engines.flush()
        self._engines.census("forget")

    def _take(self, body: bool, head: bool, label: str | None = None) -> None:
        """Choose the weights that the next load is to bring, and name their version."""
        self._updates += 1
        self._body, self._head, self._label = body, head, label or str(self._updates)

    def _update(self, body: bool, head: bool, label: str | None = None) -> None:
        """Load other weights into idle engines, and empty their caches."""
        self._take(body, head, label)
        self._load(flush=True)

    def _load(self, flush: bool) -> None:
        """Have the engines load the chosen weights."""
        checkpoint = self._checkpoints(self._body, self._head)
        self._engines.update_weights(checkpoint, self._label, flush)

    def _until_running(self) -> None:
        """Wait until every open request is in decode's batch, and has a token from it."""

        def all_running(census: Census) -> bool:
            wanted = {("decode.running", str(flight.rid)) for flight in self._lookout.open()}
            late = {(SENDING, f.rid) for f in self._lookout.open() if SENDING in f.send.slow_in}
            return census.held.keys() - late == wanted and all(census.held[w] > 1 for w in wanted)

        self._lookout.until(all_running, "hang", "the requests did not all reach decode's batch")

    def _until_arrived(self) -> None:
        """Wait until every open request has reached both sides."""

        def all_arrived(census: Census) -> bool:
            prefill = {rid for queue, rid in census.held if queue.startswith("prefill")}
            decode = {
                rid: n for (queue, rid), n in census.held.items() if queue.startswith("decode")
            }
            return all(
                f.rid in decode and (f.rid in prefill or decode[f.rid])
                for f in self._lookout.open()
            )

        self._lookout.until(all_arrived, "hang", "the requests did not all reach both engines")

    def _pause(self, step: Pause) -> None:
        """Pause the engines under load, update their weights if asked to, and let them go on."""
        if step.early:
            self._until_arrived()
        else:
            self._until_running()
        seen = self._lookout.last.held
        caught, in_place = self._lookout.open(), step.mode == "in_place"
        if step.mode == "abort":
            for flight in caught:
                flight.aborted, flight.doom = True, "a pause aborted it"
                if not any((queue, flight.rid) in seen for queue in WITH_KV):
                    flight.tags.add(ABORTED_EARLY)
        self._engines.pause(step.mode)
        paused = self._lookout.until_idle() if step.mode == "abort" else self._engines.census()
        for flight in caught:
            flight.tags.add(f"{step.mode} pause")
            if {(SENDING, flight.rid), ("decode.held", flight.rid)} <= paused.held.keys():
                flight.tags.add(tag := "retracted while prefill has it")
                self.played.met[tag] += 1
        if in_place:
            self._engines.try_flush()  # one that is granted must harm no request
        if step.update:
            # In place, the KV stays. So only weights may change that it does not depend on.
            self._take(self._body ^ (not in_place), self._head ^ in_place)
            for flight in caught:
                had = [n for (_, rid), n in paused.held.items() if rid == flight.rid] or [
                    sys.maxsize
                ]
                # Under the overlap scheduler, one more token may be made already.
                flight.versions.append(self._version((min(had), max(had) + 1)))
        for send in step.meanwhile:
            self._send(send)
        if step.update:
            self._load(flush=not in_place)
        if (steps := (self._engines.census()).steps - paused.steps) > 0:
            self.played.faults.append(
                ReplyFault(
                    "not_paused", f"the engines took {steps} steps while paused in mode {step.mode}"
                )
            )
        self._engines.resume()
        queues = {queue for queue, _ in (seen if step.mode == "abort" else paused.held)}
        self.played.met.update(
            {f"{step.mode} pause of {queue.partition('.')[0]}" for queue in queues}
        )
