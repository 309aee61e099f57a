"""The slime profile on a stand-in checkout and simulated engines. tests/e2e adds the real Ray."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet
import pytest
import slime_standin
from driving import Running, alive, eventually, finished
from flow_support import splitrig, write_checkpoint, write_tiny_without_torch
from guardian_support import own_environ
from hub_stub import stub_hub

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._core.discovery import find_flow
from splitrig.flows._runner import jobs_for, prepare
from splitrig.flows._training.slime import assets, flag_check


def train(folder, *args):
    options, env = slime_standin.write(folder)
    (folder / "model" / "model.safetensors").chmod(0o444)  # as the Hub's cache has it
    env |= slime_standin.without_ray(folder) | {"PYTHONDONTWRITEBYTECODE": ""}
    return finished(folder, "run", "external_pd", "--engine=sim", *options, *args, env=env)


@pytest.mark.slow
def test_the_job_gets_its_text_as_text_and_its_assertion_is_the_verdict(tmp_path):
    row = {"text": "What is 2 + 2?", "gold": {"values": ["4"]}, "table": "2 | 2"}
    (tmp_path / "own.jsonl").write_text(json.dumps(row))
    own = [f"--prompts={tmp_path / 'own.jsonl'}", "--input-key=text", "--label-key=gold.values"]
    run = train(tmp_path, "--train-arg=--seed=$(false); 'x'", *own)
    assert "left out the column 'table'" in (tmp_path / "runs/latest/events.jsonl").read_text()
    assert "left out the column 'table'" in run.stderr
    assert (run.process.returncode, run.result["error"]["status"]) == (1, 1)
    cause = (
        r"slime's assertion failed at slime_standin.py:\d+: `assert not workers.*` it cannot train"
    )
    assert re.fullmatch(cause, run.result["error"]["message"])
    assert "starting slime" in run.result["timings"]
    assert "rollout 1/3" not in run.result["timings"]
    (job,) = slime_standin.notes(tmp_path, "train")
    assert job["args"]["roles"] == ["prefill", "decode"]
    assert job["args"]["seed"] == ["$(false); 'x'"]
    row = json.loads(job["data"])
    assert row["label"] == "4"
    assert row["messages"][0]["content"].startswith("What is 2 + 2?")
    assert job["modes"], "a read-only model is copied before slime starts"
    assert all(mode & stat.S_IWUSR for mode in job["modes"])
    assert not list((tmp_path / "slime" / "slime").rglob("__pycache__"))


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
        [sys.executable, flag_check.__file__, "--num-layers", "3"],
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

    mounts = (tmp_path / "mounts" / "models", tmp_path / "mounts" / "datasets")
    monkeypatch.setattr("splitrig.flows._training.slime.trainer._MOUNTS", mounts)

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
        return job.parts[0]

    return make


def conversions(tmp_path):
    """Whole ones and drafts."""
    return [path.parent for path in (tmp_path / "assets").rglob("latest_checkpointed_*")]


def test_the_conversion_runs_under_a_lease_once_for_each_model(slime, tmp_path):
    for _ in range(2):
        slime().prepare(print)
    (only,) = slime_standin.notes(tmp_path, "convert")
    assert (only["gpus"], only["leased"]) == ("0,1,2,3", 4)
    assert conversions(tmp_path) == [slime()._assets.converted(tmp_path / "model")]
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
    options.append("--engine=sim")  # no real engine could load the stand-in's model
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


def write_dataset(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"messages": ["m"], "label": ["4"]}), file)
    return file


def test_what_slimes_ci_has_mounted_is_used_and_not_written_to(slime, tmp_path):
    mounts = tmp_path / "mounts"
    model = write_checkpoint(mounts / "models" / "Qwen3-4B")
    (converted := mounts / "models" / "Qwen3-4B_torch_dist").mkdir()
    (converted / "latest_checkpointed_iteration.txt").touch()
    dataset = write_dataset(mounts / "datasets" / "gsm8k" / "train.parquet")
    wanted, before = slime(model="Qwen/Qwen3-4B", prompts=None), sorted(mounts.rglob("*"))
    with stub_hub(tmp_path, "nobody/nothing", {}):
        assert prepare(wanted.job, print) == model
    assert wanted._assets.dataset == dataset
    assert len(conversions(tmp_path)) == 1, "theirs was cut short"
    assert sorted(mounts.rglob("*")) == before
    (converted / "release").mkdir()
    assert wanted._assets.converted(model) == converted
    assert wanted._model("other/Qwen3-4B", None) == "other/Qwen3-4B"
    (model / "model.safetensors").write_bytes(b"cut short")
    assert wanted._model("Qwen/Qwen3-4B", None) == "Qwen/Qwen3-4B"


def test_named_directories_spare_the_next_container_all_work(slime, tmp_path):
    kept = {"models_dir": tmp_path / "kept", "datasets_dir": tmp_path / "kept"}
    data = {assets.DATA_FILE: write_dataset(tmp_path / "served.parquet").read_bytes()}
    weights = {
        file.name: file.read_bytes() for file in write_checkpoint(tmp_path / "hub's").iterdir()
    }
    with stub_hub(tmp_path / "first", "models/org/model", weights):
        prepare(slime(model="org/model", **kept).job, print)
    with stub_hub(tmp_path / "second", f"datasets/{assets.DATASET}", data):
        prepare(slime(model="org/model", prompts=None, **kept).job, print)
    for container in ("first", "second"):
        shutil.rmtree(tmp_path / container)
    with stub_hub(tmp_path / "third", "nobody/nothing", {}):
        model = prepare(slime(model="org/model", prompts=None, **kept).job, print)
    assert model == tmp_path / "kept" / "org--model"
    assert len(slime_standin.notes(tmp_path, "convert")) == 1


def test_a_file_in_a_named_directory_is_never_replaced(slime, tmp_path):
    (own := tmp_path / "data" / "gsm8k" / "train.parquet").parent.mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["mine"]}), own)
    with stub_hub(tmp_path, "nobody/nothing", {}), pytest.raises(InputError, match="no column"):
        slime(prompts=None, datasets_dir=tmp_path / "data").prepare(print)
    assert pyarrow.parquet.read_table(own).to_pylist() == [{"prompt": "mine"}]


def test_the_tiny_model_is_converted_once_although_each_container_writes_it(
    slime, tmp_path, monkeypatch
):
    write_tiny_without_torch(monkeypatch)
    for _ in range(2):
        prepare(slime(model="tiny:qwen3", models_dir=tmp_path / "kept").job, print)
        shutil.rmtree(tmp_path / "assets")
    assert len(slime_standin.notes(tmp_path, "convert")) == 1


def test_a_megatron_without_slimes_patch_is_named_with_the_cure(slime, tmp_path):
    added = [f"a_line_that_only_the_patch_has_number_{number} = True" for number in range(3)]
    (patch := tmp_path / "slime/docker/patch/latest/megatron.patch").parent.mkdir(parents=True)
    patch.write_text("\n+".join(["+++ b/megatron/training/__init__.py", *added]))
    options = [f"--{name}-dir={tmp_path / name}" for name in ("slime", "megatron")]
    flows = splitrig("doctor", "--json", *options).json["flows"]
    (row,) = [row for row in flows if row["profile"] == "slime-cpu"]
    assert row["needs"][0].endswith(f"git -C {tmp_path / 'megatron'} apply --3way {patch}")
    (tmp_path / "megatron/megatron/training/__init__.py").write_text("\n".join(added[1:]))
    slime().prepare(print)
    assert conversions(tmp_path)
