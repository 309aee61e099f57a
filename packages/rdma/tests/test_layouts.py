"""Small machines with the layouts that real ones have. They need no data folder."""

import pytest
import rdma_samples as samples
from rdma_machines import Machine, alone, distances, reasons, roce_table, shares, warned

from splitrig.rdma.compat import get_rdma_devices_args


@pytest.mark.parametrize(
    ("rows", "dealt"),
    [
        (["PIX PXB PHB NODE SYS"], "0"),
        (["SYS PXB SYS NODE", "SYS NODE SYS PXB", "PHB SYS NODE SYS"], "1 3 0"),
        (["PXB NODE", "PXB NODE", "NODE PIX"], "0 0 1"),
        (["PIX PIX NODE", "PIX PIX NODE", "NODE NODE NODE"], "0 1 2"),
        (["SYS SYS SYS SYS"] * 2, "01 23"),
    ],
    ids=["every class", "sockets in turn", "a shared NIC", "a GPU without its own", "flat"],
)
def test_a_matrix_comes_back_and_its_nics_are_dealt(tmp_path, rows, dealt):
    matrix = {f"GPU{n}": row.split() for n, row in enumerate(rows)}
    nics = [f"NIC{n}" for n in range(len(matrix["GPU0"]))]
    fabric = samples.from_matrix(tmp_path, {"matrix": matrix, "nics": nics}).fabric()
    measured = [[gpu["distances"][nic] for nic in nics] for gpu in fabric.to_json()["gpus"]]
    assert measured == list(matrix.values())
    assert ["".join(nic[-1] for nic in share) for share in shares(fabric)] == dealt.split()
    assert warned(fabric, "no preference") == (dealt == "01 23")
    assert get_rdma_devices_args([0], sysfs=tmp_path, environ={}) == ",".join(shares(fabric)[0])


def test_gpus_that_a_file_omits_get_the_efa_devices_of_their_switch(tmp_path):
    machine, switches = Machine(tmp_path / "sys"), []
    for n in range(2):
        switch, nics = f"0000:{n}1:00.0", [f"0000:{n}{slot}:00.0" for slot in (4, 5)]
        machine.gpu(
            [f"pci0000:{n}0", f"0000:{n}0:01.0", switch, f"0000:{n}2:00.0", f"0000:{n}3:00.0"]
        )
        for slot, nic in enumerate(nics):
            machine.nic(f"efa_{1 - n}{slot}", alone(nic), driver="efa", rate=100, layer="Unknown")
        listed = "".join(f'<pci busid="{nic}"/>' for nic in nics)
        switches.append(f'<pci busid="{switch}">{listed}</pci>')
    file = tmp_path / "topo.xml"
    file.write_text(f'<system><cpu numaid="0">{"".join(switches)}</cpu></system>')
    fabric = machine.fabric({"NCCL_TOPO_FILE": str(file)})
    assert shares(fabric) == [["efa_10", "efa_11"], ["efa_00", "efa_01"]]
    assert (distances(fabric), fabric.reason) == (["PIX"] * 2, "4 x 100 Gb/s EFA")
    assert warned(fabric, "EFA needs")
    assert not warned(machine.fabric({"MOONCAKE_PROTOCOL": "efa"}), "EFA")


def test_only_gpus_count_as_gpus_and_they_need_no_nic(tmp_path):
    machine = Machine(tmp_path)
    machine.pci(alone("0000:01:00.0"), vendor="0x102b", pci_class="0x030000")  # a BMC's screen
    machine.pci(alone("0000:02:00.0"), vendor="0x10de", pci_class="0x068000")  # an NVSwitch
    machine.gpu(alone("0000:03:00.0"), pci_class="0x030000")
    machine.gpu(alone("0000:04:00.0"), vendor="0x1002", pci_class="0x120000")
    fabric = machine.fabric()
    assert [gpu["bus_id"] for gpu in fabric.to_json()["gpus"]] == machine.gpus
    assert (fabric.usable, shares(fabric), distances(fabric)) == (False, [[], []], [None, None])


def test_infiniband_needs_no_netdev_and_beats_a_management_link(tmp_path):
    machine = Machine(tmp_path)
    machine.nic("card", alone("0000:01:00.0"), rate=56)
    machine.port("card", 2, rate=56)
    machine.write("class/infiniband/card/device/net/ib0/operstate", "down")
    machine.nic("bond", rate=100, gids=roce_table())
    machine.link("class/infiniband/gone", "devices/gone")
    fabric = machine.fabric()
    assert fabric.environment()["UCX_NET_DEVICES"] == "card:1,card:2"
    assert "does not mix" in reasons(fabric)["bond"]
    assert reasons(fabric)["gone"] == "the device has no ports"


@pytest.mark.parametrize(
    ("facts", "kind"), [({"driver": "hfi1"}, "Omni-Path"), ({"layer": "Unknown"}, "unknown link")]
)
def test_a_rare_network_is_used_with_a_warning(tmp_path, facts, kind):
    machine = Machine(tmp_path)
    machine.nic("a", alone("0000:01:00.0"), **facts)
    assert machine.fabric().usable
    assert warned(machine.fabric(), kind, "may not support")


def test_roce_whose_gids_cannot_be_read_gets_no_index(tmp_path):
    machine = Machine(tmp_path)
    machine.nic("a", layer="Ethernet")
    assert warned(machine.fabric(), "GID table of a:1 cannot be read")
    assert "MC_GID_INDEX" not in machine.fabric().environment()
