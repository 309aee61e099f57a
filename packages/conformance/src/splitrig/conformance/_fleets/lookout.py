"""Watches the engines during a round, and does to each request what it asks for, at its moment.

Time is counted in *steps*. A step is one census, for which every scheduler takes at least one turn
of its loop, so a busy host makes steps longer, but needs no more. The fleet *stands still*
while no step brings a forward pass, a write, or a request that moves.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from splitrig.conformance._fleets.engines import Census, Engines, FleetFault
from splitrig.conformance._fleets.flight import ROUND_SECONDS, Flight
from splitrig.conformance._plugin.faults import LATE_BATCH, WRITES
from splitrig.conformance._plugin.queues import RELEASING, SENDING
from splitrig.oracle import ReplyFault

WITH_KV = ("decode.waiting", "decode.running", "decode.retracted")
ABORTED_EARLY = "aborted before decode had its KV"
BESIDE_FAILED_WRITE, DECODING_BY_THEN = "beside a failed write", "decoding when a write failed"

# The steps of standing still: after which what is late comes, and in which a request must end.
_LATE, PROMPT = 4, 25
_CLOSELY, _LOOSELY = 0.02, 0.5  # seconds between steps
# While one of these is withheld, prefill may yet write to the request's pages.
_BEFORE_THE_WRITE = [f"{what}.late" for what in (*WRITES, "pages_message", "abort_message")]


@dataclass
class Played:
    """All that happened in one round: its requests, the fleet's faults, and the triggers met."""

    flights: list[Flight] = field(default_factory=list)
    faults: list[ReplyFault] = field(default_factory=list)  # of the fleet, and of no one reply
    breaking: list[ReplyFault] = field(default_factory=list)  # after these, it cannot be used again
    met: Counter[str] = field(default_factory=Counter)

    @property
    def broken(self) -> bool:
        return bool(self.breaking)


class Lookout:
    """Takes census after census, and records in ``played`` what they show."""

    def __init__(self, engines: Engines, played: Played) -> None:
        self.replies: list[Future[None]] = []
        self.patience: float = PROMPT
        self._engines, self._played = engines, played
        self._deadline = time.monotonic() + ROUND_SECONDS
        self._ages: Counter[str | None] = Counter()  # by request, the steps since it arrived
        self._struck: set[str | None] = set()
        self._withheld: list[Flight] = []
        self._told: defaultdict[str | None, set[str]] = defaultdict(set)  # the sides, of an abort
        self._rescued: set[str | None] = set()
        self.last = Census()

    def open(self) -> list[Flight]:
        """Return the requests that have not ended."""
        return [flight for flight in self._played.flights if not flight.ended]

    def look(self, order: str = "", rid: str | None = None) -> Census:
        """Take a census after an order to our plugin, and count the triggers that are new in it."""
        before, self.last = self.last, self._engines.census(order, rid)
        self._played.met += self.last.met - before.met
        return self.last

    def until(
        self, reached: Callable[[Census], object], kind: str, what: str, closely: bool = True
    ) -> Census:
        """Take steps until ``reached`` holds of a census, and return that.

        If the fleet stands still for too long, raise a ``FleetFault`` of this ``kind``.
        """
        last, still, since = None, 0, time.monotonic()
        while True:
            census = self.look()
            self._follow_up(census)
            if reached(census):
                return census
            state = (census.steps, census.held, [len(flight.events) for flight in self.open()])
            still = 0 if census.working else still + 1
            compiling = any(queue.endswith(".grammar") for queue, _ in census.held)
            if state != last or compiling or self._move_on(still):
                last, still, since = state, 0, time.monotonic()
            elif time.monotonic() - since > (most := self._engines.still_seconds) and (
                still > PROMPT or census.working or not closely
            ):
                text = f"{what}, and no engine took a step for {most:g} s, with {census}"
                raise FleetFault(kind, text)
            if time.monotonic() > self._deadline:
                raise FleetFault("endless", f"{what}, {ROUND_SECONDS:g} s into the round")
            if self.open():
                wait(self.replies, timeout=_CLOSELY if closely else _LOOSELY)
            elif not reached(census):
                time.sleep(_CLOSELY)
            else:
                return census

    def until_replies(self) -> None:
        """Wait until every request has ended."""
        if self.open() and not self._steered():
            wait(self.replies, timeout=_LOOSELY)
        if self.open():
            self.until(lambda _: not self.open(), "hang", "no reply came", self._steered())

    def until_idle(self) -> Census:
        """Wait until every request has ended, and the engines are done with them."""
        self.until_replies()
        what = "the engines are not idle after the last reply"
        return self.until(lambda c: not (c.busy or c.working), "never_idle", what)

    def release(self, but: Collection[Flight] = ()) -> bool:
        """Let what is late come, ``but`` for some requests. Tell whether anything did."""
        late = [flight for flight in self._withheld if flight not in but]
        for flight in late:
            self._withheld.remove(flight)
            self.look("release", flight.rid)
        return bool(late)

    def _steered(self) -> bool:
        """Tell whether any open request needs the engines to be watched closely."""
        return any(flight.send.steered or flight.doom for flight in self.open())

    def _follow_up(self, census: Census) -> None:
        """Do to each request what it has asked for, if this census shows that its time has come."""
        queues = _queues_by_request(census)
        for number, flight in enumerate(self._played.flights):
            send, own = flight.send, queues[flight.rid]
            flight.tokens = max([flight.tokens, *(census.held[q, str(flight.rid)] for q in own)])
            flight.reused = census.reused.get(str(flight.rid), flight.reused)
            if not flight.ended and send.hang_up_in in own:
                flight.drop()
                flight.ended = flight.aborted = True
                flight.tags |= set() if own.issubset(WITH_KV) else {ABORTED_EARLY}
                self._played.met[f"hang-up in {send.hang_up_in}"] += 1
            if flight.rid in census.aborted:
                self._after_abort_in_a_queue(flight, own, census.aborted[flight.rid])
            if send.abort_after is not None and own - {RELEASING}:
                self._abort_in_time(flight, own, send.abort_after)
            if flight in self._withheld and send.fault in _BEFORE_THE_WRITE:
                if not any(queue.startswith("decode") for queue in own):
                    text = f"decode freed its pages, though its {send.fault} was still to come"
                    self._played.faults.append(ReplyFault("freed_under_write", text, number))
                    self.release()
            elif flight.rid in census.struck and flight.rid not in self._struck:
                self._struck.add(flight.rid)
                self._after_strike(flight, own)

    def _after_abort_in_a_queue(self, flight: Flight, queues: set[str], tokens: int) -> None:
        """Note that our plugin has aborted a request, and tell the other side if that is asked."""
        queue = str(flight.send.abort_in)
        flight.aborted, flight.doom = True, flight.doom or f"it was aborted in {queue}"
        if queue not in WITH_KV:
            flight.tags.add(ABORTED_EARLY)
        if queue != SENDING:  # from there, its KV may have gone
            flight.due_to_end_at = tokens
        other = "decode" if queue.startswith("prefill") else "prefill"
        if not flight.send.abort_at and any(own.startswith(other) for own in queues):
            self._engines.abort(flight.rid, other)

    def _abort_in_time(self, flight: Flight, queues: set[str], age: int) -> None:
        """Abort a request of this age, once at each side, as soon as that side has it."""
        self._ages[flight.rid] += 1
        told = self._told[flight.rid]
        # This census came after the abort. Prefill may still hold a request that decode has ended.
        at_decode = any(queue.startswith("decode") for queue in queues - {RELEASING})
        if "decode" in told and at_decode and flight.due_to_end_at is None:
            flight.due_to_end_at = flight.tokens
        if self._ages[flight.rid] > age:
            for side in sorted({queue.partition(".")[0] for queue in queues} - told):
                told.add(side)
                self._abort(flight, queues, side)

    def _abort(self, flight: Flight, queues: set[str], side: str) -> None:
        """Abort a request that is in these queues at one side, as a client does."""
        self._played.met[f"abort at {side}"] += 1
        flight.aborted, flight.doom = True, f"it was aborted at {side}"
        if not queues.issubset(WITH_KV):
            flight.tags.add(ABORTED_EARLY)
        self._engines.abort(flight.rid, side)

    def _after_strike(self, flight: Flight, queues: set[str]) -> None:
        """Note what a request's fault means for it, and abort it if that is asked."""
        fault = str(flight.send.fault)
        how = fault.partition(".")[2]
        self._played.met[fault] += 1
        flight.tags.add(fault)
        if how in ("fails", "lost"):
            flight.doom, flight.unsettled = f"it met the fault {fault}", True
            held = _queues_by_request(self.last)
            for other in self._played.flights:
                if held[other.rid] and held[other.rid].issubset(WITH_KV):
                    other.tags.add(DECODING_BY_THEN)
            flight.silent = fault in ("pages_message.lost", "status_message.lost")
        else:
            self._withheld.append(flight)
        if flight.send.abort_at and not flight.send.abort_in:
            self._abort(flight, queues, flight.send.abort_at)

    def _move_on(self, still: int) -> bool:
        """Bring on what a fleet waits for that has stood still so long. Tell whether it got any."""
        if still < _LATE:
            return False
        queues = _queues_by_request(self.last)
        gaps = [f for f in self.open() if self._close_gap(f, queues[f.rid], still >= PROMPT)]
        # An abort must get a request out of prefill's queue before its turn comes.
        queued = [f for f in self._withheld if f.aborted and "prefill.waiting" in queues[f.rid]]
        if gaps or self.release(but=[f for f in queued if f.send.fault == LATE_BATCH]):
            return True
        left = [f for f in self._played.flights if queues[f.rid] or not f.ended]
        waiting = [f for f in left if f.silent or (f.unsettled and queues[f.rid] == {RELEASING})]
        if left and len(waiting) == len(left) and not self._withheld:
            self.look("skip_time")  # which would time out any other request as well
            self._played.met["timeout"] += 1
        elif still >= self.patience:
            stuck = [f for f in left if f.doom and queues[f.rid] and f not in waiting]
            new = [flight for flight in stuck if flight.rid not in self._rescued]
            for flight in new:
                self._rescue(flight, queues[flight.rid])
            return self.release() or bool(new)
        return False

    def _close_gap(self, flight: Flight, queues: set[str], anyway: bool) -> bool:
        """Send a request's second half if the first side has its own. Tell whether it went now."""
        if not flight.gap or flight.gap.is_set():
            return False
        if queues:
            flight.tags.add(f"{flight.send.gateway.first} first")
        if queues or flight.aborted or anyway:  # the first side may have refused it
            flight.gap.set()
        return flight.gap.is_set()

    def _rescue(self, flight: Flight, queues: set[str]) -> None:
        """Report a request that should have ended, and end it."""
        self._rescued.add(flight.rid)
        kind, text = "stranded", f"it waits in {' and '.join(sorted(queues))}"
        if queues == {RELEASING}:
            kind, text = "released_by_timeout", "decode keeps its pages, though nothing was lost"
        text = f"{flight.doom}, and {PROMPT} steps later {text}"
        self._played.faults.append(ReplyFault(kind, text, self._played.flights.index(flight)))
        flight.tags |= set() if queues == {RELEASING} else {ABORTED_EARLY}
        flight.unsettled = True
        self._engines.abort(flight.rid)


def _queues_by_request(census: Census) -> defaultdict[str | None, set[str]]:
    """Return the queues that hold each request, by its id."""
    queues = defaultdict[str | None, set[str]](set)
    for queue, rid in census.held:
        queues[rid].add(queue)
    return queues
