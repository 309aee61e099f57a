"""The other forms of npu-smi's tables, written by hand so that they need no data folder."""

from fake_drivers import MIB, no_driver, write_tool

from splitrig.envhelpers import visible_devices
from splitrig.envhelpers._gpu.memory import describe_memory

# One card of two chips, with a column of device numbers, no HBM, and no -m.
INFERENCE = """\
| NPU   Name   | Health        | Power(W)    Temp(C)           |
| Chip  Device | Bus-Id        | AICore(%)   Memory-Usage(MB)  |
| 16    310    | OK            | 11.5        50                |
| 0     7      | 0000:3A:00.0  | 0           1200 / 8000       |
| 16    310    | OK            | 11.5        52                |
| 1     4      | 0000:3B:00.0  | 0           900  / 8000       |
"""
TRAINING = """\
| 0     910A   | OK            | 70.0        35                0    / 0     |
| 0            | 0000:C1:00.0  | 0           2000 / 15000      10   / 32000 |
| 1     910A   | OK            | 70.0        35                0    / 0     |
| 0            | 0000:81:00.0  | 0           2000 / 15000      700  / 32000 |
| NPU   Chip   | Process id    | Process name       | Process memory(MB)    |
| No running processes found in NPU 0                                       |
| 1     0      | 4001          | python3            | 500                   |
| 1     0      | 4002          | python3            | 200                   |
"""


def host(monkeypatch, tools, table):
    write_tool(tools / "npu-smi", f'[ "$2" != -m ] && cat <<END\n{table}END')
    return no_driver(monkeypatch, tools)


def test_inference_chips_go_by_their_device_column(monkeypatch, tmp_path):
    devices = visible_devices(host(monkeypatch, tmp_path, INFERENCE))
    assert [(d.index, d.memory_used // MIB, d.bus_id) for d in devices] == [
        (4, 900, "0000:3b:00.0"),
        (7, 1200, "0000:3a:00.0"),
    ]


def test_training_cards_report_hbm_and_their_own_holders(monkeypatch, tmp_path):
    environ = host(monkeypatch, tmp_path, TRAINING)
    devices = visible_devices(environ)
    assert [(d.index, d.memory_total // MIB) for d in devices] == [(0, 32000), (1, 32000)]
    idle, busy = describe_memory([device.uuid for device in devices], environ).values()
    assert "pid" not in idle
    assert all(part in busy for part in ("pid 4001 ", "(500 MiB)", "pid 4002 ", "(200 MiB)"))
