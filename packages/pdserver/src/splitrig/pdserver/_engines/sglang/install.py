"""Finds the SGLang that a fleet will run: its interpreter, release and transfer backends."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError
from splitrig.pdserver._plan.host import Install

_PROBE = Path(__file__).with_name("probe.py")
_PROBE_SECONDS = 120


def find_install(
    python: str | Path | None = None,
    source: str | Path | None = None,
    environ: Mapping[str, str] | None = None,
) -> Install:
    """Ask an interpreter, by default ours, which SGLang, router and backends it has.

    ``source`` is a checkout to use in place of the installed SGLang. The call takes a fraction of a
    second.
    """
    env = dict(os.environ if environ is None else environ)
    interpreter = find_interpreter(python, env)
    tree = _source_tree(Path(source).expanduser()) if source else None
    if tree:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [tree, env.get("PYTHONPATH")]))
    facts = ask_interpreter(interpreter, [str(_PROBE)], env)
    version, path = facts["version"], facts["path"]
    commit = _commit(path) if path else None
    if path and not version:
        # A fresh checkout states no version, and the metadata describes the copy that it hides.
        installed = facts["installed_version"]
        tag = _git(path, "describe", "--tags", "--match", "v[0-9]*") if tree and commit else ""
        version = (tag.removeprefix("v") or f"{installed}+source") if tree else installed
    has = (facts["router"], facts["transfers"], facts["plugins"])
    return Install(interpreter, tree, version, path, commit, *has)


def ask_interpreter(python: str, script: Sequence[str], env: Mapping[str, str]) -> dict[str, Any]:
    """Run a script in an interpreter, and return the JSON object on its last line of output."""
    try:
        done = subprocess.run(
            [python, *script],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
        return dict(json.loads(done.stdout.rstrip().rpartition("\n")[2]))
    except (OSError, ValueError, TypeError, subprocess.TimeoutExpired) as error:
        raise InputError(
            f"{python} did not answer as Python 3.10 or later does; "
            "give the path of the python that has SGLang"
        ) from error


def find_interpreter(python: str | Path | None, environ: Mapping[str, str]) -> str:
    """Return the absolute path of an interpreter, or of our own if none is named."""
    if python is None:
        return sys.executable
    found = shutil.which(Path(python).expanduser(), path=environ.get("PATH"))
    if found is None:
        raise InputError(f"{python} is not a program; give the path of the python that has SGLang")
    return str(Path(found).absolute())  # not resolved: a venv's python is a link out of the venv


def _source_tree(given: Path) -> str:
    """Return the folder to put on PYTHONPATH for an SGLang checkout, or raise ``InputError``."""
    for folder in (given / "python", given, given.parent):
        if (folder / "sglang" / "launch_server.py").is_file() and (
            folder != given.parent or given.name == "sglang"
        ):
            return os.path.abspath(folder)  # noqa: PTH100 (without `..`, as Python's own path has it)
    raise InputError(
        f"{given} holds no SGLang source; give a checkout, with python/sglang/launch_server.py"
    )


def _git(path: str, *args: str) -> str:
    """Return the output of a git command in a folder, or "" if it fails or git is missing."""
    if shutil.which("git") is None:
        return ""
    argv = ["git", "--no-optional-locks", "-C", path, *args]  # or `status` would write the index
    done = subprocess.run(argv, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    return done.stdout.strip() if done.returncode == 0 else ""


def _commit(path: str) -> str | None:
    """Return the commit of the checkout that tracks this SGLang, with ``-dirty`` if it has changes.

    An SGLang in a venv that merely lies inside a checkout has none.
    """
    if not _git(path, "ls-files", "launch_server.py"):
        return None
    dirty = "-dirty" if _git(path, "status", "--porcelain", "--untracked-files=no", ".") else ""
    return _git(path, "rev-parse", "HEAD") + dirty
