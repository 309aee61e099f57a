"""GSM8K as a part of a flow."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated

from typer import Option

from splitrig.envhelpers import InputError
from splitrig.flows._assets import gsm8k_data as data
from splitrig.flows._assets.gsm8k import Score, take_exam
from splitrig.flows._core.job import Part
from splitrig.flows._core.run import Run
from splitrig.pdserver.seams import engine_of, when_given_up

_SECONDS_A_QUESTION = 600


@dataclass
class Gsm8k(Part):
    """Five-shot questions from GSM8K's test set, or from an engine that sets its own."""

    gsm8k: Annotated[Path | None, "GSM8K's test file. Default: the prepared download."] = None
    questions: Annotated[int, Option(min=1, help="How many to ask.")] = 256

    def validate(self) -> None:
        own = engine_of(self.job.spec).problems
        if own and self.gsm8k:
            raise InputError("the simulator can answer only generated problems; leave out --gsm8k")
        if own or self.gsm8k:
            self.require()

    def require(self) -> None:
        _ = self._exam

    def prepare(self, progress: Callable[[str], None]) -> None:
        if not engine_of(self.job.spec).problems and not self.gsm8k:
            progress(f"GSM8K is in {data.fetch_test_set(self.job.environ)}")

    def take(self, run: Run, url: str) -> Score:
        """Ask the server at ``url`` every question."""
        run.note("questions", f"{len(self._exam.prompts)} from {self._exam.source}")

        async def ask() -> Score:
            task = asyncio.ensure_future(take_exam(url, str(run.model), self._exam))
            with when_given_up(partial(task.get_loop().call_soon_threadsafe, task.cancel)):
                return await task

        seconds = _SECONDS_A_QUESTION * (1 + self.questions / 50)  # it asks 50 at a time
        return run.watch.call(lambda: asyncio.run(ask()), seconds, "GSM8K")

    @cached_property
    def _exam(self) -> data.Exam:
        if problems := engine_of(self.job.spec).problems:
            return data.generate_exam(problems, self.questions)
        return data.read_exam(self.gsm8k or data.cached_test_set(self.job.environ), self.questions)
