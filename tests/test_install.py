"""splitrig as users install it: outside the checkout, from a wheel or from git, by pip or by uv.

What is installed is the last commit, so commit first.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from driving import ROOT, finished

pytestmark = pytest.mark.install

PARTS = sorted(path.name for path in (ROOT / "packages").iterdir())
PINS = ROOT / "ci" / "constraints" / "splitrig.txt"


def call(*argv, cwd, check=True):
    done = subprocess.run(list(map(str, argv)), cwd=cwd, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout[-2000:] + done.stderr[-2000:]
    return done


def uv(*args, **options):
    return call(os.environ["SPLITRIG_TEST_UV"], *args, **options)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    call("git", "clone", "--quiet", ROOT, "splitrig", cwd=folder)
    return folder / "splitrig"


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from the source distribution, so that both are shown to be whole."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--python", sys.executable, "--out-dir", folder, clone, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(params=["pip", "uv"])
def install(request, tmp_path):
    """Installs into a new venv, ``tmp_path / "venv"``, which is removed afterwards."""
    seeded = [] if request.param == "pip" else ["--without-pip"]
    call(sys.executable, "-m", "venv", *seeded, "venv", cwd=tmp_path)
    shutil.copy(PINS, tmp_path / "pins.txt")

    def run(*args, check=True):
        args = ("--quiet", "--constraint", "pins.txt", *args)
        if request.param == "pip":
            return call("venv/bin/pip", "install", "--no-compile", *args, cwd=tmp_path, check=check)
        return uv("pip", "install", "--python", "venv", *args, cwd=tmp_path, check=check)

    run.installer = request.param
    yield run
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_bundle_runs_external_pd(install, source, clone, wheel, tmp_path):
    """Each installer and each source meets real SGLang once; the other two pairs, the simulator."""
    real = (install.installer, source) in {("pip", "wheel"), ("uv", "git")}
    # pip 23 takes a git URL only with a host.
    host = "localhost" if install.installer == "pip" else ""
    git = clone.as_uri().replace("file://", f"git+file://{host}")
    url = wheel.as_uri() if source == "wheel" else git
    install(f"splitrig{'[engine]' if real else ''} @ {url}")
    run = run_installed(tmp_path, "sglang" if real else "sim")
    assert run.result["simulated"] is not real
    assert (run.dir / "report.html").stat().st_size
    if real:
        assert str(tmp_path / "venv") in run.result["hosts"][0]["sglang"]["path"]


def run_installed(folder, engine):
    run = finished(
        *(folder, "run", "external_pd", "--profile=cpu", f"--engine={engine}"),
        command=[folder / "venv" / "bin" / "splitrig"],
    )
    assert run.process.returncode == 0, run.stdout + run.stderr
    return run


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


def installed(tmp_path):
    code = (
        "import importlib.metadata as m, json\n"
        "print(json.dumps({d.name.lower(): d.version for d in m.distributions()}))"
    )
    return json.loads(call("venv/bin/python", "-c", code, cwd=tmp_path).stdout)


@pytest.mark.parametrize("part", PARTS)
def test_each_part_installs_with_only_its_siblings(install, part, clone, strangers, tmp_path):
    wanted = siblings(part)
    install("--find-links", strangers, *(clone / "packages" / name for name in wanted))
    found = installed(tmp_path)
    ours = {name: version for name, version in found.items() if name.startswith("splitrig")}
    assert ours == {f"splitrig-{name}": "0.1.0+src" for name in wanted}
    assert "torch" not in found
    call("venv/bin/python", "-c", f"from splitrig.{part} import *", cwd=tmp_path)
    if part == "flows":
        run_installed(tmp_path, "sim")


def test_a_part_alone_never_takes_a_strangers_sibling(install, clone, strangers, tmp_path):
    done = install("--find-links", strangers, clone / "packages" / "pdserver", check=False)
    ours = {v for name, v in installed(tmp_path).items() if name.startswith("splitrig")}
    if install.installer == "pip":  # it cannot find the siblings, and must say so
        assert (ours, "0.1.0+src" in done.stderr) == (set(), True)
    else:  # it follows the workspace
        assert ours == {"0.1.0+src"}
