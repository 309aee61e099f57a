import errno
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from splitrig.flows._cli import build_app

WRITE = ["write", "--old", "old", "--new", "new one", "--to", "deltas", "--version", "1"]
PULL = ["pull", "--base", "old", "--source", "deltas", "--local", "local", "--version", "1"]


@pytest.fixture(autouse=True)
def _checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (("old", 0.0), ("new one", 1.0)):
        (tmp_path / name).mkdir()
        save_file({"w": np.full(9, value)}, tmp_path / name / "model.safetensors")


def delta(*arguments):
    return CliRunner().invoke(build_app(), ["delta", *arguments])


def test_write_then_pull(tmp_path):
    written = delta(*WRITE, "--encoding", "overwrite", "--checksum", "blake3", "--json")
    assert json.loads(written.stdout) == {
        "version": 1,
        "encoding": "overwrite",
        "checksum": "blake3",
        "tensors": 1,
        "wire_bytes": next(tmp_path.glob("deltas/*/*.safetensors")).stat().st_size,
    }
    assert delta(*PULL).stdout == (
        "local is at version 1: copied afresh (it was empty), applied 1 delta\n"
    )
    local, new = (tmp_path / name / "model.safetensors" for name in ("local", "new one"))
    assert local.read_bytes() == new.read_bytes()
    again = delta(*PULL, "--json")
    assert json.loads(again.stdout) == {"version": 1, "applied": [], "rebuilt": None}


def test_write_names_the_weights_that_it_leaves_out(tmp_path):
    assert delta(*WRITE).stderr == ""
    save_file({"lora": np.ones(2)}, tmp_path / "new one/adapter_model.safetensors")
    result = delta(*WRITE)
    assert result.exit_code == 0
    assert "adapter_model.safetensors in new one" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(PULL, "version 1 is not published"), ([*WRITE, "--encoding", "zip"], "unknown encoding")],
)
def test_bad_input_exits_2(arguments, message):
    result = delta(*arguments, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_full_disk_exits_3(monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert delta(*WRITE).stdout.startswith("published version 1 in deltas: 1 changed tensor,")
    monkeypatch.setattr(shutil, "copyfileobj", full_disk)
    result = delta(*PULL)
    assert result.exit_code == 3
    assert "No space left" in result.stderr
