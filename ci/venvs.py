"""What the sessions install into their venvs. uv leaves alone a venv that has it already."""

import contextlib
import os
import subprocess
import tempfile
import tomllib
from collections.abc import Sequence

import nox

from ci.bootstrap import ROOT
from ci.pins import PINS, index, pinned

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_EXTRAS: dict[str, list[str]] = _PROJECT["optional-dependencies"]
_RIVALS = {"engine": "engine-cuda", "engine-cuda": "engine"}
FLOWS: list[str] = list(_PROJECT["entry-points"]["splitrig.flows"])
# Compiling all of an engine's 10 GB takes longer than a run, which imports a small part of it. So
# nothing is compiled ahead, and each command may keep what it compiles.
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}


def install(session: nox.Session, *args: str) -> None:
    """uv shows its progress on stderr, so that a command's JSON stands alone on stdout."""
    session.install(*args, env=index(os.environ), silent=False, stderr=None)


def checkout(session: nox.Session, extras: Sequence[str] = (), groups: Sequence[str] = ()) -> None:
    """Install this checkout, editable, in place of the other engine extra if the venv has that."""
    for extra in _RIVALS.keys() & extras if session.venv_backend == "uv" else ():
        # Mooncake's two wheels own the same module, so the one must be gone before the other comes.
        only_theirs = set(_EXTRAS[_RIVALS[extra]]) - set(_EXTRAS[extra])
        session.run_install("uv", "pip", "uninstall", "--quiet", *only_theirs, log=False)
    # uv builds a folder anew whenever its command line names it, but not when a file does.
    with tempfile.NamedTemporaryFile("w", prefix="splitrig-", suffix=".txt") as wanted:
        print("--editable", f".[{','.join(extras)}]" if extras else ".", file=wanted, flush=True)
        install(session, *pinned(PINS), "-r", wanted.name, *(f"--group={name}" for name in groups))


def for_flow(session: nox.Session, flow: str) -> None:
    """Install splitrig, then the extras that it says this call needs on this host."""
    checkout(session)
    ask = ["splitrig", "run", flow, "--print-extras", *session.posargs]
    with contextlib.chdir(session.invoked_from):
        answer = session.run_install(
            *ask,
            env=KEEP_BYTECODE,
            silent=True,
            stderr=subprocess.DEVNULL,
            log=False,
            success_codes=[0, 2],
        )
    extras = str(answer or "").strip().split(",")
    if set(extras) <= _EXTRAS.keys():  # not so for an empty line, or for the text of --help
        checkout(session, extras)
