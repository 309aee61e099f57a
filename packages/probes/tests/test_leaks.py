import contextlib
import ctypes
import mmap
import os
import subprocess
import sys
import tempfile

import pytest
from probes_fixtures import PAGE, shared_pages

from splitrig.envhelpers import Guardian, UnfitError
from splitrig.probes import LeakError, _leaks, leak_check
from splitrig.probes._cuda.driver import CudaError, Driver
from splitrig.probes._cuda.region import Region, address_of


@contextlib.contextmanager
def leaks():
    """Yields a list that ends up with what `leak_check` reported."""
    found = []
    try:
        with leak_check():
            yield found
    except LeakError as error:
        found += error.leaks


def test_a_whole_handoff_leaves_nothing(client, worker):
    with leak_check(), client.connect(worker.address) as handoff:
        assert client.run(handoff, 1) == [True]


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        ("_unregister", ["unregister it"]),
        ("_unmap", ["unmap it", "close it"]),  # Python's mmap has a descriptor of its own
        ("_close", ["close it"]),
    ],
)
def test_each_step_that_is_left_out_is_named(driver, step, advice):
    with leaks() as found:
        region = Region(driver, 3 * PAGE)
        region.register()
        setattr(region, step, lambda: None)
        region.release()
    delattr(region, step)
    region.release()
    assert [line.rpartition(": ")[2] for line in found] == advice


@pytest.mark.parametrize("flags", [mmap.MAP_PRIVATE, mmap.MAP_SHARED])
@pytest.mark.parametrize("unmapped", [False, True])
def test_one_page_is_found_in_the_middle_of_much_memory(driver, flags, unmapped):
    with leaks() as found:
        mapping = mmap.mmap(-1, (3 << 30) if unmapped else (16 << 20), flags | 0x4000)  # NORESERVE
        address = address_of(mapping) + len(mapping) // 2 + 5 * PAGE
        driver.register(address, PAGE)
        if unmapped:
            mapping.close()
    driver.unregister(address)
    mapping.close()
    (line,) = found
    assert f"{PAGE} bytes at {address:#x}" in line
    assert ("no longer mapped" in line) == unmapped


def test_a_registration_is_found_under_a_new_mapping(driver):
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    fixed = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
    with mmap.mmap(-1, PAGE) as mapping:
        address = address_of(mapping)
        with leaks() as found:
            driver.register(address, PAGE)
            libc.mmap(address, PAGE, mmap.PROT_READ | mmap.PROT_WRITE, fixed, -1, 0)
        with pytest.raises(CudaError, match="712"):
            driver.register(address, PAGE)
        driver.unregister(address)
    assert len(found) == 1


def test_the_chunk_that_was_not_rolled_back_is_found(driver):
    with leaks() as found:
        mapping, address = shared_pages(3)
        driver.register(address, PAGE)
        driver.register(address + 2 * PAGE, PAGE)
        with pytest.raises(CudaError):
            driver.register(address + PAGE, 0)
        mapping.close()
    driver.unregister(address)
    driver.unregister(address + 2 * PAGE)
    assert [int(line.split()[6].rstrip(","), 16) - address for line in found] == [0, 2 * PAGE]


def test_a_few_bytes_of_the_heap_are_found(driver):
    memory = bytearray(2000)
    address = (address_of(memory) + 511) // 256 * 256 + 64
    with leaks() as found:
        driver.register(address, 64)
    driver.unregister(address)
    assert len(found) == 1


def test_what_was_there_before_and_pinned_allocations_are_no_leaks(driver):
    region = Region(driver, PAGE)
    region.register()
    with leaks() as found:
        pinned = driver.call("cuMemHostAlloc", PAGE, 0)
    driver.call("cuMemFreeHost", pinned)
    region.release()
    assert found == []


def test_the_blocks_own_error_wins_and_carries_the_leaks(standin):
    def leak_and_fail():
        opened.append(os.memfd_create("forgotten"))
        raise KeyError

    opened = []
    with pytest.raises(KeyError) as raised, leak_check():
        leak_and_fail()
    os.close(*opened)
    assert "memfd:forgotten" in raised.value.__notes__[0]
    assert not standin.initialised


def test_a_blind_search_is_not_a_pass(standin, monkeypatch):
    Driver().open_device()
    monkeypatch.setattr(Driver, "overlaps_registration", lambda *_: False)
    with pytest.raises(UnfitError, match="would be missed"), leak_check():
        pass


def test_cuda_in_use_without_cuda_bindings_is_not_a_pass(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    libcuda = _leaks.holdings.Mapping(0, PAGE, "r-xp", 1, "/usr/lib/libcuda.so.580")
    monkeypatch.setattr(_leaks.holdings, "mappings", lambda: [libcuda])
    with pytest.raises(UnfitError, match="cuda-bindings"), leak_check():
        pass


def test_the_fixture_judges_only_the_tests_that_ask(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import os, sys\n"
        "def test_unasked():\n"
        "    os.memfd_create('ignored')\n"
        "    assert 'splitrig.probes._leaks' not in sys.modules\n"
        "def test_clean(cuda_leak_check): os.close(os.memfd_create('closed'))\n"
        "def test_leaky(cuda_leak_check): os.memfd_create('forgotten')\n"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "splitrig.probes._pytest_plugin"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "3 passed, 1 error" in run.stdout
    assert "memfd:forgotten (deleted): close it" in run.stdout
    assert "ignored" not in run.stdout


@pytest.mark.device
def test_a_leak_through_torch_is_found_and_its_caches_are_not(gpu):
    torch = pytest.importorskip("torch")
    with leaks() as found:
        cached = torch.ones(1 << 20).pin_memory().cuda(), torch.empty(4 << 30, device="cuda")
        tensor = torch.zeros(64 << 20, dtype=torch.uint8)
        address = tensor.data_ptr()
        torch.cuda.cudart().cudaHostRegister(address, tensor.nbytes, 0)
        del tensor
    torch.cuda.cudart().cudaHostUnregister(address)
    assert cached[0].sum().item() == 1 << 20  # the search left no error pending
    del cached
    torch.cuda.empty_cache()
    (line,) = found
    assert f"{64 << 20} bytes at {address:#x}" in line


def test_a_lease_that_outlasts_the_block_is_no_leak(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as locks:
        monkeypatch.setenv("SPLITRIG_LOCK_DIR", locks)
        with Guardian() as guardian, leak_check():
            guardian.lease(ports=1)
