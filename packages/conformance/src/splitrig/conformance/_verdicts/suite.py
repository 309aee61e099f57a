"""Runs the rounds on each configuration, and keeps those that went wrong."""

import itertools
import re
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial

from splitrig.conformance._fleets.attached import stage_for
from splitrig.conformance._fleets.configurations import ATTACHED, Configuration
from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._known import account_for, deadly_for, known_in
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.fuzz import draw_round
from splitrig.conformance._requests.replay import Replay, write_replay
from splitrig.conformance._requests.steps import Round, Send, Step, sends_in
from splitrig.conformance._scenarios import FUZZ, KNOWN_FAULTS, NEEDS, SCENARIOS
from splitrig.conformance._verdicts.results import FaultReport, Outcome, Results
from splitrig.conformance._verdicts.salvage import salvage
from splitrig.conformance._verdicts.trial import RoundFault, Trial, try_round
from splitrig.envhelpers import UnfitError
from splitrig.flows import Run
from splitrig.oracle import tiny_models
from splitrig.pdserver import FleetError, MemberDied

# The triggers that a round of no scenario is held to in a replay, if it met them as it went wrong.
_SITUATIONS = re.compile(
    r"abort (in|at)|hang-up in|resumption|prefix hit|chunked|pause of|too long|_write|_message"
)


@dataclass
class FaultyRound:
    """A round that has faults which the list of known faults does not excuse."""

    outcome: Outcome
    configuration: Configuration
    steps: list[Step]
    faults: list[RoundFault]
    triggers: list[str]  # those that were met when it went wrong, which a replay must meet again

    def keep(self, faults: list[RoundFault]) -> None:
        """Set this round's faults, and report the first of each kind in its outcome."""
        self.faults, kinds = faults, [fault.kind for fault in faults]
        firsts = [faults[kinds.index(kind)] for kind in dict.fromkeys(kinds)]
        self.outcome.reports = [
            FaultReport(p.kind, p.text, p.request, kinds.count(p.kind)) for p in firsts
        ]


class Suite:
    """Plays the rounds of one run, and records their outcomes in ``results``."""

    def __init__(self, run: Run, results: Results, seed: int, deadly: bool) -> None:
        """With ``deadly``, also send the requests that are known to hang or kill an engine."""
        self.run, self.results, self.faulty = run, results, list[FaultyRound]()
        self._seed, self._deadly = seed, deadly
        listed = known_in(run.placement.host.install.release.version)
        results.listed = {known.name: "not run" for known in listed}
        self._known = [known for known in listed if known.on_a_gpu or run.spec.device == "cpu"]

    def stage(self, configuration: Configuration) -> Stage:
        """Return the stage on which to play the rounds of a configuration."""
        return stage_for(self.run, configuration)

    def in_each(self, configurations: Sequence[Configuration]) -> Generator[Stage, None, None]:
        """Start each configuration's fleet in turn, and yield those that start.

        If the very first one does not start, its error ends the run.
        """
        if "model" not in self.run.job.named:  # all at once, as each call imports Transformers
            needed = (name for one in configurations for name in one.tiny_models)
            tiny_models(needed, self.run.placement.python)
            for model in (one.model for one in configurations if one.users and one.model):
                self.run.other_model(model)  # a bad one ends the run now, and not minutes later
        for configuration in configurations:
            name = configuration.name
            try:
                stage = self.stage(configuration)
            except UnfitError as error:
                self.results.not_run[name] = str(error)
                continue
            name = stage.configuration.name
            self.run.step(f"starting {name}")
            with stage:
                try:
                    stage.fleet()
                except FleetError as error:
                    why = error.in_one_line() if isinstance(error, MemberDied) else str(error)
                    if self._never_serves(stage, why):
                        continue
                    if configuration.refusal and configuration.refusal in why:
                        self.results.refused.append(name)
                        continue
                    if not self.results.started:
                        raise
                    if (configuration.model or configuration.choosy) and not (
                        stage.ours or configuration.users
                    ):  # flags may suit one model alone
                        self.results.not_run[name] = f"it does not start with your flags: {why}"
                    else:
                        self.results.not_started[name] = why
                    continue
                self.results.started[name] = stage.engines
                yield stage

    def _never_serves(self, stage: Stage, why: str) -> bool:
        """Tell whether a known fault has kept this fleet from starting, and record that."""
        name = stage.configuration.name
        for known in (k for k in self._known if k.at_start and k.configuration == name):
            if re.search(known.says, why):
                outcome = Outcome(
                    KNOWN_FAULTS, name, "", stage.architecture.name, known=[known.name]
                )
                self.results.outcomes.append(outcome)
                self.results.listed[known.name] = "known"
                self.results.not_run[name] = f"it serves no request, as is known: {known.name}"
                return True
        return False

    def play_check(self, stage: Stage, name: str) -> None:
        """Play the rounds of a scenario, or the requests of the known faults."""
        if name == KNOWN_FAULTS:
            self._play_known(stage)
        else:
            self._play_scenario(stage, name)

    def _play_scenario(self, stage: Stage, name: str) -> None:
        """Play every round of a scenario, unless it has already broken another fleet."""
        if not self.run.job.flags["against"] and any(
            w.outcome.scenario == name and w.faults[0].kind in ("hang", "died") for w in self.faulty
        ):
            return  # each further time would cost a fleet, and tell little
        if name in NEEDS and not stage.has(NEEDS[name]):
            return
        self.run.step(f"{name} in {stage.configuration.name}")
        for one in SCENARIOS[name](self._draw(stage, name), stage.configuration):
            self.play(stage, name, one)

    def _play_known(self, stage: Stage) -> None:
        """Send the smallest request of each known fault, to see whether it is still there."""
        name = stage.configuration.name
        self.run.step(f"{KNOWN_FAULTS} in {name}")
        for known in (
            k
            for k in self._known
            if name == k.configuration or (name == ATTACHED and not k.at_start)
        ):
            if known.needs and not stage.has(known.needs):
                continue
            steps = known.smallest(self._draw(stage, known.name))
            replay = Replay(
                scenario=KNOWN_FAULTS,
                configuration=known.configuration,
                steps=steps,
                triggers=list(known.triggers),
            )
            write_replay(self.run.dir / "replays" / f"{known.name}.json", replay, {})
            if known.deadly and not (self._deadly and stage.expendable):
                outcome = Outcome(KNOWN_FAULTS, name, stage.engines, stage.architecture.name)
                self.results.outcomes.append(self._leave_out(stage, outcome, known.name))
                continue
            outcome = self.play(stage, KNOWN_FAULTS, Round(steps, known.triggers))
            outcome.strict = False
            if known.name in outcome.known:  # it has shown, perhaps before they could be counted
                outcome.met = {}
            # A fleet with other limits or flags may lack what the fault needs.
            shown = stage.ours and outcome.sound and all(outcome.met.values())
            if shown and self.results.listed[known.name] == "not run" and not outcome.reports:
                self.results.listed[known.name] = "fixed"

    def play_fuzz(self, stage: Stage, seconds: float) -> None:
        """Play random rounds for so many seconds."""
        self.run.step(f"fuzzing {stage.configuration.name}")
        deadline = time.monotonic() + seconds
        for number in itertools.count():
            draw = self._draw(stage, f"{FUZZ} {number}")
            drawn = draw_round(draw, stage.configuration, harm=stage.expendable)
            steps = [s for s in drawn if not (isinstance(s, Send) and self._deadly_for(stage, s))]
            self.play(stage, FUZZ, Round(steps))
            if time.monotonic() > deadline:
                return

    def play(self, stage: Stage, scenario: str, one: Round) -> Outcome:
        """Play one round if this fleet can take it, and record its outcome."""
        outcome = Outcome(scenario, stage.configuration.name, stage.engines)
        outcome.architecture, outcome.features = stage.architecture.name, stage.features
        self.results.outcomes.append(outcome)
        sends = sends_in(one.steps)
        deadly = [name for send in sends if (name := self._deadly_for(stage, send))]
        if deadly and not (self._deadly and stage.expendable):
            return self._leave_out(stage, outcome, deadly[0])
        if why := stage.cannot_play(scenario, one.steps):
            outcome.unplayable = why
            return outcome
        trial = self.attempt(stage, one.steps)
        gaps = [gap for own in trial.gaps.values() for gap in own]
        outcome.requests, outcome.tokens = len(sends), len(gaps)
        outcome.worst_gap = max(gaps, default=0)
        outcome.sound, outcome.lost = sorted(trial.gaps), len(trial.lost)
        outcome.refused = sorted(set(trial.refused.values()))
        outcome.caveat = trial.caveat
        outcome.met = {
            trigger: trial.met[trigger]
            for trigger in one.triggers
            if stage.architecture.can_meet(scenario, trigger, stage.features)
        }
        outcome.strict = stage.ours and not trial.broken
        names = (account_for(fault, self._known) for fault in trial.faults)
        outcome.known = sorted(set(filter(None, names)))
        self.results.listed |= dict.fromkeys(outcome.known, "known")
        if new := self.new_in(trial):
            wanted = one.triggers or filter(_SITUATIONS.search, trial.met)
            met = [trigger for trigger in wanted if trial.met[trigger]]
            self.faulty.append(FaultyRound(outcome, stage.planned, one.steps, new, met))
            self.faulty[-1].keep(new)
        # The report plots the furthest answer of each scenario.
        shown = [self.results.gaps.get(scenario, [])]
        shown += [fault.gaps for fault in new] or trial.gaps.values()
        self.results.gaps[scenario] = max(shown, key=lambda own: max(own, default=0))
        return outcome

    def _deadly_for(self, stage: Stage, send: Send) -> str | None:
        """Name the known fault by which a request would hang or kill this stage's fleet."""
        return deadly_for(send, self._known, stage.tags)

    def _leave_out(self, stage: Stage, outcome: Outcome, fault: str) -> Outcome:
        """Mark a round as not played, because it would run into a deadly known fault."""
        if not stage.expendable:
            outcome.unplayable = f"it is known to end in {fault}"
        else:
            outcome.left_out = fault
        return outcome

    def attempt(self, stage: Stage, steps: list[Step]) -> Trial:
        """Play a round. If it breaks the fleet and that may be excused, judge its other requests.

        Where nothing could excuse it, the run has failed already, and each try would cost a fleet.
        """
        once = partial(try_round, stage)
        trial = once(steps)
        breaking = (fault for fault in trial.faults if fault.breaks)
        listed = any(known.fits(fault) for fault in breaking for known in self._known)
        return salvage(trial, steps, once) if listed or self.run.job.flags["against"] else trial

    def new_in(self, trial: Trial) -> list[RoundFault]:
        """Return the faults of a trial that no known fault excuses."""
        return [fault for fault in trial.faults if not account_for(fault, self._known)]

    def _draw(self, stage: Stage, what: str) -> Draw:
        """Return a source of requests that depends on the seed, the fleet and ``what``."""
        return Draw(stage.reference, f"{self._seed} {stage.configuration.name} {what}")
