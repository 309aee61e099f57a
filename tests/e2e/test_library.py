"""The manual's examples and the library on real SGLang, and a large fleet on the simulator."""

import re
from pathlib import Path

import pytest
from fleet_support import fleet_environ, run_pytest

from splitrig.flows._assets.models import prepare_model
from splitrig.flows._core.profiles import read_project
from splitrig.pdserver import FleetSpec, Rig

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(1200)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "tests" / "test_fleet.py"
MODEL = read_project().profiles["cpu"].model

# A second fleet in the example's session, with SGLang's own timeouts.
SECOND_TEST = f"""

@pytest.mark.pd_fleet(model="{MODEL}", router="mini")
def test_prefill_comes_back(pd_fleet, pd_rig):
    assert len(pd_rig._templates._templates) == 1
    before = pd_fleet.generate("Two and two make", max_new_tokens=4)
    pd_fleet.restart("prefill-0")
    after = pd_fleet.generate("Two and two make", max_new_tokens=4, via=("prefill-0", "decode-0"))
    assert (after.input_ids, after.output_ids) == (before.input_ids, before.output_ids)
    assert after.logprobs == pytest.approx(before.logprobs, abs=1e-3)
"""

# In the manner of SGLang's test/registered/disaggregation, but for the first import.
SUBCLASS = f"""
from splitrig.pdserver.compat import PDDisaggregationServerBase, popen_launch_pd_server

import requests


class TestDisaggregation(PDDisaggregationServerBase):
    capture_per_side_logs = True
    extra_prefill_args = ["--chunked-prefill-size", "64"]

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.model = "{MODEL}"
        cls.start_prefill()
        cls.start_decode()
        cls.wait_server_ready(cls.prefill_url + "/health", process=cls.process_prefill)
        cls.wait_server_ready(cls.decode_url + "/health")
        cls.launch_lb()

    @classmethod
    def start_decode(cls):
        args = ["--trust-remote-code", "--disaggregation-mode", "decode", "--tp", "1"]
        args += ["--disaggregation-bootstrap-port", cls.bootstrap_port, "--base-gpu-id", "1"]
        args += cls.transfer_backend + cls.rdma_devices
        cls.process_decode = popen_launch_pd_server(
            cls.model, cls.decode_url, timeout=600, other_args=args
        )

    def test_logprob(self):
        body = dict(text="The capital of France is", return_logprob=True, logprob_start_len=0)
        body["sampling_params"] = dict(temperature=0, max_new_tokens=8)
        reply = requests.post(self.lb_url + "/generate", json=body, timeout=120).json()
        self.assertIn("Paris", reply["text"])
        meta = reply["meta_info"]
        self.assertEqual(len(meta["output_token_logprobs"]), meta["completion_tokens"])
        self.assertEqual(len(meta["input_token_logprobs"]), meta["prompt_tokens"])

    def test_logs(self):
        self.assertIn("chunked_prefill_size=64", self._prefill_stderr_buf.getvalue())
        self.assertIn("POST /generate", self._prefill_stdout_buf.getvalue())
        self.assertIsNone(self.process_decode.poll())
"""


@pytest.fixture
def offline(tmp_path):
    """The model is in the Hub's cache, and SGLang finds it there by name."""
    prepare_model(MODEL)
    return fleet_environ(tmp_path, HF_HUB_OFFLINE="1")


def test_the_manuals_example(tmp_path, offline):
    example = EXAMPLE.read_text()
    assert len(example.splitlines()) <= 10
    outcomes = run_pytest(tmp_path, example + SECOND_TEST, environ=offline)
    assert list(outcomes.values()) == [("passed", "")] * 2


def test_a_subclass_written_for_sglangs_fixture(tmp_path, offline):
    outcomes = run_pytest(tmp_path, SUBCLASS, environ=offline)
    assert outcomes == {"test_logprob": ("passed", ""), "test_logs": ("passed", "")}


@pytest.mark.parametrize("launch", ["fast", "stock"])
def test_an_engine_has_the_metrics_of_all_its_processes(offline, launch):
    spec = FleetSpec(model=MODEL, device="cpu", launch=launch, prefill_args=["--enable-metrics"])
    with Rig(environ=offline) as rig, rig.fleet(spec) as fleet:
        lines = fleet["prefill-0"].client.get("/metrics").splitlines()
    names = {re.split("[ {]", line)[0].removeprefix("sglang:") for line in lines}
    # Of the HTTP process, of the scheduler, and of a module that is imported before either runs.
    assert names >= {"prompt_tokens_total", "num_running_reqs", "failed_session_recoveries_total"}


def test_a_simulated_fleet_of_8_and_24_serves_from_every_engine(tmp_path):
    spec = FleetSpec(model="simulated", engine="sim", prefill=8, decode=24)
    with Rig(environ=fleet_environ(tmp_path)) as rig, rig.fleet(spec) as fleet:
        for engine in fleet.engines:
            label = {"model_path": "simulated", "weight_version": engine.name}
            engine.client.post("/update_weights_from_disk", label)
        answers = [fleet.generate("one question for all") for _ in range(24)]
    assert len(fleet.engines) == 32
    assert {answer.weight_version for answer in answers} == {f"decode-{n}" for n in range(24)}
    assert len({answer.logprobs for answer in answers}) == 1
