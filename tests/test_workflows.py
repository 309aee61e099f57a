"""The shipped workflows, and the jobs that the matrix gives them."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from flow_support import enter_project, splitrig

from splitrig.flows._cli.ci_jobs import matrix
from splitrig.flows._core import preflight as settle
from splitrig.flows._core.discovery import find_flow
from splitrig.flows._runner import jobs_for

ROOT = Path(__file__).parents[1]
OURS = sorted(ROOT.glob(".github/workflows/*"))
ALL = [*OURS, *ROOT.glob("examples/.github/workflows/*")]
GATE = ROOT / "examples/fork/splitrig.yml"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)


def test_no_pull_request_reaches_a_self_hosted_runner():
    from_forks = [text for path in OURS if "pull_request" in (text := path.read_text())]
    assert len(from_forks) == 1 < len(OURS)
    assert set(re.findall(r"runs-on: (.*)", from_forks[0])) == {"ubuntu-24.04"}


def test_each_action_is_pinned_to_one_commit_everywhere():
    uses = {
        it for path in (*ALL, GATE) for it in re.findall(r"uses: (\S+)@(\S+)", path.read_text())
    }
    assert len(uses) == len(dict(uses))
    assert all(re.fullmatch("[0-9a-f]{40}", commit) for _, commit in uses)


@pytest.mark.parametrize("path", ALL, ids=lambda path: path.name)
def test_a_job_installs_and_prepares_before_it_runs(path):
    calls = [line for line in path.read_text().splitlines() if '"${args[@]}"' in line]
    install, prepare, _ = calls
    assert "--install-only" in install
    assert 'prepare-models --flow "$SESSION"' in prepare


def test_preparing_takes_a_jobs_own_flags():
    (job,) = matrix(["elastic_ep"], [], 0, 0)["include"]
    done = splitrig("prepare-models", "--flow", job["session"], *job["args"], "--shape=4-6")
    assert done.status == 0, done.stderr


def test_the_matrix_passes_on_the_flags_of_the_gate():
    flags = shlex.split(re.search(r"pd_conformance --profile cpu (.*)", GATE.read_text())[1])
    done = splitrig("matrix", "--flow=pd_conformance", "--profile=cpu", "--", *flags)
    (job,) = json.loads(done.stdout)["include"]
    assert job["args"] == ["--profile=cpu", *flags]
    refused = splitrig("matrix", "--flow=pd_smoke", "--", *flags)
    assert (refused.status, "--against" in refused.stderr) == (2, True)


def test_a_job_outlasts_its_wait_for_gpus():
    for job in matrix([], [], 1, None)["include"]:
        flow = find_flow(job["session"])
        waits = flow.flags()["lease_timeout"].default + 3600 * flow.serves
        assert job["timeout"] > flow.minutes + waits / 60


@pytest.mark.parametrize(
    ("gib", "flow", "flags", "lack"),
    [
        *((7.7, it, {}, "") for it in ("pd_smoke", "pd_conformance", "pd_faults", "elastic_pd")),
        (7.7, "pd_smoke", {"decode": 2}, ""),
        (7.7, "external_pd", {"learn": True}, ""),
        (7.7, "external_pd", {"engine": "sim"}, ""),
        (15.6, "external_pd", {}, ""),
        (7.7, "external_pd", {}, "needs 16 GB of memory to train, and has 8: the built-in"),
        (7.7, "pd_smoke", {"decode": 3}, "needs 16 GB"),
        (7.7, "pd_smoke", {"launch": "stock"}, "needs 16 GB"),
        (3.8, "pd_smoke", {}, "needs 8 GB"),
    ],
)
def test_what_fits_a_hosted_runner(monkeypatch, gib, flow, flags, lack):
    monkeypatch.setattr(settle, "cgroup_limit", lambda: None)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gib * 2**30))
    (job,) = jobs_for(find_flow(flow), {"profile": "cpu", **flags}, {})
    missing = " and ".join(settle.lacks(job))
    assert missing.startswith(lack) if lack else not missing
