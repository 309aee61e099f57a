"""Prompts that fill and empty prefill's cache, of which its KV events must tell the truth."""

from collections.abc import Iterator

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Round, Step, Wait

NEEDS = "KV events"


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield one round of prompts that share a beginning, and together overfill prefill's pool."""
    shared, length = draw.prompt(fleet.page + 3), 2 * fleet.chunk
    steps: list[Step] = []
    for _ in range(fleet.prefill_pool // length + 2):
        steps += [draw.send(shared + draw.prompt(length), 2), Wait(idle=True)]
    yield Round(steps, ["KV event BlockStored", "KV event BlockRemoved"])
