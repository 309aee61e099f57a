import json
import os
import subprocess

import pytest
import typer
from rdma_machines import Machine, hgx, roce_table
from typer.testing import CliRunner

from splitrig.flows._cli.commands import rdma
from splitrig.rdma._overrides import VARIABLES


def run(*arguments, **environ):
    app = typer.Typer()
    app.command()(rdma.rdma)
    clean = dict.fromkeys([*VARIABLES, "NCCL_TOPO_FILE"])
    return CliRunner().invoke(app, list(map(os.fspath, arguments)), env=clean | environ)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    machine = hgx(tmp_path_factory.mktemp("sys"), roce=True)
    machine.nic("mlx5_bond_0", rate=25, gids=roce_table())
    return machine.root


def test_json(root):
    answer = json.loads(run("--sysfs", root, "--json", "--exclude", "mlx5_7").stdout)
    assert [nic["selected"] for nic in answer["nics"]] == [True] * 7 + [False] * 2
    assert {"name", "port", "selected", "reason", "gid_index"} <= set(answer["nics"][0])
    assert [gpu["distance"] for gpu in answer["gpus"]] == ["PIX"] * 7 + ["NODE"]
    assert answer["env"]["MC_GID_INDEX"] == "3"


def test_the_table_gives_reasons_and_a_matrix(root):
    text = run("--sysfs", root).stdout
    assert "slower than the 8 x 400 Gb/s RoCE" in text
    rows = [line.split() for line in text.splitlines()]
    assert ["0000:13:00.0", "NODE", "PIX*", "NODE", "NODE", *["SYS"] * 5] in rows


def test_no_rdma_is_an_answer_not_an_error(tmp_path):
    result = run("--sysfs", tmp_path)
    assert (result.exit_code, result.stdout[:7]) == (0, "No RDMA")


def test_a_shell_reads_the_exports_back_as_text(tmp_path):
    name = "it's$(false)"
    Machine(tmp_path).nic(name)
    script = run("--sysfs", tmp_path, "--exports").stdout + "printenv NCCL_IB_HCA"
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"={name}:1\n"


def test_a_snapshot_replays_whatever_this_host_has_set(root, tmp_path):
    file = tmp_path / "node.json"
    first = run("--sysfs", root, "--snapshot", file, "--exclude", "mlx5_2", MC_GID_INDEX="1")
    assert "warning: MC_GID_INDEX" in first.stdout
    assert run("--replay", file, MC_FORCE_TCP="1").stdout == first.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--include", "mlx5_9"], "names mlx5_9"),
        (["--json", "--exports"], "not both"),
        (["--replay", "x"], "neither --sysfs"),
        (["--snapshot", "."], "cannot write"),
    ],
)
def test_a_wrong_call_exits_2(root, arguments, message):
    result = run("--sysfs", root, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
