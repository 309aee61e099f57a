"""Machines for tests, written as sysfs trees with the kernel's own layout of links."""

import ipaddress
from pathlib import Path

from splitrig.rdma import choose_fabric, read_inventory

UNUSED = ":".join(["0000"] * 8)


def gid(address):
    """An IP address as a GID file spells it."""
    ip = ipaddress.ip_address(address)
    digits = f"{int(ip) | (0xFFFF << 32 if ip.version == 4 else 0):032x}"
    return ":".join(digits[i : i + 4] for i in range(0, 32, 4))


def roce_table(address="10.0.0.1", netdev="eth0", first=0):
    """The usual mlx5 table; its best entry is ``first + 3``."""
    rows = [(a, kind) for a in ("fe80::1", address) for kind in ("IB/RoCE v1", "RoCE v2")]
    return {first + i: (gid(a), kind, netdev) for i, (a, kind) in enumerate(rows)}


def under_switch(switch, slot):
    """The path of a device on a switch that has a host bridge to itself."""
    bus = 16 * switch
    return [
        f"pci0000:{bus:02x}",
        f"0000:{bus:02x}:01.0",
        f"0000:{bus + 1:02x}:00.0",
        f"0000:{bus + 2:02x}:{slot:02x}.0",
        f"0000:{bus + 3 + slot:02x}:00.0",
    ]


def alone(bus_id):
    """The path of a device that shares not even a host bridge, as under Hyper-V."""
    return [f"pci{bus_id[:7]}", bus_id]


class Machine:
    def __init__(self, root):
        self.root = Path(root)
        self.gpus = []
        (self.root / "class").mkdir(parents=True, exist_ok=True)

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")

    def link(self, path, target):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.symlink_to("../" * (len(Path(path).parts) - 1) + target)

    def pci(self, path, numa=-1, vendor="0x15b3", pci_class="0x020700"):
        device = "/".join(["devices", *path])
        for name, text in (("numa_node", numa), ("vendor", vendor), ("class", pci_class)):
            self.write(f"{device}/{name}", text)
        self.link(f"bus/pci/devices/{path[-1]}", device)
        return device

    def gpu(self, path, numa=-1, vendor="0x10de", pci_class="0x030200"):
        self.pci(path, numa, vendor, pci_class)
        self.gpus.append(path[-1])

    def nic(self, name, path=None, numa=-1, driver="mlx5_core", **port):
        """Add a device with port 1. Without a path, nothing tells where it sits."""
        if path:
            device = self.pci(path, numa)
            self.link(f"{device}/driver", f"bus/pci/drivers/{driver}")
            self.link(f"{device}/infiniband/{name}/device", device)
            self.link(f"class/infiniband/{name}", f"{device}/infiniband/{name}")
        self.port(name, 1, **port)

    def port(self, name, number, rate=400, layer=None, state="4: ACTIVE", gids=None, slots=0):
        port = f"class/infiniband/{name}/ports/{number}"
        self.write(f"{port}/state", state)
        self.write(f"{port}/link_layer", layer or ("InfiniBand" if gids is None else "Ethernet"))
        if rate:
            self.write(f"{port}/rate", f"{rate} Gb/sec (4X NDR)")
        table = dict.fromkeys(range(slots), (UNUSED, None, None)) | (gids or {})
        for index, row in table.items():
            for folder, text in zip(
                ("gids", "gid_attrs/types", "gid_attrs/ndevs"), row, strict=True
            ):
                if text:
                    self.write(f"{port}/{folder}/{index}", text)

    def fabric(self, environ=None, **lists):
        environ = environ or {}
        return choose_fabric(read_inventory(self.root, environ), environ, **lists)


def hgx(root, roce=False):
    """Eight GPUs on two sockets. GPU i shares a switch with ``mlx5_<i>``."""
    machine = Machine(root)
    for i in range(8):
        machine.gpu(under_switch(i, 0), numa=i // 4)
        gids = roce_table(f"10.0.{i}.1", f"eth{i}") if roce else None
        machine.nic(f"mlx5_{i}", under_switch(i, 1), numa=i // 4, gids=gids)
    return machine


def reasons(fabric):
    return {nic["name"]: nic["reason"] for nic in fabric.to_json()["nics"]}


def shares(fabric):
    return [gpu["nics"] for gpu in fabric.to_json()["gpus"]]


def distances(fabric):
    return [gpu["distance"] for gpu in fabric.to_json()["gpus"]]


def warned(fabric, *words):
    return any(all(word in warning for word in words) for warning in fabric.warnings)


def as_saved(text):
    """The bytes of a text as editors and shells save it."""
    windows = text.replace("\n", "\r\n")
    return {
        "crlf": windows.encode(),
        "bom": windows.encode("utf-8-sig"),
        "utf-16": windows.encode("utf-16"),
        "utf-16-be": ("\ufeff" + windows).encode("utf-16-be"),
        "utf-16-no-bom": windows.encode("utf-16-le"),
        "padded": f"\n\n  {text}\n\n".encode(),
    }
