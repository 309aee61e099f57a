import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from splitrig import probes
from splitrig.envhelpers import InputError
from splitrig.flows._cli import build_app


def splitrig(*arguments, **variables):
    environ = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | variables
    argv = [sys.executable, "-m", "splitrig.flows", *map(str, arguments)]
    return subprocess.run(argv, env=environ, capture_output=True, text=True)


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    monkeypatch.setenv("SPLITRIG_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("SPLITRIG_SIM_GPUS", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(*arguments, **variables):
        words = ["probe", "refusal", *map(str, arguments)]
        return CliRunner().invoke(build_app(), words, env=variables)

    return run


@pytest.mark.parametrize(
    ("allowed", "visible"),
    [("GPU-1", None), ("GPU-1", "GPU-2"), ("GPU-1", "GPU-1,GPU-2"), ("", "0"), ("1", "10")],
)
def test_the_guard_comes_before_anything_else(invoke, tmp_path, allowed, visible):
    run = invoke("--allow-device", allowed, "--out", tmp_path, CUDA_VISIBLE_DEVICES=visible)
    assert (run.exit_code, run.stdout) == (2, "")
    assert run.stderr.startswith("refusing:")
    assert not (tmp_path / "locks").exists()


@pytest.mark.parametrize("host", [{"SPLITRIG_SIM_GPUS": "2"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_without_a_real_gpu_nothing_is_green(tmp_path, host):
    out = tmp_path / "result.json"
    out.write_text('{"ok": true}')
    run = splitrig("probe", "refusal", "--out", out, SPLITRIG_LOCK_DIR=str(tmp_path / "l"), **host)
    assert (run.returncode, run.stdout) == (3, "")
    assert "GPU" in run.stderr
    assert json.loads(out.read_text())["ok"] is False


@pytest.mark.parametrize("name", ["", "missing/result.json"])
def test_an_unwritable_out_is_refused_before_the_run(invoke, tmp_path, name):
    run = invoke("--out", tmp_path / name)
    assert run.exit_code == 2
    assert "cannot write" in run.stderr


@pytest.mark.parametrize("ok", [True, False])
def test_output_and_status(invoke, monkeypatch, tmp_path, ok):
    result = {"ok": ok, "cases": [{"case": "accepted", "ok": ok}], "device": "a GPU"}

    def probe_refusals(lease, handoff, on_case):
        if on_case:
            on_case(*result["cases"])
        return result

    monkeypatch.setattr(probes, "probe_refusals", probe_refusals)
    run = invoke("--out", tmp_path / "out.json", "--allow-device", "0", CUDA_VISIBLE_DEVICES="0")
    assert run.exit_code == (0 if ok else 1)
    assert run.stdout == f"{json.dumps(*result['cases'])}\nRESULT {json.dumps(result)}\n"
    assert (tmp_path / "out.json").read_text() == json.dumps(result, indent=1) + "\n"
    assert json.loads(invoke("--json").stdout) == result


def test_a_hand_off_that_is_not_there_is_refused_before_the_lease(invoke, tmp_path):
    run = invoke("--handoff", tmp_path / "mine.py:Mine")
    assert isinstance(run.exception, InputError)
    assert "there is no file" in str(run.exception)
    assert not (tmp_path / "locks").exists()


def test_the_users_hand_off_is_probed_and_cases_that_did_not_run_are_told(invoke, monkeypatch):
    def probe_refusals(lease, handoff, on_case):
        return {"ok": True, "cases": [{"case": "proxy_start", "ok": None, "not_run": handoff}]}

    monkeypatch.setattr(probes, "probe_refusals", probe_refusals)
    run = invoke("--handoff", "json:Mine")
    assert (run.exit_code, run.stderr) == (0, "proxy_start was not run: json:Mine\n")
