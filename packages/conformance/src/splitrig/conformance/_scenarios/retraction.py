"""More KV than decode has room for, so that it retracts requests and resumes them."""

from collections.abc import Iterator
from typing import Any

from splitrig.conformance._fleets.configurations import RUNNING, Configuration
from splitrig.conformance._requests.draw import TOGETHER, Draw
from splitrig.conformance._requests.steps import (
    Round,
    Step,
)


def pressure(draw: Draw, fleet: Configuration, **options: Any) -> list[Step]:
    """Return requests whose prompts fit in decode's pool together, and whose answers do not."""
    length, new = _sizes(fleet)
    return [draw.send(length + n, new, slow_in=TOGETHER, **options) for n in range(RUNNING)]


def _sizes(fleet: Configuration) -> tuple[int, int]:
    """Return the length of prompt and of answer that overfill decode's pool."""
    share = fleet.decode_pool // RUNNING
    return share * 2 // 3, share * 2 // 3


def rounds(draw: Draw, fleet: Configuration) -> Iterator[Round]:
    """Yield rounds that overfill decode: plain, with a grammar, and with a penalty."""
    pattern = f"A(0[X-Z]){{{_sizes(fleet)[1] // 2 - 2}}}B"
    yield Round(pressure(draw, fleet, temperature=1.0, top=2), ["resumption"])
    if fleet.model and not fleet.fits:  # it is there for its pools, which the rest does not test
        return
    yield Round(
        pressure(draw, fleet, temperature=1.0, regex=pattern, top=3), ["resumption with a grammar"]
    )
    yield Round(pressure(draw, fleet, frequency_penalty=1.5), ["resumption with a penalty"])
