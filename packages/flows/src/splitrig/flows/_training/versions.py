"""Makes each version of a whole sync a checkpoint of its own, and checks that none lacks a tensor.

With ``disk`` a version is what the trainer published. With ``distributed`` it is what a decode
engine was handed, as the engine itself saved it.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from splitrig.flows._assets.models import read_config
from splitrig.flows._core.evidence import Finding
from splitrig.flows._core.run import Run
from splitrig.flows._training.base import Trainer
from splitrig.pdserver import FleetError
from splitrig.weightsync import INDEX, DeltaError, checkpoint_digests
from splitrig.weightsync._siblings import (
    COMPUTED,
    Checkpoint,
    assemble,
    read_checkpoint,
    version_dir,
)

_SECONDS = 1800
_NAMED, _RECORDED = 4, 20  # tensors that a failure names, and that the record keeps
# Parts that a rollout of text does not use: the vision encoder and the layers that draft tokens.
_BESIDE = re.compile(r"(^|\.)(visual|vision_tower|vision_model|mtp)\.")
_LAYER = re.compile(r"\.layers\.(\d+)\.")


@dataclass(frozen=True)
class Arrival:
    """Which of the base model's tensors one version brought, and whether any of them is new."""

    tensors: int = 0
    lacks: int = 0
    lacking: list[str] = field(default_factory=list)  # the first few
    foreign: list[str] = field(default_factory=list)  # that the base lacks, or has in another shape
    error: str = ""  # why it could not be read
    repeats: bool = False  # whether every tensor is as in the version before


@dataclass(frozen=True)
class Whole:
    """Evidence of the tensors that each version of a whole sync brought."""

    sync: str
    arrivals: list[Arrival]
    still: int = 0  # how many of the first versions need not change a tensor

    @property
    def usable(self) -> int:
        """Return how many of the first versions fit the model, and so can be judged further."""
        unfit = (n for n, each in enumerate(self.arrivals) if each.foreign or each.error)
        return next(unfit, len(self.arrivals))


def first_few(items: Collection[str]) -> str:
    """Join the first few items with commas, and say if there are more."""
    shown = ", ".join(list(items)[:_NAMED])
    return f"{shown} and more" if len(items) > _NAMED else shown


def trained_tensors(model: Path) -> list[str]:
    """Return the names of a checkpoint's tensors that training on text can change."""
    config = read_config(model)
    config = config | (config.get("text_config") or {})
    layers, tied = config.get("num_hidden_layers"), config.get("tie_word_embeddings")

    def is_trained(name: str) -> bool:
        drafts = layers and (layer := _LAYER.search(name)) and int(layer[1]) >= layers
        copied = tied and name == "lm_head.weight"
        return not (drafts or copied or _BESIDE.search(name) or COMPUTED.fullmatch(name))

    return list(filter(is_trained, read_checkpoint(model).tensors))


def folder_of_versions(trainer: Trainer) -> Path:
    """Return the directory that has each version as ``weight_v<N>``, after ``read_back``."""
    return trainer.deltas if trainer.schedule.sync == "delta" else trainer.job.work / "versions"


def begun_versions(run: Run) -> int:
    """Return the number of the last version of which the trainer has sent or published anything."""
    trainer = run.use(Trainer)
    journal, versions = trainer.journal(run), range(trainer.schedule.last, 0, -1)
    sent = (
        v
        for v in versions
        if journal.buckets(v) or (version_dir(trainer.deltas, v) / INDEX).exists()
    )
    return next(sent, 0)


def read_back(run: Run, versions: int, still: int = 0) -> Path:
    """Return a directory with each of the first ``versions`` as a delta or a whole checkpoint.

    For a whole sync, record the evidence of ``versions_whole``, and raise ``FleetError`` if a
    version does not fit the model. The first ``still`` versions need not change a tensor.
    """
    trainer = run.use(Trainer)
    if trainer.schedule.sync != "delta":
        run.see(whole := replace(_gather(run, versions), still=still))
        if whole.usable < versions:
            raise FleetError(versions_whole(whole).summary)
    return folder_of_versions(trainer)


def _gather(run: Run, versions: int) -> Whole:
    """Make a checkpoint of each version of a whole sync, and return what each brought.

    Where a version lacks a tensor, its checkpoint has the one before, as an engine would.
    """
    trainer = run.use(Trainer)
    sync, journal = trainer.schedule.sync, trainer.journal(run)
    base, needed = read_checkpoint(run.model), trained_tensors(run.model)
    digests: dict[int, dict[str, str]] = {}

    def take(version: int, before: Checkpoint) -> Arrival:
        """Make one version's checkpoint."""
        pieces = journal.buckets(version)
        if sync == "disk":
            published = read_checkpoint(version_dir(trainer.deltas, version))
            pieces = [published.files[name] for name in published.shards]
        new = assemble(before, pieces, folder := version_dir(folder_of_versions(trainer), version))
        digests[version] = checkpoint_digests(folder)
        lacking = [name for name in needed if name not in new]
        foreign = [
            name
            for name, kind in new.items()
            if kind.partition("[")[2] != base.types.get(name, "").partition("[")[2]
        ]
        repeats = digests[version] == digests.get(version - 1)
        return Arrival(
            len(new), len(lacking), lacking[:_RECORDED], foreign[:_RECORDED], repeats=repeats
        )

    arrivals, before = [], base
    for version in range(1, versions + 1):
        try:
            arrivals.append(run.watch.call(partial(take, version, before), _SECONDS, "a version"))
            before = read_checkpoint(version_dir(folder_of_versions(trainer), version))
        except (DeltaError, OSError) as error:
            return Whole(sync, [*arrivals, Arrival(error=str(error))])
    return Whole(sync, arrivals)


def versions_whole(seen: Whole) -> Finding:
    """Check that every version brought each trained tensor in its shape, and changed some."""
    broadcast = seen.sync == "distributed"
    for version, arrival in enumerate(seen.arrivals, 1):
        details = {"version": version, "lacking": arrival.lacking, "foreign": arrival.foreign}
        if arrival.error:
            return Finding(False, f"version {version} is not whole: {arrival.error}", details)
        if arrival.lacks:
            why = "no bucket brought them to the engines" if broadcast else "it was published so"
            summary = f"version {version} lacks {arrival.lacks} of the model's tensors "
            return Finding(False, f"{summary}({first_few(arrival.lacking)}): {why}", details)
        if arrival.foreign:
            summary = f"version {version} has {first_few(arrival.foreign)}, which the base model "
            return Finding(False, f"{summary}lacks or has in another shape", details)
        if arrival.repeats and version > seen.still:
            summary = f"version {version} changes no tensor, although the trainer took a step: it "
            return Finding(False, f"{summary}sent old weights, or had no gradient", details)
    if not seen.arrivals:
        return Finding(False, "no version arrived")
    where = "as the engines received them" if broadcast else "as published"
    count = seen.arrivals[-1].tensors
    return Finding(True, f"versions 1 to {len(seen.arrivals)} have all {count} tensors, {where}")
