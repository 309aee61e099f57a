"""Aborts that reach one side alone, which must then tell the other."""

from collections.abc import Iterator

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._plugin.faults import LATE_BATCH
from splitrig.conformance._plugin.queues import LAST_CHUNK
from splitrig.conformance._requests.draw import DECODING, Draw
from splitrig.conformance._requests.steps import Gateway, Round, Send, Side, Wait
from splitrig.conformance._scenarios.writes import beside_others


def alone(draw: Draw, queue: str, prompt: int | list[int], first: Side | None = None) -> Send:
    """Return a request that is aborted in a queue, while the other side is not told."""
    side = queue.partition(".")[0]
    return draw.send(
        prompt, 20, prompt_from=0, abort_in=queue, abort_at=side, direct=Gateway(first)
    )


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield rounds of aborts at decode, at prefill, and at a decode that has no room."""
    queues = ["decode.prealloc", "decode.transfer", "decode.running"]
    # Before decode has told prefill of its pages, prefill hears of an abort only if it came first.
    sends = [
        alone(draw, queues[0], 9, "prefill"),
        *(alone(draw, q, fleet.chunk + 20) for q in queues[1:]),
    ]
    waiting = draw.send(9, 3, fault=LATE_BATCH, abort_at="decode", direct=True)
    triggers = [f"abort in {queue}" for queue in queues]
    yield Round(beside_others(draw, [*sends, waiting]), [*triggers, LATE_BATCH])

    queues = ["prefill.bootstrap", "prefill.chunked", "prefill.sending"]
    queues += [LAST_CHUNK] if fleet.overlap else []
    sends = [alone(draw, queue, fleet.chunk + 20) for queue in queues]
    sends += [draw.send(9, 3, prompt_from=0) for _ in queues]  # theirs lie behind, in one tensor
    waiting = draw.send(9, 3, fault=LATE_BATCH, abort_at="prefill", direct=True)
    triggers = [f"abort in {queue}" for queue in queues]
    yield Round(beside_others(draw, [*sends, waiting]), [*triggers, LATE_BATCH])

    most = fleet.decode_pool * 3 // 5
    hog = draw.send(most, 16, slow_in=DECODING)
    behind = [draw.send(most, 3, abort_after=after) for after in (1, 4)]
    yield Round(
        [hog, Wait(running=True), *behind, draw.send(9, 3)], ["abort at prefill", "abort at decode"]
    )
