import inspect
import subprocess
import sys
import tempfile
import threading
from types import SimpleNamespace

import pynvml
import pytest
from fake_drivers import GIB, MIB, bare_environ, cards, fake_amdsmi, fake_nvml, no_driver

from splitrig.envhelpers import UnfitError, compat


@pytest.fixture
def four(monkeypatch):
    """Four cards, of which the first is busy."""
    found = cards(4)
    found[0].used, found[0].processes = 70 * GIB, {4242: 70 * GIB}
    fake_nvml(monkeypatch, found)
    return found


def fake_torch(monkeypatch, **answers):
    cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 4, **answers)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))


def test_the_signatures_are_vllm_omnis():
    def bare(name):
        parameters = inspect.signature(getattr(compat, name)).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))

    assert {name: bare(name) for name in compat.__all__} == {
        "DeviceMemoryMonitor": "(device_index, interval=0.05)",
        "get_physical_device_indices": "(devices)",
        "run_post_test_cleanup": "()",
        "run_pre_test_cleanup": "()",
        "wait_for_gpu_memory_to_clear": (
            "(*, devices, threshold_bytes=None, threshold_ratio=None, timeout_s=120)"
        ),
    }


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(None, [1, 0, 9, -1]), ("2,3", [3, 2]), ("", []), ("-1", []), ("GPU-3a", [3])],
)
def test_positions_map_to_physical_indices(four, monkeypatch, mask, expected):
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert compat.get_physical_device_indices([1, 0, 9, -1]) == expected


def test_positions_map_without_a_driver_too(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", no_driver(monkeypatch, tmp_path)["PATH"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,-1,7")
    assert compat.get_physical_device_indices([1, 0, 2, 3]) == [6, 4]


def test_positions_follow_rocm_masks(monkeypatch):
    monkeypatch.setenv("PATH", fake_amdsmi(monkeypatch, cards(4))["PATH"])
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    assert compat.get_physical_device_indices([1]) == [3]


def test_the_wait_watches_the_visible_cards_only(four, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    compat.wait_for_gpu_memory_to_clear(devices=[0, 1], threshold_ratio=0.05, timeout_s=0)
    printed = capsys.readouterr().out
    assert "GPU 3: 0.0GiB/80.0GiB (0.0%)" in printed
    assert "[GPU Memory Freed] GPU 2, 3" in printed


def test_a_timeout_names_card_bytes_and_holder(four):
    with pytest.raises(ValueError, match=r"(?s)Timeout.*GPU 0: 70.0GiB.*75161927680.*pid 4242"):
        compat.wait_for_gpu_memory_to_clear(
            devices=[0], threshold_bytes=GIB, threshold_ratio=1, timeout_s=0.02
        )


def test_the_wait_empties_torchs_cache(four, monkeypatch, capsys):
    fake_torch(monkeypatch, empty_cache=lambda: setattr(four[0], "used", 0))
    compat.wait_for_gpu_memory_to_clear(devices=[0], threshold_bytes=0)
    assert "Freed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"devices": [1]}, "give threshold"),
        ({"devices": [1], "threshold_ratio": 5}, "give threshold"),
        ({"devices": [4], "threshold_ratio": 0.1}, "no device at position 4"),
        ({"devices": [-1], "threshold_bytes": 0}, "no device at position -1"),
        ({"devices": [1], "threshold_bytes": 0, "timeout_s": float("nan")}, "timeout_s"),
    ],
)
def test_a_wrong_wait_does_not_pass(four, arguments, said):
    with pytest.raises(ValueError, match=said):
        compat.wait_for_gpu_memory_to_clear(**arguments)


def test_unknown_memory_is_called_unknown_and_never_free_or_zero(monkeypatch, capsys):
    fake_nvml(monkeypatch, cards(1, used=None))
    compat.run_pre_test_cleanup()
    printed = capsys.readouterr().out
    assert "GPU 0: unknown" in printed
    assert "Freed" not in printed
    monitor = compat.DeviceMemoryMonitor(0)
    monitor.start()
    monitor.stop()
    with pytest.raises(UnfitError, match="no memory use"):
        _ = monitor.peak_used_mb


def test_a_dirty_card_fails_the_pre_test_cleanup_and_locks_stay(four, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(compat, "_CLEAN_TIMEOUT", 0)
    lock = tmp_path / "vllm_omni_device_0_init.lock"
    lock.write_text("9" * 30)
    with pytest.raises(ValueError, match="pid 4242"):
        compat.run_pre_test_cleanup()
    assert lock.exists()


def test_the_post_test_cleanup_lists_holders(four, capsys):
    compat.run_post_test_cleanup()
    printed = capsys.readouterr().out
    assert printed.startswith("Post-test GPU status:")
    assert "pid 4242 (70.0 GiB)" in printed


def test_the_monitor_restarts_and_ignores_torchs_earlier_peaks(four, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    mark = [50 * GIB]
    fake_torch(monkeypatch, max_memory_reserved=lambda index: mark[0])
    monitor = compat.DeviceMemoryMonitor(0)
    monitor.stop()
    assert monitor.peak_used_mb == 0
    for used, torch_mark, peak in ((300, 51200, 300), (200, 61440, 61440), (100, 61440, 100)):
        four[2].used = 0
        monitor.start()
        four[2].used, mark[0] = used * MIB, torch_mark * MIB
        monitor.stop()
        assert monitor.peak_used_mb == peak


def test_the_monitor_reports_a_failing_driver(four):
    monitor = compat.DeviceMemoryMonitor(1)
    monitor.start()
    four[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
    with pytest.raises(UnfitError, match="lost"):
        monitor.stop()


def test_no_pause_and_a_deadline_that_has_passed_are_accepted(four):
    compat.wait_for_gpu_memory_to_clear(devices=[1], threshold_ratio=1, timeout_s=-1)
    monitor = compat.DeviceMemoryMonitor(1, interval=0)
    monitor.start()
    four[1].used = 79 * GIB
    monitor.stop()
    assert monitor.peak_used_mb == 79 * 1024


def test_a_dropped_monitor_stops(four):
    before = set(threading.enumerate())
    compat.DeviceMemoryMonitor(1).start()
    assert set(threading.enumerate()) <= before


def test_a_forgotten_monitor_does_not_hang_the_exit():
    code = "from splitrig.envhelpers.compat import *; m = DeviceMemoryMonitor(0); m.start()"
    done = subprocess.run(
        [sys.executable, "-c", code], env=bare_environ(SPLITRIG_SIM_GPUS="1"), capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
