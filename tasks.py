"""Chores. Run them with ``ci/invoke``, or with an invoke of your own; ``-l`` lists them."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.tasks import task

from ci import pins
from ci.bootstrap import ROOT

VENVS = ROOT / ".nox"


def call(*argv: str | Path) -> None:
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # the sessions compile nothing ahead
    if status := subprocess.run(argv, env=env).returncode:  # invoke's `run` takes a shell string
        raise Exit(code=status)


def installed(session: str, *args: str) -> Path:
    nox = (sys.executable, ROOT / "ci" / "nox")
    call(*nox, "-s", session, "--install-only", "--envdir=.nox", "--", *args)
    return VENVS / session


def light() -> Path:
    """The venv that has no torch or SGLang."""
    return installed("splitrig")


def fullest() -> Path:
    """The newest venv with an engine, unless pyproject.toml has changed since its session ran."""
    installs = VENVS.glob("*/lib/python*/site-packages/splitrig-*.dist-info")
    for install in sorted(installs, key=os.path.getmtime, reverse=True):
        current = install.stat().st_mtime >= (ROOT / "pyproject.toml").stat().st_mtime
        if current and (install.parent / "sglang").exists():
            return install.parents[3]
    return light()


def as_flags(options: Mapping[str, str | bool]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        flags += [flag] if value is True else [f"{flag}={value}"] if value else []
    return flags


def splitrig(venv: Path, command: str, **options: str | bool) -> None:
    """Outside nox, which would turn each failing status into 1."""
    call(venv / "bin" / "splitrig", command, *as_flags(options))


@task
def prepare_models(
    c: Context,
    profile: str = "",
    flow: str = "",
    model: str = "",
    slime_dir: str = "",
    slime_python: str = "",
    megatron_dir: str = "",
    models_dir: str = "",
    datasets_dir: str = "",
    kernels: bool = False,
) -> None:
    """Fetch and verify what a flow needs, so that it runs without the network."""
    options = {
        "profile": profile,
        "model": model,
        "slime_dir": slime_dir,
        "slime_python": slime_python,
        "megatron_dir": megatron_dir,
        "models_dir": models_dir,
        "datasets_dir": datasets_dir,
    }
    venv = installed(flow or "external_pd", *as_flags(options)) if kernels else light()
    splitrig(venv, "prepare-models", flow=flow, kernels=kernels, **options)


@task
def doctor(c: Context, json: bool = False, engine_python: str = "") -> None:
    """Say what this host has, and which flows it can run."""
    splitrig(fullest(), "doctor", json=json, engine_python=engine_python)


@task
def matrix(
    c: Context, flow: str = "", profile: str = "", min_gpus: str = "", max_gpus: str = ""
) -> None:
    """Print a GitHub Actions matrix of the flows and profiles."""
    splitrig(light(), "matrix", flow=flow, profile=profile, min_gpus=min_gpus, max_gpus=max_gpus)


@task
def clean(c: Context, dry_run: bool = False) -> None:
    """Remove what killed runs left behind, and nothing else."""
    splitrig(light(), "clean", dry_run=dry_run)


@task
def pin(c: Context) -> None:
    """Resolve the files in ci/constraints anew."""
    pins.resolve()
