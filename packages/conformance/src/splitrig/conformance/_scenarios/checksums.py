"""A write of KV that is lost and reported as done, which only decode's checksum can notice."""

from collections.abc import Iterator

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._plugin.faults import LOST_KV
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Round
from splitrig.conformance._scenarios.writes import beside_others

NEEDS = "checksums"


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield one round that loses the only chunk of a prompt, and the first of two."""
    lost = [draw.send(n, 3, fault=LOST_KV, direct=True) for n in (9, fleet.chunk + 20)]
    yield Round(beside_others(draw, [*lost, draw.send(9, 3)]), [LOST_KV, "checksum"])
