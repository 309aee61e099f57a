"""The profile gpu1 and a GPU node's needs, as the commands show them."""

import json
import os
from types import SimpleNamespace

import psutil
import pytest
from fake_drivers import GIB, cards, fake_nvml
from flow_support import enter_project, events_of, splitrig

from splitrig.flows._core import preflight as settle
from splitrig.flows._core.discovery import find_flow
from splitrig.flows._runner import jobs_for
from splitrig.flows._training.grpo.trainer import Grpo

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
    assert "--offload" in events_of("process")[0]["argv"]
    assert "1 GPUs" in done.json["checks"][-1]["evidence"]["summary"]


@pytest.mark.parametrize(
    ("card", "host", "flow", "profile"),
    [
        (16, 16, "pd_smoke", "gpu1"),
        (12, 64, "pd_smoke", "cpu"),
        (16, 16, "external_pd", "cpu"),
        (16, 32, "external_pd", "gpu1"),
    ],
)
def test_a_host_that_is_too_small_keeps_its_cpu(monkeypatch, card, host, flow, profile):
    fake_nvml(monkeypatch, cards(1, total=card * GIB))
    monkeypatch.setattr(settle, "cgroup_limit", lambda: None)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=host * GIB))
    jobs = jobs_for(find_flow(flow), {}, os.environ, dry=True)
    assert settle.settle(jobs)[0].profile.name == profile
    named = jobs_for(find_flow(flow), {"profile": "gpu1"}, os.environ, dry=True)
    assert settle.settle(named)[0].profile.name == "gpu1"


@pytest.mark.parametrize(
    ("gpus", "flags", "leased", "spare"),
    [
        (2, {"profile": "gpu"}, 2, 0),
        (3, {"profile": "gpu"}, 3, 1),
        (8, {"profile": "gpu"}, 4, 2),
        (8, {"profile": "gpu", "thorough": True}, 5, 3),
        (1, {"profile": "gpu1"}, 1, 0),
        (1, {"profile": "gpu1", "thorough": True}, 1, 2),
    ],
)
def test_pd_conformance_keeps_room_for_its_largest_fleet(gpus, flags, leased, spare):
    (job,) = jobs_for(find_flow("pd_conformance"), flags, {"SPLITRIG_SIM_GPUS": str(gpus)})
    assert (sum(job.cards.values()), job.spec.spare_gpus) == (leased, spare)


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
