"""The slime profile on a stand-in checkout and simulated engines. tests/e2e adds the real Ray."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet
import pytest
import slime_standin
from driving import Running, alive, eventually, finished
from guardian_support import own_environ
from hub_stub import stub_hub

from splitrig.envhelpers import UnfitError
from splitrig.flows._core.discovery import find_flow
from splitrig.flows._core.runner import jobs_for
from splitrig.flows._trainers.slime import assets, flag_check


def train(folder, *args, **variables):
    options, env = slime_standin.write(folder)
    env |= slime_standin.without_ray(folder) | variables
    return finished(folder, "run", "external_pd", "--engine=sim", *options, *args, env=env)


def failed(run):
    return [name for name, ok in run.checks.items() if not ok]


def evidence(run):
    return {check["name"]: check["evidence"]["summary"] for check in run.result["checks"]}


def test_slime_is_judged_from_outside(tmp_path):
    run = train(tmp_path, "--train-arg=--seed=$(false); 'x'")
    assert (run.process.returncode, failed(run)) == (0, []), run.stderr
    said = evidence(run)
    assert "shows no rollout's version" in said["engines_at_version"]
    assert "base plus the published deltas" in said["checkpoint_exact"]
    assert "/weights_checker" in said["serves_new_weights"]
    (job,) = slime_standin.notes(tmp_path, "train")
    assert job["args"]["roles"] == ["prefill", "decode"]
    assert job["args"]["seed"] == ["$(false); 'x'"]
    row = json.loads(job["data"])
    assert row["label"] == "4"
    assert row["messages"][0]["content"].startswith("What is 2 + 2?")


@pytest.mark.parametrize(
    ("fault", "args", "red"),
    [
        pytest.param(
            "",
            ["--decode-arg=--sim-fault stale-weights"],
            ["serves_new_weights"],
            marks=pytest.mark.e2e,
        ),
        (
            "skips-the-last-update",
            [],
            ["engines_at_version", "checkpoint_exact", "serves_new_weights"],
        ),
    ],
)
def test_faults_that_slimes_exit_status_hides(tmp_path, fault, args, red):
    run = train(tmp_path, *args, STANDIN_FAULT=fault)
    assert (run.process.returncode, run.result["error"], failed(run)) == (1, None, red)


@pytest.mark.e2e
def test_a_delta_that_does_not_replay(tmp_path):
    run = train(tmp_path, STANDIN_FAULT="damages-a-delta")
    assert run.process.returncode == 1
    assert "do not replay" in evidence(run)["checkpoint_exact"]


def test_a_flag_that_slime_would_ignore_stops_the_run_before_the_job(tmp_path):
    run = train(tmp_path, "--train-arg=--entropy-coeff 0.1")
    assert run.process.returncode == 2
    assert "--entropy-coeff (is it --entropy-coef?)" in run.result["error"]["message"]
    assert slime_standin.notes(tmp_path, "train") == []


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [("slime", 2, "num_layers differs"), ("megatron", 3, "slime does not load")],
)
def test_the_flag_check_tells_bad_arguments_from_a_bad_installation(
    tmp_path, path, status, message
):
    slime_standin.write(tmp_path)
    done = subprocess.run(
        [sys.executable, flag_check.__file__, "--num-layers", "2"],
        env={**os.environ, "PYTHONPATH": str(tmp_path / path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert message in done.stderr.splitlines()[-1]


@pytest.fixture
def slime(tmp_path, monkeypatch):
    _, env = slime_standin.write(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", env["HF_ASSETS_CACHE"])

    def make(variables=None, **changes):
        options = {
            "profile": "slime",
            "slime_dir": tmp_path / "slime",
            "megatron_dir": tmp_path / "megatron",
            "slime_python": Path(sys.executable),
            "model": str(tmp_path / "model"),
            "prompts": tmp_path / "sums.csv",
        }
        environ = own_environ(tmp_path, **env, **(variables or {}))
        (job,) = jobs_for(find_flow("external_pd"), options | changes, environ)
        return job._parts[0]

    return make


def conversions(tmp_path):
    """Whole ones and drafts."""
    return [path.parent for path in (tmp_path / "assets").rglob("latest_checkpointed_*")]


def test_the_conversion_runs_under_a_lease_once_for_each_model(slime, tmp_path):
    for _ in range(2):
        slime().prepare(print)
    (only,) = slime_standin.notes(tmp_path, "convert")
    assert (only["gpus"], only["leased"]) == ("0,1,2,3", 4)
    assert conversions(tmp_path) == [assets.converted_path(slime(), tmp_path / "model")]
    os.utime(tmp_path / "model" / "model.safetensors", ns=(0, 0))
    slime(train_arg=["--ref-load=/mine"]).prepare(print)
    assert len(conversions(tmp_path)) == 1
    slime().prepare(print)
    assert len(conversions(tmp_path)) == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [("conversion-fails", "CUDA out of memory"), ("conversion-stops-short", "no whole checkpoint")],
)
def test_a_failed_conversion_is_not_published(slime, tmp_path, fault, message):
    with pytest.raises(UnfitError, match=message):
        slime({"STANDIN_FAULT": fault}).prepare(print)
    assert conversions(tmp_path) == []


@pytest.mark.e2e
def test_a_killed_conversion_is_not_taken_as_done(tmp_path):
    options, env = slime_standin.write(tmp_path)
    hanging = env | {"STANDIN_FAULT": "conversion-hangs"}
    with Running(tmp_path, "prepare-models", *options, env=hanging):
        (note,) = eventually(lambda: slime_standin.notes(tmp_path, "convert"), "the converter", 60)
        converter = psutil.Process(note["pid"])
    eventually(lambda: not alive([converter]), "the converter to end", 60)
    again = finished(tmp_path, "prepare-models", *options, env=env)
    assert again.process.returncode == 0, again.stderr
    (only,) = conversions(tmp_path)
    assert (only / "release").is_dir()


def test_the_dataset_is_fetched_once_and_again_when_damaged(slime, tmp_path):
    file = tmp_path / "served.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"messages": ["m"], "label": ["4"]}), file)
    files = {assets.DATA_FILE: file.read_bytes(), "test.parquet": b"x"}
    wanted = slime(prompts=None, train_arg=["--ref-load=/mine"])
    with stub_hub(tmp_path, f"datasets/{assets.DATASET}", files) as hub:
        wanted.prepare(print)
        wanted.prepare(print)
        assert hub.fetched == [assets.DATA_FILE]
        assets.dataset_path().write_bytes(b"PAR1")
        wanted.prepare(print)
        assert assets.dataset_path().read_bytes() == file.read_bytes()
