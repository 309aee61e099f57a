"""What this package relies on in a CUDA driver. Runs on the stand-in and on the real one."""

import mmap
import threading

import pytest
from probes_fixtures import PAGE, shared_pages

from splitrig.probes._cuda import driver as _driver
from splitrig.probes._cuda.driver import CudaError
from splitrig.probes._cuda.region import Region, address_of
from splitrig.probes._handoff.channel import wait_until


def result_of(function, *arguments):
    with pytest.raises(CudaError) as raised:
        function(*arguments)
    return raised.value.result


def test_a_registration_is_seen_from_every_address_in_it(driver):
    mapping, address = shared_pages(3)
    with mapping:
        driver.register(address + PAGE, PAGE)
        seen = [driver.host_range(address + at) for at in (0, PAGE, 2 * PAGE - 1, 2 * PAGE)]
        driver.unregister(address + PAGE)
    assert [each and each[:2] for each in seen] == [None, *[(address + PAGE, PAGE)] * 2, None]


def test_real_refusals(driver):
    mapping, address = shared_pages(2)
    with mapping, mmap.mmap(-1, PAGE) as other:
        assert result_of(driver.register, address, 0) == 1
        assert result_of(driver.call, "cuMemHostRegister", address_of(other), PAGE, 0x80) == 1
        driver.register(address, 2 * PAGE)
        assert result_of(driver.register, address + PAGE, PAGE) == 712
        assert result_of(driver.unregister, address + PAGE) == 1
        driver.unregister(address)
        assert result_of(driver.unregister, address) == 713
        assert result_of(driver.device_pointer, address) == 1


def test_a_registration_outlives_its_mapping(driver):
    mapping, address = shared_pages(64)
    driver.register(address + 32 * PAGE, PAGE)
    mapping.close()
    assert driver.host_range(address + 32 * PAGE)
    assert driver.overlaps_registration(address, 64 * PAGE)
    assert not driver.overlaps_registration(address, 32 * PAGE)
    driver.unregister(address + 32 * PAGE)
    assert not driver.overlaps_registration(address, 64 * PAGE)


def test_registering_an_address_again_gives_another_buffer_id(driver):
    mapping, address = shared_pages()
    seen = set()
    with mapping:
        for _ in range(2):
            driver.register(address, PAGE)
            seen.add(driver.host_range(address))
            driver.unregister(address)
    assert len(seen) == 2


def test_the_drivers_own_host_memory_is_no_registration(driver):
    address = int(driver.call("cuMemHostAlloc", PAGE, 0))
    assert driver.host_range(address)
    assert not driver.overlaps_registration(address, PAGE)
    driver.call("cuMemFreeHost", address)


def test_the_lookup_finds_only_calls_that_exist(driver, monkeypatch):
    driver.find_stream_waits()
    monkeypatch.setattr(_driver, "STREAM_WAIT_CALLS", ["cuNonexistent"])
    assert result_of(driver.find_stream_waits) == 500


def test_another_thread_has_no_context_until_it_pushes_one(driver):
    context, seen = driver.call("cuCtxGetCurrent"), []

    def look():
        seen.append(int(driver.call("cuCtxGetCurrent")))
        seen.extend(int(driver.call("cuCtxGetCurrent")) for _ in driver.each_context())

    thread = threading.Thread(target=look)
    thread.start()
    thread.join()
    assert seen == [0, int(context)]


@pytest.mark.parametrize(
    ("before", "awaited", "after"),
    [(0, 1, 1), (0xFFFFFFFF, 0, 0), (0xFFFFFFFE, 0xFFFFFFFF, 1 << 30)],
)
def test_a_stream_parks_until_the_word_catches_up_across_the_wrap(driver, before, awaited, after):
    region, stream = Region(driver, PAGE), driver.create_stream()
    device, words = region.register(), region.words
    words[0] = before
    driver.call("cuStreamWriteValue32", stream, device + 4, 7, 0)
    driver.call("cuStreamWaitValue32", stream, device, awaited, 0)
    driver.call("cuStreamWriteValue32", stream, device + 4, 8, 0)
    arrived = wait_until(lambda: words[1] != 0, 10)
    ran_on = wait_until(lambda: driver.is_idle(stream) or words[1] == 8, 0.02)
    # From another thread, which runs only if the call below lets go of the GIL.
    threading.Timer(0.02, words.__setitem__, (0, after)).start()
    driver.call("cuStreamSynchronize", stream)
    assert (arrived, ran_on, words[1]) == (True, False, 8)
    driver.call("cuStreamDestroy", stream)
    region.release()
