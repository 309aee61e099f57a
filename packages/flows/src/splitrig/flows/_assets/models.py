"""Find, fetch and verify a model: a local directory, or a name on the Hugging Face Hub.

Downloads go to the Hub's own cache, so other tools share them. We keep no marker there: a cached
model counts as done when it verifies, and ``refs/main`` points at a download only once it has.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from splitrig.envhelpers import InputError, UnfitError
from splitrig.weightsync import DeltaError, read_checkpoint, read_object

Progress = Callable[[str], None]

LOCK_TIMEOUT = 3600.0
MAX_SETTINGS_BYTES = 64 << 20
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SETTINGS = (
    "added_tokens.json",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")


def locate_model(name_or_dir: str | Path, environ: Mapping[str, str] | None = None) -> Path:
    """Where the model lies, without the network or any check.

    The revision of a model that is not cached yet is unknown, and reads ``main``.
    """
    if (directory := _local(name_or_dir)) is not None:
        return directory
    repo = _repo_folder(str(name_or_dir), os.environ if environ is None else environ)
    try:
        revision = (repo / "refs" / "main").read_text(errors="replace").strip()
    except OSError:
        revision = ""
    return repo / "snapshots" / (revision if revision.isalnum() else "main")


def prepare_model(
    name_or_dir: str | Path,
    progress: Progress | None = None,
    environ: Mapping[str, str] | None = None,
) -> Path:
    """Return a verified checkpoint directory, fetching only what is missing or damaged."""
    environ = os.environ if environ is None else environ
    report = progress or (lambda line: None)
    directory = _local(name_or_dir)
    try:
        if directory is None:
            return _prepare_cached(str(name_or_dir), report, environ)
        if fault := _fault(directory):
            raise InputError(f"the model in {directory} is incomplete: {fault}")
        return _with_plain_json(directory, environ)
    except OSError as error:
        kind = UnfitError if directory is None else InputError
        raise kind(
            f"cannot prepare {name_or_dir}: {error}. HF_HOME moves the model cache."
        ) from error


def _prepare_cached(name: str, report: Progress, environ: Mapping[str, str]) -> Path:
    snapshot = locate_model(name, environ)
    report(f"verifying {name}" if snapshot.is_dir() else f"looking for {name}")
    fault = _snapshot_fault(snapshot)
    if fault is None:
        return snapshot
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if environ.get(variable, "").upper() in {"1", "ON", "YES", "TRUE"}:
            state = f"incomplete ({fault})" if snapshot.is_dir() else "not cached"
            raise UnfitError(
                f"{name} is {state} in {snapshot.parents[2]}, and {variable} forbids a download. "
                f"Run `splitrig prepare-models` once without {variable}, or name a directory."
            )

    from splitrig.flows._assets.hub import fetch

    repo = _repo_folder(name, environ)
    with _lock(repo, name, report):
        snapshot = locate_model(name, environ)
        if _snapshot_fault(snapshot) is None:
            return snapshot
        revision = fetch(name, repo.parent, environ, report, is_sound=_is_sound)
        snapshot = repo / "snapshots" / revision
        report(f"verifying {name}")
        if fault := _snapshot_fault(snapshot):
            raise UnfitError(f"the download of {name} in {snapshot} is incomplete: {fault}")
        (repo / "refs").mkdir(exist_ok=True)
        draft = repo / f".main.{uuid.uuid4().hex}"
        draft.write_text(revision)
        draft.replace(repo / "refs" / "main")
    return snapshot


def _lock(repo: Path, name: str, report: Progress) -> AbstractContextManager[object]:
    """Lock beside the cache, where every container that shares the cache sees it."""
    path = repo.parent / ".locks" / repo.name / "splitrig.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        return lock.acquire(timeout=0)
    except Timeout:
        report(f"waiting for another process that is fetching {name}")
    try:
        return lock.acquire(timeout=LOCK_TIMEOUT, poll_interval=0.2)
    except Timeout:
        raise UnfitError(f"another process has held {path} for {LOCK_TIMEOUT:.0f} s") from None


def _local(name_or_dir: str | Path) -> Path | None:
    """The directory that is meant, or None for a name on the Hub."""
    text = str(name_or_dir)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)
    if text and os.path.isdir(path):  # noqa: PTH112 (Path's raises for an overlong name)
        return path.resolve()
    if isinstance(name_or_dir, str) and len(text) < 200 and _HUB_NAME.fullmatch(text):
        if path.is_file():
            raise InputError(f"{text} is a file; name the directory that holds the model")
        return None
    raise InputError(
        f"the model {text!r} is neither a directory nor a Hub name such as Qwen/Qwen3-0.6B"
    )


def _hf_folder(environ: Mapping[str, str], below_home: str, *variables: str) -> Path:
    """The Hub library's rule for its folders, which it applies only to os.environ at import."""
    caches = environ.get("XDG_CACHE_HOME") or Path(environ.get("HOME") or "~", ".cache")
    home = environ.get("HF_HOME") or Path(caches, "huggingface")
    folder = next(filter(None, map(environ.get, variables)), None) or Path(home, below_home)
    return Path(folder).expanduser().absolute()


def _repo_folder(name: str, environ: Mapping[str, str]) -> Path:
    cache = _hf_folder(environ, "hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")
    return cache / f"models--{name.replace('/', '--')}"


def _fault(directory: Path) -> str | None:
    """What keeps a directory from being a whole checkpoint, if anything."""
    try:
        files = read_checkpoint(directory).files
        for name in files.keys() & _SETTINGS:
            read_object(files[name], MAX_SETTINGS_BYTES)
    except DeltaError as error:
        return str(error)
    return None if "config.json" in files else "config.json is missing"


def _snapshot_fault(snapshot: Path) -> str | None:
    if fault := _fault(snapshot):
        return fault
    if not any(path for pattern in _VOCABULARIES for path in snapshot.glob(pattern)):
        return "its tokenizer is missing"
    for shard in read_checkpoint(snapshot).shards:
        if not _is_sound(snapshot / shard):
            return f"{shard} does not match its SHA-256"
    return None


def _is_sound(path: Path) -> bool:
    """Settings must parse. A large file links to a blob that is named after its SHA-256."""
    if path.name in _SETTINGS:
        try:
            read_object(path, MAX_SETTINGS_BYTES)
        except DeltaError:
            return False
    expected = path.readlink().name if path.is_symlink() else ""
    if not re.fullmatch("[0-9a-f]{64}", expected):
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == expected


def _with_plain_json(directory: Path, environ: Mapping[str, str]) -> Path:
    """The directory itself, or a view of it with its JSON in plain UTF-8.

    Transformers and SGLang refuse the byte order marks and UTF-16 that Windows tools save.
    """
    files = sorted(path for path in directory.iterdir() if path.is_file())
    recoded = {}
    for path in files:
        if path.name in _SETTINGS:
            data = path.read_bytes()
            if (encoding := json.detect_encoding(data)) != "utf-8":
                recoded[path.name] = data.decode(encoding, "replace").encode()
    if not recoded:
        return directory
    key = hashlib.sha256(repr((files, recoded)).encode()).hexdigest()[:16]
    view = _hf_folder(environ, "assets", "HF_ASSETS_CACHE") / "splitrig" / "utf8-v1" / key
    if view.is_dir():
        return view
    draft = view.with_name(f".{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        for path in files:
            if path.name in recoded:
                (draft / path.name).write_bytes(recoded[path.name])
            else:
                (draft / path.name).symlink_to(path)
        draft.rename(view)
    except OSError:
        shutil.rmtree(draft)
        if not view.is_dir():  # else another process published the same view first
            raise
    return view
