"""Sessions. Run them with ``ci/nox``, or with a nox of your own; ``-l`` lists them."""

import json
import os
import sys
from pathlib import Path

import nox
import nox.command

sys.path.insert(0, str(Path(__file__).parent))

from ci import benchmarks, bootstrap, releases, venvs

nox.options.default_venv_backend = "none"  # ci/venvs.py makes them: a flow's depends on the host
nox.options.sessions = ["lint", "types", "tests"]


def run(session: nox.Session, *argv: str | Path, **env: str) -> None:
    # Should nox be killed, splitrig's guardian sees it. On Ctrl-C, give it time to write a record.
    env["SPLITRIG_OWNER_PID"] = str(os.getpid())
    env["PYTHONDONTWRITEBYTECODE"] = ""  # or each run would compile SGLang anew
    session.run(*map(str, argv), env=env, interrupt_timeout=60, terminate_timeout=10)


def flow_session(name: str, summary: str) -> None:
    def flow(session: nox.Session) -> None:
        session.chdir(session.invoked_from)
        splitrig = venvs.for_flow(name, session.posargs) / "splitrig"
        run(session, splitrig, "run", name, *session.posargs)

    flow.__doc__ = summary
    nox.session(name=name)(flow)


for name, summary in venvs.flows().items():
    flow_session(name, summary)


@nox.session
def tests(session: nox.Session) -> None:
    """The quick tests: no torch, no model, no GPU."""
    pytest = venvs.project("tests", groups=["test"]) / "pytest"
    run(session, pytest, "-q", "--numprocesses=auto", "--maxprocesses=8", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and the direction of imports."""
    tools = venvs.project("lint", groups=["lint"])
    run(session, tools / "ruff", "check")
    run(session, tools / "ruff", "format", "--check")
    run(session, tools / "lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    run(session, venvs.project("types", groups=["types"]) / "mypy")


@nox.session
def e2e(session: nox.Session) -> None:
    """Real SGLang on a CPU, with planted faults."""
    pytest = venvs.project("e2e", ["engine", "ray"], ["browser", "test"]) / "pytest"
    run(session, pytest, "-m", "e2e", "--timeout=1500", *session.posargs)


@nox.session
def multi_host(session: nox.Session) -> None:
    """Real SGLang across two Ray nodes, each in a network namespace."""
    pytest = venvs.project("multi_host", ["engine", "ray"], ["test"]) / "pytest"
    run(session, pytest, "-m", "multi_host", "--timeout=1500", *session.posargs)


@nox.session
def device(session: nox.Session) -> None:
    """The tests that need a real NVIDIA GPU."""
    pytest = venvs.project("device", ["cuda", "engine-cuda"], ["test"]) / "pytest"
    run(session, pytest, "-m", "device", "--timeout=900", *session.posargs)


@nox.session
def contracts(session: nox.Session) -> None:
    """Give every plan to the real argument parser of each known SGLang release."""
    pythons = json.dumps({version: str(path) for version, path in releases.interpreters().items()})
    pytest = venvs.project("tests", groups=["test"]) / "pytest"
    run(session, pytest, "-m", "contracts", *session.posargs, SPLITRIG_TEST_RELEASES=pythons)


@nox.session
def install(session: nox.Session) -> None:
    """Install splitrig outside the checkout, as users do, and run it there."""
    pytest = venvs.project("tests", groups=["test"]) / "pytest"
    uv = str(bootstrap.tools() / "uv")
    run(session, pytest, "-m", "install", "--timeout=3600", *session.posargs, SPLITRIG_TEST_UV=uv)


@nox.session
def bench(session: nox.Session) -> None:
    """Ratios to peers and floors. `-- NAME [ARGS]` runs one script of tests/benchmarks."""
    python = (
        venvs.project("bench", ["engine", "ray"], ["bench", "test"], compile_all=True) / "python"
    )
    missed = []
    for script in benchmarks.chosen(session.posargs):
        try:
            run(session, python, *script)
        except nox.command.CommandFailed:
            missed.append(Path(script[0]).name)
    if missed:
        session.error(f"failed, or missed a target: {', '.join(missed)}")
