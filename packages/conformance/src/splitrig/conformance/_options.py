"""The flags of ``pd_conformance``, and the fleets and checks that follow from them."""

import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from splitrig.conformance._fleets.configurations import (
    ASKED,
    ATTACHED,
    DENSE,
    ONE_AND_ONE,
    ROUTER_ARGS,
    Configuration,
    engine_env,
)
from splitrig.conformance._fleets.table import CONFIGURATIONS
from splitrig.conformance._fleets.users_table import all_configurations
from splitrig.conformance._plugin import census
from splitrig.conformance._requests.replay import Replay, read_replay
from splitrig.conformance._requests.steps import GENERATE, TWINNED, sends_in
from splitrig.conformance._scenarios import FUZZ, KNOWN_FAULTS, NEEDS, SCENARIOS
from splitrig.envhelpers import InputError, UnfitError, visible_devices
from splitrig.flows import Part, Run
from splitrig.flows.checks import Reference
from splitrig.oracle import CannotJudge, tiny_folder
from splitrig.pdserver.seams import FleetPlan, Plugin, engine_of

CHECKS = (*SCENARIOS, KNOWN_FAULTS, FUZZ)
WITH_EVERY_SCENARIO = CONFIGURATIONS["both_caches"]
_FLEETS_A_REFERENCE = 2
_HURRIED_SHRINK = 15.0  # seconds


@dataclass
class Conformance(Part):
    """The flags of ``pd_conformance``, and the scenarios and configurations that they choose."""

    only: Annotated[list[str] | None, "Run these scenarios alone; repeatable."] = None
    configuration: Annotated[list[str] | None, "Run on these configurations alone; repeatable."] = (
        None
    )
    thorough: Annotated[
        bool, Option("--thorough", help="Every configuration, and what is known to hang or kill.")
    ] = False
    strict: Annotated[bool, Option("--strict", help="Let known faults fail the run.")] = False
    jobs: Annotated[
        int | None,
        Option(min=1, max=64, help="Configurations to play at once. Default: as this host suits."),
    ] = None
    fail_fast: Annotated[bool, Option("--fail-fast", help="End at the first new fault.")] = False
    seed: Annotated[int, "Decides the requests."] = 0
    fuzz: Annotated[
        float, Option(min=0, help="Seconds of random rounds, in place of the scenarios.")
    ] = 0.0
    shrink: Annotated[float, Option(min=0, help="Seconds to spend on making failures smaller.")] = (
        60.0
    )
    replay: Annotated[Path | None, "Play one file from a run's replays folder."] = None

    writes_weights = True
    runs_simulated = False
    at_once = 1  # configurations; known once the run has its lease

    def fleet(self) -> dict[str, Any]:
        env = engine_env(self.job.asked.device)
        if "model" not in self.job.named:  # a recipe's --context-length is for a larger model
            env["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
        return {
            "model": DENSE,
            "prefill_env": env,
            "decode_env": env,
            "router_args": ROUTER_ARGS,
            "spare_gpus": self._spare_gpus(),
        }

    def _spare_gpus(self) -> int:
        """Return how many more GPUs the largest configuration needs that this host can hold."""
        asked = self.job.asked
        if asked.device == "cpu":
            return 0
        specs = [one.spec(asked, Path(DENSE)) for one in self.stages()]
        cards = math.inf if asked.share_gpus else len(visible_devices(self.job.environ))
        needs = [sum(s.gpu_roles().values()) for s in specs if not s.sharing_problems({})]
        least = sum(asked.gpu_roles().values())
        return asked.spare_gpus + max([least, *(n for n in needs if n <= cards)]) - least

    def lacks(self) -> list[str]:
        if not engine_of(self.job.spec).whole_api:
            return ["needs real SGLang; leave out --engine sim"]
        return ["shapes its fleets on this host alone"] if self.job.spec.ray_address else []

    def validate(self) -> None:
        if not self.stages():
            raise InputError("none of these configurations runs any of these scenarios")
        for one in self.stages():
            if one.users:
                self._check_judgeable(one)
                if one.model.startswith("tiny:"):
                    tiny_folder(one.model)
        if self.saved:
            self._validate_replay(self.saved)

    def _check_judgeable(self, one: Configuration, *request: Any) -> None:
        """Raise ``CannotJudge`` for a configuration's flags, or for a path and body sent to it."""
        adapters = ["--lora-paths", *one.adapters] if one.adapters else []
        spec = one.spec(self.job.spec, Path(DENSE), adapters)
        path, body = request or (GENERATE, {"text": "a"})
        Reference(self.job, self.job.flags["assume_harmless"]).check_request(path, body, spec)

    def _validate_replay(self, replay: Replay) -> None:
        """Refuse flags that a replay would ignore, and requests that the oracle cannot judge."""
        for name in ("only", "configuration", "fuzz", "thorough", "seed", "shrink"):
            if self.job.named.get(name):
                raise InputError(f"a replay plays what its file holds; leave out --{name}")
        for send in (s for s in sends_in(replay.steps) if s.path not in TWINNED):
            try:
                self._check_judgeable(self.stages()[0], send.path, send.body)
            except CannotJudge as error:
                raise InputError(f"cannot replay {self.replay}: {error}") from None

    @property
    def shrink_seconds(self) -> float:
        """The time for making failures smaller: none for a replay, and little in a hurry."""
        hurried = self.fail_fast and "shrink" not in self.job.named
        return 0 if self.saved else _HURRIED_SHRINK if hurried else self.shrink

    def unchosen_checks(self) -> list[str]:
        return [name for name in CHECKS if name not in self.checks()]

    def named_checks(self) -> list[str]:
        named = self.checks() if self.only or self.fuzz or self.saved else []
        return [*named, "configurations"] if self.named_configurations() else named

    def named_configurations(self) -> list[str]:
        """Return those that the user asked for: by name, or by giving the fleet another shape."""
        if self.saved:
            return []
        named = _among(self.configuration, self._table, "configuration")
        shaped = any(getattr(self.job.asked, name) != 1 for name in ONE_AND_ONE)
        return list(dict.fromkeys([*named, ASKED])) if shaped else named

    def fleets(self, run: Run) -> dict[str, FleetPlan | UnfitError]:
        from splitrig.conformance._fleets.planning import applying, plan_fleet, plan_spec

        plans: dict[str, FleetPlan | UnfitError] = {}
        for configuration in applying(run, self.stages(), self.named_configurations()):
            try:
                plans[configuration.name] = plan_fleet(run, plan_spec(run, configuration))
            except UnfitError as error:
                plans[configuration.name] = error
        return plans

    def plugins(self) -> list[Plugin]:
        entry = Path(census.__file__)
        return [
            Plugin("splitrig_census_parts", entry.parent, {}),
            Plugin("splitrig_census", entry, {"sglang.srt.plugins": "register"}),
        ]

    def started(self, run: Run) -> contextlib.AbstractContextManager[object]:
        """Choose how many configurations to play at once, and as many references as keep up."""
        if run.placement.owns_servers and not self.saved:
            self.at_once = self.jobs or run.fleets_at_once()
            run.use(Reference).copies = math.ceil(self.at_once / _FLEETS_A_REFERENCE)
        return super().started(run)

    @cached_property
    def _table(self) -> dict[str, Configuration]:
        """Every configuration by name: the built-in ones, and the user's."""
        return all_configurations(self.job, CHECKS[:-1])

    @cached_property
    def saved(self) -> Replay | None:
        """The round in the file that ``--replay`` names, if it is given."""
        replay = read_replay(self.replay, [*self._table, ATTACHED]) if self.replay else None
        if replay:
            _among([replay.scenario], CHECKS, "scenario")
        return replay

    def checks(self) -> list[str]:
        """Return the names of the scenarios that this run plays."""
        if self.saved:
            return [self.saved.scenario]
        named = _among(self.only, CHECKS[:-1], "scenario")
        return [*named, FUZZ] if self.fuzz else named or list(CHECKS[:-1])

    def checks_in(self, configuration: Configuration) -> list[str]:
        """Return the names of the scenarios that this run plays in one configuration."""
        return [n for n in self.checks() if configuration.runs(n) or n == FUZZ or self.saved]

    def stages(self) -> list[Configuration]:
        """Return the configurations that this run starts, in order."""
        if self.saved and self.saved.configuration == ATTACHED:
            return [WITH_EVERY_SCENARIO]
        if self.saved:
            return [self._table[self.saved.configuration]]
        named = self.named_configurations()
        due = [
            one
            for one in self._table.values()
            if one.name in named or (not self.configuration and self._is_due(one))
            if self.checks_in(one)
        ]
        # Without flags of the user's, a fleet that is for every scenario has none of the features.
        flagged = self.job.asked.prefill_args or self.job.asked.decode_args
        if NEEDS.keys() >= set(self.checks()) and not flagged:
            return [one for one in due if one.scenarios or one.users or one.name in named]
        return due

    def held_back(self) -> list[Configuration]:
        """Return the configurations that ``--thorough`` would add, unless the user chose some."""
        if self.configuration or self.saved or self.fuzz:
            return []
        due = {ASKED, *(one.name for one in self.stages())}
        return [one for one in self._table.values() if one.name not in due and self.checks_in(one)]

    def _is_due(self, one: Configuration) -> bool:
        """Tell whether a run that names no configuration starts this one.

        With a model of the user's, that is also each one for a trait which the model turns out to
        have. A scenario that is named brings the configurations that exist for it.
        """
        if one.name == ASKED:
            return False
        if one.model and "model" in self.job.named and one.fits:
            return True
        asked_for = not one.users and NEEDS.keys() & set(one.scenarios or ()) & set(self.checks())
        unsuited = one.choosy and not one.users and "model" in self.job.named
        usual = self.job.asked.device in one.usual_on and not unsuited
        return bool(self.thorough or (self.only and asked_for)) or usual


def _among(given: Sequence[str] | None, choices: Collection[str], what: str) -> list[str]:
    """Return the choices that a repeatable flag names, and refuse any other name."""
    names = [name.strip() for value in given or () for name in value.split(",")]
    if unknown := [name for name in names if name not in choices]:
        raise InputError(f"there is no {what} {unknown[0]!r}; choose from {', '.join(choices)}")
    return [name for name in choices if name in names]
