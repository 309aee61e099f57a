"""Aborts of many requests at any moment, on which all ranks and pipeline stages must agree."""

from collections.abc import Iterator
from typing import Any

from splitrig.conformance._fleets.configurations import RUNNING, Configuration
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Round, Step, Wait

_LATEST = 8  # steps after its arrival


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield one round of more requests than may run, of which two in three are aborted."""
    steps: list[Step] = []
    for number in range(3 * RUNNING):
        length, after = draw.random.randint(1, 2 * fleet.chunk), number % _LATEST
        how: Any = {"stream": True} if number % 2 else {"prompt_from": 0}
        doomed = draw.send(length, 40, abort_after=after, **how)
        steps.append(doomed if number % 3 else draw.send(length, 4, prompt_from=0))
    yield Round(
        [*steps, Wait(), draw.send(fleet.chunk + 3, 3)], ["abort at prefill", "abort at decode"]
    )
