import ipaddress
import socket
from types import SimpleNamespace

import psutil
import pytest

from splitrig.envhelpers import InputError, host_address, pinned_address
from splitrig.envhelpers._network import address

PIN = "SLIME_TEST_EXTERNAL_PD_HOST"


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Sets the interfaces, and the default routes as (interface, gateway, metric)."""

    def entry(text):
        own = ipaddress.ip_interface(text)
        family = socket.AF_INET if own.version == 4 else socket.AF_INET6
        return SimpleNamespace(family=family, address=str(own.ip), netmask=str(own.netmask))

    def build(interfaces, routes=(), routes6=(), down=()):
        addresses = {name: [entry(a) for a in own.split()] for name, own in interfaces.items()}
        stats = {name: SimpleNamespace(isup=name not in down) for name in interfaces}
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
        monkeypatch.setattr(psutil, "net_if_stats", lambda: stats)
        rows = ["Iface Destination Gateway Flags RefCnt Use Metric Mask"]
        rows.append("docker0 000011AC 00000000 0001 0 0 0 0000FFFF")
        for name, gateway, metric in routes:
            packed = socket.htonl(int(ipaddress.ip_address(gateway)))
            rows.append(f"{name} 00000000 {packed:08X} 0003 0 0 {metric} 00000000")
        (tmp_path / "route").write_text("\n".join(rows))
        if routes6:
            start = f"{0:032} 00 {0:032} 00 {0:032}"
            rows = [f"{start} 00000001 1 0 00200200 lo"]
            rows += [f"{start} 00000400 1 0 00000003 {name}" for name in routes6]
            (tmp_path / "ipv6_route").write_text("\n".join(rows))

    monkeypatch.setattr(address, "ROUTE_TABLES", tmp_path)
    monkeypatch.setattr(socket, "socket", lambda *args: pytest.fail("a socket was opened"))
    return build


def test_the_pin_then_bonds_in_numeric_order_then_master_addr(host):
    bonds = {"bond10": "10.0.10.1/24", "bond2": "10.0.2.1/24", "bond1": "10.0.1.1/24"}
    host({**bonds, "bond0": "fe80::1/64", "bond0.7": "10.7.0.1/24"}, down=["bond1"])
    assert host_address({PIN: "node-7", "MASTER_ADDR": "10.9.9.9"}) == "node-7"
    assert host_address({PIN: "localhost", "MASTER_ADDR": "not read"}) == "10.0.2.1"
    host({"eth0": "10.1.0.5/24"}, [("eth0", "10.1.0.1", 0)])
    assert host_address({"MASTER_ADDR": "10.9.9.9"}) == "10.9.9.9"
    assert host_address({"MASTER_ADDR": "127.0.0.1"}) == "10.1.0.5"


def test_the_best_default_route_gives_the_address_on_its_subnet(host):
    host(
        {"docker0": "172.17.0.1/16", "wlan0": "10.2.0.5/24", "eth0": "10.8.0.5/24 10.1.0.5/24"},
        [("wlan0", "10.2.0.1", 600), ("eth0", "10.1.0.1", 100)],
    )
    assert host_address({}) == "10.1.0.5"


def test_an_ipv6_only_host(host):
    host({"lo": "::1/128 2001:db8::9/128", "eth0": "fe80::1/64 2001:db8::5/64"}, routes6=["eth0"])
    assert host_address({}) == "2001:db8::5"


def test_a_host_without_a_route_is_loopback(host):
    host({"lo": "127.0.0.1/8", "docker0": "172.17.0.1/16"})
    assert host_address({}) == "127.0.0.1"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", None),
        ("127.0.0.1", None),
        ("[::1]", None),
        (" 10.0.0.1\n", "10.0.0.1"),
        ("[2001:db8::1]", "2001:db8::1"),
    ],
)
def test_the_pinned_address(value, expected):
    assert pinned_address({PIN: value}) == expected


@pytest.mark.parametrize("value", ["0.0.0.0", "::", "a:80", "http://a", "a b", "-x", "10.0.0.256"])
def test_a_pin_that_is_no_address_is_refused(value):
    with pytest.raises(InputError, match=PIN):
        pinned_address({PIN: value})


def test_this_hosts_address_is_one_of_its_own():
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    assert host_address({}) in own
