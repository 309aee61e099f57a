"""How much slower one series of times is than another, and how sure that is."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# Student's t for a 99% interval, by the numbers of pairs at which a verdict may be reached. They
# are few, because each look is one more chance of a wrong one.
LOOKS = {4: 5.841, 6: 4.032, 8: 3.499, 12: 3.106, 16: 2.947, 24: 2.807, 32: 2.744, 48: 2.685}
LOOKS |= {64: 2.656, 96: 2.629}


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float

    def within(self, limit: float) -> bool | None:
        """None while the interval has the limit in it."""
        return True if self.high <= limit else False if self.low > limit else None

    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low)

    def __str__(self) -> str:
        return f"{self.value:.3f} (99% interval {self.low:.3f} to {self.high:.3f})"


def ratio_of(new: Sequence[float], old: Sequence[float]) -> Ratio | None:
    """The geometric mean over pairs, as of the last look. None before the first."""
    if not (count := max((n for n in LOOKS if n <= min(len(new), len(old))), default=0)):
        return None
    logs = [math.log(ours / theirs) for ours, theirs in zip(new[:count], old[:count], strict=True)]
    mean, margin = statistics.fmean(logs), LOOKS[count] * statistics.stdev(logs) / count**0.5
    return Ratio(*map(math.exp, (mean, mean - margin, mean + margin)))
