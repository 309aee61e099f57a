"""Fixtures that run a test on the stand-in driver, and again on a real GPU under `-m device`."""

import contextlib
import dataclasses
import mmap
import os
import sys
import tempfile
from pathlib import Path

import pytest
from standin_cuda import StandIn

from splitrig.envhelpers import Guardian, Lease, visible_devices
from splitrig.probes import probe_refusals
from splitrig.probes._cuda.driver import Driver
from splitrig.probes._cuda.region import address_of
from splitrig.probes._refusals import probe as _probe
from splitrig.probes._refusals.cases import CASES
from splitrig.probes._refusals.worker import Client, Worker

BOTH = ["stand-in", pytest.param("gpu", marks=pytest.mark.device)]
PAGE = mmap.PAGESIZE
NAMES = [
    "register_refused",
    "hostflag_refused",
    "selftest_refused",
    "proxy_start",
    "accepted",
    "driver_refused",
    "proxy_killed",
    "accepted_released",
]


@pytest.fixture
def standin(monkeypatch, tmp_path):
    api = StandIn()
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", api)
    monkeypatch.setenv("SPLITRIG_LOCK_DIR", str(tmp_path / "locks"))
    yield api
    assert api.faults == []


@pytest.fixture
def gpu(monkeypatch):
    """Always the first GPU, because this process's context stays where it was made."""
    first = visible_devices()[:1]
    assert [device.vendor for device in first] == ["nvidia"], "needs a real NVIDIA GPU"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first[0].uuid)
    with Guardian() as guardian:
        lease = guardian.lease(gpus=1, timeout=600, label="probes' tests")
        yield lease
        lease.release(wait_for_memory=False)  # this process keeps its context


@pytest.fixture(params=BOTH)
def driver(request):
    request.getfixturevalue("gpu" if request.param == "gpu" else "standin")
    opened = Driver()
    opened.open_device()
    return opened


@pytest.fixture
def client(driver):
    with contextlib.closing(Client(driver)) as opened:
        yield opened


@pytest.fixture
def worker():
    with Worker() as started:
        yield started


@pytest.fixture
def probe(request, monkeypatch, tmp_path):
    """Runs some of the probe's cases, each after `code`, on the stand-in unless told otherwise."""
    standin = getattr(request, "param", "stand-in") == "stand-in"

    def run(code="", only=NAMES, handoff=None):
        in_each_case(monkeypatch, tmp_path, code, standin=standin)
        monkeypatch.setattr(_probe, "CASES", [name for name in CASES if name in only])
        if standin:
            monkeypatch.setenv("SPLITRIG_LOCK_DIR", f"{locks}/locks")
            monkeypatch.setenv("SPLITRIG_SIM_GPUS", "1")
        with Guardian() as guardian, guardian.lease(gpus=1, timeout=600) as lease:
            if standin:
                disguised = dataclasses.replace(lease.gpus[0], vendor="nvidia")
                monkeypatch.setattr(Lease, "gpus", (disguised,))
            try:
                return probe_refusals(lease, handoff=handoff)
            finally:
                assert lease.release().remains() == {"processes": [], "ports": [], "leases": []}

    with tempfile.TemporaryDirectory(dir="/dev/shm") as locks:  # where they are by default
        yield run


def shared_pages(count=1):
    """A mapping of a memfd, and its address."""
    descriptor = os.memfd_create("test")
    os.ftruncate(descriptor, count * PAGE)
    mapping = mmap.mmap(descriptor, count * PAGE)
    os.close(descriptor)
    return mapping, address_of(mapping)


def in_each_case(monkeypatch, folder, code, *, standin):
    """Have each of the probe's case processes run `code` first."""
    lines = ["import sys", "if 'splitrig.probes._refusals.cases' in sys.orig_argv:"]
    if standin:
        code = (
            "import standin_cuda, types\n"
            "for name in ('cuda', 'cuda.bindings'): sys.modules[name] = types.ModuleType(name)\n"
            f"api = sys.modules['cuda.bindings.driver'] = standin_cuda.StandIn()\n{code}"
        )
    lines += [f"    {line}" for line in ["case = sys.orig_argv[-2]", *code.splitlines()]]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    path = [str(folder), str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(path))
