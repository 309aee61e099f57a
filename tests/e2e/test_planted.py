"""The score of ``pd_conformance``: each planted bug must fail the scenario that it is for."""

import json

import pytest
from driving import finished
from planted_bugs import BUGS, plant

from splitrig.conformance._scenarios import SCENARIOS


def test_every_scenario_has_a_bug():
    assert {bug.scenario for bug in BUGS.values()} == SCENARIOS.keys()


@pytest.mark.planted
@pytest.mark.parametrize("name", BUGS)
def test_it_is_caught(tmp_path, name):
    bug = BUGS[name]
    flags = [
        f"--only={bug.scenario}",
        f"--configuration={bug.configuration}",
        "--shrink=0",
        *bug.flags,
    ]
    run = finished(tmp_path, "run", "pd_conformance", *flags, env=plant(tmp_path / "plugin", name))
    assert (run.process.returncode, run.result["error"]) == (1, None), run.stdout + run.stderr
    (red,) = [check for check in run.result["checks"] if check["ok"] is False]
    assert red["name"] == bug.scenario
    print(red["evidence"]["summary"])
    assert red["evidence"]["failures"]  # and not merely a trigger that was missed
    assert "planted_bug.py" not in "".join(
        log.read_text() for log in run.dir.glob("logs/**/*-0.log")
    )
    assert json.loads((run.dir / "replays" / f"{bug.scenario}.json").read_text())["steps"]
