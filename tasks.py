"""Chores. Run them with ``ci/invoke``, or with an invoke of your own; ``-l`` lists them."""

import os
import subprocess
import sys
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


def splitrig(command: str, **options: str | bool) -> None:
    """nox installs the command. It runs outside nox, which would turn its status into 1."""
    call(sys.executable, ROOT / "ci" / "nox", "-s", "splitrig", "--install-only", "--envdir=.nox")
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        flags += [flag] if value is True else [f"{flag}={value}"] if value else []
    call(VENVS / "splitrig" / "bin" / "splitrig", command, *flags)


def newest_engine_python() -> str:
    """Of the session that installed SGLang last for a flow or a test, if any has."""
    found = [
        sglang
        for sglang in VENVS.glob("*/lib/python*/site-packages/sglang-*.dist-info")
        if (sglang.parents[3] / "bin" / "splitrig").exists()
    ]
    return str(max(found, key=os.path.getmtime).parents[3] / "bin" / "python") if found else ""


@task
def prepare_models(
    c: Context,
    profile: str = "",
    flow: str = "",
    model: str = "",
    slime_dir: str = "",
    slime_python: str = "",
    megatron_dir: str = "",
) -> None:
    """Fetch and verify what a flow needs, so that it runs without the network."""
    splitrig(
        "prepare-models",
        profile=profile,
        flow=flow,
        model=model,
        slime_dir=slime_dir,
        slime_python=slime_python,
        megatron_dir=megatron_dir,
    )


@task
def doctor(c: Context, json: bool = False, engine_python: str = "") -> None:
    """Say what this host has, and which flows it can run."""
    splitrig("doctor", json=json, engine_python=engine_python or newest_engine_python())


@task
def matrix(
    c: Context, flow: str = "", profile: str = "", min_gpus: str = "", max_gpus: str = ""
) -> None:
    """Print a GitHub Actions matrix of the flows and profiles."""
    splitrig("matrix", flow=flow, profile=profile, min_gpus=min_gpus, max_gpus=max_gpus)


@task
def clean(c: Context, dry_run: bool = False) -> None:
    """Remove what killed runs left behind, and nothing else."""
    splitrig("clean", dry_run=dry_run)


@task
def pin(c: Context) -> None:
    """Resolve the files in ci/constraints anew."""
    pins.resolve()
