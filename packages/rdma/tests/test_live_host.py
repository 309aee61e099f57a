"""What only the live host tells, with /sys, /dev and /proc moved under a temporary root."""

import os
import resource
import subprocess
import sys

import pytest
from rdma_machines import Machine, hgx, reasons, warned

from splitrig.rdma import _sysfs, choose_fabric, diagnose_log, read_inventory
from splitrig.rdma.compat import get_rdma_devices_args


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(_sysfs, "LIVE_ROOT", tmp_path)
    set_memlock(monkeypatch, resource.RLIM_INFINITY)
    host = Machine(tmp_path)
    host.gpus = hgx(tmp_path / "sys").gpus
    host.write("sys/module/nvidia_peermem/version", "1")
    for i in range(8):
        host.write(f"sys/class/infiniband_verbs/uverbs{7 - i}/ibdev", f"mlx5_{i}")
        host.write(f"dev/infiniband/uverbs{i}", "")
    return host


def set_memlock(monkeypatch, limit):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))


def live(environ=None):
    return choose_fabric(read_inventory(None, {}), environ or {})


def test_a_device_that_verbs_cannot_open_is_dropped_on_the_live_host_only(host):
    assert live().warnings == ()
    (host.root / "dev/infiniband/uverbs0").unlink()
    assert "verbs device" in reasons(live())["mlx5_7"]
    assert len(live().nics()) == 7
    assert len(Machine(host.root / "sys").fabric().nics()) == 8


def test_memlock(host, monkeypatch):
    set_memlock(monkeypatch, 1 << 30)
    assert warned(live(), "memlock limit is 1024 MiB")
    set_memlock(monkeypatch, 64 << 10)
    assert "memlock limit is 64 KiB" in live().reason
    assert Machine(host.root / "sys").fabric().usable
    host.write("proc/self/status", "CapEff:\t0000000000004000")
    assert live().usable
    host.write("proc/self/uid_map", "0 1000 1")
    assert not live().usable


def test_registration_faults_are_foretold(host):
    setting = "max_split_size_mb:64,expandable_segments:"
    assert warned(live({"PYTORCH_CUDA_ALLOC_CONF": setting + "True"}), "expandable_segments")
    assert not live({"PYTORCH_CUDA_ALLOC_CONF": setting + "False"}).warnings
    (host.root / "sys/module/nvidia_peermem").rename(host.root / "sys/module/other")
    assert warned(live(), "nvidia_peermem is not loaded", "will fail")
    host.write("proc/sys/kernel/osrelease", "6.8.0-45-generic")
    host.write("proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Open Kernel Module")
    assert warned(live(), "nvidia_peermem is not loaded", "dma-buf")


def failures(*pairs):
    return "".join(
        f"E worker_pool.cpp] Worker: Process failed for slice (opcode: 1, local_nic: {local}, "
        f"peer_nic: 192.0.2.1:15000@{peer}, retry_cnt: 0): transport retry counter exceeded\n"
        for local, peer in pairs
    )


def test_the_nic_that_failures_have_in_common_is_named():
    log = failures(("rdma5", "rdma0"), ("rdma5", "rdma1"), ("rdma2", "rdma5"))
    log += 'INFO: "POST /generate HTTP/1.1" 500 Internal Server Error\n' * 2
    suspect, errors = diagnose_log(log)
    assert suspect.endswith("SPLITRIG_RDMA_EXCLUDE=rdma5")
    assert errors.startswith("2 request(s) ended in HTTP 500")


def test_failures_everywhere_blame_no_nic():
    (finding,) = diagnose_log(failures(*((f"rdma{i}", f"rdma{i}") for i in range(4))))
    assert "no one NIC" in finding


def test_other_signatures(tmp_path):
    fabric = hgx(tmp_path, roce=True).fabric()
    assert "EXCLUDE=mlx5_3" in diagnose_log("[mlx5_3] IBV_WC_RETRY_EXC_ERR", fabric)[0]
    assert "EXCLUDE=mlx5_3" in diagnose_log("Transport retry count exceeded on mlx5_3:1/IB")[0]
    assert "MC_GID_INDEX=3" in diagnose_log("No suitable GID found on mlx5_0", fabric)[0]
    assert "peermem" in diagnose_log("Failed to register memory 0x7f: Bad address")[0]
    assert diagnose_log('using mlx5_3\n"GET /health HTTP/1.1" 500', fabric) == []


@pytest.mark.parametrize(
    ("environ", "numbers"),
    [
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, "45"),
        ({"CUDA_VISIBLE_DEVICES": "7,0,1,2,3"}, "70123"),
        ({}, "01234567"),
        ({"CUDA_VISIBLE_DEVICES": "MIG-1"}, "01234567"),
        ({"CUDA_VISIBLE_DEVICES": "4,5", "SGLANG_CI_RDMA_ALL_DEVICES": "mlx5_0,mlx5_7"}, "7"),
        ({"CUDA_VISIBLE_DEVICES": "4", "SGLANG_TEST_PD_DISAGG_DEVICES": "mlx5_0"}, "4"),
    ],
)
def test_drop_in(host, environ, numbers):
    assert get_rdma_devices_args(environ=environ) == ",".join(f"mlx5_{n}" for n in numbers)


def test_drop_in_counts_only_the_gpus_that_a_container_was_given(host, monkeypatch):
    for i, gpu in enumerate(host.gpus):
        facts = f"Model: \t H100\nGPU UUID: \t GPU-{i}abc\nDevice Minor: \t {7 - i}"
        host.write(f"proc/driver/nvidia/gpus/{gpu}/information", facts)
    host.write("dev/nvidia1", "")
    host.write("dev/nvidia2", "")
    assert get_rdma_devices_args([1], environ={}) == "mlx5_6"
    assert get_rdma_devices_args(environ={"CUDA_VISIBLE_DEVICES": "GPU-5a"}) == "mlx5_5"
    host.write("dev/nvidia0", "")  # Slurm shows every node, and its cgroup refuses some
    access = os.access
    monkeypatch.setattr(os, "access", lambda p, m: not str(p).endswith("nvidia0") and access(p, m))
    assert get_rdma_devices_args([1], environ={}) == "mlx5_6"


def test_drop_in_invents_no_name(tmp_path, caplog):
    assert get_rdma_devices_args([0], sysfs=tmp_path, environ={}) == ""
    assert "no RDMA device" in caplog.text
    listed = {"SGLANG_CI_RDMA_ALL_DEVICES": "a,b,c,d"}
    assert get_rdma_devices_args([4, 5, 6], sysfs=tmp_path, environ=listed) == "c,d"


def test_the_package_imports_no_sibling_and_no_torch():
    code = "import sys, splitrig.rdma.compat; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {m.split(".")[1] for m in modules if m.startswith("splitrig.")} == {"rdma"}
    assert "torch" not in modules
