"""Plays the rounds of one configuration, and keeps what came of each."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from splitrig.conformance._fleets.attached import stage_for
from splitrig.conformance._fleets.configurations import ATTACHED, Configuration
from splitrig.conformance._fleets.planning import Tree
from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._known import account_for, deadly_for
from splitrig.conformance._known.entry import Known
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
from splitrig.pdserver import FleetError, MemberDied

# The triggers that a round of no scenario is held to in a replay, if it met them as it went wrong.
_SITUATIONS = re.compile(
    r"abort (in|at)|hang-up in|resumption|prefix hit|chunked|pause of|too long|_write|_message"
)
_MOST_BREAKS = 3  # each further scenario would cost a fleet, and tell little


@dataclass(frozen=True)
class Rules:
    """How the rounds of a run are drawn and judged, in every configuration and tree."""

    seed: int
    listed: Sequence[Known]
    deadly: bool = False  # whether to send the requests that are known to hang or kill an engine


@dataclass(eq=False)
class PlayedRound:
    """A round that was played. Its ``faults`` are those that nothing has excused so far."""

    outcome: Outcome
    configuration: Configuration
    round: Round
    steps: list[Step]  # shrinking leaves fewer
    entry: Known | None  # the known fault whose smallest request it is
    found: list[RoundFault]  # with those that are excused
    triggers: list[str]  # those that were met, which a replay must meet again
    faults: list[RoundFault] = field(default_factory=list)

    @property
    def broke(self) -> bool:
        return any(fault.breaks for fault in self.found)

    def keep(self, faults: list[RoundFault]) -> None:
        """Set this round's faults, and report the first of each kind in its outcome."""
        self.faults, kinds = faults, [fault.kind for fault in faults]
        firsts = [faults[kinds.index(kind)] for kind in dict.fromkeys(kinds)]
        self.outcome.reports = [
            FaultReport(p.kind, p.text, p.request, kinds.count(p.kind)) for p in firsts
        ]


class Suite:
    """Plays rounds on one configuration of one tree, and records their outcomes in ``results``."""

    def __init__(
        self, rules: Rules, configuration: Configuration, tree: Tree | None = None
    ) -> None:
        self.configuration, self.rounds = configuration, list[PlayedRound]()
        self.results = Results(False, listed={known.name: "not run" for known in rules.listed})
        self._rules, self._tree, self._known = rules, tree, rules.listed
        self.after_round: Callable[[], None] = lambda: None
        self.excused_break = False  # whether the baseline has broken in a round that broke this
        self._breaks = 0  # how many scenarios in a row have broken the fleet

    @contextlib.contextmanager
    def staged(self, run: Run, vital: bool = False) -> Iterator[Stage | None]:
        """Start the fleet and yield its stage, or record why there is none and yield None.

        If a ``vital`` fleet does not start, its error is raised.
        """
        self._known = [k for k in self._rules.listed if k.on_a_gpu or run.spec.device == "cpu"]
        try:
            stage = stage_for(run, self.configuration, self._tree)
        except UnfitError as error:
            self.results.not_run[self.configuration.name] = str(error)
            yield None
            return
        with stage:
            yield stage if self._starts(stage, vital) else None

    def _starts(self, stage: Stage, vital: bool) -> bool:
        """Start a stage's fleet, record how that went, and tell whether it serves."""
        configuration, name = self.configuration, stage.configuration.name
        self._step(stage, f"starting {name}")
        try:
            stage.fleet()
        except FleetError as error:
            why = error.in_one_line() if isinstance(error, MemberDied) else str(error)
            why = why.removeprefix(stage.run.placement.prefix)
            choosy = configuration.model or configuration.choosy  # flags may suit one model alone
            if self._never_serves(stage, why):
                pass
            elif configuration.refusal and configuration.refusal in why:
                self.results.refused.append(name)
            elif vital:
                raise
            elif choosy and not (stage.ours or configuration.users):
                self.results.not_run[name] = f"it does not start with your flags: {why}"
            else:
                self.results.not_started[name] = why
            return False
        self.results.started[name] = stage.engines
        return True

    def _step(self, stage: Stage, text: str) -> None:
        """Tell the user what this suite does next."""
        stage.run.step(f"{text} on the baseline" if self._tree else text)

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
        """Play every round of a scenario, unless the last few have all broken the fleet."""
        if name in NEEDS and not stage.has(NEEDS[name]):
            return
        if self._breaks >= _MOST_BREAKS and not self.excused_break:  # the run has failed already
            outcome = self._outcome(stage, name)
            outcome.unplayable = f"{stage.configuration.name} broke in each scenario before it"
            return
        self._step(stage, f"{name} in {stage.configuration.name}")
        before = len(self.rounds)
        for one in SCENARIOS[name](self._draw(stage, name), stage.configuration):
            self.play(stage, name, one)
            self.after_round()
        broke = any(fault.breaks for one in self.rounds[before:] for fault in one.faults)
        self._breaks = self._breaks + 1 if broke else 0

    def _play_known(self, stage: Stage) -> None:
        """Send the smallest request of each known fault, to see whether it is still there."""
        name = stage.configuration.name
        self._step(stage, f"{KNOWN_FAULTS} in {name}")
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
            write_replay(stage.run.dir / "replays" / f"{known.name}.json", replay)
            if known.deadly and not (self._rules.deadly and stage.expendable):
                self._leave_out(stage, self._outcome(stage, KNOWN_FAULTS), known.name)
            else:
                self.play(stage, KNOWN_FAULTS, Round(steps, known.triggers), known)
                self.after_round()

    def play_fuzz(self, stage: Stage, seconds: float) -> None:
        """Play random rounds for so many seconds."""
        self._step(stage, f"fuzzing {stage.configuration.name}")
        deadline = time.monotonic() + seconds
        for number in itertools.count():
            draw = self._draw(stage, f"{FUZZ} {number}")
            drawn = draw_round(draw, stage.configuration, harm=stage.expendable)
            steps = [s for s in drawn if not (isinstance(s, Send) and self._deadly_for(stage, s))]
            self.play(stage, FUZZ, Round(steps))
            self.after_round()
            if time.monotonic() > deadline:
                return

    def _outcome(self, stage: Stage, scenario: str) -> Outcome:
        """Record the outcome of a round, to be filled in."""
        outcome = Outcome(scenario, stage.configuration.name, stage.engines)
        outcome.architecture, outcome.features = stage.architecture.name, stage.features
        self.results.outcomes.append(outcome)
        return outcome

    def play(self, stage: Stage, scenario: str, one: Round, entry: Known | None = None) -> Outcome:
        """Play one round if this fleet can take it, and record its outcome.

        ``entry`` is the known fault whose smallest request the round is.
        """
        outcome = self._outcome(stage, scenario)
        sends = sends_in(one.steps)
        deadly = [name for send in sends if (name := self._deadly_for(stage, send))]
        if deadly and not (self._rules.deadly and stage.expendable):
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
        wanted = one.triggers or filter(_SITUATIONS.search, trial.met)
        met, new = [trigger for trigger in wanted if trial.met[trigger]], self.new_in(trial)
        played = PlayedRound(outcome, stage.planned, one, one.steps, entry, trial.faults, met)
        played.keep(new)
        self.rounds.append(played)
        if entry:
            self._judge_entry(stage, outcome, entry)
        # The report plots the furthest answer of each scenario.
        shown = [self.results.gaps.get(scenario, [])]
        shown += [fault.gaps for fault in new] or trial.gaps.values()
        self.results.gaps[scenario] = max(shown, key=lambda own: max(own, default=0))
        return outcome

    def drop(self, one: PlayedRound) -> None:
        """Forget that a round was played."""
        self.rounds.remove(one)
        self.results.outcomes = [own for own in self.results.outcomes if own is not one.outcome]

    def _judge_entry(self, stage: Stage, outcome: Outcome, entry: Known) -> None:
        """Mark a known fault as fixed, if its smallest request has met its triggers and passed."""
        outcome.strict = False
        if entry.name in outcome.known:  # it has shown, perhaps before they could be counted
            outcome.met = {}
        # A fleet with other limits or flags may lack what the fault needs.
        shown = stage.ours and outcome.sound and all(outcome.met.values())
        if shown and self.results.listed[entry.name] == "not run" and not outcome.reports:
            self.results.listed[entry.name] = "fixed"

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
        return salvage(trial, steps, once) if listed or self.excused_break else trial

    def new_in(self, trial: Trial) -> list[RoundFault]:
        """Return the faults of a trial that no known fault excuses."""
        return [fault for fault in trial.faults if not account_for(fault, self._known)]

    def _draw(self, stage: Stage, what: str) -> Draw:
        """Return a source of requests that depends on the seed, the fleet and ``what``."""
        return Draw(stage.reference, f"{self._rules.seed} {stage.configuration.name} {what}")
