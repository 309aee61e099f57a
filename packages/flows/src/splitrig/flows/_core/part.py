"""The base class of the things that a flow uses beside its fleet."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from splitrig.envhelpers import UnfitError
from splitrig.flows._core.job import Job
from splitrig.flows._core.profiles import Profile
from splitrig.flows._core.run import Run
from splitrig.pdserver.seams import FleetPlan, Plugin, ProcessPlan

_Kind = TypeVar("_Kind", bound=type["Part"])


@dataclass
class Part:
    """Something that a flow uses beside its fleet, such as a trainer or the reference model.

    Each field with a default becomes a flag. splitrig calls the methods in the order in which they
    stand here, and a subclass overrides only those that it needs.
    """

    job: Job

    needs: ClassVar[frozenset[str]] = frozenset()  # added to the flow's `needs`
    devices: ClassVar[tuple[str, ...]] = ("cuda", "cpu")  # of the profiles that it runs under
    _attached_kinds: ClassVar[dict[type["Part"], type["Part"]]] = {}  # see `when_attached`
    _trains: ClassVar = False  # whether it is a trainer
    writes_weights: ClassVar = False  # whether engines load weights that it puts in `job.work`
    loads_the_model: ClassVar = True  # whether it needs the model on this host
    runs_simulated: ClassVar = True  # whether it has any use for simulated engines

    def fleet(self) -> Mapping[str, Any]:
        """Return the fields of ``FleetSpec`` that this part needs.

        Read ``job.asked`` here, since ``job.spec`` depends on the answer.
        """
        return {}

    def gpus(self) -> Mapping[str, int]:
        """Return how many GPUs this part needs, under role names of its own choice.

        ``run.placement.gpus`` then has the leased GPUs under those names.
        """
        return {}

    def gpu_bytes(self, model: Path) -> int:
        """Return the GPU memory that this part needs on a card that it shares with the engines."""
        return 0

    def lacks(self) -> Sequence[str]:
        """Return the reasons why this host cannot run the part, whatever software is installed."""
        return ()

    def validate(self) -> None:
        """Raise ``InputError`` if the user's flags are wrong for this part."""

    def unchosen_checks(self) -> Collection[str]:
        """Return the names of the flow's checks that this part's flags leave out of the run."""
        return ()

    def named_checks(self) -> Collection[str]:
        """Return the names of the checks that this part's flags ask for.

        If one of them is not run, the run exits 3.
        """
        return ()

    def extras(self) -> Sequence[str]:
        """Return the extras of the splitrig package that this part needs installed."""
        return ()

    def require(self) -> None:
        """Raise ``UnfitError`` if software or data is missing."""

    def prepare(self, progress: Callable[[str], None]) -> None:
        """Fetch or convert what this part needs. ``splitrig prepare-models`` calls this too."""

    def plugins(self) -> Sequence[Plugin]:
        """Return the plugins that the engines must load for this part."""
        return ()

    def runs_several_trees(self) -> bool:
        """Tell whether fleets will run other trees of SGLang too, which can then share imports."""
        return False

    def fleets(self, run: Run) -> Mapping[str, FleetPlan | UnfitError]:
        """Return, for ``--dry-run``, the fleets that run in place of the flow's own, by name.

        A fleet that cannot run on this host is given as the error that says why.
        """
        return {}

    def plan(self, run: Run) -> Sequence[ProcessPlan]:
        """Return this part's processes, for ``--dry-run``. Start nothing and write nothing here."""
        return ()

    def started(self, run: Run) -> contextlib.AbstractContextManager[object]:
        """Return a context manager that the flow runs inside.

        Start slow processes here, so that they load while the fleet starts.
        """
        return contextlib.nullcontext()

    def _model(self, name: str, progress: Callable[[str], None] | None) -> str:
        """Return the name or path to load the model from, if this part keeps a copy of its own.

        With ``progress``, the copy may be made first.
        """
        return name

    def _after_failure(self) -> None:
        """Tidy ``job.work`` after a failed run, whose processes are gone and whose files stay."""

    @classmethod
    def when_attached(cls, subclass: _Kind) -> _Kind:
        """Decorate a subclass, to use it in this part's place in runs with ``--attach``."""
        cls._attached_kinds[cls] = subclass
        return subclass

    @classmethod
    def _kinds(cls) -> Sequence[type["Part"]]:
        """Return every class that may do this part's work, such as each installed trainer."""
        return [cls]

    @classmethod
    def _for(cls, profile: Profile) -> type["Part"]:
        """Return the class that does this part's work under the profile."""
        return cls

    @classmethod
    def _about(cls) -> str:
        """Return the part's name as an error message gives it."""
        return cls.__name__
