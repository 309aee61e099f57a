"""``splitrig bisect``: finds the commit of SGLang that brought a failure."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from splitrig.conformance._fleets.stage import Stage
from splitrig.conformance._follow_ups.failure import WRONG_TOKEN, Failure
from splitrig.conformance._trees.git import Checkout, check_out, git
from splitrig.conformance._verdicts.campaign import write_models
from splitrig.conformance._verdicts.trial import try_round
from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows import Finding, Run, flow
from splitrig.flows.checks import Reference
from splitrig.pdserver import FleetError, MemberDied
from splitrig.pdserver.seams import find_install

Verdict = Literal["good", "bad", "skip"]

RISK = 0.001  # of calling a commit good that has the fault
_SHOWINGS = 3  # on the bad commit, to learn how often the fault shows
_MOST_PLAYS = 100  # for one of those
_PLAYS_A_FLEET = 20  # a fault may depend on how a fleet began
_MOST_SPOILT = 5  # plays in a row that show nothing either way


def plays_to_be_sure(shown: int, plays: int) -> int:
    """Return how many passes in a row clear a commit, if the fault showed so often in bad ones.

    Every rate of showing is taken to have been equally likely beforehand.
    """
    chance, passes = 1.0, 0
    while chance > RISK:
        chance *= (plays - shown + 1 + passes) / (plays + 2 + passes)
        passes += 1
    return passes


@dataclass
class Bisection(Failure):
    """The flags of ``bisect``, and the two commits between which it searches."""

    good: str = ""

    def validate(self) -> None:
        super().validate()
        _ = self.ends

    def runs_several_trees(self) -> bool:
        return True

    @cached_property
    def checkout(self) -> Checkout:
        spec = self.job.spec
        install = find_install(spec.engine_python, spec.sglang_src, self.job.environ)
        if not (install.commit and install.path):
            raise InputError(
                f"the SGLang in {install.path} is in no git checkout; name one with --sglang-src"
            )
        return Checkout(Path(install.path))

    @cached_property
    def ends(self) -> tuple[str, str]:
        """The bad commit, which is the one that the run tested, and the good one."""
        tested, where = (self.tested_commit or "HEAD").removesuffix("-dirty"), self.checkout.package
        if not (bad := self.checkout.commit(tested)):
            raise InputError(f"the run tested {tested:.80}, which {where} does not have; fetch it")
        if not (good := self.checkout.commit(self.good)):
            raise InputError(f"--good {self.good!r:.200} is no revision of {where}")
        if good == bad or not self.checkout.descends(bad, good):
            raise InputError(
                f"--good must come before {bad:.12}, which the run tested, and {self.good} does "
                "not; in a shallow clone, fetch the history between them"
            )
        return bad, good


@dataclass
class Bisected:
    """Evidence of a bisection. Commits are given by their short names and subjects."""

    suspects: list[str] = field(default_factory=list)
    commit: str | None = None  # the full name of the only suspect
    tried: dict[str, str] = field(default_factory=dict)  # each commit's verdict, and why
    shown: int = 0  # in so many of the plays on bad commits
    plays: int = 0


class Bisector:
    """Tries commits in a clone of its own, in the order in which ``git bisect`` asks for them."""

    def __init__(self, run: Run) -> None:
        self._run, self._asked, self.seen = run, run.use(Bisection), Bisected()
        self._clone = run.placement.lease.scratch() / "bisect"
        self._package = self._asked.checkout.clone(self._clone, *self._asked.ends)
        self._causes = set[object]()  # of the fault, as it showed on the bad end
        self._by_content: dict[str, tuple[Verdict, str]] = {}

    def search(self) -> None:
        """Make sure of both ends, and narrow down what lies between them."""
        (bad, good), seen = self._asked.ends, self.seen
        if self._try(bad, first=True) != "bad":
            dirty = (self._asked.tested_commit or "").endswith("-dirty")
            raise InputError(
                f"the fault does not show in {self._last()}. "
                + ("The run had uncommitted changes, so look there" if dirty else "Run it again")
            )
        if self._try(good) != "good":
            raise InputError(f"--good names {self._last()}; give another revision")
        git(self._clone, "bisect", "start", bad, good, "--")
        skipped, goods = set[str](), [good]
        while (
            set(left := git(self._clone, "rev-list", bad, "--not", *goods).split())
            - skipped
            - {bad}
        ):
            verdict = self._try(commit := git(self._clone, "rev-parse", "HEAD"))
            git(
                self._clone, "bisect", verdict, commit, fine=(0, 2)
            )  # 2: only skipped ones are left
            bad = commit if verdict == "bad" else bad
            goods += [commit] if verdict == "good" else []
            skipped |= {commit} if verdict == "skip" else set()
        seen.suspects = [self._asked.checkout.describe(commit) for commit in reversed(left)]
        seen.commit = bad if len(left) == 1 else None

    def _last(self) -> str:
        """Describe the commit that was tried last, with its verdict."""
        return "{} ({})".format(*list(self.seen.tried.items())[-1])

    def _try(self, commit: str, first: bool = False) -> Verdict:
        """Check a commit out and judge it, unless one with the same SGLang has been judged."""
        name = self._asked.checkout.describe(commit)
        self._run.step(f"trying {name:.100}")
        check_out(self._clone, commit)
        content = git(self._clone, "ls-tree", "HEAD", "--", self._package.absolute().as_posix())
        if content not in self._by_content:
            self._by_content[content] = self._judge(commit[:12], first)
        verdict, why = self._by_content[content]
        self.seen.tried[name] = f"{verdict}: {why}"
        self._run.note(name.split()[0], self.seen.tried[name])
        return verdict

    def _judge(self, name: str, first: bool) -> tuple[Verdict, str]:
        """Play the round on what is checked out until that is sure to be good or bad."""
        link = self._clone.with_name(name)  # under a new path, it is imported anew
        link.symlink_to(self._clone)
        tree = {"sglang_src": link / self._package.relative_to(self._clone)}
        try:
            with self._run.lane(name) as lane:
                try:
                    with Stage(lane, self._asked.fleet_configuration, tree=tree) as stage:
                        return self._verdict(self._plays(stage, first), first)
                finally:
                    lane.placement.done_with(dataclasses.replace(lane.spec, **tree))  # type: ignore[arg-type]
        except (FleetError, UnfitError, InputError) as error:
            self._run.watch.check()  # the reference's death is not this commit's fault
            why = error.in_one_line() if isinstance(error, MemberDied) else str(error)
            return "skip", f"it cannot start: {why.removeprefix(f'{name}/').splitlines()[0]:.300}"

    def _plays(self, stage: Stage, first: bool) -> Iterator[bool | None]:
        """Play the round again and again. Yield whether the fault showed, or None if unsure."""
        while True:
            try:
                stage.fleet()
            except MemberDied as death:
                if not self._asked.is_the_death(death):
                    raise
                yield True
                continue
            replay = self._asked.round_for(stage)
            for _ in range(_PLAYS_A_FLEET):
                trial = try_round(stage, replay.steps)
                same, others = self._asked.sort(stage, trial.faults)
                causes = {"a token" if f.kind in WRONG_TOKEN else f.cause for f in same}
                self._causes |= causes if first else set()
                if same and not causes & self._causes:  # such as a death by another exception
                    same, others = [], True
                provoked = all(trial.met[trigger] for trigger in replay.triggers or ())
                yield True if same else None if others or not provoked else False
                if same:  # each showing is counted from a fresh fleet, as on every other commit
                    break
            stage.stop()

    def _verdict(self, plays: Iterator[bool | None], first: bool) -> tuple[Verdict, str]:
        """Take plays until they are enough. The ``first`` commit must fail a few times."""
        seen, shown, passed, spoilt = self.seen, 0, 0, 0
        enough = _MOST_PLAYS if first else plays_to_be_sure(seen.shown, seen.plays)
        while shown < (_SHOWINGS if first else 1) and passed < enough * (shown + 1):
            showed = next(plays)
            spoilt = spoilt + 1 if showed is None else 0
            if spoilt == (_MOST_PLAYS if shown or passed else _MOST_SPOILT):
                return "skip", "it has another fault, or does not meet the round's triggers"
            shown, passed = shown + (showed is True), passed + (showed is False)
        if not shown:
            return "good", f"it passed {passed} times"
        seen.shown, seen.plays = seen.shown + shown, seen.plays + shown + passed
        return "bad", f"the fault showed in {shown} of {shown + passed} plays"


@flow(fleet={}, uses=[Bisection, Reference])
def bisect(run: Run) -> None:
    """Find the commit of SGLang that brought a failure of pd_conformance."""
    write_models(run, run.use(Bisection).stages())
    bisector = Bisector(run)
    bisector.search()
    run.see(bisector.seen)


@bisect.check
def first_bad_commit(seen: Bisected) -> Finding:
    """Check that one commit is left, and name it."""
    details = {"commit": seen.commit, "suspects": seen.suspects, "tried": seen.tried}
    if seen.commit:
        return Finding(True, seen.suspects[0], details | {"headline": f"it is {seen.commit:.12}"})
    listed = "".join(f"\n{'':8}{suspect}" for suspect in seen.suspects)
    return Finding(False, f"one of these, as all but the last cannot be judged:{listed}", details)
