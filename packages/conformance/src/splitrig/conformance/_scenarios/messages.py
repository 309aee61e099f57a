"""Control messages between the engines that are lost or late, and halves that never arrive."""

from collections.abc import Iterator

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._plugin.faults import MESSAGES
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Gateway, Round, Send
from splitrig.conformance._scenarios.writes import beside_others

_OF_ABORTS = ("abort_message", "ack_message")


def struck(draw: Draw, fault: str, prompt: int | list[int]) -> Send:
    """Return a request with a fault. If only an abort brings that message about, it has one."""
    queue, side = ("decode.transfer", "decode") if fault.startswith(_OF_ABORTS) else (None, None)
    way = Gateway("prefill" if queue else None)  # or prefill might answer before it knows the id
    return draw.send(prompt, 3, fault=fault, direct=way, abort_in=queue, abort_at=side)


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield rounds of late messages, of lost ones, and of requests that one side never hears of."""
    for how in ("late", "lost"):
        faults = [f"{message}.{how}" for message in MESSAGES]
        sends = [struck(draw, fault, fleet.page + 3) for fault in faults]
        yield Round(beside_others(draw, [*sends, draw.send(9, 3)]), faults)
    lost = Gateway("decode", alone=True, unreachable=True)
    halves = [
        draw.send(9, 3, direct=Gateway("prefill", alone=True)),
        draw.send(9, 3, direct=Gateway("decode", alone=True)),
        draw.send(9, 3, direct=lost),
        draw.send(9, 3, direct=lost, abort_in="decode.prealloc", abort_at="decode"),
    ]
    yield Round(beside_others(draw, halves), ["timeout", "abort in decode.prealloc"])
