"""Captured output of the vendors' tools.

npu-smi's tables are read as they are. The others are replayed through the fake libraries.
"""

import contextlib
import json
import shlex
from xml.etree import ElementTree

import pytest
from fake_drivers import MIB, Card, fake_amdsmi, fake_nvml, no_driver, smi_file, write_tool
from hypothesis import given, settings
from hypothesis import strategies as st

from splitrig.envhelpers import device_environment, visible_devices
from splitrig.envhelpers._gpu.memory import describe_memory, memory_used
from splitrig.envhelpers._vendors.ascend import read_chips

TABLE = """\
| NPU   Name   | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip         | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+==============+===============+====================================================+
| 2     910B3  | OK            | 90.1        40                0    / 0             |
| 0            | 0000:C1:00.0  | 0           0    / 0          3300 / 65536         |
+==============+===============+====================================================+
| 5     910B3  | OK            | 91.0        41                0    / 0             |
| 0            | 0000:C2:00.0  | 0           0    / 0          61000/ 65536         |
"""
MAPPING = "\tNPU ID  Chip ID  Chip Logic ID  Name\n\t2  0  0  A\n\t2  1  -  Mcu\n\t5  0  1  A\n"


def figures(devices):
    return [(d.index, d.memory_used // MIB, d.memory_total // MIB) for d in devices]


def npu_host(monkeypatch, tools, info, mapping=None):
    show_mapping = f"cat {shlex.quote(str(mapping))}" if mapping else "false"
    script = f'if [ "$2" = -m ]; then {show_mapping}; else cat {shlex.quote(str(info))}; fi'
    write_tool(tools / "npu-smi", script)
    return no_driver(monkeypatch, tools)


def test_ascend_training_cards_report_hbm_and_holders(monkeypatch, tmp_path):
    files = smi_file("npu-smi-info-training-24.1.txt"), smi_file("npu-smi-info-m-training-24.1.txt")
    environ = npu_host(monkeypatch, tmp_path, *files)
    devices = visible_devices(environ)
    assert figures(devices) == [(index, 0, 32768) for index in range(8)]
    assert devices[1].bus_id == "0000:81:00.0"
    (line,) = describe_memory([devices[7].uuid], environ).values()
    assert line.count("(686 MiB)") == 4
    assert "pid 37671 " in line


def test_ascend_inference_chips_go_by_their_device_column(monkeypatch, tmp_path):
    environ = npu_host(monkeypatch, tmp_path, smi_file("npu-smi-info-inference.txt"))
    expected = [(3, 2703, 8192), (4, 2867, 8192), (5, 2867, 8192), (6, 2867, 8192)]
    assert figures(visible_devices(environ)) == expected


@pytest.mark.parametrize(
    ("mask", "expected"), [("1", [1]), ("0,1", [0, 1]), ("1,0", []), ("", []), ("0,5", [0])]
)
def test_ascend_mask_counts_logical_ids(monkeypatch, tmp_path, mask, expected):
    (tmp_path / "info").write_text(TABLE, newline="\r\n")
    (tmp_path / "map").write_text(MAPPING)
    environ = npu_host(monkeypatch, tmp_path, tmp_path / "info", tmp_path / "map")
    both = visible_devices(environ)
    assert figures(both) == [(0, 3300, 65536), (1, 61000, 65536)]
    assert memory_used([both[1].uuid], environ) == {both[1].uuid: 61000 * MIB}
    assert device_environment(both[::-1]) == {"ASCEND_RT_VISIBLE_DEVICES": "0,1"}
    masked = visible_devices(environ | {"ASCEND_RT_VISIBLE_DEVICES": mask})
    assert [device.index for device in masked] == expected


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.integers(0, len(TABLE)), st.integers(0, 40), st.text("|/ \n09:NA-", max_size=8))
def test_a_damaged_npu_table_never_gives_a_total_of_zero(start, length, noise):
    for chip in read_chips(TABLE[:start] + noise + TABLE[start + length :], MAPPING):
        assert chip.device.memory_total != 0
        assert (chip.device.memory_total is None) == (chip.device.memory_used is None)


def replayed(node, uuid, **fields):
    for name in ("total", "used", "reserved"):
        with contextlib.suppress(AttributeError, ValueError):
            fields[name] = int(node.findtext(f"fb_memory_usage/{name}").split()[0]) * MIB
    return Card(uuid, **fields)


@pytest.mark.parametrize(
    ("name", "expected", "bus_id"),
    [
        ("nvidia-a10g.xml", [(0, 22, 23028)], "0000:00:1e.0"),
        ("nvidia-tesla-t4.xml", [(0, 1032, 15360)], "0000:00:1e.0"),
        ("nvidia-rtx-3080-v13.xml", [(0, 9184, 10240)], "0000:0c:00.0"),
        ("nvidia-a100-sxm4-v12.xml", [(0, 12, 19968)] * 4, "0000:01:00.0"),
    ],
)
def test_nvidia_captures(monkeypatch, name, expected, bus_id):
    gpu = ElementTree.parse(smi_file(name)).find("gpu")
    slices = [replayed(node, f"MIG-{n}") for n, node in enumerate(gpu.iter("mig_device"))]
    card = replayed(
        gpu, gpu.findtext("uuid"), bus_id=gpu.findtext("pci/pci_bus_id"), slices=slices or None
    )
    fake_nvml(monkeypatch, [card])
    devices = visible_devices({})
    assert figures(devices) == expected
    assert {device.bus_id for device in devices} == {bus_id}


@pytest.mark.parametrize(
    ("name", "count", "used", "total"),
    [
        ("rocm-smi-mi100_rocm571.json", 6, 6, 32752),
        ("rocm-smi-mi100_rocm602.json", 4, 6, 32752),
        ("rocm-smi-rx6700xt_rocm612.json", 1, 1499, 12272),
        ("rocm-smi-vram-6.2.4.json", 1, 11077, 16368),
    ],
)
def test_amd_captures(monkeypatch, name, count, used, total):
    found = [
        Card(
            f"GPU-{key}",
            total=int(card["VRAM Total Memory (B)"]),
            used=int(card["VRAM Total Used Memory (B)"]),
        )
        for key, card in json.loads(smi_file(name).read_text()).items()
        if key.startswith("card")
    ]
    devices = visible_devices(fake_amdsmi(monkeypatch, found))
    assert figures(devices) == [(index, used, total) for index in range(count)]
