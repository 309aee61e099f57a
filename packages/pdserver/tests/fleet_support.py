"""What the tests of fleets, their fixture and the drop-in share."""

import subprocess
import sys
from xml.etree import ElementTree

from guardian_support import own_environ


def fleet_environ(tmp_path, **extra):
    kept = own_environ(tmp_path)
    return {k: v for k, v in kept.items() if not k.startswith(("SLIME_", "PYTEST_"))} | extra


def run_pytest(folder, source, *args, environ=None):
    """Run a user's test file. Gives each test's outcome and text, from the JUnit report."""
    (folder / "test_user.py").write_text(source)
    (folder / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")
    command = [sys.executable, "-m", "pytest", "-p", "splitrig.pdserver._fleet.pytest_plugin"]
    done = subprocess.run(
        [*command, "--strict-markers", "--junitxml=report.xml", "--basetemp=tmp", *args],
        cwd=folder,
        env=(environ or fleet_environ(folder)) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert (folder / "report.xml").exists(), done.stdout + done.stderr
    outcomes = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        marks = [mark for mark in case if mark.tag in ("failure", "error", "skipped")]
        before, text = outcomes.get(case.get("name"), ("", ""))
        outcome = before + ("+".join(mark.tag for mark in marks) or "passed")
        outcomes[case.get("name")] = outcome, text + "".join(mark.text or "" for mark in marks)
    return outcomes
