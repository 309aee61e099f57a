# /// script
# requires-python = ">=3.11"
# dependencies = ["nox>=2026.10.20", "uv>=0.13"]
# ///
"""Sessions. Run them with ``ci/nox``, or with a nox of your own; ``-l`` lists them."""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import nox
import nox.command

sys.path.insert(0, str(Path(__file__).parent))

from ci import benchmarks, pins, releases, venvs

nox.needs_version = ">=2025.2.9"  # the first to read the header above, and so to fetch uv
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "types", "tests", "slow"]

PYTHON = None if sys.version_info < (3, 14) else "3.13"  # the newest that SGLang has wheels for
_PARALLEL = ("--numprocesses=auto", "--maxprocesses=8")
release_pythons: dict[str, str] = {}


def run(session: nox.Session, *argv: str | Path, **env: str) -> None:
    """Run a command in a session, so that it cleans up if nox is interrupted or killed.

    splitrig's guardian watches nox's pid. SIGINT may have reached nox alone, so the command soon
    gets TERM, and then has time to write its record. The interrupt is raised again at the end,
    because nox would forget it if the command passed meanwhile.
    """
    env |= {"SPLITRIG_OWNER_PID": str(os.getpid()), **venvs.KEEP_BYTECODE}
    interrupts: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        """Note the interrupt, and raise KeyboardInterrupt as usual."""
        interrupts.append(number)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        session.run(*argv, env=env, stderr=None, interrupt_timeout=2, terminate_timeout=60)
    finally:
        signal.signal(signal.SIGINT, before)
    if interrupts:
        raise KeyboardInterrupt


def flow_session(name: str) -> None:
    """Define the session that installs what the flow ``name`` needs, and runs it."""

    def flow(session: nox.Session) -> None:
        venvs.for_flow(session, name)
        session.chdir(session.invoked_from)
        run(session, "splitrig", "run", name, *session.posargs)

    flow.__doc__ = f"Run the flow {name}. `-- --help` lists its flags."
    nox.session(name=name, python=PYTHON)(flow)


for name in venvs.FLOWS:
    flow_session(name)


@nox.session(python=PYTHON)
def splitrig(session: nox.Session) -> None:
    """Run any splitrig command, without torch or SGLang: `-- devices`."""
    venvs.checkout(session)
    session.chdir(session.invoked_from)
    run(session, "splitrig", *(session.posargs or ["--help"]))


@nox.session(python=PYTHON)
def tests(session: nox.Session) -> None:
    """Run the quick tests, which need no torch, model or GPU."""
    venvs.checkout(session, groups=["test"])
    run(session, "pytest", "-q", *_PARALLEL, *session.posargs)


@nox.session(python=PYTHON)
def slow(session: nox.Session) -> None:
    """Run the manual's commands, and the longest tests on the simulator."""
    venvs.checkout(session, groups=["test"])
    run(session, "pytest", "-q", "-m", "slow", *_PARALLEL, *session.posargs)


@nox.session(python=PYTHON)
def lint(session: nox.Session) -> None:
    """Check all code with ruff, and check the direction of imports."""
    venvs.checkout(session, groups=["lint"])
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    run(session, "lint-imports")


@nox.session(python=PYTHON)
def types(session: nox.Session) -> None:
    """Check the source with strict mypy."""
    venvs.checkout(session, groups=["types"])
    run(session, "mypy")


@nox.session(python=PYTHON, reuse_venv=False)
def examples(session: nox.Session) -> None:
    """Run a copy of examples/ on the simulator, with splitrig installed from a wheel."""
    with tempfile.TemporaryDirectory(prefix="splitrig-examples-") as scratch:
        folder = Path(scratch)
        session.env.update(pins.index(os.environ))
        build = ["--quiet", "--wheel", f"--build-constraint={pins.PINS}", f"--out-dir={folder}"]
        session.run("uv", "build", *build)
        (wheel,) = folder.glob("*.whl")
        tools = [*pins.pinned(pins.BOOTSTRAP_PINS), "nox", "uv", "pytest"]
        venvs.install(session, *pins.pinned(pins.PINS), *tools, str(wheel))
        session.env.update(
            SPLITRIG_URL=wheel.as_uri(),
            UV_CONSTRAINT=str(shutil.copy(pins.PINS, folder)),
            SPLITRIG_SIM_GPUS="4",
            SPLITRIG_LOCK_DIR=str(folder / "locks"),
        )
        left_out = shutil.ignore_patterns(".nox", "runs")
        with session.chdir(shutil.copytree("examples", folder / "repository", ignore=left_out)):
            on_cpu = ["--engine=sim", "--profile=cpu"]
            run(session, "splitrig", "run", "ci/flows.py:comes_back", "--victim=decode-1", *on_cpu)
            run(session, "splitrig", "run", "comes_back", "--engine=sim", "--profile=nightly")
            run(session, "splitrig", "matrix", "--flow=comes_back", "--profile=nightly")
            run(session, "pytest", "-q", "--pd-engine=sim")
            run(session, "nox", "-s", "comes_back", "--", *on_cpu)


@nox.session(python=PYTHON)
def e2e(session: nox.Session) -> None:
    """Test against real SGLang on a CPU, also with planted faults."""
    venvs.checkout(session, ["engine", "ray"], ["browser", "test"])
    run(session, "pytest", "-m", "e2e", "--timeout=1500", *session.posargs)


@nox.session(python=PYTHON)
def planted(session: nox.Session) -> None:
    """Plant our own bugs in real SGLang, then random ones. `-- score [FLAGS]` does the latter."""
    venvs.checkout(session, ["engine"], ["test"])
    scoring = session.posargs[:1] == ["score"]
    if not scoring:
        run(session, "pytest", "-v", "-m", "planted", "--timeout=900", *session.posargs)
    if scoring or not session.posargs:
        run(session, "splitrig", "run", "tests/score/flow.py:score", *session.posargs[1:])


@nox.session(python=PYTHON)
def slime(session: nox.Session) -> None:
    """Test against real slime and Megatron-LM on a CPU. CONTRIBUTING.md names the checkouts."""
    venvs.checkout(session, ["engine", "slime-cpu"], ["test"])
    run(session, "pytest", "-v", "-m", "slime", "--timeout=1500", *session.posargs)


@nox.session(python=PYTHON)
def multi_host(session: nox.Session) -> None:
    """Test real SGLang across two Ray nodes, each in a network namespace."""
    venvs.checkout(session, ["engine", "ray"], ["test"])
    run(session, "pytest", "-m", "multi_host", "--timeout=1500", *session.posargs)


@nox.session(python=PYTHON)
def device(session: nox.Session) -> None:
    """Run the tests that need a real NVIDIA GPU, among them every serving flow."""
    venvs.checkout(session, ["cuda", "engine-cuda"], ["test"])
    run(session, "pytest", "-m", "device", "--timeout=900", *session.posargs)


@nox.session(python=PYTHON)
@nox.parametrize("version", list(releases.INSTALLS), ids=list(releases.INSTALLS))
def sglang(session: nox.Session, version: str) -> None:
    """Install one SGLang release, for `contracts`."""
    for step in releases.INSTALLS[version]:
        venvs.install(session, *step)
    release_pythons[version] = str(Path(session.bin, "python"))


@nox.session(python=PYTHON, requires=["sglang"])
def contracts(session: nox.Session) -> None:
    """Give every plan to the real argument parser of each known SGLang release."""
    venvs.checkout(session, groups=["test"])
    pythons = json.dumps(release_pythons)
    run(session, "pytest", "-m", "contracts", *session.posargs, SPLITRIG_TEST_RELEASES=pythons)


@nox.session(python=PYTHON)
def install(session: nox.Session) -> None:
    """Install splitrig outside the checkout, as users do, and run it there."""
    venvs.checkout(session, groups=["test"])
    venvs.install(session, *pins.pinned(pins.BOOTSTRAP_PINS), "uv")
    tests = ["-m", "install", "--timeout=3600", *session.posargs]
    run(session, "pytest", *tests, **pins.index(os.environ))


@nox.session(python=PYTHON)
def bench(session: nox.Session) -> None:
    """Run the benchmarks. `-- NAME [ARGS]` runs one script of tests/benchmarks."""
    scripts = benchmarks.chosen(session.posargs)
    session.env["UV_COMPILE_BYTECODE"] = "1"  # or whichever side runs first would pay for it
    engine = "engine-cuda" if "gpu_start" in session.posargs[:1] else "engine"
    venvs.checkout(session, [engine, "ray"], ["bench", "test"])
    missed = []
    for script in scripts:
        try:
            run(session, "python", *script)
        except nox.command.CommandFailed:
            missed.append(Path(script[0]).name)
    if missed:
        session.error(f"failed, or missed a target: {', '.join(missed)}")
