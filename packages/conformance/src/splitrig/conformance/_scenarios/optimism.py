"""Prompts that prefill computes before decode has room for them, and may have to give up."""

from collections.abc import Iterator

from splitrig.conformance._fleets.configurations import RUNNING, Configuration
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.steps import Gateway, Round, Step, Wait

NEEDS = "optimistic prefill"


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield rounds of prompts that are done and wait for decode, and of ones that must yield."""
    early = Gateway("prefill")
    parked: list[Step] = [draw.send(n, 3, direct=early, top=2) for n in (9, fleet.chunk + 20)]
    parked += [draw.send(30, 3, direct=early, abort_in="prefill.sending")]
    yield Round([*parked, Wait(), draw.send(40, 2)], ["prefill ahead of decode"])
    if fleet.late_allocation:  # then prefill never gives one up
        return
    long = draw.send(5 * fleet.chunk, 3, direct=early, slow_in=["prefill.chunked"], prompt_from=0)
    crowd = [draw.send(9 + n, 3, direct=early) for n in range(RUNNING + 2)]
    steps: list[Step] = [long, *(draw.send(9, 3) for _ in range(2)), Wait(), *crowd]
    yield Round(steps, ["optimistic prefill given up"])
