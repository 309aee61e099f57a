import contextlib
import os
from types import SimpleNamespace

import psutil
import pytest
from fake_drivers import GIB, cards, fake_nvml
from flow_support import failures, run_flow

from splitrig.envhelpers import (
    Lease,
    MemoryMonitor,
    holders,
    memory_holder_command,
    visible_devices,
)
from splitrig.envhelpers._leases import gpu_queue
from splitrig.envhelpers._vendors.masks import MASK_VARIABLES
from splitrig.envhelpers._vendors.sim import take_memory


@pytest.fixture
def environ(tmp_path):
    own = {name: value for name, value in os.environ.items() if name not in MASK_VARIABLES}
    return own | {"SPLITRIG_LOCK_DIR": str(tmp_path / "locks"), "SPLITRIG_SIM_GPUS": "2"}


def run(tmp_path, environ, listener=lambda event: None):
    return run_flow("gpu_hygiene", tmp_path, listener, environ)


def test_on_simulated_gpus_it_passes_and_says_so(tmp_path, environ):
    result = run(tmp_path, environ | {"CUDA_VISIBLE_DEVICES": "1"})
    assert (result["verdict"], result["simulated"]) == ("pass", True), result
    held = result["checks"][0]["evidence"]
    assert (held["gpu"]["index"], held["peak"]) == (1, 4 * GIB)
    assert holders(environ) == {}
    assert [device.memory_used for device in visible_devices(environ)] == [0, 0]


@pytest.mark.parametrize("lease_waits", [True, False])
def test_memory_that_outlives_the_holder_fails_it(tmp_path, environ, monkeypatch, lease_waits):
    environ["SPLITRIG_GPU_RELEASE_TIMEOUT"] = "0.05"
    if not lease_waits:
        release = Lease.release
        monkeypatch.setattr(Lease, "release", lambda self: release(self, wait_for_memory=False))
    with contextlib.ExitStack() as stuck:

        def leak(event):
            if event.get("text") == "killing the holder":
                stuck.enter_context(take_memory(visible_devices(environ)[0].uuid, GIB, environ))

        result = run(tmp_path, environ, leak)
    assert result["verdict"] == "fail"
    assert "with 1.0 GiB in use above idle" in failures(result)["memory_back_first"]


def test_a_lease_that_excludes_nobody_fails_it(tmp_path, environ, monkeypatch):
    def grant_at_once(request, *_):
        return gpu_queue.Grant(devices=request.devices[:1])

    monkeypatch.setattr(gpu_queue.Request, "wait", grant_at_once)
    assert failures(run(tmp_path, environ)) == {
        "memory_back_first": "the next job got the card while it was held"
    }


def test_a_blind_monitor_fails_it(tmp_path, environ, monkeypatch):
    monkeypatch.setattr(MemoryMonitor, "_watch", lambda *args: None)
    assert list(failures(run(tmp_path, environ))) == ["peak_seen"]


def test_a_holder_that_is_not_killed_fails_it(tmp_path, environ, monkeypatch):
    monkeypatch.setattr(psutil.Process, "kill", psutil.Process.terminate)
    assert failures(run(tmp_path, environ)) == {
        "holder_killed": "the holder ended with -15, not by SIGKILL"
    }


def test_a_detached_worker_that_outlives_the_lease_fails_it(tmp_path, environ, monkeypatch):
    release, unfinished, said = Lease.release, [], []

    def too_soon(lease):
        unfinished.append(lease)
        return SimpleNamespace(leaks=())

    def listen(event):
        if event.get("text") == "killing the holder":
            monkeypatch.setattr(Lease, "release", too_soon)
        elif event.get("key", "").endswith(".Killed"):
            said.extend(psutil.Process(pid).cmdline() for pid in event["value"]["processes"])
            monkeypatch.setattr(Lease, "release", release)
            unfinished.pop().release()

    failed = failures(run(tmp_path, environ, listen))
    assert list(failed) == ["holder_killed"]
    assert "outlived the lease" in failed["holder_killed"]
    assert said == [list(memory_holder_command(4 * GIB))]


def test_without_a_gpu_or_a_memory_figure_the_host_is_unfit(tmp_path, environ, monkeypatch):
    assert run(tmp_path, environ | {"SPLITRIG_SIM_GPUS": "0"})["verdict"] == "unfit"
    fake_nvml(monkeypatch, cards(1, name="NVIDIA GB10", used=None))
    result = run(tmp_path, environ | {"SPLITRIG_SIM_GPUS": ""})
    assert result["verdict"] == "unfit"
    assert "NVIDIA GB10 does not" in result["error"]["message"]


@pytest.mark.device
def test_on_a_real_gpu_it_passes(tmp_path):
    result = run(tmp_path, os.environ)
    assert (result["verdict"], result["simulated"]) == ("pass", False), result
    held = result["checks"][0]["evidence"]
    assert held["peak"] - held["with_context"] == pytest.approx(held["allocated"], rel=0.02)
