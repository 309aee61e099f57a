"""Writes of KV, state or metadata that fail or come late, among requests that go on."""

from collections.abc import Iterator, Sequence
from typing import Any

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._plugin.faults import OVERTAKEN, WRITES
from splitrig.conformance._requests.draw import DECODING, Draw
from splitrig.conformance._requests.steps import Gateway, Round, Send, Step, Wait


def beside_others(draw: Draw, *groups: Sequence[Send]) -> list[Step]:
    """Return each group of requests in turn, the first beside one that decode is running.

    The requests that follow each group take the pages and slots that it has freed.
    """
    steps: list[Step] = [draw.send(20, 8, slow_in=DECODING), Wait(running=True)]
    for group in groups:
        steps += [*group, Wait(), draw.send(40, 2), Wait()]
    return steps


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield a round of writes that fail, and one of writes that are late, with and without aborts.

    A long prompt has its fault in the first of its chunks, and a short one in the last.
    """
    writes = [write for write in WRITES if fleet.state or write != "state_write"]
    short, long = fleet.page + 3, fleet.chunk + 20

    def struck(fault: str, length: int = short, **options: Any) -> Send:
        options.setdefault("direct", True)
        return draw.send(length, 3, fault=fault, **options)

    failing = [f"{write}.fails" for write in writes]
    groups = [[struck(fault), draw.send(9, 3, direct=True)] for fault in failing]
    again = Gateway(room="again" if fleet.rank_by_room else None)  # its failure must not linger
    groups += [[struck("kv_write.fails", long, direct=again)]]
    groups += [[struck("kv_write.late", abort_at="decode", direct=again)]]
    yield Round(beside_others(draw, *groups), failing)
    late = [f"{write}.late" for write in writes]
    late += [OVERTAKEN] if fleet.one_writer else []  # or another rank's copy would do
    groups = [[*map(struck, late), draw.send(9, 3)]]
    groups += [
        [struck("kv_write.late", n, abort_at="decode"), draw.send(n, 3)] for n in (short, long)
    ]
    yield Round(beside_others(draw, *groups), [*late, "abort at decode"])
