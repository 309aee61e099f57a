"""Keeps the score of ``pd_conformance`` on bugs that nobody chose. Run it by ``nox -s planted``.

A first run, the *survey*, finds which statements of SGLang's disaggregation code each scenario
executes. Then one-line changes to those are drawn, and each is given the scenarios that reach it,
until one fails.
"""

import contextlib
import itertools
import json
import marshal
import math
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated

sys.path.insert(0, str(Path(__file__).parent))

import swap
from changes import Source

from splitrig.conformance._known import known_in
from splitrig.conformance._options import Conformance
from splitrig.conformance._verdicts.campaign import write_models
from splitrig.conformance._verdicts.reach import START
from splitrig.conformance._verdicts.results import failure_of
from splitrig.conformance._verdicts.side_by_side import Halt, side_by_side
from splitrig.conformance._verdicts.suite import Rules, Suite
from splitrig.envhelpers import InputError
from splitrig.flows import Finding, Run, flow
from splitrig.flows.checks import Reference
from splitrig.pdserver import FleetError
from splitrig.pdserver.seams import Plugin

CAUGHT, MISSED, HARMLESS = "caught", "missed", "harmless"
DEAD, PARTLY_DEAD = "stops the plain fleet", "stops another fleet"


@dataclass
class Swapped(Conformance):
    """The flags of ``pd_conformance``, with engines whose code can be swapped."""

    def plugins(self):
        ours = Plugin("splitrig_score", Path(swap.__file__), {"sglang.srt.plugins": "register"})
        return [*super().plugins(), ours]

    def unchosen_checks(self):
        return []

    def named_checks(self):
        return []


@dataclass
class Score:
    statements: int
    executed: int
    verdicts: dict[str, str] = field(default_factory=dict)  # by change
    kinds: dict[str, str] = field(default_factory=dict)
    causes: dict[str, str] = field(default_factory=dict)


class Scorer:
    def __init__(self, run):
        self.run, self.asked = run, run.use(Swapped)
        self.source = Source(run.placement.host.install.path)
        self.folder = run.work
        self.told = {key: {swap.VARIABLE: str(run.work)} for key in ("prefill_env", "decode_env")}
        write_models(run, self.asked.stages())
        self.hits = self.folder / "hits"
        self.hits.write_bytes(bytes(len(self.source.statements)))

    def play(self, modules, plan, seen, jobs):
        """Play scenarios by configuration, with other code, and tell ``seen`` how each went."""
        (self.folder / "code").write_bytes(marshal.dumps(modules))
        listed = known_in(self.run.placement.host.install.release.version)
        rules, plain_up = Rules(0, listed, self.asked.thorough), threading.Event()

        def play(one, lane):
            env = {key: {**one.fields.get(key, {}), **told} for key, told in self.told.items()}
            suite = Suite(rules, replace(one, fields=one.fields | env))
            with suite.staged(lane) as stage:
                if one.name != next(iter(plan)):  # so that a dead fleet is always the first's
                    lane.watch.until(plain_up.is_set, 900, "the first fleet")
                seen(one.name, START, suite.results.not_started.get(one.name, ""))
                plain_up.set()
                for name in plan[one.name] if stage else ():
                    suite.play_check(stage, name)
                    failures = map(failure_of, suite.results.outcomes)
                    seen(one.name, name, next(filter(None, failures), ""))

        tasks = {one.name: partial(play, one) for one in self.asked.stages() if one.name in plan}
        with contextlib.suppress(Halt):
            side_by_side(self.run, jobs, tasks)

    def survey(self):
        """Return the statements that each scenario executes, by configuration."""
        plan = {one.name: self.asked.checks_in(one) for one in self.asked.stages()}
        reach = {name: {} for name in plan}

        def seen(configuration, scenario, failure):
            if failure:
                raise FleetError(f"{scenario} fails in {configuration} with no change: {failure}")
            with self.hits.open("r+b") as file:
                hits = file.read()
                file.seek(0)
                file.write(bytes(len(hits)))
            reach[configuration][scenario] = [number for number, hit in enumerate(hits) if hit]

        self.play(self.source.probed(), plan, seen, jobs=1)  # all fleets mark in one file
        return reach

    def judge(self, change, reach):
        """Return what becomes of a change, and why. What a start executes may matter to all."""
        plan, stages, verdicts = {}, self.asked.stages(), []
        for one in stages:
            hit = [name for name, numbers in reach[one.name].items() if change.number in numbers]
            if hit:
                plan[one.name] = self.asked.checks_in(one) if START in hit else hit

        def seen(configuration, scenario, failure):
            if failure and scenario == START:
                plain = configuration == stages[0].name
                verdicts.append((DEAD if plain else PARTLY_DEAD, f"{configuration}: {failure}"))
            elif failure:
                verdicts.append((CAUGHT, f"{scenario} in {configuration}: {failure}"))
            if failure:
                raise Halt

        self.play(self.source.changed(change), plan, seen, self.asked.at_once)
        return verdicts[0] if verdicts else (MISSED, f"in {len(plan)} configurations")


@flow(fleet={}, uses=[Swapped, Reference])
def score(
    run: Run,
    *,
    draw: Annotated[int, "The seed of the changes."] = 0,
    changes: Annotated[int, "How many to draw."] = 20,
    skip: Annotated[int, "Leave out the first so many, to go on with an earlier run."] = 0,
    survey: Annotated[Path | None, "The survey.json of an earlier run of this commit."] = None,
    harmless: Annotated[Path | None, "Lines of a change's name and why. These are not run."] = None,
    show: Annotated[bool, "Print the changes, and run none."] = False,
) -> None:
    """How much of SGLang's PD code pd_conformance runs, and which changes to it it catches."""
    scorer = Scorer(run)
    count = len(scorer.source.statements)
    saved = json.loads(survey.read_bytes()) if survey else {"of": count, "reach": scorer.survey()}
    if saved["of"] != count:
        raise InputError(f"{survey} is of another SGLang; leave out --survey")
    (run.dir / "survey.json").write_text(json.dumps(saved))
    reach = saved["reach"]
    executed = {number for own in reach.values() for hit in own.values() for number in hit}
    seen = Score(count, len(executed))
    lines = harmless.read_text().splitlines() if harmless else []
    excused = dict(line.split(maxsplit=1) for line in lines if line and not line.startswith("#"))
    try:
        for change in itertools.islice(scorer.source.draw(draw, executed), skip, changes):
            if show:
                run.note("change", str(change))
                continue
            began, reason = time.monotonic(), excused.get(change.name)
            verdict, cause = (HARMLESS, reason) if reason else scorer.judge(change, reach)
            cause = cause.partition("\n")[0][:200]
            seen.verdicts[str(change)], seen.causes[str(change)] = verdict, cause
            seen.kinds[str(change)] = change.kind
            run.note(verdict, f"{change} ({time.monotonic() - began:.0f} s; {cause})")
    finally:
        run.see(seen)


def share(caught, missed, z=1.96):
    """Say how many were caught, with Wilson's 95% interval."""
    if not (total := caught + missed):
        return "none"
    middle, spread = caught + z * z / 2, z * math.sqrt(caught * missed / total + z * z / 4)
    low, high = ((middle + sign * spread) / (total + z * z) for sign in (-1, 1))
    return f"{caught} of {total} caught, {caught / total:.0%} ({low:.0%} to {high:.0%})"


@score.check
def scored(seen: Score) -> Finding:
    """Report the reach and the score. It fails nothing, as a miss may yet be read as harmless."""
    counts = Counter(seen.verdicts.values())
    lines = [f"reach: {seen.executed} of {seen.statements}, {seen.executed / seen.statements:.1%}"]
    found = counts[CAUGHT] + counts[PARTLY_DEAD]
    lines.append(f"of the changes that a smoke test would pass: {share(found, counts[MISSED])}")
    lines.append(f"of those that let every fleet start: {share(counts[CAUGHT], counts[MISSED])}")
    for kind in sorted(set(seen.kinds.values())):
        own = Counter(v for change, v in seen.verdicts.items() if seen.kinds[change] == kind)
        lines.append(f"  {kind}: {share(own[CAUGHT], own[MISSED])}")
    lines += [f"{verdict}: {counts[verdict]}" for verdict in (DEAD, PARTLY_DEAD, HARMLESS)]
    lines += [f"to read: {change}" for change, own in seen.verdicts.items() if own == MISSED]
    return Finding(bool(seen.executed), f"\n{'':8}".join(lines))
