"""Chores. Run them with ``ci/invoke``, or with an invoke of your own; ``-l`` lists them."""

import subprocess
from pathlib import Path

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.tasks import task

from ci import venvs


def splitrig(venv: Path, command: str, **options: str | bool) -> None:
    argv = [str(venv / "splitrig"), command]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        argv += [flag] if value is True else [f"{flag}={value}"] if value else []
    if status := subprocess.run(argv).returncode:  # invoke's own `run` takes a shell string
        raise Exit(code=status)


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
        venvs.light(),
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
    splitrig(venvs.fullest(), "doctor", json=json, engine_python=engine_python)


@task
def matrix(
    c: Context, flow: str = "", profile: str = "", min_gpus: str = "", max_gpus: str = ""
) -> None:
    """Print a GitHub Actions matrix of the flows and profiles."""
    splitrig(
        venvs.light(), "matrix", flow=flow, profile=profile, min_gpus=min_gpus, max_gpus=max_gpus
    )


@task
def clean(c: Context, dry_run: bool = False) -> None:
    """Remove what killed runs left behind, and nothing else."""
    splitrig(venvs.light(), "clean", dry_run=dry_run)


@task
def pin(c: Context) -> None:
    """Resolve the files in ci/constraints anew."""
    venvs.repin()
