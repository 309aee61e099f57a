"""In the e2e, install and multi_host sessions, a skip fails and gives its reason."""

import shutil
import subprocess
import sys

import pytest
from driving import ROOT

SKIPS = {
    "in the test": "def test_it():\n    pytest.skip('no widget')",
    "by a mark": "@pytest.mark.skipif(True, reason='no widget')\ndef test_it():\n    pass",
    "in a fixture": (
        "@pytest.fixture\ndef widget():\n    pytest.skip('no widget')\n"
        "def test_it(widget):\n    pass"
    ),
    "of the file": "pytest.importorskip('widget', reason='no widget')",
}


def session(folder, mark):
    shutil.copy(ROOT / "conftest.py", folder)
    (folder / "pytest.ini").write_text(f"[pytest]\nmarkers = {mark}\n")
    for number, skip in enumerate(SKIPS.values()):
        code = f"import pytest\npytestmark = pytest.mark.{mark}\n{skip}\n"
        (folder / f"test_{number}.py").write_text(code)
    options = ["-m", mark, "-rN", "--continue-on-collection-errors", "--disable-plugin-autoload"]
    argv = [sys.executable, "-m", "pytest", *options]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("mark", ["e2e", "install", "multi_host"])
def test_each_kind_of_skip_fails_with_its_reason(tmp_path, mark):
    done = session(tmp_path, mark)
    assert done.returncode == 1
    assert done.stdout.count("this host is unfit: no widget") == len(SKIPS)
    assert "1 failed, 3 errors" in done.stdout


def test_other_sessions_may_skip(tmp_path):
    done = session(tmp_path, "device")
    assert (done.returncode, "4 skipped" in done.stdout) == (0, True)
