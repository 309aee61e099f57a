"""Finds the user's slime, Megatron-LM and interpreter. The defaults are those of slime's image."""

import dataclasses
import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._core.flow import Job
from splitrig.flows._core.parameters import flag

OPTIONS = frozenset({"slime_dir", "slime_python", "megatron_dir"})

# option -> what it names, where slime's image has it, and an entry that it must hold
_CHECKOUTS = {
    "slime_dir": ("slime", Path("/root/slime"), "slime/utils/arguments.py"),
    "megatron_dir": ("Megatron-LM", Path("/root/Megatron-LM"), "megatron/training"),
}
_HAS_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Installation:
    slime: Path
    megatron: Path
    python: str

    @property
    def pythonpath(self) -> str:
        return f"{self.slime}{os.pathsep}{self.megatron}"

    def ahead_of(self, environ: Mapping[str, str]) -> str:
        return os.pathsep.join(filter(None, [self.pythonpath, environ.get("PYTHONPATH")]))


def locate(job: Job) -> Installation:
    """Where it is, or for a dry run where it would be."""
    python = _interpreter(job) or "python3"
    return Installation(_checkout(job, "slime_dir"), _checkout(job, "megatron_dir"), python)


def lacks(job: Job) -> list[str]:
    """The first checkout that is not where the image has it. A wrong one that was named raises."""
    missing = []
    for option, (name, _, entry) in _CHECKOUTS.items():
        folder = _checkout(job, option)
        if os.path.exists(folder / entry):  # noqa: PTH110 (Path's raises below a closed /root)
            continue
        if getattr(job.options, option):
            raise InputError(f"{flag(option)} {folder} is no checkout of {name}: it has no {entry}")
        missing.append(f"needs {name} in {folder} (or {flag(option)})")
    return missing[:1]


def require(job: Job, module: str) -> Installation:
    """The installation, if it is there and its interpreter has ``module``."""
    if missing := lacks(job):
        raise UnfitError(f"the slime profile {' and '.join(missing)}")
    if (python := _interpreter(job)) is None:
        raise UnfitError("no python3 on PATH has slime; name the one that does with --slime-python")
    found = locate(job)
    if not _has(job, python, module, found.ahead_of(job.environ)):
        raise UnfitError(f"{python} has no {module}; name slime's interpreter with --slime-python")
    return found


def with_its_engines(job: Job) -> Job:
    """The job with slime's patched SGLang as its engine, unless another was named."""
    if job.options.engine_python or job.simulated_engine or not (python := _interpreter(job)):
        return job
    options = dataclasses.replace(job.options, engine_python=Path(python))
    return dataclasses.replace(job, options=options)


def _checkout(job: Job, option: str) -> Path:
    folder: Path = getattr(job.options, option) or _CHECKOUTS[option][1]
    return folder.expanduser().absolute()


def _interpreter(job: Job) -> str | None:
    path = job.environ.get("PATH", "")
    if named := job.options.slime_python:
        if (python := shutil.which(named.expanduser(), path=path)) is None:
            raise InputError(f"--slime-python {named} is not a program")
        return str(Path(python).absolute())
    # The first python3 is often ours: nox puts its own environment ahead of the image's.
    found = (shutil.which("python3", path=folder) for folder in path.split(os.pathsep))
    return next((python for python in found if python and _has(job, python, "slime", "")), None)


def _has(job: Job, python: str, module: str, pythonpath: str) -> bool:
    try:
        done = subprocess.run(
            [python, "-c", _HAS_MODULE, module],
            env={**job.environ, "PYTHONPATH": pythonpath},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0
