"""Gets what slime needs beyond the model: its data set, and the model in Megatron's format."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from splitrig.envhelpers import InputError, UnfitError, describe_exit
from splitrig.envhelpers._siblings import log_tail
from splitrig.flows._assets.drafts import drafted
from splitrig.flows._assets.models import TINY, Progress, derived_folder, locate_model
from splitrig.flows._assets.shelf import Shelf
from splitrig.flows._training.base import Trainer, as_argv
from splitrig.flows._training.slime import arguments
from splitrig.flows._training.slime.failure import cause_in
from splitrig.flows._training.slime.installation import Installation
from splitrig.pdserver import Rig
from splitrig.weightsync import checkpoint_digests

DATASET, DATA_FILE = "zhuzilin/gsm8k", "train.parquet"
_COLUMNS = {"messages", "label"}
_OWN_PROMPTS = "give --prompts, and no --datasets-dir"
_FORMAT = "torch-dist-v1"
_TRACKER = "latest_checkpointed_iteration.txt"
_CONVERSION_SECONDS = 3600


@dataclass(frozen=True)
class Assets:
    """Finds, fetches and converts slime's data set and Megatron checkpoint for one run."""

    trainer: Trainer
    found: Installation
    models: Shelf
    datasets: Shelf

    def prepare(self, model: Path, wants_dataset: bool, progress: Progress) -> None:
        """Fetch the data set and convert the model, unless they are there or the user gave others.

        The download comes first, so that a host without GPUs or slime still fills the cache.
        """
        given = arguments.overrides(self.trainer)
        if (
            wants_dataset
            and "--prompt-data" not in given
            and (problem := _dataset_problem(self.dataset))
        ):
            if self.datasets.named and os.path.lexists(self.dataset):
                raise InputError(
                    f"slime cannot read {self.dataset}: {problem}. Move it away, or name another "
                    "--datasets-dir"
                )
            _fetch_dataset(progress)
            if self.datasets.named:
                self.datasets.put(dataset_path(), self.dataset, progress)
        if "--ref-load" not in given:
            _convert(self.trainer, self.found, model, self.converted(model), progress)

    @property
    def dataset(self) -> Path:
        """Return the path of slime's data set, in ``--datasets-dir`` or in the Hub's cache."""
        shelved = self.datasets.folder / "gsm8k" / DATA_FILE
        return shelved if self.datasets.named or not _dataset_problem(shelved) else dataset_path()

    def converted(self, model: Path) -> Path:
        """Return the directory of the model in Megatron's format, which may not exist yet.

        A conversion that slime's CI made of this very model is preferred. splitrig's own is named
        after a hash of the weights and their shape, so that a stale one is never found.
        """
        theirs = self.models.folder / f"{model.name}_torch_dist"
        if model == theirs.with_name(model.name).resolve() and _is_whole(theirs):
            return theirs
        files = [(file.name, file.stat()) for file in sorted(model.glob("*.safetensors"))]
        weights = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files]
        origin: tuple[object, ...] = (model.resolve(), weights)
        if model == locate_model(TINY):  # each new container writes it anew
            origin = (checkpoint_digests(model) if files else None,)
        source = repr((*origin, arguments.model_flags(self.trainer, model)))
        key = hashlib.sha256(source.encode(errors="replace")).hexdigest()[:16]
        shelved = self.models.folder / f"splitrig-{_FORMAT}" / key
        return shelved if self.models.named or _is_whole(shelved) else derived_folder(_FORMAT) / key


def dataset_path() -> Path:
    """Return the data set's path in the Hub's cache.

    Its revision is ``main`` until it is fetched.
    """
    from splitrig.flows._assets import hub

    return hub.locate(DATASET, "dataset") / DATA_FILE


def _dataset_problem(path: Path) -> str | None:
    """Return why slime could not read this Parquet file, or None if it could."""
    import pyarrow
    import pyarrow.parquet

    try:
        missing = _COLUMNS - set(pyarrow.parquet.read_schema(path).names)
    except (OSError, pyarrow.ArrowException) as error:
        return str(error)
    return f"it has no column {min(missing)}" if missing else None


def _fetch_dataset(progress: Progress) -> None:
    """Download slime's data set into the Hub's cache, unless a readable copy is there."""
    from splitrig.flows._assets import hub

    if _dataset_problem(dataset_path()) is None:
        return
    way_out = f"run `splitrig prepare-models --profile slime` with the network, or {_OWN_PROMPTS}"
    repo = hub.Repository(DATASET, "dataset", way_out)
    repo.fetch([DATA_FILE], lambda path: _dataset_problem(path) is None, progress)
    if problem := _dataset_problem(dataset_path()):
        raise UnfitError(f"slime cannot read {DATA_FILE} of {DATASET}: {problem}; {_OWN_PROMPTS}")


def _convert(
    trainer: Trainer, found: Installation, model: Path, done: Path, progress: Progress
) -> None:
    """Convert the model into Megatron's format at ``done``, unless that has been done.

    A lock keeps two processes from converting the same model at once.
    """
    if _is_whole(done):
        return
    found.require("torch")
    lock = FileLock(done.with_suffix(".lock"), timeout=_CONVERSION_SECONDS)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        progress("waiting for another process that is converting the model")
        try:
            held = lock.acquire()
        except Timeout:
            raise UnfitError(
                f"another process has held {lock.lock_file} for {_CONVERSION_SECONDS} s"
            ) from None
    except OSError as error:
        raise UnfitError(
            f"cannot write in {done.parent}: {error}; name another --models-dir"
        ) from None
    with held:
        if _is_whole(done):
            return
        for stale in (done, *done.parent.glob(f".{done.name}.*")):
            shutil.rmtree(stale, ignore_errors=True)
        with drafted(done) as draft:
            _run_converter(trainer, found, model, draft, done.with_suffix(".log"), progress)
    progress(f"converted the model: {done}")


def _is_whole(folder: Path) -> bool:
    """Tell whether a conversion finished, by the two things that the converter writes last."""
    return os.path.isfile(folder / _TRACKER) and (folder / "release").is_dir()  # noqa: PTH113


def _run_converter(
    trainer: Trainer,
    found: Installation,
    model: Path,
    save: Path,
    log: Path,
    progress: Progress,
) -> None:
    """Run slime's converter under a lease of its own, and raise ``UnfitError`` if it fails."""
    job, gpus = trainer.job, trainer.job.profile.train_gpus
    shape = arguments.model_flags(trainer, model)
    # It gives each rank a pipeline stage, of at least one layer.
    ranks = min(gpus or job.profile.train_ranks, int(arguments.number(shape, "--num-layers")))

    def listener(event: dict[str, Any]) -> None:
        """Pass on the progress of the wait for GPUs."""
        if event["event"] == "progress":
            progress(event["text"])

    timeout, label = job.flags["lease_timeout"], "Megatron conversion"
    with (
        Rig(environ=job.environ, listener=listener) as rig,
        rig.reserve(None, gpus={"train": gpus}, lease_timeout=timeout, label=label) as placement,
    ):
        lease = placement.lease
        flags = shape | {"--hf-checkpoint": [model], "--save": [save]}
        argv = (
            *(found.python, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)),
            *("--master-addr", "127.0.0.1", "--master-port", str(lease.add_ports())),
            *(str(found.slime / "tools/convert_hf_to_torch_dist.py"), *as_argv(flags)),
        )
        env = {**lease.environment, **found.variables()}
        env["TMPDIR"] = str(lease.scratch())
        log.unlink(missing_ok=True)
        progress(f"converting the model for Megatron on {ranks} ranks; the log is {log}")
        process = lease.spawn("the conversion", argv, env, log, cwd=found.slime)
        try:
            status = process.wait(_CONVERSION_SECONDS)
        except TimeoutError as error:
            raise UnfitError(f"{error}; see {log}") from None
    if status or not _is_whole(save):
        how = describe_exit(status) if status else "left no whole checkpoint"
        if cause := cause_in(log, found.slime):
            raise UnfitError(f"slime's converter {how}: {cause}. The rest is in {log}")
        raise UnfitError(f"slime's converter {how}. The end of {log}:\n{log_tail(log)}")
