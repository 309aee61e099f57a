"""The order of a run's work: which configurations are played, on which tree, and when it stops."""

from collections.abc import Sequence
from functools import partial

from splitrig.conformance._against import Against
from splitrig.conformance._fleets.configurations import Configuration
from splitrig.conformance._fleets.planning import applying, hits_file
from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._known import KNOWN, known_in
from splitrig.conformance._options import Conformance
from splitrig.conformance._requests.steps import Round
from splitrig.conformance._scenarios import FUZZ
from splitrig.conformance._trees.likely import likelihoods, worth_adding
from splitrig.conformance._verdicts.baseline import Baseline, comparison
from splitrig.conformance._verdicts.explain import Faulty, explain
from splitrig.conformance._verdicts.reach import START, Reach
from splitrig.conformance._verdicts.results import Results, failure_of
from splitrig.conformance._verdicts.shifts import FEWEST_JOBS, length_of, shifts_of
from splitrig.conformance._verdicts.side_by_side import Halt, side_by_side
from splitrig.conformance._verdicts.suite import PlayedRound, Rules, Suite
from splitrig.flows import Run
from splitrig.flows.checks import Gaps
from splitrig.oracle import tiny_models
from splitrig.pdserver import FleetError

_MOST_ADDED = 4  # configurations of --thorough, so that a large change does not bring them all


def write_models(run: Run, configurations: Sequence[Configuration]) -> None:
    """Write the tiny models of these configurations at once, as each call imports Transformers."""
    if "model" not in run.job.named:
        needed = (name for one in configurations for name in one.tiny_models)
        tiny_models(needed, run.placement.python)
        for model in (one.model for one in configurations if one.users and one.model):
            run.other_model(model)  # a bad one ends the run now, and not minutes later


class Campaign:
    """Plays all that one run of ``pd_conformance`` asks for, and records the evidence."""

    def __init__(self, run: Run) -> None:
        self._run, self._asked, self._against = run, run.use(Conformance), run.use(Against)
        asked, theirs = self._asked, self._against.install
        self._stages = applying(run, asked.stages(), asked.named_configurations())
        own = run.placement.host.install.release.version
        releases = (own, theirs.release.version if theirs else own)
        self._lists = [{known.name for known in known_in(release)} for release in releases]
        upgrade = releases[0] != releases[1]
        self._rules = Rules(
            asked.seed,
            [known for known in KNOWN if any(known.name in names for names in self._lists)],
            deadly=bool(asked.thorough or asked.saved or upgrade),
        )
        narrowed = asked.only or asked.configuration or asked.saved
        self._compares_all = bool(theirs and (upgrade or asked.thorough or narrowed))
        self._reach = Reach(self._against.change, self._against.places.parent)
        self._suites: dict[str, Suite] = {}  # by lane, in the order of the report
        self._baselines: dict[str, Baseline] = {}
        self._added, self._untried = list[str](), list[str]()
        self._told = set[PlayedRound]()

    def play(self) -> None:
        """Play the configurations, compare them, and follow up on what has failed."""
        complete = halted = False
        try:
            try:
                self._play_all(self._stages)
                if self._against.install:
                    self._play_for_the_change()
                    self._look_for_fixes()
                complete = True
            except Halt:
                halted = True
            except FleetError:
                if self._run.placement.keeps and not any(s.rounds for s in self._suites.values()):
                    self._keep(self._stages[0])
                raise
            if faulty := self._faulty():
                explain(self._run, faulty, self._asked.shrink_seconds)
            if self._run.placement.keeps and (failed := self._first_failed()):
                self._keep(failed)
        finally:
            self._record(complete, halted)

    def _keep(self, configuration: Configuration) -> None:
        """Start the fleet that ``--keep`` leaves running, which is the last outside any lane."""
        with Stage(self._run, configuration) as stage:
            stage.fleet()

    def _first_failed(self) -> Configuration | None:
        """Return the first configuration in which anything has failed."""
        for suite in self._suites.values():
            outcomes, strict = suite.results.outcomes, self._asked.strict
            if suite.results.not_started or any(
                failure_of(o) or (strict and o.known) for o in outcomes
            ):
                return suite.configuration
        return None

    def _faulty(self) -> list[Faulty]:
        """Return the rounds that have new faults. One that was never compared is left out."""
        rounds = ((suite, one) for suite in self._suites.values() for one in suite.rounds)
        return [(suite, one) for suite, one in rounds if one.faults and one in self._told]

    def _play_all(self, configurations: Sequence[Configuration]) -> None:
        """Play configurations side by side: the likeliest to reach a change, then the longest."""
        write_models(self._run, configurations)
        jobs, changed = self._asked.at_once, self._against.change.statements
        shifts: dict[str, list[str]] = {}  # by the name of its lane, what each fleet is to play
        for one in configurations:
            checks = self._asked.checks_in(one)
            for number, own in enumerate(shifts_of(checks) if jobs >= FEWEST_JOBS else [checks], 1):
                name = one.name if number == 1 else f"{one.name}.{number}"
                shifts[name], self._suites[name] = own, Suite(self._rules, one)
                if self._against.install:
                    self._baselines[name] = Baseline(
                        Suite(self._rules, one, self._against.tree), name
                    )
        votes = likelihoods(configurations, changed)

        def urgency(name: str) -> tuple[int, float]:
            return -votes[self._suites[name].configuration.name], -length_of(shifts[name])

        tasks = {n: partial(self._play_one, n, shifts[n]) for n in sorted(shifts, key=urgency)}
        side_by_side(self._run, jobs, tasks)

    def _play_one(self, name: str, scenarios: Sequence[str], lane: Run) -> None:
        """Play scenarios on one fleet, and tell of each failure as soon as it is sure."""
        suite, baseline, asked = self._suites[name], self._baselines.get(name), self._asked
        try:
            with suite.staged(lane, vital=name == self._stages[0].name) as stage:
                self._reach.take(hits_file(lane), (name, START))
                if stage and (asked.fail_fast or not baseline):  # comparing takes two starts
                    suite.after_round = partial(self._settle, name, stage)
                for scenario in scenarios if stage else ():
                    assert stage
                    self._play_check(suite, stage, scenario)
                    self._reach.take(hits_file(lane), (name, scenario))
                    self._settle(name, stage)
        except FleetError as error:
            if baseline and not suite.results.started:
                starts = baseline.starts(lane)
                error.add_note(f"the baseline {'starts' if starts else 'does not start either'}")
            raise
        if suite.results.not_started:
            self._tell_of_no_start(lane, suite, baseline)
        elif baseline and self._compares_all:
            baseline.compare(lane, suite.rounds)

    def _play_check(self, suite: Suite, stage: Stage, scenario: str) -> None:
        """Play a scenario, or the replay or the random rounds that stand in its place."""
        if saved := self._asked.saved:
            suite.play(stage, scenario, Round(saved.steps, saved.triggers or ())).strict = False
        elif scenario == FUZZ:
            seconds = self._asked.fuzz * min(self._asked.at_once, len(self._stages))
            suite.play_fuzz(stage, seconds / len(self._stages))
        else:
            suite.play_check(stage, scenario)

    def _failing(self, suite: Suite) -> list[PlayedRound]:
        """Return the failing rounds of a suite that the user has not been told of."""
        return [one for one in suite.rounds if failure_of(one.outcome) and one not in self._told]

    def _settle(self, name: str, stage: Stage) -> None:
        """Compare the rounds that have just failed with the baseline, and show a new failure."""
        suite, baseline = self._suites[name], self._baselines.get(name)
        if baseline and (failing := self._failing(suite)):
            stage.stop()
            baseline.compare(stage.run, failing)
            if not suite.excused_break and (both := [*filter(baseline.breaks_too, failing)]):
                # The requests that the break has lost must now be judged, in both trees.
                suite.excused_break = baseline.suite.excused_break = True
                for one in both:
                    suite.drop(one)
                    suite.play(stage, one.outcome.scenario, one.round, one.entry)
                self._settle(name, stage)
        if failing := self._failing(suite):
            outcome = failing[0].outcome
            told = [one.outcome.scenario for one in suite.rounds if one in self._told]
            self._told.update(failing)
            if outcome.scenario not in told:
                where = f"{outcome.scenario} in {outcome.configuration}"
                self._found(stage.run, f"{where}: {failure_of(outcome)}")

    def _tell_of_no_start(self, lane: Run, suite: Suite, baseline: Baseline | None) -> None:
        """Show that a fleet did not start, unless the baseline's does not either."""
        name, results = suite.configuration.name, suite.results
        if baseline:
            if not baseline.starts(lane):
                results.not_run[name] = (
                    f"it starts in neither tree: {results.not_started.pop(name)}"
                )
                return
            results.not_started[name] += " (new: the baseline starts)"
        self._found(lane, f"{name} did not start: {results.not_started[name]}")

    def _found(self, lane: Run, text: str) -> None:
        """Show a new failure, and with ``--fail-fast`` end all lanes."""
        lane.found(text)
        if self._asked.fail_fast:
            raise Halt

    def _play_for_the_change(self) -> None:
        """Add configurations of ``--thorough`` that may reach what the others have missed."""
        played = [s.configuration for s in self._suites.values() if s.results.started]
        others = [one for one in self._asked.held_back() if one.name not in self._suites]
        others = [one for one in applying(self._run, [*played, *others], ()) if one in others]
        wanted = worth_adding(others, played, self._reach.missed()) if played else []
        self._untried = [one.name for one in wanted[_MOST_ADDED:]]
        if added := [one for one in others if one in wanted[:_MOST_ADDED]]:
            self._added = [one.name for one in added]
            self._play_all(added)

    def _look_for_fixes(self) -> None:
        """Play on the baseline a few scenarios that executed the change, and what seems fixed."""
        rounds = [(name, one) for name, suite in self._suites.items() for one in suite.rounds]
        units = dict.fromkeys((name, one.outcome.scenario) for name, one in rounds)
        telling = self._reach.telling([unit for unit in units if unit[1] != FUZZ])
        chosen: dict[str, list[PlayedRound]] = {}
        for name, one in rounds:
            fixed = one.entry and self._suites[name].results.listed[one.entry.name] == "fixed"
            if fixed or (name, one.outcome.scenario) in telling:
                chosen.setdefault(name, []).append(one)
        tasks = {
            name: partial(self._baselines[name].compare, rounds=own) for name, own in chosen.items()
        }
        if not self._compares_all:
            side_by_side(self._run, self._asked.at_once, tasks)

    def _record(self, complete: bool, halted: bool) -> None:
        """Record the evidence of all configurations, in the order of their table."""
        asked, against, saved = self._asked, self._against, self._asked.saved
        results = Results(asked.strict, complete=complete, halted=halted)
        results.named = asked.named_configurations()
        results.replay_format = saved.format if saved else None
        for suite in self._suites.values():
            for one in self._failing(suite) if halted else ():  # it was yet to be compared
                suite.drop(one)
            results.add(suite.results)
        self._run.see(results)
        self._run.see(Gaps(results.gaps))
        if against.install:
            reach = (against.require_reach, self._added, self._untried, complete)
            self._run.see(self._reach.evidence(*reach))
            baselines, (ours, theirs) = list(self._baselines.values()), self._lists
            self._run.see(comparison(against.label, results, baselines, (ours, theirs)))
