"""Says which versions of the weights a training run makes, and which must serve each rollout."""

import bisect
from dataclasses import dataclass
from typing import Literal

Sync = Literal["delta", "disk", "distributed"]

_BASE = "default"  # what SGLang calls the weights that it started with


@dataclass(frozen=True)
class Schedule:
    """The order of a run's rollouts, training steps and updates of the engines.

    Versions count from 1, and 0 stands for the base model. A whole sync begins by sending the
    untrained weights as version 1, as slime does. A sync by deltas has nothing to send then.
    """

    sync: Sync
    rollouts: int
    interval: int = 1  # steps between two updates
    ahead: bool = False  # whether the next rollout runs while a step is taken
    carries_over: bool = False  # whether a rollout may have tokens from an earlier one's time

    @property
    def steps(self) -> list[int]:
        """Return, for each version from 1 on, how many training steps its weights have had."""
        first = self.interval if self.sync == "delta" else 0
        return list(range(first, self.rollouts + 1, self.interval))

    @property
    def last(self) -> int:
        """Return the number of the last version."""
        return len(self.steps)

    @property
    def lags(self) -> bool:
        """Tell whether the trainer may rightly get tokens of other weights than its own."""
        return self.ahead or self.carries_over

    def newest_after(self, steps: int) -> int:
        """Return the newest version that exists once so many steps have been taken."""
        return bisect.bisect_right(self.steps, max(0, steps))

    def due(self, rollout: int) -> int:
        """Return the version that the engines serve while this rollout, from 0, runs."""
        return self.newest_after(rollout - self.ahead)

    def steps_of(self, version: int) -> int:
        """Return how many training steps a version's weights have had."""
        return self.steps[version - 1] if version else 0

    def number(self, label: str | None) -> int | None:
        """Return the version that an engine reports by this label, or None if it is none."""
        if label == _BASE:
            return 0
        return int(label) if label and label.isdecimal() and int(label) <= self.last else None
