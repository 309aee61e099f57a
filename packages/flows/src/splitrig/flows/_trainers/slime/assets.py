"""What slime needs beyond the model: its dataset, and the model in Megatron's format."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from splitrig.envhelpers import UnfitError, describe_exit
from splitrig.flows._assets.drafts import drafted
from splitrig.flows._assets.models import Progress, derived_folder, locate_model, prepare_model
from splitrig.flows._trainers.base import Trainer, as_argv
from splitrig.flows._trainers.slime import arguments
from splitrig.flows._trainers.slime.installation import Installation
from splitrig.pdserver import Rig

DATASET, DATA_FILE = "zhuzilin/gsm8k", "train.parquet"
_COLUMNS = {"messages", "label"}
_TRACKER = "latest_checkpointed_iteration.txt"
_CONVERSION_SECONDS = 3600


def prepare(trainer: Trainer, found: Installation, progress: Progress) -> None:
    """Downloads come first, so that a host without GPUs or slime still fills the cache."""
    given = arguments.overrides(trainer)
    if not trainer.prompts and "--prompt-data" not in given:
        _fetch_dataset(progress)
    if "--ref-load" not in given:
        _convert(trainer, found, prepare_model(locate_model(trainer.job.spec.model)), progress)


def dataset_path() -> Path:
    """Where the dataset lies. Its revision reads ``main`` until it is cached."""
    from splitrig.flows._assets import hub

    return hub.locate(DATASET, "dataset") / DATA_FILE


def converted_path(trainer: Trainer, model: Path) -> Path:
    """Named after all that the conversion depends on, so that a stale one is never found."""
    files = [(file.name, file.stat()) for file in sorted(model.glob("*.safetensors"))]
    weights = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files]
    source = repr((model.resolve(), weights, arguments.model_flags(trainer)))
    key = hashlib.sha256(source.encode(errors="replace")).hexdigest()[:16]
    return derived_folder("torch-dist-v1") / key


def _dataset_fault(path: Path) -> str | None:
    import pyarrow
    import pyarrow.parquet

    try:
        missing = _COLUMNS - set(pyarrow.parquet.read_schema(path).names)
    except (OSError, pyarrow.ArrowException) as error:
        return str(error)
    return f"it has no column {min(missing)}" if missing else None


def _fetch_dataset(progress: Progress) -> None:
    from splitrig.flows._assets import hub

    if _dataset_fault(dataset_path()) is None:
        return
    way_out = "run `splitrig prepare-models --profile slime` with the network, or give --prompts"
    repo = hub.Repository(DATASET, "dataset", way_out)
    repo.fetch([DATA_FILE], lambda path: _dataset_fault(path) is None, progress)
    if fault := _dataset_fault(dataset_path()):
        raise UnfitError(f"slime cannot read {DATA_FILE} of {DATASET}: {fault}. Give --prompts")


def _convert(trainer: Trainer, found: Installation, model: Path, progress: Progress) -> None:
    done = converted_path(trainer, model)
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
    with held:
        if _is_whole(done):
            return
        for stale in (done, *done.parent.glob(f".{done.name}.*")):
            shutil.rmtree(stale, ignore_errors=True)
        with drafted(done) as draft:
            _run_converter(trainer, found, model, draft, done.with_suffix(".log"), progress)
    progress(f"converted the model: {done}")


def _is_whole(folder: Path) -> bool:
    """The converter's last acts are to write the tracker and to rename its output."""
    return (folder / _TRACKER).is_file() and (folder / "release").is_dir()


def _run_converter(
    trainer: Trainer,
    found: Installation,
    model: Path,
    save: Path,
    log: Path,
    progress: Progress,
) -> None:
    job, gpus = trainer.job, trainer.job.profile.train_gpus

    def listener(event: dict[str, Any]) -> None:
        if event["event"] == "progress":
            progress(event["text"])

    timeout, label = job.flags["lease_timeout"], "Megatron conversion"
    with (
        Rig(environ=job.environ, listener=listener) as rig,
        rig.reserve(None, gpus={"train": gpus}, lease_timeout=timeout, label=label) as placement,
    ):
        lease = placement.lease
        flags = arguments.model_flags(trainer) | {"--hf-checkpoint": [model], "--save": [save]}
        argv = (
            *(found.python, "-m", "torch.distributed.run", "--nproc-per-node", str(gpus)),
            *("--master-addr", "127.0.0.1", "--master-port", str(lease.add_ports())),
            *(str(found.slime / "tools/convert_hf_to_torch_dist.py"), *as_argv(flags)),
        )
        env = {**lease.environment, "PYTHONPATH": found.extended_pythonpath}
        env["TMPDIR"] = str(lease.scratch())
        log.unlink(missing_ok=True)
        progress(f"converting the model for Megatron on {gpus} GPUs; the log is {log}")
        process = lease.spawn("the conversion", argv, env, log, cwd=found.slime)
        try:
            status = process.wait(_CONVERSION_SECONDS)
        except TimeoutError as error:
            raise UnfitError(f"{error}; see {log}") from None
    if status or not _is_whole(save):
        how = describe_exit(status) if status else "left no whole checkpoint"
        ending = log.read_text(errors="replace").strip()[-2000:]
        raise UnfitError(f"slime's converter {how}. The end of {log}:\n{ending}")
