"""Every machine in the data folder. The expected answers under pasted/ are model-labelled."""

from collections import Counter

import pytest
import rdma_samples as samples
from rdma_machines import distances, reasons, shares, warned

from splitrig.rdma.compat import get_rdma_devices_args

SYSFS = {
    "gpud-h100": [f"mlx5_{i}:1" for i in (0, 1, 4, 5, 6, 7, 8, 9)],
    "hwloc-mlx4-scif": ["mlx4_0:1"],
    "hwloc-qib": ["qib0:1"],
    "node_exporter": ["mlx4_0:1", "mlx4_0:2"],
    "procfs": ["hfi1_0:1"],
}
GID_TABLES = ["gid-bond", "gid-foreign-address-first", "gid-ipv6-only", "gid-v2-only-private-v4"]
DEVICE_LISTS = ["ibstat-roce-two-down", "netdev-ib-without-ipoib"]
# The numbers of the NICs that each GPU is dealt.
MATRICES = {
    "topo-5-nics-8-gpus": "0 0 1 1 2 3 4",
    "topo-dgx2-old-header": "0 0 1 1 2",
    "topo-gb200-all-sys": "01 23 45",
    "topo-nics-alternate-sockets": "2 4 6 8 1 3 5",
    "topo-one-card-two-ports": "0 0 0 0 1 1 1 1",
    "topo-one-gpu-without-near-nic": "01 2 3 4 5 6 7 8",
    "topo-pairs-out-of-order": "1 1 0 0 5 5 2",
    "topo-two-way-ties": "0 1 2 3 4 5",
}
NCCL = {
    "aws-p4d": ([[f"efa_{i // 2}"] for i in range(8)], ["PIX"] * 8),
    "azure-ndv2": ([["mlx5_0"]] * 8, ["NODE"] * 4 + ["SYS"] * 4),
    "azure-ndv5": ([[f"mlx5_{i}"] for i in range(8)], ["PIX"] * 8),
    "rccl-4p_940": ([["cxi2"], ["cxi3"], ["cxi0"], ["cxi1"]], ["NODE"] * 4),
    "rccl-8p_940": ([[f"mlx5_{i}"] for i in range(8)], ["PXB"] * 8),
}


def topology(name):
    return {"NCCL_TOPO_FILE": str(samples.sample(f"topology/{name}.xml"))}


def test_no_machine_is_left_out():
    covered = {*SYSFS, *GID_TABLES, *DEVICE_LISTS, *MATRICES, *NCCL}
    covered |= {"aws-p5-nics-only", "rccl-8p_940vm", "hwloc-1gpu-1ib", "hwloc-dgx2"}
    folders = [samples.sample(name) for name in ("sysfs", "pasted", "topology")]
    assert {file.stem for folder in folders for file in folder.iterdir()} == covered


@pytest.mark.parametrize("name", SYSFS)
def test_sysfs_dump(tmp_path, name):
    fabric = samples.from_sysfs(tmp_path, name).fabric()
    labels = ",".join(SYSFS[name])
    assert fabric.environment() == {"NCCL_IB_HCA": f"={labels}", "UCX_NET_DEVICES": labels}


def test_the_management_bond_loses_to_eight_infiniband_ports(tmp_path):
    fabric = samples.from_sysfs(tmp_path, "gpud-h100").fabric()
    assert fabric.reason == "8 x 400 Gb/s InfiniBand"
    assert "does not mix" in reasons(fabric)["mlx5_bond_0"]


def test_a_device_without_files_is_listed_and_dropped(tmp_path):
    machine = samples.from_sysfs(tmp_path, "hwloc-mlx4-scif")
    machine.link("class/infiniband/scif0", "devices/scif_dma_0/infiniband/scif0")
    assert machine.fabric().nics() == ("mlx4_0",)
    assert reasons(machine.fabric())["scif0"] == "the device has no ports"


@pytest.mark.parametrize("name", GID_TABLES)
def test_gid_table(tmp_path, name):
    data = samples.pasted(name)
    answer = samples.from_gid_tables(tmp_path, data).fabric().to_json()
    expected = data["expected"]["gid_index"]
    assert {nic["name"]: nic["gid_index"] for nic in answer["nics"]} == expected
    assert {int(answer["env"]["MC_GID_INDEX"])} == set(expected.values())


@pytest.mark.parametrize("name", DEVICE_LISTS)
def test_device_list(tmp_path, name):
    data = samples.pasted(name)
    fabric = samples.from_device_list(tmp_path, data).fabric()
    assert list(fabric.nics()) == data["expected"]["compute_nics"]


@pytest.mark.parametrize("name", MATRICES)
def test_matrix(tmp_path, name):
    data = samples.pasted(name)
    fabric = samples.from_matrix(tmp_path, data).fabric()
    expected = data["expected"]
    for (label, row), gpu in zip(data["matrix"].items(), fabric.to_json()["gpus"], strict=True):
        assert [gpu["distances"][nic] for nic in data["nics"]] == row
        assert gpu["distance"] == expected["best_class"][label]
        assert set(gpu["nics"]) <= set(expected["best_nics"][label])
    assert ["".join(n[-1] for n in share) for share in shares(fabric)] == MATRICES[name].split()
    flat = name in ("topo-gb200-all-sys", "topo-one-card-two-ports")
    assert warned(fabric, "no preference") == flat


def test_decode_on_the_second_socket_gets_that_sockets_nics(tmp_path):
    machine = samples.from_matrix(tmp_path, samples.pasted("topo-nics-alternate-sockets"))
    assert machine.fabric().nics(machine.gpus[0:2]) == ("NIC2", "NIC4")
    assert machine.fabric().ib_device(machine.gpus[4:6]) == '{"0":"NIC1","1":"NIC3"}'
    assert get_rdma_devices_args([0, 1], sysfs=tmp_path, environ={}) == "NIC2,NIC4"
    visible = {"CUDA_VISIBLE_DEVICES": "4,5"}
    assert get_rdma_devices_args(sysfs=tmp_path, environ=visible) == "NIC1,NIC3"


@pytest.mark.parametrize("flat", [False, True], ids=["by-sysfs", "by-file"])
@pytest.mark.parametrize("name", NCCL)
def test_nccl_topology(tmp_path, name, flat):
    fabric = samples.from_nccl(tmp_path, name, flat).fabric(topology(name) if flat else {})
    assert (shares(fabric), distances(fabric)) == NCCL[name]


def test_a_flat_vm_deals_each_gpu_its_own_nic_on_its_node(tmp_path):
    name = "rccl-8p_940vm"
    fabric = samples.from_nccl(tmp_path, name, flat=True).fabric(topology(name))
    assert distances(fabric) == ["NODE"] * 8
    assert Counter(nic for share in shares(fabric) for nic in share) == Counter(fabric.nics())
    assert shares(fabric)[:4] == [["mlx5_2"], ["mlx5_0"], ["mlx5_1"], ["mlx5_3"]]


def test_gpus_that_the_file_omits_hang_on_the_switch_that_it_lists(tmp_path):
    name = "aws-p5-nics-only"
    machine = samples.from_nccl(tmp_path, name, flat=True)
    samples.add_p5_gpus(machine)
    fabric = machine.fabric(topology(name))
    assert shares(fabric) == [[f"efa_{4 * i + j}" for j in range(4)] for i in range(8)]
    assert distances(fabric) == ["PIX"] * 8
    assert warned(fabric, "EFA needs")


def test_an_ordinary_server(tmp_path):
    gpus = samples.from_hwloc(tmp_path, "hwloc-1gpu-1ib").fabric().to_json()["gpus"]
    # Not the Matrox chip of the management controller, 0000:05:03.0.
    assert [(gpu["bus_id"], gpu["distance"]) for gpu in gpus] == [
        ("0000:03:00.0", "SYS"),
        ("0000:83:00.0", "PHB"),
        ("0000:84:00.0", "PIX"),
        ("0000:84:00.1", "PIX"),
    ]
    assert all(gpu["nics"] == ["mlx5_0"] for gpu in gpus)


def test_sixteen_gpus_and_no_nic(tmp_path):
    fabric = samples.from_hwloc(tmp_path, "hwloc-dgx2").fabric()
    assert not fabric.usable
    assert (shares(fabric), distances(fabric)) == ([[]] * 16, [None] * 16)
