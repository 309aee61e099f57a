import json
import os
import subprocess
import sys

import pytest

from splitrig.flows._builtin.refusal_probe import Case, refusal_probe


def run_flow(tmp_path, *arguments, **variables):
    argv = [sys.executable, "-m", "splitrig.flows", "run", "refusal_probe", "--json", *arguments]
    run = subprocess.run(
        [*argv, "--runs-dir", tmp_path / "runs"],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
    )
    return run.returncode, json.loads(run.stdout)


def test_simulated_gpus_serve_a_dry_run_and_never_a_verdict(tmp_path):
    host = {"SPLITRIG_SIM_GPUS": "1", "SPLITRIG_LOCK_DIR": str(tmp_path / "locks")}
    status, plan = run_flow(tmp_path, "--dry-run", **host)
    assert (status, [process["name"] for process in plan["processes"]]) == (
        0,
        list(refusal_probe.checks),
    )
    status, result = run_flow(tmp_path, **host)
    assert (status, result["verdict"]) == (3, "unfit")


def test_a_failed_case_fails_its_check_with_its_problems():
    case = {
        "case": "accepted_released",
        "ok": False,
        "region_held": None,
        "problems": ["unmap was left out"],
    }
    finding = refusal_probe.checks["accepted_released"]([Case(case)])
    assert (finding.ok, finding.summary) == (False, "unmap was left out")


@pytest.mark.device
def test_the_flow_passes_on_a_gpu(tmp_path):
    status, result = run_flow(tmp_path)
    verdicts = {check["name"]: check["ok"] for check in result["checks"]}
    assert verdicts == dict.fromkeys([*refusal_probe.checks, "nothing_left"], True)
    assert (status, result["simulated"]) == (0, False)
