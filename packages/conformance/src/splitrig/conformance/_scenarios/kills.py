"""Engines that are killed in the middle of a transfer, or replaced between two heartbeats."""

from collections.abc import Iterator

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._requests.draw import DECODING, Draw
from splitrig.conformance._requests.steps import Kill, Round, Side, Step, Wait


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield a round that kills each side, and one that replaces prefill unnoticed."""
    sides: tuple[Side, ...] = ("prefill", "decode")
    for side in sides:
        running = draw.send(20, 20, slow_in=DECODING, direct=True)
        caught = draw.send(fleet.chunk + 20, 3, fault="kv_write.late", direct=True)
        steps: list[Step] = [running, Wait(running=True), caught, Kill(side), draw.send(40, 3)]
        yield Round(steps, [f"{side} killed in mid-transfer"])
    if fleet.other_backend:  # decode looks a prefill up in the same way over both
        return
    if max(fleet.prefill_replicas, fleet.decode_replicas, fleet.fields.get("decode", 1)) > 1:
        return  # each pair would lose a request of its own
    first, second = draw.send(9, 3, direct=True), draw.send(40, 3)
    yield Round([Kill("prefill", unnoticed=True), first, Wait(), second], ["prefill killed"])
