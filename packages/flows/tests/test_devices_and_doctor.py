import json
import os
import shutil

import pynvml
import pytest
from fake_drivers import GIB, cards, fail, fake_nvml, forget_host
from flow_support import flows_and_profiles
from typer.testing import CliRunner

from splitrig.envhelpers import Guardian, UnfitError
from splitrig.envhelpers._vendors.sim import take_memory
from splitrig.flows._cli import build_app


@pytest.fixture(autouse=True)
def own_host(monkeypatch, tmp_path):
    forget_host(monkeypatch)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SPLITRIG_LOCK_DIR", str(tmp_path / "locks"))


def splitrig(*args, status=0):
    result = CliRunner().invoke(build_app(), args, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in args else result.stdout


def test_devices_come_in_logical_order_with_their_holders(monkeypatch):
    monkeypatch.setenv("SPLITRIG_SIM_GPUS", "4")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    with (
        Guardian() as guardian,
        guardian.lease(gpus=1, label="nightly") as lease,
        take_memory(lease.gpus[0].uuid, 2 * GIB, os.environ),
    ):
        free, held = splitrig("devices", "--json")["devices"]
        table = splitrig("devices").splitlines()
    assert (free["index"], free["memory_used"], free["holder"]) == (3, 0, None)
    assert (held["index"], held["memory_used"], held["simulated"]) == (1, 2 * GIB, True)
    assert held["holder"].startswith("nightly")
    assert held["processes"] == [{"pid": os.getpid(), "memory_used": 2 * GIB}]
    assert "nightly" in table[2]


def test_devices_are_listed_though_the_lock_directory_is_unusable(monkeypatch):
    monkeypatch.setenv("SPLITRIG_SIM_GPUS", "1")
    monkeypatch.setenv("SPLITRIG_LOCK_DIR", os.devnull)
    assert "unknown: cannot keep leases" in splitrig("devices").splitlines()[1]


def test_no_devices_is_an_answer_that_names_the_mask(monkeypatch):
    assert splitrig("devices", "--json") == {"devices": []}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert splitrig("devices") == "No GPU is visible with CUDA_VISIBLE_DEVICES=''.\n"


def test_unknown_memory_shows_as_unknown(monkeypatch):
    fake_nvml(monkeypatch, cards(1, name="NVIDIA GB10", used=None))
    (device,) = splitrig("devices", "--json")["devices"]
    assert (device["memory_total"], device["memory_used"]) == (None, None)
    assert splitrig("devices").count("unknown") == 2


def test_doctor_judges_every_flow_and_profile(monkeypatch):
    monkeypatch.setenv("SPLITRIG_SIM_GPUS", "1")
    report = splitrig("doctor", "--json")
    rows = {(row["flow"], row["profile"]): row for row in report["flows"]}
    assert set(rows) == flows_and_profiles()
    assert rows["gpu_hygiene", "gpu"]["can_run"]
    assert rows["gpu_hygiene", "gpu"]["simulated"]
    assert not rows["external_pd", "gpu"]["can_run"]
    assert "2 missing" in " ".join(rows["external_pd", "gpu"]["lacks"])
    assert report["errors"] == {}


def test_doctor_hides_proxy_logins_and_warns_of_a_small_shm(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://me:hunter2@x@proxy.invalid:3128")
    monkeypatch.setenv("ALL_PROXY", "me:hunter2@proxy.invalid:1080")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (64 << 20, 0, 64 << 20))
    printed = splitrig("doctor")
    assert "hunter2" not in printed
    assert "https_proxy=http://***@proxy.invalid:3128" in printed
    assert "64 MiB free in /dev/shm: engines die of SIGBUS" in printed


def test_a_broken_driver_is_not_no_gpus(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_UNKNOWN))
    with pytest.raises(UnfitError, match="runner is broken"):
        splitrig("devices")
    report = splitrig("doctor", "--json", status=3)
    assert report["devices"] is None
    assert "runner is broken" in report["errors"]["devices"]
    assert report["memory"]["total"] > 0
