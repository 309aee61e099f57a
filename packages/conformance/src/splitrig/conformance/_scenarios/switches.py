"""Engines that trade roles, and must then serve without anything of their old ones."""

from collections.abc import Iterator

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Round, Step, Switch

NEEDS = "role switch"


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield one round that sends the same prompts before, between and after two switches."""
    sends: list[Step] = [draw.send(length, 4) for length in (9, fleet.chunk + 20)]
    yield Round([*sends, Switch(), *sends, Switch(), *sends], ["switch of roles"])
