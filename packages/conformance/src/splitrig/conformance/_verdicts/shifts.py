"""Cuts a long list of scenarios into shifts, so that several fleets of one kind can share it."""

import math
from collections.abc import Sequence

from splitrig.conformance._scenarios import KNOWN_FAULTS, NEEDS

FEWEST_JOBS = 4  # with fewer, the longest configuration is not what a run waits for

_LENGTHS = {  # all others have 1
    **dict.fromkeys(("aborts", "lone_aborts", "pauses", "writes", "messages"), 3),
    KNOWN_FAULTS: 4,
    "kills": 8,  # it starts three engines again
}
_LONGEST = 14


def length_of(scenarios: Sequence[str]) -> float:
    """Return roughly how long these take. Most fleets skip those that need a feature."""
    return sum(0.1 if name in NEEDS else _LENGTHS.get(name, 1) for name in scenarios)


def shifts_of(scenarios: Sequence[str]) -> list[list[str]]:
    """Cut scenarios into runs of about equal length, and keep their order."""
    whole = length_of(scenarios)
    count = math.ceil(whole / _LONGEST)
    shifts: list[list[str]] = [[] for _ in range(count)]
    for at, name in enumerate(scenarios):
        middle = length_of(scenarios[:at]) + length_of([name]) / 2
        shifts[int(middle / whole * count)].append(name)
    return [shift for shift in shifts if shift]
