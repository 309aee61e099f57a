"""What a process holds: descriptors and mappings from /proc, registrations from the driver."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from splitrig.probes._cuda.driver import Driver, HostRange

PAGE = mmap.PAGESIZE
CHUNK = 1 << 30  # the driver allocates a page table for each range that it is asked about
# Linux hands out addresses next to those in use, so the middle of a vast hole was never mapped.
REACH = 256 << 30
USER_SPACE_END = 1 << 56
DRIVER_FILES = ("/dev/nvidia", "/dev/zero")  # where the driver's own host memory comes from


class Descriptor(NamedTuple):
    number: int
    inode: int
    path: str


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    inode: int
    path: str


def descriptors(pid: int | str = "self") -> list[Descriptor]:
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # closed since the listing
            found.append(Descriptor(int(link.name), link.stat().st_ino, str(link.readlink())))
    return found


def mappings(pid: int | str = "self") -> list[Mapping]:
    found = []
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, permissions, _, _, inode, *path = os.fsdecode(line).split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        found.append(Mapping(start, end, permissions, int(inode), "".join(path)))
    return found


def registrations(driver: Driver) -> set[HostRange]:
    """Every registration that the current context knows of, whoever made it, mapped or not.

    The driver cannot list them, so this searches the address space.
    """
    found: set[HostRange] = set()
    for start, end, lead in _pieces():
        if lead is None:
            found.update(_walk(driver, start, end, PAGE))
        elif lead == start:
            found.update(_search_unwritable(driver, start, end))
        elif (page := _first_hit(driver, lead, end)) is not None:
            found.update(_walk(driver, page, page + PAGE, 8))
            found.update(_walk(driver, page + PAGE, end, PAGE))
    # What cuMemHostAlloc made is page-locked too, but it is an allocator's to cache.
    return {each for each in found if driver.overlaps_registration(each.address, each.size)}


def _pieces() -> Iterator[tuple[int, int, int | None]]:
    """Cut the address space into (start, end, lead).

    A range query is harmless only from an unwritable page, and true only if it meets none of the
    driver's own memory. ``lead`` is where one may start in order to cover the piece, if anywhere.
    """
    position, lead = None, None
    for each in mappings():
        if each.start >= USER_SPACE_END:
            break
        if position is not None and each.start > position:
            low_end = min(position + REACH, each.start)
            yield position, low_end, position
            high_start = max(each.start - REACH, low_end)
            yield high_start, each.start, high_start
            lead = each.start - PAGE
        position = each.end
        if each.path.startswith(DRIVER_FILES):
            yield each.start, each.end, None
            lead = None
        elif "w" in each.permissions:
            yield each.start, each.end, lead
        else:
            yield each.start, each.end, each.start
            # A large inaccessible mapping may be the driver's reserve of device addresses.
            reserve = not each.path and each.end - each.start > 1 << 20
            lead = None if reserve else each.end - PAGE


def _first_hit(driver: Driver, start: int, end: int) -> int | None:
    """The first registered page, found by queries that all begin at ``start``."""
    if not driver.overlaps_registration(start, end - start):
        return None
    low, high = 0, (end - start) // PAGE
    while high - low > 1:
        middle = (low + high) // 2
        if driver.overlaps_registration(start, middle * PAGE):
            high = middle
        else:
            low = middle
    return start + low * PAGE


def _search_unwritable(driver: Driver, start: int, end: int) -> Iterator[HostRange]:
    while start < end:
        stop = min(start + CHUNK, end)
        page = _first_hit(driver, start, stop)
        if page is None:
            start = stop
            continue
        start = page + PAGE
        for each in _walk(driver, page, page + PAGE, 8):
            yield each
            start = max(start, (each.address + each.size) // PAGE * PAGE)


def _walk(driver: Driver, address: int, end: int, step: int) -> Iterator[HostRange]:
    """Ask about one address in every ``step``."""
    while address < end:
        if each := driver.host_range(address):
            yield each
            address = max(each.address + each.size, address + 1)
        else:
            address += step - address % step
