"""splitrig as users install it: outside the checkout, from a wheel or from git, by pip or by uv.

What is installed is the last commit, so commit first.
"""

import ensurepip
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from driving import ROOT, finished

pytestmark = pytest.mark.install

PARTS = sorted(path.name for path in (ROOT / "packages").iterdir())
PINS = ROOT / "ci" / "constraints" / "splitrig.txt"
UV = (sys.executable, "-m", "uv")
# The pip that `python -m venv` would install. It runs from its wheel.
PIP = (sys.executable, next(Path(ensurepip.__path__[0]).glob("_bundled/pip-*.whl")) / "pip")


def call(*argv, cwd, check=True, **env):
    argv, env = list(map(str, argv)), {**os.environ, **env}
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout[-2000:] + done.stderr[-2000:]
    return done


class Venv:
    """A new, empty venv in ``folder``, and the command that installs into it."""

    def __init__(self, folder, installer):
        self.folder, self.installer, self.path = folder, installer, folder / "venv"
        call(sys.executable, "-m", "venv", "--without-pip", self.path, cwd=folder)
        shutil.copy(PINS, folder / "pins.txt")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.path)

    def install(self, *args, by=None, check=True):
        command = {
            "pip": (*PIP, "--python", self.path, "install", "--no-compile"),
            "uv": (*UV, "pip", "install", "--python", self.path),
        }[by or self.installer]
        return call(
            *command, "--quiet", "--constraint=pins.txt", *args, cwd=self.folder, check=check
        )

    def python(self, code):
        return call(self.path / "bin" / "python", "-c", code, cwd=self.folder).stdout

    def passes(self, folder, *args):
        run = finished(folder, "run", *args, "--profile=cpu", command=[self.path / "bin/splitrig"])
        assert run.process.returncode == 0, run.stdout + run.stderr
        assert (run.dir / "report.html").stat().st_size
        return run


def installed(venv):
    folders = list(map(str, venv.glob("lib/python*/site-packages")))
    return {d.name.lower(): d for d in importlib.metadata.distributions(path=folders)}


def ours(venv):
    return {n: d.version for n, d in installed(venv.path).items() if n.startswith("splitrig")}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    call("git", "clone", "--quiet", ROOT, "splitrig", cwd=folder)
    return folder / "splitrig"


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from the source distribution, so that both are shown to be whole."""
    folder = tmp_path_factory.mktemp("dist")
    call(*UV, "build", "--python", sys.executable, "--out-dir", folder, clone, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(params=["pip", "uv"])
def venv(request, tmp_path):
    with Venv(tmp_path, request.param) as made:
        yield made


@pytest.fixture(scope="module")
def engine_venv(wheel, tmp_path_factory):
    """The wheel with its engine.

    uv links the engine's 10 GB from its cache, where pip would unpack them for minutes. pip then
    installs splitrig itself, and so resolves the same requirements by its own rules.
    """
    with Venv(tmp_path_factory.mktemp("engine"), "uv") as made:
        wanted = f"splitrig[engine] @ {wheel.as_uri()}"
        made.install(wanted)
        call(*UV, "pip", "uninstall", "--python", made.path, "splitrig", cwd=made.folder)
        made.install(wanted, by="pip")
        yield made


def test_the_wheel_runs_external_pd_on_real_sglang(engine_venv, tmp_path):
    run = engine_venv.passes(tmp_path, "external_pd")
    assert run.result["simulated"] is False
    assert str(engine_venv.path) in run.result["hosts"][0]["sglang"]["path"]


def test_the_wheel_runs_a_users_flow_on_real_sglang(engine_venv, clone, tmp_path):
    folder = shutil.copytree(clone / "examples", tmp_path / "repository")
    run = engine_venv.passes(folder, "ci/flows.py:comes_back", "--victim", "decode-1")
    assert run.checks == {"same_tokens": True, "nothing_left": True}
    assert run.result["simulated"] is False
    assert str(engine_venv.path) in run.result["hosts"][0]["sglang"]["path"]
    assert [event["name"] for event in run.events("process")].count("decode-1") == 2


def sources(clone, part="*"):
    listed = call("git", "ls-files", f"packages/{part}/src/*", cwd=clone).stdout
    return {path.partition("/src/")[2] for path in listed.splitlines()}


def packed(wheel):
    with zipfile.ZipFile(wheel) as built:
        return {name for name in built.namelist() if name.startswith("splitrig/")}


def test_the_wheels_hold_every_source_file(wheel, clone, tmp_path):
    """The stubs and the profiles among them, which are read at run time."""
    assert {"splitrig/flows/__init__.pyi", "splitrig/flows/_core/profiles.toml"} < packed(wheel)
    assert packed(wheel) == sources(clone)
    for part in PARTS:
        build = ("build", "--python", sys.executable, "--out-dir", tmp_path / part)
        call(*UV, *build, clone / "packages" / part, cwd=tmp_path)
        (built,) = (tmp_path / part).glob("*.whl")
        assert packed(built) == sources(clone, part)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_each_way_installs_the_wheels_files_and_they_run(venv, source, clone, wheel, tmp_path):
    """So what real SGLang shows of the wheel holds for each."""
    # pip 23 takes a git URL only with a host.
    host = "localhost" if venv.installer == "pip" else ""
    git = clone.as_uri().replace("file://", f"git+file://{host}")
    venv.install(f"splitrig @ {wheel.as_uri() if source == 'wheel' else git}")
    files = {str(file): file for file in installed(venv.path)["splitrig"].files}
    with zipfile.ZipFile(wheel) as built:
        names = [name for name in built.namelist() if not name.endswith("/RECORD")]
        assert [name for name in names if files[name].read_binary() != built.read(name)] == []
    assert {name for name in files if name.startswith("splitrig/")} <= set(names)
    assert venv.passes(tmp_path, "external_pd", "--engine=sim").result["simulated"] is True


def siblings(part):
    """The part and all that it needs of ours."""
    project = tomllib.loads((ROOT / "packages" / part / "pyproject.toml").read_text())["project"]
    ours = [need for need in project["dependencies"] if need.startswith("splitrig-")]
    return {part}.union(*(siblings(need.partition("==")[0].partition("-")[2]) for need in ours))


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    """A folder of wheels that have our names, at our version and at a later one."""
    folder = tmp_path_factory.mktemp("strangers")
    for part in PARTS:
        for version in ("0.1.0", "99"):
            name = f"splitrig_{part}-{version}"
            with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w") as built:
                metadata = f"Metadata-Version: 2.1\nName: splitrig-{part}\nVersion: {version}\n"
                built.writestr(f"{name}.dist-info/METADATA", metadata)
                built.writestr(
                    f"{name}.dist-info/WHEEL",
                    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                )
                built.writestr(f"{name}.dist-info/RECORD", "")
    return folder


@pytest.mark.parametrize("part", PARTS)
def test_each_part_installs_with_only_its_siblings(venv, part, clone, strangers, tmp_path):
    wanted = siblings(part)
    venv.install("--find-links", strangers, *(clone / "packages" / name for name in wanted))
    assert ours(venv) == {f"splitrig-{name}": "0.1.0+src" for name in wanted}
    assert "torch" not in installed(venv.path)
    venv.python(f"from splitrig.{part} import *")
    if part == "flows":
        venv.passes(tmp_path, "external_pd", "--engine=sim")


def test_a_part_alone_never_takes_a_strangers_sibling(venv, clone, strangers):
    done = venv.install("--find-links", strangers, clone / "packages" / "pdserver", check=False)
    if venv.installer == "pip":  # it cannot find the siblings, and must say so
        assert (ours(venv), "0.1.0+src" in done.stderr) == ({}, True)
    else:  # it follows the workspace
        assert set(ours(venv).values()) == {"0.1.0+src"}


def nox(clone, folder, *args, **env):
    """``ci/nox``, called from ``folder``, which also gets the venvs."""
    return call(sys.executable, clone / "ci/nox", f"--envdir={folder}", *args, cwd=folder, **env)


def test_a_flows_venv_is_noxs_own(clone, tmp_path):
    venv, flow = tmp_path / "pd_smoke", ("-s", "pd_smoke", "--", "--engine=sim", "--profile=cpu")
    first = nox(clone, tmp_path, "--install-only", *flow)
    assert "Installed" in first.stderr
    assert "sglang" not in installed(venv)
    assert not (tmp_path / "runs").exists()

    # With no network and no cache, uv could install nothing.
    second = nox(clone, tmp_path, *flow, "--json", UV_OFFLINE="1", UV_NO_CACHE="1")
    assert json.loads(second.stdout)["verdict"] == "pass"
    assert (tmp_path / "runs" / "latest" / "result.json").exists()

    call(*UV, "pip", "uninstall", "--python", venv, "pyarrow", cwd=tmp_path)
    for flag, mended in (("-R", False), ("--no-install", False), ("-r", True)):
        nox(clone, tmp_path, flag, "--install-only", *flow)
        assert ("pyarrow" in installed(venv)) is mended

    (venv / "stray").touch()
    nox(clone, tmp_path, "--reuse-venv=never", "--install-only", *flow)
    assert not (venv / "stray").exists()


def test_a_flows_venv_gets_its_engine_in_place_of_the_other(clone, tmp_path):
    venv, flow = tmp_path / "pd_smoke", ("--install-only", "-s", "pd_smoke", "--", "--profile=cpu")
    nox(clone, tmp_path, *flow, "--dry-run")
    assert "sglang" not in installed(venv)
    extras = tomllib.loads((clone / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for_cuda = set(extras["engine-cuda"]) - set(extras["engine"])
    call(*UV, "pip", "install", "--python", venv, "--no-deps", *for_cuda, cwd=tmp_path)

    nox(clone, tmp_path, *flow)
    found = installed(venv)
    (mooncake,) = (name for name in found if name.startswith("mooncake"))
    assert mooncake.endswith("non-cuda")
    assert all(file.locate().exists() for file in found[mooncake].files)
    assert "sglang" in found
    nox(clone, tmp_path, *flow, UV_OFFLINE="1", UV_NO_CACHE="1")
    shutil.rmtree(venv)
