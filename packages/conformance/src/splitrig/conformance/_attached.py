"""How the flags of ``pd_conformance`` differ with ``--attach``. Its rounds are in ``_fleets``."""

import contextlib
import secrets
from dataclasses import dataclass

from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._options import WITH_EVERY_SCENARIO, Conformance
from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows import Run
from splitrig.pdserver.seams import FleetPlan


@dataclass
class AttachedConformance(Conformance):
    """Conformance on a fleet that runs already: it has one configuration, which we cannot set."""

    def __post_init__(self) -> None:
        if not (self.replay or "seed" in self.job.named):
            self.seed = secrets.randbits(31)  # the fleet's caches may hold the last run's prompts

    def lacks(self) -> list[str]:
        """Refuse a simulated fleet, which has too few of SGLang's routes and options."""
        return ["is simulated"] if super().lacks() else []

    def validate(self) -> None:
        """Refuse the flags that would start other fleets."""
        if refused := self.job.named.keys() & {"configuration", "thorough", "against", "jobs"}:
            raise InputError(
                f"--{min(refused)} needs fleets of splitrig's own; leave it out to attach"
            )
        super().validate()

    def unchosen_checks(self) -> list[str]:
        """Also leave out the check that every configuration started."""
        return [*super().unchosen_checks(), "configurations"]

    def named_configurations(self) -> list[str]:
        """Return none, whatever the fleet's shape."""
        return []

    def stages(self) -> list[Configuration]:
        """Return one configuration, which only says that every scenario is to be played."""
        return [WITH_EVERY_SCENARIO]

    def fleets(self, run: Run) -> dict[str, FleetPlan | UnfitError]:
        """Return no plans, as no fleet is started."""
        return {}

    def started(self, run: Run) -> contextlib.AbstractContextManager[object]:
        """Record the seed, so that the run can be repeated."""
        run.note("seed", str(self.seed))
        return super().started(run)
