"""What slime needs beyond the model: its dataset, and the model in Megatron's format."""

import hashlib
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from splitrig.envhelpers import Guardian, UnfitError, describe_exit
from splitrig.flows._assets.drafts import drafted
from splitrig.flows._assets.models import derived_folder, locate_model, prepare_model
from splitrig.flows._core.flow import Job, Progress
from splitrig.flows._core.runner import OWNER_VARIABLE
from splitrig.flows._trainers.slime import arguments, installation
from splitrig.flows._trainers.training import as_argv

DATASET, DATA_FILE = "zhuzilin/gsm8k", "train.parquet"
_COLUMNS = {"messages", "label"}
_TRACKER = "latest_checkpointed_iteration.txt"
_CONVERSION_SECONDS = 3600


def prepare(job: Job, progress: Progress) -> None:
    """Downloads come first, so that a host without GPUs or slime still fills the cache."""
    given = arguments.overrides(job)
    if uses_dataset(job):
        _fetch_dataset(progress)
    if "--ref-load" not in given:
        located = locate_model(job.options.model or job.profile.model)
        _convert(job, prepare_model(located), progress)


def uses_dataset(job: Job) -> bool:
    return not job.options.prompts and "--prompt-data" not in arguments.overrides(job)


def dataset_path() -> Path:
    """Where the dataset lies. Its revision reads ``main`` until it is cached."""
    from splitrig.flows._assets import hub

    return hub.locate(DATASET, "dataset") / DATA_FILE


def converted_path(job: Job, model: Path) -> Path:
    """Named after all that the conversion depends on, so that a stale one is never found."""
    files = [(file.name, file.stat()) for file in sorted(model.glob("*.safetensors"))]
    weights = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in files]
    source = repr((model.resolve(), weights, arguments.model_flags(job)))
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


def _convert(job: Job, model: Path, progress: Progress) -> None:
    done = converted_path(job, model)
    if _is_whole(done):
        return
    found = installation.require(job, "torch")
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
            _run_converter(job, found, model, draft, done.with_suffix(".log"), progress)
    progress(f"converted the model: {done}")


def _is_whole(folder: Path) -> bool:
    """The converter's last acts are to write the tracker and to rename its output."""
    return (folder / _TRACKER).is_file() and (folder / "release").is_dir()


def _run_converter(
    job: Job,
    found: installation.Installation,
    model: Path,
    save: Path,
    log: Path,
    progress: Progress,
) -> None:
    owner, gpus = job.environ.get(OWNER_VARIABLE, ""), job.profile.train_gpus
    guardian = Guardian(environ=job.environ, also_watch=int(owner) if owner.isdecimal() else None)
    timeout, label = job.options.lease_timeout, "Megatron conversion"
    with guardian, guardian.lease(gpus, 1, timeout, label, progress) as lease:
        flags = arguments.model_flags(job) | {"--hf-checkpoint": [model], "--save": [save]}
        argv = (
            *(found.python, "-m", "torch.distributed.run", "--nproc-per-node", str(gpus)),
            *("--master-addr", "127.0.0.1", "--master-port", str(lease.ports[0])),
            *(str(found.slime / "tools/convert_hf_to_torch_dist.py"), *as_argv(flags)),
        )
        env = {**lease.environment, "PYTHONPATH": found.ahead_of(job.environ)}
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
