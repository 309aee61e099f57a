"""The ports of a Blackwell board that manage its NVSwitches."""

import json

import pytest
from rdma_machines import Machine, alone, reasons, roce_table, warned

from splitrig.rdma import make_snapshot, read_inventory, replay_snapshot


def board(root, marked=(0, 1), vpd=True, board_id="MT_0000000001", functions=4, gpu="0x10de"):
    """Four management ports that add up to more than the one RoCE NIC."""
    machine = Machine(root)
    machine.gpu(alone("0000:10:00.0"), vendor=gpu)
    machine.nic("roce", alone("0000:11:00.0"), rate=200, gids=roce_table())
    for n in range(functions):
        machine.nic(f"ib{n}", alone(f"0000:05:00.{n}"), rate=100)
        machine.write(f"class/infiniband/ib{n}/board_id", board_id)
        if vpd:
            field = b"MLX:MN=MLNX:" + b"SMDL=SW_MNG:" * (n in marked) + b"MODL=C7"
            (root / f"class/infiniband/ib{n}/device/vpd").write_bytes(b"\x82\0\x90VA\xe2" + field)
    return machine


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        ({"marked": range(4)}, "by its VPD"),
        ({"marked": [2]}, "by its VPD"),
        ({"functions": 1}, "by its VPD"),
        ({"vpd": False, "board_id": "MT_0000001121", "functions": 2}, "by its board id"),
        ({"vpd": False, "board_id": "NVD0000000079"}, "by its board id"),
        ({"vpd": False}, "looks like an NVSwitch management port"),
    ],
)
def test_they_and_their_virtual_functions_are_dropped(tmp_path, facts, said):
    machine = board(tmp_path, **facts)
    machine.nic("vf", alone("0000:05:00.4"), rate=100)
    machine.link("devices/pci0000:05/0000:05:00.4/physfn", "devices/pci0000:05/0000:05:00.0")
    machine.write("class/infiniband/vf/board_id", facts.get("board_id", ""))
    fabric = machine.fabric()
    assert fabric.nics() == ("roce",)
    assert all(said in why for name, why in reasons(fabric).items() if name != "roce")
    assert not machine.fabric(exclude=["roce"]).usable


@pytest.mark.parametrize(
    "facts", [{"marked": ()}, {"vpd": False, "functions": 3}, {"vpd": False, "gpu": "0x1002"}]
)
def test_other_cards_are_kept(tmp_path, facts):
    assert "ib0" in board(tmp_path, **facts).fabric().nics()


def test_naming_one_overrides_a_guess_and_no_more(tmp_path):
    assert board(tmp_path / "guessed", vpd=False).fabric(include=["ib0"]).nics() == ("ib0",)
    known = board(tmp_path / "known")
    assert not known.fabric(include=["ib0"]).usable
    passed_on = known.fabric({"SGLANG_TEST_PD_DISAGG_DEVICES": "ib0"})
    assert passed_on.ib_device() == "ib0"
    assert warned(passed_on, "ib0", "manages the NVSwitches")


def test_a_snapshot_keeps_the_fact_and_one_of_version_1_keeps_its_answer(tmp_path):
    machine, file = board(tmp_path / "sys"), tmp_path / "node.json"
    file.write_text(make_snapshot(read_inventory(machine.root, {}), {}))
    assert replay_snapshot(file).to_json() == machine.fabric().to_json()
    old = json.loads(file.read_text()) | {"version": 1}
    for nic in old["inventory"]["nics"]:
        del nic["nvswitch"]
    file.write_text(json.dumps(old))
    assert replay_snapshot(file).reason == "4 x 100 Gb/s InfiniBand"
