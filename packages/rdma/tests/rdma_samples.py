"""The machines in SPLITRIG_TEST_DATA, rebuilt as sysfs trees."""

import itertools
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rdma_machines import Machine, alone


def sample(name):
    folder = os.environ.get("SPLITRIG_TEST_DATA")
    if not folder:
        pytest.skip("SPLITRIG_TEST_DATA does not name the folder of real machines' data")
    return Path(folder, name)


def pasted(name):
    return json.loads(sample(f"pasted/{name}.json").read_text())


def from_sysfs(root, name):
    machine = Machine(root)
    for path, text in json.loads(sample(f"sysfs/{name}.json").read_text()).items():
        file = machine.root / "class/infiniband" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return machine


def from_gid_tables(root, data):
    machine = Machine(root)
    for name, rows in data["devices"].items():
        kinds = {"RoCE v1": "IB/RoCE v1", "RoCE v2": "RoCE v2"}
        gids = {row["index"]: (row["gid"], kinds[row["type"]], row["netdev"]) for row in rows}
        machine.nic(name, gids=gids, slots=12)
    return machine


def from_device_list(root, data):
    """From ibstat or ibdev2netdev. An Ethernet port goes down with its netdev."""
    machine = Machine(root)
    for n, (name, row) in enumerate(data["devices"].items()):
        unplugged = row["link_layer"] == "Ethernet" and row.get("netdev_state") == "Down"
        state = "1: DOWN" if unplugged or row.get("state") == "Down" else "4: ACTIVE"
        path = alone(f"0000:{n:02x}:00.0")
        machine.nic(name, path, rate=row.get("rate_gbps"), layer=row["link_layer"], state=state)
        if "netdev" in row:
            netdev = f"class/infiniband/{name}/device/net/{row['netdev']}"
            machine.write(f"{netdev}/operstate", row["netdev_state"].lower())
    return machine


def from_matrix(root, data, rename=str):
    """A PCI tree that gives the matrix of ``nvidia-smi topo -m``."""
    classes = ["PIX", "PXB", "PHB", "NODE"]
    devices = [*data["matrix"], *data["nics"]]

    def islands(farthest):
        """Number the sets of devices that links no farther than this join."""
        number = {device: n for n, device in enumerate(devices)}
        for gpu, row in data["matrix"].items():
            for nic, cell in zip(data["nics"], row, strict=True):
                if cell in classes[: classes.index(farthest) + 1]:
                    old, new = number[nic], number[gpu]
                    number = {device: new if n == old else n for device, n in number.items()}
        return number

    switch, port, host, numa = map(islands, classes)
    machine = Machine(root)
    for n, device in enumerate(devices):
        path = [
            f"pci0000:{host[device]:02x}",
            f"0001:{port[device]:02x}:00.0",
            f"0002:{port[device]:02x}:00.0",
            f"0003:{switch[device]:02x}:00.0",
            f"0004:{switch[device]:02x}:00.0",
            f"0005:{n:02x}:00.0",
            f"0006:{n:02x}:00.0",
        ]
        if device in data["matrix"]:
            machine.gpu(path, numa[device])
        else:
            machine.nic(rename(device), path, numa[device])
    return machine


def from_nccl(root, name, flat):
    """The devices of an NCCL file: on the tree that it describes, or flat with no NUMA nodes."""
    machine = Machine(root)
    numbers, bridges = itertools.count(), itertools.count()

    def walk(element, above, numa):
        for pci in element.findall("pci"):
            n = next(bridges)
            address = pci.get("busid")
            path = [*(above or [f"pci1000:{n:02x}"]), f"1001:{n:02x}:00.0", address]
            where = (alone(address), -1) if flat else (path, numa)
            pci_class = pci.get("class", "0x020000")
            if pci.find("pci") is not None:
                walk(pci, path, numa)
            elif pci_class.startswith("0x02"):
                net = pci.find("nic/net")
                if name.startswith("aws"):
                    machine.nic(f"efa_{next(numbers)}", *where, "efa", rate=100, layer="Unknown")
                else:
                    machine.nic(f"mlx5_{next(numbers)}" if net is None else net.get("name"), *where)
            else:
                machine.gpu(*where, pci.get("vendor", "0x10de"), pci_class)

    for cpu in ElementTree.parse(sample(f"topology/{name}.xml")).findall("cpu"):
        walk(cpu, [], int(cpu.get("numaid")))
    return machine


def add_p5_gpus(machine):
    """The file leaves the GPUs out; its comment puts one on each switch."""
    file = ElementTree.parse(sample("topology/aws-p5-nics-only.xml"))
    for n, switch in enumerate(file.findall("cpu/pci")):
        host, port, down = f"pci1000:{n:02x}", f"1001:{n:02x}:00.0", f"1002:{n:02x}:00.0"
        bus = int(switch[-1].get("busid")[5:7], 16) + 1
        machine.gpu([host, port, switch.get("busid"), down, f"0000:{bus:02x}:00.0"])


def from_hwloc(root, name):
    machine = Machine(root)

    def walk(element, path, numa):
        for child in element.findall("object"):
            kind, address = child.get("type"), child.get("pci_busid")
            if kind == "PCIDev":
                pci_class, ids = child.get("pci_type").split()[:2]
                facts = ([*path, address], numa, f"0x{ids[1:5]}", f"0x{pci_class}00")
                if pci_class == "0207":
                    machine.nic(child.findall("object")[-1].get("name"), *facts[:2])
                elif pci_class.startswith(("03", "06")):
                    machine.pci(*facts)
            elif kind == "Bridge":
                host = "pci" + child.get("bridge_pci")[:8].replace("[", "")
                walk(child, [*path, address or host], numa)
            else:
                walk(child, path, child.get("os_index") if kind == "Package" else numa)

    walk(ElementTree.parse(sample(f"topology/{name}.xml")).getroot(), [], -1)
    return machine
