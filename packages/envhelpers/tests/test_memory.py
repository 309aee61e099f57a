import os
import subprocess
import sys
import threading

import pynvml
import pytest
from fake_drivers import GIB, bare_environ, cards, fake_nvml

from splitrig.envhelpers import (
    InputError,
    MemoryMonitor,
    UnfitError,
    visible_devices,
    wait_for_memory,
)
from splitrig.envhelpers._gpu.memory import describe_memory, memory_used
from splitrig.envhelpers._vendors.sim import Simulated, take_memory


def test_the_wait_returns_on_the_first_look_that_finds_the_memory_back(monkeypatch):
    (card,) = found = cards(1, used=[70 * GIB] * 3 + [0])
    sessions = fake_nvml(monkeypatch, found)
    assert wait_for_memory({card.uuid: GIB}, 60) == {}
    assert card.polls == 4
    assert not sessions


@pytest.mark.parametrize("timeout", [0, 0.03])
def test_the_wait_gives_what_is_still_over(monkeypatch, timeout):
    dirty, _, unknown = found = cards(3, used=GIB)
    dirty.used, unknown.used = GIB + 1, None
    fake_nvml(monkeypatch, found)
    assert wait_for_memory({card.uuid: GIB for card in found}, timeout) == {dirty.uuid: GIB + 1}


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_a_wait_needs_a_real_timeout(timeout):
    with pytest.raises(InputError, match="timeout"):
        wait_for_memory({}, timeout)


def test_a_wait_for_a_device_that_is_not_there_does_not_pass(monkeypatch):
    fake_nvml(monkeypatch, cards(1))
    with pytest.raises(InputError, match="GPU-typo"):
        wait_for_memory({"GPU-typo": 0}, 0)


@pytest.mark.parametrize("pid", [4242, os.getpid()], ids=["absent", "a stranger's number"])
def test_a_holder_in_another_pid_namespace_is_only_named(monkeypatch, pid):
    (card,) = found = cards(1, used=60 * GIB, processes={pid: 60 * GIB, 7: None})
    fake_nvml(monkeypatch, found)
    monkeypatch.setattr(os, "kill", lambda *args: pytest.fail("a driver's pid was signalled"))
    assert wait_for_memory({card.uuid: GIB}, 0) == {card.uuid: 60 * GIB}
    assert describe_memory([card.uuid])[card.uuid] == (
        f"GPU 0 ({card.uuid}): 60.0 GiB of 80.0 GiB in use (64424509440 bytes) "
        f"by pid {pid} (60.0 GiB), pid 7 (unknown), as the driver numbers them"
    )


def test_the_monitor_keeps_each_peak_and_starts_afresh(monkeypatch):
    busy, unknown = found = cards(2, used=GIB)
    unknown.used = None
    sessions = fake_nvml(monkeypatch, found)
    monitor = MemoryMonitor(visible_devices({}), interval=0.001)
    busy.used, busy.polls = [GIB, 9 * GIB, 2 * GIB], 0
    with monitor:
        assert wait_for_polls(busy, 3)
    assert monitor.baseline == {busy.uuid: GIB, unknown.uuid: None}
    assert monitor.peak == {busy.uuid: 9 * GIB, unknown.uuid: None}
    with monitor:
        pass
    assert monitor.peak[busy.uuid] == 2 * GIB
    assert not sessions


def wait_for_polls(card, count):
    return any(card.polls >= count or threading.Event().wait(0.005) for _ in range(6000))


def test_the_monitor_does_not_swallow_a_lost_gpu(monkeypatch):
    (card,) = found = cards(1)
    fake_nvml(monkeypatch, found)
    with pytest.raises(UnfitError, match="lost"), MemoryMonitor(visible_devices({})):
        card.error = pynvml.NVML_ERROR_GPU_IS_LOST


def test_simulated_memory_shows_to_other_processes_of_the_same_lock_directory(tmp_path):
    environ = bare_environ(SPLITRIG_SIM_GPUS="2", SPLITRIG_LOCK_DIR=str(tmp_path))
    first, second = (device.uuid for device in visible_devices(environ))
    code = "import sys, splitrig.envhelpers as e; print(*e.memory_used(sys.argv[1:]).values())"
    with take_memory(first, 3 * GIB, environ):
        printed = subprocess.check_output([sys.executable, "-c", code, first, second], env=environ)
        assert memory_used([first], environ | {"SPLITRIG_LOCK_DIR": "elsewhere"}) == {first: 0}
        assert f"pid {os.getpid()} (3.0 GiB)" in describe_memory([first], environ)[first]
    assert list(map(int, printed.split())) == [3 * GIB, 0]
    assert memory_used([first], environ) == {first: 0}


def test_a_monitor_does_not_wait_for_a_driver_that_hangs(monkeypatch):
    monkeypatch.setattr("splitrig.envhelpers._gpu.memory.LAST_SAMPLE_SECONDS", 0.1)
    environ, answer = bare_environ(SPLITRIG_SIM_GPUS="1"), threading.Event()
    with (
        pytest.raises(UnfitError, match="gave no answer"),
        MemoryMonitor(visible_devices(environ), 60, environ),
    ):
        monkeypatch.setattr(Simulated, "processes", lambda *_: answer.wait(60) and {})
    answer.set()
