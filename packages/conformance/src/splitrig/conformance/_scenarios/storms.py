"""Aborts of many requests at any moment, on which all ranks and pipeline stages must agree."""

from collections.abc import Iterator

from splitrig.conformance._fleets.configurations import RUNNING, Configuration
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Round, Step, Wait

_LATEST = 8  # steps after its arrival


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield one round of more requests than may run, of which two in three are aborted."""
    steps: list[Step] = []
    for number in range(3 * RUNNING):
        length, after = draw.random.randint(1, 2 * fleet.chunk), number % _LATEST
        doomed = draw.send(length, 20, abort_after=after, stream=number % 2 == 0)
        steps.append(doomed if number % 3 else draw.send(length, 4))
    yield Round([*steps, Wait(), draw.send(fleet.chunk + 3, 3)], ["abort at both sides"])
