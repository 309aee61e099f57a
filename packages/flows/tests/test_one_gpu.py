"""The profile gpu1 and a GPU node's needs, as the commands show them."""

import json
import os

import pytest
from fake_drivers import GIB, cards, fake_nvml
from flow_support import enter_project, events_of, splitrig

from splitrig.flows._trainers.grpo.trainer import Grpo

ON_SIM = ("--engine=sim", "--profile=gpu1")


@pytest.fixture(autouse=True)
def one_gpu(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    monkeypatch.setenv("SPLITRIG_SIM_GPUS", "1")


@pytest.mark.slow
def test_the_trainer_and_the_engines_take_one_card():
    done = splitrig("run", "external_pd", *ON_SIM, "--json")
    assert done.status == 0, done.stderr
    seen = {e["name"]: e["env"].get("CUDA_VISIBLE_DEVICES") for e in events_of("process")}
    assert [seen[name] for name in ("prefill-0", "decode-0", "trainer")] == ["0"] * 3
    assert "1 GPUs" in done.json["checks"][-1]["evidence"]["summary"]


def test_the_trainers_need_counts_against_the_card(monkeypatch):
    monkeypatch.setattr(Grpo, "gpu_bytes", lambda *_: 79 * GIB)
    done = splitrig("run", "external_pd", *ON_SIM)
    assert (done.status, "79.0 GiB for what runs beside them" in done.stderr) == (3, True)
    assert events_of("process") == []


@pytest.mark.parametrize(("tied", "matrices"), [(True, 1), (False, 2)])
def test_the_trainer_needs_eight_bytes_a_parameter(tmp_path, tied, matrices):
    names = ("model.embed_tokens.weight", "lm_head.weight")
    header = json.dumps(
        {
            name: {"dtype": "BF16", "shape": [5, 10], "data_offsets": [100 * n, 100 * n + 100]}
            for n, name in enumerate(names)
        }
    ).encode()
    empty = Grpo.gpu_bytes(None, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    (tmp_path / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + bytes(200)
    )
    assert Grpo.gpu_bytes(None, tmp_path) - empty == 8 * 50 * matrices


def test_building_kernels_starts_a_gpu_fleet():
    built = splitrig("prepare-models", "--flow=pd_smoke", "--kernels", *ON_SIM)
    assert (built.status, "the kernels are built" in built.stderr) == (0, True)
    refused = splitrig("prepare-models", "--kernels", "--engine=sim", "--profile=cpu")
    assert (refused.status, "give --profile gpu1" in refused.stderr) == (2, True)


def test_a_node_without_nvcc_is_told_so_before_any_install_or_lease(monkeypatch):
    fake_nvml(monkeypatch, cards(1))
    monkeypatch.setenv("CUDA_HOME", os.devnull)
    report = splitrig("doctor", "--json").json
    (nvcc,) = (tool for tool in report["cuda"] if tool["name"] == "nvcc")
    assert "CUDA_HOME" in nvcc["remedy"]
    (row,) = (r for r in report["flows"] if (r["flow"], r["profile"]) == ("pd_smoke", "gpu1"))
    assert "needs a working nvcc" in str(row)
    done = splitrig("run", "pd_smoke", "--profile=gpu1", "--print-extras")
    assert "engine-cuda" not in done.stdout
    done = splitrig("run", "pd_smoke", "--profile=gpu1")
    assert (done.status, "needs a working nvcc" in done.stderr) == (3, True)


def test_doctor_outlives_a_profile_with_an_unknown_trainer(tmp_path):
    profile = "[tool.splitrig.profiles.mine]\nextends = 'cpu'\ntrainer = 'nobody'\n"
    (tmp_path / "pyproject.toml").write_text(profile)
    rows = splitrig("doctor", "--json").json["flows"]
    assert ["nobody" in str(row) for row in rows if row["profile"] == "mine"] == [True]
