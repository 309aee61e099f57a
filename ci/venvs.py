"""The venvs under ``.nox``: made by uv, pinned, and reused until their recipe changes."""

import ast
import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ci.bootstrap import ROOT, building, say, tools

VENVS = ROOT / ".nox"
CONSTRAINTS = ROOT / "ci" / "constraints"
PINS = CONSTRAINTS / "splitrig.txt"
_FLOWS = ROOT / "packages" / "flows" / "src" / "splitrig" / "flows" / "_builtin"
_NEWEST_PYTHON = (3, 13)  # that SGLang has wheels for


def flows() -> dict[str, str]:
    """Each flow's name and summary, read without importing anything."""
    return {
        path.stem: (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
        for path in sorted(_FLOWS.glob("[!_]*.py"))
    }


def uv(*args: str | Path) -> None:
    """Run uv, with its output on stderr, so that a command's JSON stands alone on stdout."""
    env = dict(os.environ)
    if index := env.get("PIP_INDEX_URL"):
        env.setdefault("UV_DEFAULT_INDEX", index)
    argv = [tools() / "uv", "--quiet", *args]
    if subprocess.run(argv, cwd=ROOT, env=env, stdout=sys.stderr).returncode:
        sys.exit("splitrig: uv failed; the cause is above")


def build(name: str, *installs: Sequence[str]) -> Path:
    """The ``bin`` folder of a venv that has had each ``uv pip install`` of ``installs``."""
    venv = VENVS / name
    pins = b"".join(path.read_bytes() for path in sorted(CONSTRAINTS.iterdir()))
    digest = hashlib.sha256(pins + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    with building(venv, json.dumps([str(ROOT), sys.version, digest, installs])) as stale:
        if stale:
            say(f"installing {venv.relative_to(ROOT)}; later runs reuse it")
            python = sys.executable if sys.version_info[:2] <= _NEWEST_PYTHON else "3.13"
            uv("venv", "--clear", "--no-project", "--python", python, venv)
            for install in installs:
                uv("pip", "install", "--python", venv, *install)
    return venv / "bin"


def pinned(pins: Path = PINS) -> list[str]:
    # Relative, because uv splits the value of this option at spaces.
    relative = str(pins.relative_to(ROOT))
    return ["--constraints", relative, "--build-constraints", relative]


def project(
    name: str, extras: Sequence[str] = (), groups: Sequence[str] = (), *, compile_all: bool = False
) -> Path:
    """A venv with this checkout installed, editable.

    Compiling all of an engine's 10 GB takes longer than a whole run, which imports a small part of
    it. So that is left to the first run, which the sessions allow to write bytecode.
    """
    wanted = ["--editable", f".[{','.join(extras)}]" if extras else "."]
    wanted += [f"--group={group}" for group in groups]
    if compile_all or not any(extra.startswith("engine") for extra in extras):
        wanted.append("--compile-bytecode")
    return build(name, [*pinned(), *wanted])


def light() -> Path:
    """splitrig without torch or SGLang."""
    return project("splitrig")


def fullest() -> Path:
    """The venv that knows most about engines, of those that exist."""
    for stamp in sorted(VENVS.glob("*/.splitrig-recipe"), key=os.path.getmtime, reverse=True):
        recipe = stamp.read_text()
        if json.dumps(str(ROOT)) in recipe and ".[engine" in recipe:
            return stamp.parent / "bin"
    return light()


def for_flow(flow: str, args: Sequence[str]) -> Path:
    """The venv of a flow under the profile that these arguments and this host give."""
    asked = subprocess.run(
        [light() / "python", "-P", ROOT / "ci" / "settle.py", flow, *args],
        stdout=subprocess.PIPE,
        check=True,
    )
    needs = json.loads(asked.stdout)
    if not needs or (needs["dry"] and not (VENVS / needs["venv"]).exists()):
        return light()  # a dry run is not worth installing SGLang for
    return project(needs["venv"], needs["extras"])


def repin() -> None:
    """Resolve the constraints files anew. They name no index."""
    compile_ = [
        "pip",
        "compile",
        "--no-header",
        "--no-annotate",
        "--upgrade",
        "--python-version=3.11",
    ]
    extras = [f"--extra={extra}" for extra in ("cuda", "engine", "ray")]
    groups = [
        f"--group={group}" for group in ("bench", "browser", "build", "lint", "test", "types")
    ]
    uv(*compile_, "pyproject.toml", *extras, *groups, "--output-file", PINS)
    uv(*compile_, "--group=bootstrap", "--output-file", CONSTRAINTS / "bootstrap.txt")
    uv(*compile_, "--group=slime-sglang", "--output-file", CONSTRAINTS / "slime-sglang.txt")
