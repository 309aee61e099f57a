import json
import signal
import sys

import pytest
from guardian_support import CLEAN, eventually, identities, living, logged, own_environ

from splitrig.envhelpers import Guardian, InputError, UnfitError

SERVER = """
import json, os, subprocess, sys, tempfile, time
import heavy
print(json.dumps({
    "name": __name__, "argv": sys.argv[1:], "cwd": os.getcwd(), "loader": heavy.LOADER,
    "env": [os.environ.get(name) for name in ("ONLY_TEMPLATE", "ONLY_FORK")],
    "leads": os.getsid(0) == os.getpid(), "tmp": tempfile.gettempdir(),
    "fds": len(os.listdir("/proc/self/fd")),
}), flush=True)
if sys.argv[1] == "serve":
    subprocess.run("(setsid sleep 300 &)", shell=True)
    print("up", flush=True)
    time.sleep(300)
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def guardian(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "heavy.py").write_text(
        "import os, tempfile\nLOADER = os.getpid()\ntempfile.gettempdir()"
    )
    with Guardian(0.1, own_environ(tmp_path, PYTHONPATH=str(tmp_path))) as guardian:
        yield guardian


def server(*arguments):
    return [sys.executable, "-m", "server", *arguments]


def test_a_fork_differs_from_a_plain_start_only_in_who_did_the_import(guardian, tmp_path):
    template = guardian.lease().preload("t", sys.executable, ["heavy"], {"ONLY_TEMPLATE": "1"})
    env = {"ONLY_FORK": "1", "TMPDIR": str(tmp_path)}
    seen = []
    for source in (None, template, template):
        with guardian.lease(ports=1) as lease:
            log = tmp_path / f"log{len(seen)}"
            assert lease.spawn("s", server("4", "a b"), env, log, tmp_path, source).wait(30) == 4
        seen.append(json.loads(log.read_text()))
    assert [view.pop("loader") == template.process.pid for view in seen] == [False, True, True]
    assert seen[0] == seen[1] == seen[2]
    assert seen[0]["env"] == [None, "1"]


def test_a_fork_has_the_variables_that_the_imports_set(guardian, tmp_path):
    (tmp_path / "setup.py").write_text("import os\ndef call(): os.environ['ONLY_TEMPLATE'] = 'set'")
    lease, log = guardian.lease(), tmp_path / "log"
    template = lease.preload("t", sys.executable, ["setup:call"])
    assert lease.spawn("s", server("0"), log=log, template=template).wait(30) == 0
    assert json.loads(log.read_text())["env"] == ["set", None]


def test_a_fork_has_an_exact_tree_that_is_not_the_templates(guardian, tmp_path):
    home, lease = guardian.lease(), guardian.lease()
    template = home.preload("t", sys.executable, ["heavy"])
    forks = [lease.spawn(n, server("serve"), log=tmp_path / n, template=template) for n in "ab"]
    for fork in forks:
        logged(fork, "up")
        eventually(lambda fork=fork: len(fork.pids()) == 2)
    first, second = (identities(fork.pids()) for fork in forks)
    assert template.process.pids() == [template.process.pid]
    forks[0].stop()
    assert (forks[0].poll(), living(first)) == (-signal.SIGTERM, [])
    assert home.release().remains() == CLEAN
    assert living(second) == second
    with pytest.raises(InputError, match="template"):
        lease.spawn("late", server("0"), template=template)
    assert lease.release().remains() == CLEAN
    assert living(second) == []


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("import os; os._exit(1)", "ended before"),
        (
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
            "2 threads",
        ),
        (
            "import pathlib; pathlib.Path.readlink = lambda _: '/dev/kfd'",
            "opened /dev/kfd",
        ),
        (
            "import ctypes, types\n"
            "ctypes.CDLL = lambda *_: types.SimpleNamespace(cuDeviceGetCount=lambda _: 0)",
            "started CUDA",
        ),
    ],
)
def test_a_template_that_is_unsafe_to_fork_says_why(guardian, tmp_path, source, reason):
    (tmp_path / "unsafe.py").write_text(source)
    lease = guardian.lease()
    template = lease.preload("t", sys.executable, ["unsafe"], log=tmp_path / "log")
    with pytest.raises(UnfitError, match=reason):
        lease.spawn("s", server("0"), template=template)
    with pytest.raises(InputError, match="-m MODULE"):
        lease.spawn("s", ["true"], template=template)


def test_a_template_whose_imports_hang_is_stopped(guardian, tmp_path, monkeypatch):
    monkeypatch.setattr("splitrig.envhelpers._leases.lease._IMPORT_SECONDS", 0.1)
    (tmp_path / "stuck.py").write_text("import signal; signal.pause()")
    lease = guardian.lease()
    template = lease.preload("t", sys.executable, ["stuck"], {"PYTHONPATH": str(tmp_path)})
    with pytest.raises(UnfitError, match="t was still importing"):
        lease.spawn("s", server(), template=template)
    assert template.process.poll() == -signal.SIGTERM
