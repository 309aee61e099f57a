"""What only the simulator has: its model and its faults. tests/test_contract.py has the rest."""

import argparse
import json
import signal
import sys
import time

import pytest

from splitrig.envhelpers import Guardian
from splitrig.pdserver import Client, FleetSpec, RequestError, start_fleet
from splitrig.pdserver._engines.sim import model
from splitrig.pdserver._engines.sim.faults import parse_fault

SIM = [sys.executable, "-m", "splitrig.pdserver._engines.sim"]


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sim")
    with start_fleet(FleetSpec(model=model.write_model(folder), engine="sim")) as running:
        yield running


@pytest.fixture
def fleet(shared_fleet):
    yield shared_fleet
    for member in shared_fleet.members:
        member.client.request("DELETE", "/sim/fault")


def plant(member, fault):
    member.client.post("/sim/fault", {"fault": fault})


def agreement(fleet, weights, temperature=0.0):
    made = fleet.generate("Hello", max_new_tokens=3, temperature=temperature)
    expected = model.logprobs(weights, made.input_ids, made.output_ids, temperature)
    return [a == b for a, b in zip(made.logprobs, expected, strict=True)]


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_a_healthy_fleet_agrees_with_the_oracle(fleet, temperature):
    assert agreement(fleet, fleet.spec.model, temperature) == [True] * 3


@pytest.mark.parametrize(
    ("name", "expected"), [("prefill-0", [False] * 3), ("decode-0", [True, False, False])]
)
def test_other_weights_on_either_side_move_the_logprobs(fleet, name, expected):
    plant(fleet[name], "other-weights")
    assert agreement(fleet, fleet.spec.model) == expected


def test_stale_weights_report_the_new_version_and_compute_with_the_old(fleet, tmp_path):
    update = {"model_path": str(model.write_model(tmp_path, seed=1)), "weight_version": "1"}
    for engine in fleet.engines:
        plant(engine, "stale-weights")
        engine.client.post("/update_weights_from_disk", update)
    assert fleet.generate("Hello").weight_version == "1"
    assert agreement(fleet, fleet.spec.model) == [True] * 3
    assert agreement(fleet, tmp_path) == [False] * 3


@pytest.mark.parametrize(
    ("fault", "error"), [("unavailable=60", "503"), ("never-serves", "no answer")]
)
def test_a_healthy_server_may_not_serve(fleet, fault, error):
    router = fleet["router"]
    plant(router, fault)
    router.client.get("/health")
    with pytest.raises(RequestError, match=error):
        router.client.generate("Hello", timeout=0.3 if fault == "never-serves" else 60)


def test_health_may_be_slow_or_late(fleet):
    decode = fleet["decode-0"]
    plant(decode, "slow-health=0.3")
    began = time.monotonic()
    decode.client.get("/health")
    assert time.monotonic() - began >= 0.3
    plant(decode, "slow-start=60")
    decode.client.get("/model_info")
    with pytest.raises(RequestError, match="503"):
        decode.client.get("/health")


def test_an_engine_crashes_on_the_nth_request(tmp_path):
    with Guardian() as guardian, guardian.lease(ports=1) as lease:
        flags = ["--model", "none", "--port", str(lease.ports[0]), "--sim-fault", "crash-on=2"]
        engine = lease.spawn("engine", [*SIM, "engine", *flags], log=tmp_path / "log")
        while "ready to roll" not in engine.log.read_text():
            assert engine.poll() is None
            time.sleep(0.05)
        client = Client(f"http://127.0.0.1:{lease.ports[0]}")
        client.generate("Hello")
        with pytest.raises(RequestError):
            client.generate("Hello")
        assert engine.wait(60) == -signal.SIGKILL
    assert "Scheduler hit an exception" in engine.log.read_text()


@pytest.mark.parametrize("text", ["explode", "exit=soon", "token-delay=-1", "slow-start=nan"])
def test_a_mistyped_fault_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match=text.partition("=")[0]):
        parse_fault(text)


def test_weights_count_by_tensor_not_by_file(tmp_path):
    def write(path, tensors):
        offsets = {name: {"data_offsets": [i, i + 1]} for i, name in enumerate(tensors)}
        header = json.dumps(offsets).encode()
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(tensors.values()))

    write(tmp_path / "whole" / "model.safetensors", {"a": 1, "b": 2})
    write(tmp_path / "split" / "1.safetensors", {"b": 2})
    write(tmp_path / "split" / "2.safetensors", {"a": 1})
    assert model.tensor_checksums(tmp_path / "whole") == model.tensor_checksums(tmp_path / "split")


def test_a_cut_checkpoint_is_refused(tmp_path):
    file = model.write_model(tmp_path) / "model.safetensors"
    whole = file.read_bytes()
    for size in range(0, len(whole), 97):
        file.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="not a whole safetensors file"):
            model.tensor_checksums(tmp_path)
