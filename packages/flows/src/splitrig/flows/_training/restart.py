"""Restarts a prefill engine between two training steps, and checks what it then serves.

It comes back with the base model's weights. A reply names only decode's version, so no trainer sees
that in its samples.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from splitrig.envhelpers import InputError, in_background
from splitrig.flows._core.evidence import Finding
from splitrig.flows._core.flow_job import FlowJob
from splitrig.flows._core.part import Part
from splitrig.flows._core.run import Run
from splitrig.flows._training.base import Trainer
from splitrig.flows._training.schedule import Schedule
from splitrig.pdserver import Fleet, FleetError
from splitrig.pdserver.seams import engine_of

_ENGINE = "prefill-0"
_SECONDS = 7 * 86_400  # the trainer's own waits are what ends a stall


@dataclass(frozen=True)
class Restarted:
    """Evidence of the requests that a restarted engine served while training went on."""

    engine: str
    after: int  # the version that it had had
    stale: dict[str, int]  # requests, by the older version that served them
    fresh: int


@dataclass
class Restart(Part):
    """The part that restarts an engine while a ``Trainer`` trains."""

    fault: Annotated[
        Literal["restart"] | None, "Restart a prefill engine after the first trained update."
    ] = None

    @property
    def _schedule(self) -> Schedule:
        """Return the schedule of the flow's trainer."""
        assert isinstance(self.job, FlowJob)
        return next(part for part in self.job.parts if isinstance(part, Trainer)).schedule

    @property
    def _after(self) -> int:
        """Return the first version whose weights have been trained."""
        return self._schedule.newest_after(self._schedule.interval)

    def validate(self) -> None:
        """Raise ``InputError`` if no rollout would follow the restart, or nothing would see it."""
        if not self.fault:
            return
        if engine_of(self.job.spec).simulated:
            raise InputError("--fault restart needs real engines; give --engine sglang")
        if (schedule := self._schedule).due(schedule.rollouts - 1) < self._after:
            least = schedule.interval + schedule.ahead + 1
            raise InputError(f"no rollout would follow the restart; give --steps {least} or more")

    @contextlib.contextmanager
    def during(self, run: Run, fleet: Fleet) -> Iterator[None]:
        """Restart the engine when its time comes within the block, and record what it served."""
        if not self.fault:
            yield
            return
        journal, after = run.use(Trainer).journal(run), self._after

        def restart() -> dict[int, str]:
            """Restart the engine while the trainer waits. Return what it has served so far."""
            try:
                run.watch.until(
                    lambda: journal.read().held and journal.resumed.get(_ENGINE) == str(after),
                    _SECONDS,
                    f"version {after}",
                )
                run.note("fault", f"restarting {_ENGINE} after version {after}")
                fleet.restart(_ENGINE)
                return _served(run)
            except FleetError as error:
                if journal.held:
                    run.watch.fail(None, error)
                raise
            finally:
                journal.release()

        journal.hold_after(after)
        work = in_background(restart)
        try:
            yield
        finally:
            work.give_up()
        if work.done() and not work.exception():
            versions = [v for room, v in _served(run).items() if room not in work.result()]
            stale = Counter(v for v in versions if (self._schedule.number(v) or 0) < after)
            run.see(Restarted(_ENGINE, after, dict(stale), len(versions) - stale.total()))


def _served(run: Run) -> dict[int, str]:
    """Return the version with which the engine has served each request, by the request's room."""
    answers = run.use(Trainer).journal(run).answers["prefill"]
    return {answer.room: str(answer.version) for answer in answers if answer.engine == _ENGINE}


def restart_caught_up(seen: Restarted) -> Finding:
    """Check that the restarted engine served no sample before it had the weights again."""
    restarted = f"{seen.engine} was restarted after version {seen.after}"
    if seen.stale:
        return Finding(
            False,
            f"{restarted}, and served {sum(seen.stale.values())} samples from version "
            f"{' and '.join(seen.stale)} before it had caught up",
            {"stale": seen.stale, "fresh": seen.fresh},
        )
    if not seen.fresh:
        return Finding.skipped(f"{restarted}, and got no request afterwards")
    return Finding(True, f"{restarted}, and had caught up before the first of {seen.fresh} samples")
