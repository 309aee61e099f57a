"""Defines ``Trainer``, through which a flow runs a training program that updates engines."""

import contextlib
import importlib.metadata
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from typer import Option

from splitrig import weightsync
from splitrig.envhelpers import InputError, UnfitError
from splitrig.envhelpers._siblings import flag_words, split_flags
from splitrig.flows._assets.models import TINY
from splitrig.flows._core.discovery import importing
from splitrig.flows._core.flags import flag
from splitrig.flows._core.part import Part
from splitrig.flows._core.profiles import Profile
from splitrig.flows._core.run import Run
from splitrig.flows._training.learning import splitrig_task as task
from splitrig.flows._training.prompts.generate import generate_prompts
from splitrig.flows._training.prompts.read import PromptFile, read_prompts
from splitrig.flows._training.prompts.rows import Prompt
from splitrig.flows._training.reports import Training
from splitrig.flows._training.schedule import Schedule, Sync
from splitrig.pdserver import MemberDied
from splitrig.pdserver.seams import Journal, Plugin, engine_of, placement_of
from splitrig.weightsync._siblings import plugin_file

TrainFlags = dict[str, Sequence[object]]  # flag -> its values

_GROUP = "splitrig.trainers"
_DEFAULT = "grpo"
_ADMIN_KEY = "SGLANG_ADMIN_API_KEY"
_MOST_STEPS = 200  # so that every rollout fits in the record
_GENERATED_PROMPTS = 64


@dataclass
class Trainer(Part):
    """The base class of trainers. In a flow's ``uses``, it stands for the profile's trainer.

    Subclasses are found in the entry point group ``splitrig.trainers``. One that overrides
    ``fleet`` or ``validate`` must call the method here too.
    """

    prompts: Annotated[
        Path | None, "A JSONL, JSON, CSV or Parquet file. Default: the trainer's."
    ] = None
    input_key: Annotated[str | None, "The question's column in --prompts, or a dotted path."] = None
    label_key: Annotated[str | None, "The label's column in --prompts, or a dotted path."] = None
    launcher: Annotated[
        Literal["direct", "ray"] | None,
        "How the trainer starts. Default: ray for slime, else direct.",
    ] = None
    train_arg: Annotated[list[str] | None, "Adds or overrides a trainer argument; repeatable."] = (
        None
    )
    learn: Annotated[
        bool,
        Option("--learn", help="Teach the tiny model a task, and check that the engines learn."),
    ] = False
    steps: Annotated[
        int | None,
        Option(
            min=1, max=_MOST_STEPS, help=f"RL rounds. Default: 3, or {task.STEPS} with --learn."
        ),
    ] = None
    keep_weights: Annotated[
        bool, Option("--keep-weights", help="Keep a failed run's checkpoints, beside its deltas.")
    ] = False
    sync: Annotated[
        Sync | None,
        "How weights reach the engines: as deltas (default), whole on disk, or by broadcast.",
    ] = None

    needs = frozenset({"weights"})
    _trains = True
    _knows_the_task: ClassVar = False  # whether it supports --learn
    syncs: ClassVar[tuple[Sync, ...]] = ("delta",)  # the values of --sync that it supports

    @property
    def rollouts(self) -> int:
        """Return the number of training rounds, each a rollout and a step."""
        return self.steps or (task.STEPS if self.learn else 3)

    @property
    def schedule(self) -> Schedule:
        """Return which versions the trainer makes, and which of them serves each rollout."""
        return Schedule(self.sync or "delta", self.rollouts)

    @property
    def deltas(self) -> Path:
        """Return the directory in which the trainer must publish its deltas or checkpoints."""
        return self.job.work / "deltas"

    @property
    def local(self) -> Path:
        """Return the directory in which the trainer must have the engines apply the deltas."""
        return placement_of(self.job.asked).local_folder(self.job.work / "local")

    @property
    def exports(self) -> Path | None:
        """Return where the trainer writes its last two versions whole, as ``v<N>/``, or None."""
        return None

    def fleet(self) -> dict[str, Any]:
        """Tell the engines which directories to pull weights from and to, and set the model."""
        pull = weightsync.plugin_environment(self.deltas, self.local, self.job.environ)
        fields: dict[str, Any] = {"model": TINY} if self.learn else {}
        for role in ("prefill", "decode"):
            fields[f"{role}_env"] = pull | Journal.environment(
                self._journal_dir, role, bridges=self._bridges, experts=self._replays_experts
            )
        return fields

    def gpus(self) -> dict[str, int]:
        """Ask for the profile's training GPUs."""
        return {"train": self.job.profile.train_gpus}

    def validate(self) -> None:
        """Raise ``InputError`` for flags of training that contradict each other or the fleet."""
        if _ADMIN_KEY in {*self.job.spec.prefill_env, *self.job.spec.decode_env}:
            raise InputError(
                f"the trainer would lack the engines' {_ADMIN_KEY}; export it to splitrig, or "
                "leave it out, since the run's own hosts need no key"
            )
        if (sync := self.schedule.sync) not in self.syncs:
            raise InputError(f"{self._about()} cannot sync by {sync}; leave --sync out")
        if sync == "distributed" and engine_of(self.job.spec).simulated:
            raise InputError("the simulator takes no broadcast; give --engine sglang")
        if self.learn:
            if not self._knows_the_task:
                raise InputError(
                    f"{self._about()} does not know the task of --learn; leave --learn out"
                )
            if own := self.job.named.keys() & {"model", "prompts", "input_key", "label_key"}:
                given = " and ".join(map(flag, sorted(own)))
                raise InputError(f"--learn brings its own model and task; leave {given} out")
            if engine_of(self.job.spec).policy != "torch":
                raise InputError(
                    "the simulator cannot learn; leave --learn out, or give --engine sglang"
                )
        if self._file is None and (self.input_key, self.label_key) != (None, None):
            raise InputError("--input-key and --label-key name columns of --prompts; give that too")

    def unchosen_checks(self) -> list[str]:
        """Leave out the checks of features that this run does not turn on."""
        unchosen = {"resumed_samples", "experts_replayed"} - {*self.named_checks()}
        return [*unchosen, *["versions_whole"] * (self.schedule.sync == "delta")]

    def plugins(self) -> list[Plugin]:
        """Return the plugins with which the engines keep a journal, and pull weight deltas."""
        pull = Plugin("splitrig_pull_weights", plugin_file(), Journal.plugin.groups)
        return [Journal.plugin, *[pull] * self._bridges]

    def train(self, run: Run) -> Training:
        """Train against the running fleet, and return what the checks need to know of it."""
        raise NotImplementedError(f"{type(self).__name__} must define train")

    def journal(self, run: Run) -> Journal:
        """Return what the engines have noted so far of the trainer's calls and of its samples."""
        return Journal(self._journal_dir, run.plan.engines).read()

    @property
    def _journal_dir(self) -> Path:
        """Return the directory into which the engines write their journal."""
        return self.job.work / "journal"

    @property
    def _bridges(self) -> bool:
        """Tell whether the engines get stand-ins for what slime needs and stock SGLang lacks."""
        return True

    @property
    def _replays_experts(self) -> bool:
        """Tell whether the trainer routes each token to the experts that the engines chose."""
        return False

    def _require_room(self, run: Run) -> None:
        """Raise ``UnfitError`` if the disk cannot hold each version of a whole sync."""
        if self.schedule.sync == "delta":
            return
        copies = len([e for e in run.plan.engines if e.role == "decode"])
        copies = self.schedule.last * (copies if self.schedule.sync == "distributed" else 1)
        need = copies * sum(file.stat().st_size for file in run.model.glob("*.safetensors"))
        if need > (free := shutil.disk_usage(run.work).free):
            raise UnfitError(
                f"the checks keep {copies} whole checkpoints, which take {need / 1e9:.0f} GB, and "
                f"{run.work} has {free / 1e9:.0f} GB; give fewer --steps, or another --runs-dir"
            )

    @cached_property
    def _file(self) -> PromptFile | None:
        """Return the rows of the ``--prompts`` file, or None if none was given."""
        return read_prompts(self.prompts, self.input_key, self.label_key) if self.prompts else None

    def _questions(self, run: Run, instruction: str) -> list[Prompt]:
        """Return the training prompts: those of ``--learn``, else of ``--prompts``, else generated.

        ``instruction`` is appended to each question, except with ``--learn``.
        """
        if self.learn:
            return [Prompt(task.question(number), "0") for number in range(_GENERATED_PROMPTS)]
        file = self._file or PromptFile(generate_prompts(_GENERATED_PROMPTS, seed=0), [])
        for warning in file.warnings:
            run.warn(warning)
        return [Prompt(prompt.question + instruction, prompt.label) for prompt in file.rows]

    def _after_failure(self) -> None:
        """Delete a failed run's whole checkpoints, unless ``--keep-weights`` was given.

        The base model stays, and so do deltas, from which any version can be rebuilt.
        """
        if self.keep_weights:
            return
        kept = [Path(self.job.spec.model), *[self.deltas] * (self.schedule.sync == "delta")]
        for shard in list(self.job.work.rglob("*.safetensors")):
            if not any(map(shard.is_relative_to, kept)):
                with contextlib.suppress(OSError):
                    shard.unlink()

    @classmethod
    def _kinds(cls) -> list[type[Part]]:
        """Return every installed trainer, or only this one if the flow names a subclass."""
        kinds = []
        for point in importlib.metadata.entry_points(group=_GROUP):
            with contextlib.suppress(InputError):  # a broken trainer stops only its own runs
                kinds.append(_load(point))
        return kinds if cls is Trainer else [cls]

    @classmethod
    def _for(cls, profile: Profile) -> type[Part]:
        """Return the trainer that the profile names, or this one if the flow names a subclass."""
        points = importlib.metadata.entry_points(group=_GROUP)
        if (name := profile.trainer or _DEFAULT) not in points.names:
            known = ", ".join(sorted(points.names))
            raise InputError(
                f"profile {profile.name} has the trainer {name!r}; choose from {known}"
            )
        return _load(points[name]) if cls is Trainer else cls

    @classmethod
    def _about(cls) -> str:
        """Return the trainer's name as an error message gives it."""
        return f"the trainer {cls.__name__.lower()}"


def _load(point: importlib.metadata.EntryPoint) -> type[Part]:
    """Import the trainer class that an entry point names."""
    with importing(point.value):
        found = point.load()
    if not (isinstance(found, type) and issubclass(found, Trainer)):
        raise InputError(f"the entry point {point.name} = {point.value} is no subclass of Trainer")
    return found


def train_flags(given: Sequence[str] | None) -> TrainFlags:
    """Parse the values of ``--train-arg`` into each flag and its values.

    A value may follow its flag after a space or a ``=``, or be an argument of its own.
    """
    uses = split_flags(flag_words(given))
    if uses and not uses[0].name:
        raise InputError("--train-arg must begin with a flag, as in --train-arg='--lr 1e-5'")
    return {use.name: list(use.values) for use in uses}


def as_argv(flags: TrainFlags) -> list[str]:
    """Flatten flags and their values into the words of a command line."""
    return [str(word) for name, values in flags.items() for word in (name, *values)]


@contextlib.contextmanager
def refusals(name: str) -> Iterator[None]:
    """Turn exit 2 or 3 of the named process into ``InputError`` or ``UnfitError``.

    The last line of its log becomes the message.
    """
    try:
        yield
    except MemberDied as died:
        kind = {2: InputError, 3: UnfitError}.get(died.status or 0)
        if died.name != name or kind is None:
            raise
        raise kind(died.tail.rpartition("\n")[2]) from died
