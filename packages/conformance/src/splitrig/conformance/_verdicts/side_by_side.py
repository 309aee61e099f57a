"""Runs the work of several configurations at once, each in a lane of the run."""

from collections.abc import Callable, Mapping
from concurrent.futures import wait

from splitrig.envhelpers import in_background
from splitrig.flows import Run

_STOP_SECONDS = 10  # after an interrupt; the end of the run stops what is left


class Halt(RuntimeError):
    """Ends the work of all lanes, though nothing is wrong with the run."""


def side_by_side(run: Run, jobs: int, tasks: Mapping[str, Callable[[Run], None]]) -> None:
    """Call each task with the lane of its name, ``jobs`` at a time and in their order.

    The first error, which may be a ``Halt``, ends them all and is raised here.
    """
    if jobs == 1 or len(tasks) < 2:
        for name, task in tasks.items():
            with run.lane(name) as lane:
                task(lane)
        return
    run.step(f"playing on {len(tasks)} fleets, {min(jobs, len(tasks))} at a time")
    todo, errors = iter(list(tasks)), list[BaseException]()

    def work() -> None:
        try:
            for name in todo:
                every.watch.check()
                with every.lane(name) as lane:
                    tasks[name](lane)
        except BaseException as error:
            errors.append(error)
            every.watch.fail(None, Halt())

    with run.lane("", alone=False) as every:
        workers = [in_background(work) for _ in range(min(jobs, len(tasks)))]
        try:
            wait(workers)
        except BaseException:
            every.watch.fail(None, Halt())
            wait(workers, _STOP_SECONDS)
            raise
        if errors:
            raise errors[0]
