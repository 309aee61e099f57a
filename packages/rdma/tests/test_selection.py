import json
import os
import pickle

import pytest
from rdma_machines import Machine, alone, gid, hgx, reasons, roce_table, under_switch, warned

from splitrig.rdma import RdmaError, read_counters, read_inventory

SLIME = "SLIME_TEST_DISAGGREGATION_IB_DEVICE"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Eight RoCE NICs, a slow one, one that is down, and one InfiniBand port."""
    node = hgx(tmp_path_factory.mktemp("node"), roce=True)
    node.nic("mlx5_10", rate=25, gids=roce_table())
    node.nic("mlx5_11", state="1: DOWN", gids=roce_table())
    node.nic("mlx5_12")
    return node


def test_no_devices_means_no_flag_and_no_variables(machine):
    fabric = machine.fabric()
    assert (fabric.usable, fabric.ib_device([None]), fabric.environment()) == (False, None, {})
    assert "no RDMA device" in fabric.reason


@pytest.mark.parametrize(
    ("port", "reason"),
    [
        ({"state": "5: ACTIVE_DEFER"}, "ACTIVE_DEFER"),
        ({"state": "2: INIT"}, "subnet manager"),
        ({"state": ""}, "cannot be read"),
        ({"gids": {}, "slots": 4}, "GID table is empty"),
        ({"gids": {0: (gid("10.0.0.1"), "IB/RoCE v1", "eth0")}}, "no RoCE v2"),
    ],
)
def test_a_port_that_cannot_work_is_dropped(machine, port, reason):
    machine.nic("a", **port)
    assert not machine.fabric().usable
    assert reason in machine.fabric().reason


def test_facts_decide_and_names_do_not(machine):
    machine.nic("mlx5_eth0")
    machine.nic("mlx5_bond_0", rate=2.5)
    assert machine.fabric().nics() == ("mlx5_eth0",)
    assert "slower" in reasons(machine.fabric())["mlx5_bond_0"]


def test_one_fast_port_does_not_displace_a_fabric(machine):
    for i in range(8):
        machine.nic(f"compute{i}", rate=200)
    machine.nic("storage", rate=400)
    assert machine.fabric().nics() == tuple(f"compute{i}" for i in range(8))


def test_of_two_equal_networks_the_one_nearer_the_gpus_wins(machine):
    machine.gpu(under_switch(0, 0))
    machine.nic("near", under_switch(0, 1), gids=roce_table())
    machine.nic("far", under_switch(1, 1))
    assert machine.fabric().nics() == ("near",)


def test_omni_path_does_not_mix_with_infiniband(machine):
    machine.nic("a", alone("0000:01:00.0"), driver="hfi1", rate=100)
    machine.nic("b", alone("0000:02:00.0"), rate=100)
    assert machine.fabric().nics() == ("b",)


def test_a_software_device_serves_only_when_there_is_no_hardware(machine):
    machine.nic("soft", gids=roce_table())
    machine.write("class/infiniband/soft/parent", "eth0")
    assert warned(machine.fabric(), "software")
    machine.nic("hard", rate=10)
    assert machine.fabric().nics() == ("hard",)


def test_virtual_functions_add_no_bandwidth(machine):
    for name, function in (("pf", 0), ("vf1", 1), ("vf2", 2), ("vf3", 3)):
        machine.nic(name, alone(f"0000:01:00.{function}"), rate=100)
        if function:
            device = f"devices/pci0000:01/0000:01:00.{function}"
            machine.link(f"{device}/physfn", "devices/pci0000:01/0000:01:00.0")
    assert machine.fabric().nics() == ("pf",)
    machine.nic("other", rate=200)
    assert machine.fabric(exclude=["pf"]).nics() == ("other",)


@pytest.mark.parametrize("found_by", ["gid", "member"])
def test_a_bond_has_the_speed_of_all_members(machine, found_by):
    netdev = "bond0" if found_by == "gid" else None
    machine.nic("b", alone("0000:01:00.0"), rate=400, gids=roce_table(netdev=netdev))
    machine.write("class/net/bond0/speed", 800000)
    machine.write("class/net/bond0/bonding/slaves", "eth0 eth1")
    if found_by == "member":
        machine.link("devices/pci0000:01/0000:01:00.0/net/eth0/master", "class/net/bond0")
    assert machine.fabric().reason == "1 x 800 Gb/s RoCE"
    machine.write("class/net/bond0/speed", -1)
    assert machine.fabric().reason == "1 x 400 Gb/s RoCE"


def test_a_vlan_on_a_bond_has_its_speed_unless_two_devices_share_it(machine):
    machine.nic("a", gids=roce_table(netdev="bond0.7"))
    machine.write("class/net/bond0.7/speed", 800000)
    assert machine.fabric().reason == "1 x 800 Gb/s RoCE"
    machine.nic("b", gids=roce_table(netdev="bond0.7"))
    assert machine.fabric().reason == "2 x 400 Gb/s RoCE"


def test_unreadable_files_are_unknown_not_fatal(machine):
    machine.nic("a")
    machine.nic("b", rate=None)
    (machine.root / "class/infiniband/b/ports/1/rate").mkdir()
    os.mkfifo(machine.root / "class/infiniband/b/ports/1/phys_state")
    (machine.root / "class/infiniband/b/node_type").write_bytes(b"\xff\x00")
    (machine.root / "class/infiniband/b/device").symlink_to("device")
    assert machine.fabric().nics() == ("a", "b")
    assert warned(machine.fabric(), "rate of b:1")


def test_a_wrong_root_is_refused(machine):
    machine.nic("a")
    with pytest.raises(RdmaError, match="No such file"):
        read_inventory(machine.root / "typo", {})
    with pytest.raises(RdmaError, match="stands for /sys"):
        read_inventory(machine.root / "class/infiniband", {})


def test_mooncake_is_told_when_only_the_second_port_is_up(machine):
    machine.nic("a", state="1: DOWN")
    machine.port("a", 2)
    assert machine.fabric().environment()["MC_IB_PORT"] == "2"
    machine.nic("b")
    assert "MC_IB_PORT" not in machine.fabric().environment()
    assert warned(machine.fabric(), "share no port number")


@pytest.mark.parametrize(
    ("rows", "best"),
    [
        ([("10.244.0.1", "flannel.1"), ("10.0.0.1", "eth0")], 1),
        ([("2001:db8::1", "eth0"), ("10.0.0.1", "eth0")], 1),
        ([("169.254.0.1", "eth0"), ("fd00::1", "eth0")], 1),
        ([("10.0.0.9", None), ("fd00::1", "eth0")], 1),
        ([("fe80::1", "eth0"), ("::", None), ("fe80::", None), ("10.0.0.1", "eth0")], 3),
    ],
)
def test_gid_ranking(machine, rows, best):
    machine.nic("a", gids={i: (gid(a), "RoCE v2", netdev) for i, (a, netdev) in enumerate(rows)})
    assert machine.fabric().environment()["MC_GID_INDEX"] == str(best)


def test_a_link_local_gid_is_reported_but_not_exported(machine):
    machine.nic("a", gids={1: (gid("fe80::1"), "RoCE v2", "eth0")})
    fabric = machine.fabric()
    assert fabric.to_json()["nics"][0]["gid_index"] == 1
    assert "MC_GID_INDEX" not in fabric.environment()
    assert warned(fabric, "no routable GID")


def test_gid_indices_that_differ_are_exported_only_where_one_fits(machine):
    for i in range(2):
        machine.gpu(under_switch(i, 0))
        machine.nic(f"n{i}", under_switch(i, 1), gids=roce_table(first=8 * i))
    fabric = machine.fabric()
    assert warned(fabric, "differ", "n0:1 has 3", "n1:1 has 11")
    assert "MC_GID_INDEX" not in fabric.environment(machine.gpus)
    assert fabric.environment(machine.gpus[1:])["MC_GID_INDEX"] == "11"


@pytest.mark.parametrize("variable", ["MC_GID_INDEX", "NCCL_IB_GID_INDEX"])
@pytest.mark.parametrize(("value", "wrong"), [("3", False), ("1", True), ("", True)])
def test_the_users_gid_index_stands(node, variable, value, wrong):
    fabric = node.fabric({variable: value})
    assert "MC_GID_INDEX" not in fabric.environment()
    assert warned(fabric, variable) == wrong


def test_flags_and_variables_of_a_process(node):
    fabric = pickle.loads(pickle.dumps(node.fabric()))
    assert fabric == node.fabric()
    assert fabric.warnings == ()
    nvml_spelling = ["0000" + node.gpus[i].upper() for i in (5, 1)]
    assert fabric.ib_device(nvml_spelling[:1]) == "mlx5_5"
    assert json.loads(fabric.ib_device(nvml_spelling)) == {"0": "mlx5_5", "1": "mlx5_1"}
    assert fabric.environment(nvml_spelling) == {
        "NCCL_IB_HCA": "=mlx5_1:1,mlx5_5:1",
        "UCX_NET_DEVICES": "mlx5_1:1,mlx5_5:1",
        "MC_GID_INDEX": "3",
    }
    assert fabric.ib_device([None]) == fabric.ib_device([]) == ",".join(fabric.nics())
    mine = node.fabric({"NCCL_IB_HCA": "x", "UCX_NET_DEVICES": "all"})
    assert mine.environment() == {"MC_GID_INDEX": "3"}


def test_excluding_is_exact_and_moves_the_gpu_within_its_socket(node):
    fabric = node.fabric({"SPLITRIG_RDMA_EXCLUDE": "mlx5_5:1, typo"}, exclude=["mlx5_1"])
    assert reasons(fabric)["mlx5_10"] != reasons(fabric)["mlx5_1"] == "on the exclude list"
    assert fabric.nics([node.gpus[5]]) == ("mlx5_4",)
    assert warned(fabric, "typo")


def test_including_overrides_speed_but_not_faults_or_link_layers(node):
    fabric = node.fabric(include=["mlx5_0,mlx5_10", "mlx5_11", "mlx5_12"])
    assert fabric.nics() == ("mlx5_0", "mlx5_10")
    assert warned(fabric, "mlx5_11", "DOWN")
    assert warned(fabric, "mlx5_12", "does not mix")
    with pytest.raises(RdmaError, match="names mlx5_99, but this machine has mlx5_0"):
        node.fabric(include=["mlx5_99"])


@pytest.mark.parametrize("variable", [SLIME, "SGLANG_TEST_PD_DISAGG_DEVICES"])
@pytest.mark.parametrize("value", ["mlx5_10,mlx5_2", '{"0": "mlx5_10", "1": "mlx5_2"}'])
def test_a_pinned_flag_is_passed_on(node, variable, value):
    fabric = node.fabric({variable: value})
    assert fabric.ib_device(node.gpus[:1]) == value
    assert fabric.environment(node.gpus[:1])["UCX_NET_DEVICES"] == "mlx5_2:1,mlx5_10:1"
    assert node.fabric({variable: value}, exclude=["mlx5_2"]).ib_device() == "mlx5_10"


def test_doubtful_pins(node):
    assert warned(node.fabric({SLIME: "mlx5_0,mlx5_12"}), "mixes")
    assert warned(node.fabric({SLIME: "mlx5_99"}), "names mlx5_99")
    in_a_file = node.fabric({SLIME: "map.json"})
    assert (in_a_file.ib_device(), in_a_file.environment()) == ("map.json", {})
    with pytest.raises(RdmaError, match="not a JSON map"):
        node.fabric({SLIME: '{"0": ["mlx5_0"]}'})


@pytest.mark.parametrize(
    "environ", [{SLIME: " "}, {"MC_FORCE_TCP": "0"}, {"MOONCAKE_PROTOCOL": "tcp"}]
)
def test_rdma_can_be_turned_off(node, environ):
    fabric = node.fabric(environ)
    assert (fabric.usable, fabric.ib_device(node.gpus)) == (False, None)
    assert next(iter(environ)) in fabric.reason


def test_counters_are_read_afresh_in_bytes(machine):
    for name in "abc":
        machine.nic(name)
    fabric = machine.fabric()
    machine.write("class/infiniband/a/ports/1/counters/port_xmit_data", 10)
    machine.write("class/infiniband/a/ports/1/counters/port_rcv_data", 1)
    machine.write("class/infiniband/b/ports/1/hw_counters/tx_bytes", 10)
    machine.write("class/infiniband/b/ports/1/hw_counters/rx_bytes", 1)
    machine.write("class/infiniband/c/ports/1/counters/port_xmit_data", "N/A (no PMA)")
    assert read_counters(fabric) == {"a:1": 44, "b:1": 11, "c:1": None}
