"""Port leases: port N belongs to whoever has locked byte N of one shared file."""

import contextlib
import errno
import random
import socket
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from splitrig.envhelpers._errors import InputError, UnfitError
from splitrig.envhelpers._guard import locks
from splitrig.envhelpers._network.hosts import bare_host

LOCK_FILE = "ports.lock"

_SETTINGS = Path("/proc/sys/net/ipv4")
# Ray's workers and Mooncake, SGLang's rendezvous, and Kubernetes' node ports: each is taken at
# random and without asking.
_CROWDED = (range(10001, 20000), range(22000, 30000), range(30000, 32768))
# Fixed defaults of Ray, SGLang, Mooncake, NIXL, etcd and common servers.
_DEFAULTS = (2379, 2380, 3000, 5000, 5555, 5557, 6379, 6789, 8000, 8080, 8265, 8888, 8998, 9090)


def _tiers() -> Iterator[set[int]]:
    """Ever larger sets of ports that the kernel never hands out by itself, best first."""
    low, high, reserved = 32768, 60999, ""
    with contextlib.suppress(OSError):
        low, high = map(int, (_SETTINGS / "ip_local_port_range").read_text().split())
        reserved = (_SETTINGS / "ip_local_reserved_ports").read_text()
    usable = {*range(1024, low), *range(high + 1, 65536)}
    for span in reserved.replace(",", " ").split():
        first, _, last = span.partition("-")
        usable.update(range(max(int(first), 1024), int(last or first) + 1))
    quiet = usable.difference(_DEFAULTS, *_CROWDED)
    yield quiet.difference(range(10001))
    yield quiet
    yield usable


def _resolve(host: str) -> tuple[socket.AddressFamily, tuple[object, ...]]:
    try:
        family, *_, address = socket.getaddrinfo(bare_host(host), 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host!r}: {error}. Name an address of this host"
        ) from None
    return family, address


def _bindable(family: socket.AddressFamily, address: tuple[object, ...], port: int) -> bool:
    with socket.socket(family) as probe:
        try:
            probe.bind((address[0], port, *address[2:]))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return False
            raise
    return True


def take(
    fd: int, held: Collection[int], blocks: Sequence[Sequence[int]], host: str, highest: int
) -> list[int]:
    """Lock a base plus each offset for every block of offsets, and return the bases."""
    family, address = _resolve(host)
    bases: list[int] = []
    taken = set(held)
    for tier in _tiers():
        candidates = [port for port in tier if port <= highest]
        # A random start keeps a port that was just freed from being handed straight out again.
        start = random.SystemRandom().randrange(len(candidates) or 1)
        for base in candidates[start:] + candidates[:start]:
            ports = [base + offset for offset in blocks[len(bases)]]
            if not tier.issuperset(ports) or not taken.isdisjoint(ports):
                continue
            if all(locks.lock_byte(fd, p) and _bindable(family, address, p) for p in ports):
                taken.update(ports)
                bases.append(base)
                if len(bases) == len(blocks):
                    return bases
            else:
                for port in ports:
                    locks.unlock_bytes(fd, port, 1)
    raise UnfitError(
        f"too few free ports up to {highest} on {host} outside the kernel's ephemeral range. "
        "Narrow net.ipv4.ip_local_port_range, or set some aside in net.ipv4.ip_local_reserved_ports"
    )


def listening() -> set[int]:
    """The TCP ports on which anything listens."""
    ports = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, local, _, state, *_ = line.split()
                if state == "0A":
                    ports.add(int(local.rpartition(":")[2], 16))
    return ports
