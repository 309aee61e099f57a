"""Real SGLang with every role on one GPU: green when it is right, red when it is not."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from driving import Running, alive, eventually, finished, held_by
from fleet_support import run_pytest
from planted_bugs import BUGS, plant

from splitrig.envhelpers import Guardian, visible_devices
from splitrig.flows._assets.models import prepare_model
from splitrig.pdserver import FleetSpec, Rig

pytestmark = [pytest.mark.device, pytest.mark.timeout(3600)]

MODEL = "--model=HuggingFaceTB/SmolLM2-135M-Instruct"
GIB = 2**30


def run_flow(folder, flow, *args, env=None):
    return finished(folder, "run", flow, "--profile=gpu1", *args, env=env)


def failed(run):
    assert run.result["error"] is None, run.stderr
    assert run.result["simulated"] is False
    return [name for name, ok in run.checks.items() if ok is False]


def test_a_node_with_empty_kernel_caches_passes(tmp_path):
    home = tmp_path / "caches"
    env = {"SGLANG_CACHE_DIR": str(home), "SGLANG_JIT_CACHE_DIR": str(home / "jit")}
    run = run_flow(tmp_path, "pd_smoke", MODEL, env=env)
    assert failed(run) == []
    assert any("compiling the kernel sampling" in e["text"] for e in run.events("progress"))
    assert list(home.rglob("sampling.so"))


def test_after_the_kernels_are_prepared_a_run_compiles_none(tmp_path):
    home = tmp_path / "caches"
    env = {"SGLANG_CACHE_DIR": str(home), "SGLANG_JIT_CACHE_DIR": str(home / "jit")}
    argv = [sys.executable, "-m", "splitrig.flows", "prepare-models", "--kernels", MODEL]
    argv += ["--flow=pd_smoke", "--profile=gpu1"]
    subprocess.run(argv, env=os.environ | env, cwd=tmp_path, check=True)
    run = run_flow(tmp_path, "pd_smoke", MODEL, env=env)
    assert failed(run) == []
    assert not [e for e in run.events("progress") if "compiling" in e["text"]]


def test_fast_launch_gives_the_answers_and_the_metrics_of_stock_launch():
    model, events, answers, metrics = prepare_model(MODEL.removeprefix("--model=")), [], [], []
    shared = {"device": "cuda", "share_gpus": True, "prefill_args": ["--enable-metrics"]}
    with Rig(listener=events.append) as rig:
        for launch in ("fast", "stock"):
            with rig.fleet(FleetSpec(model=model, launch=launch, **shared)) as fleet:
                answers.append(fleet.generate("The capital of France is", max_new_tokens=64))
                text = fleet["prefill-0"].client.get("/metrics")
                metrics.append(set(re.findall(r"^# TYPE sglang:(\w+)", text, re.M)))
    started = [e for e in events if e["event"] == "process" and e["name"] == "decode-0"]
    assert [e["forked"] for e in started] == [True, False]
    assert answers[0].output_ids == answers[1].output_ids
    assert "prompt_tokens_total" in metrics[1]
    assert metrics[0] ^ metrics[1] <= {"process_cpu_seconds_total"}  # written every few seconds


@pytest.mark.parametrize("flow", ["external_pd", "pd_faults", "elastic_pd"])
def test_a_serving_flow_passes(tmp_path, flow):
    run = run_flow(tmp_path, flow, MODEL)
    assert failed(run) == []
    assert {e["forked"] for e in run.events("process") if e["name"].endswith("-0")} == {True}


def test_pd_conformance_passes(tmp_path):
    run = run_flow(tmp_path, "pd_conformance")
    assert failed(run) == []
    (found,) = (check for check in run.result["checks"] if check["name"] == "configurations")
    assert found["evidence"]["not_run"].keys() == {"tp_1_to_2", "tp_2_to_1"}
    assert found["evidence"]["ran"].keys() > {"other_backend", "speculative"}


@pytest.mark.parametrize(
    "name",
    [
        "lone_page_of_a_later_chunk_is_another",
        "neighbours_trade_first_tokens",
        "resumed_without_its_last_keys",
    ],
)
def test_pd_conformance_catches_a_planted_bug(tmp_path, name):
    bug, env = BUGS[name], plant(tmp_path / "plugin", name)
    flags = [f"--only={bug.scenario}", f"--configuration={bug.configuration}", "--shrink=0"]
    run = run_flow(tmp_path, "pd_conformance", *flags, env=env)
    assert failed(run) == [bug.scenario]
    assert json.loads((run.dir / "replays" / f"{bug.scenario}.json").read_text())["steps"]


def test_pd_smoke_catches_a_doubled_rope_theta(tmp_path):
    theta = {"rope_theta": 200_000}
    override = json.dumps({**theta, "rope_parameters": {**theta, "rope_type": "default"}})
    run = run_flow(
        tmp_path, "pd_smoke", MODEL, f"--decode-arg=--json-model-override-args {override}"
    )
    assert failed(run) == ["kv_transfer"]


MOVED = f"""
import os, psutil
from splitrig.pdserver import Client
from splitrig.pdserver.compat import PDDisaggregationServerBase, assert_process_healthy


class TestMoved(PDDisaggregationServerBase):
    model = "{MODEL.removeprefix("--model=")}"

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.launch_all()

    def test_serves(self):
        assert "Paris" in Client(self.lb_url).generate("The capital of France is").text
        assert psutil.Process(self.process_decode.pid).environ()["CUDA_VISIBLE_DEVICES"]

    def test_starts_with_transfers_that_fail(self):
        os.environ["SGLANG_TEST_DISAGG_FAILURE_PROB"] = "0.12"
        self.launch_all()
        assert_process_healthy(self, "router", self.process_lb, self.lb_url, "/health")
"""


def test_a_class_written_for_sglangs_fixture(tmp_path):
    outcomes = run_pytest(tmp_path, MOVED, environ=dict(os.environ))
    assert list(outcomes.values()) == [("passed", "")] * 2


def test_after_sigkill_the_card_is_free_and_nothing_is_left(tmp_path):
    def used():
        return sum(device.memory_used for device in visible_devices())

    def shared_memory():
        """Lock files stay after any lease, since deleting one can give it two owners."""
        files = set(Path("/dev/shm").iterdir()) - set(Path("/dev/shm").glob("custom_gpu_lock_*"))
        return files - {Path("/dev/shm/splitrig")}

    before, files = used(), shared_memory()
    with Running(tmp_path, "run", "external_pd", "--profile=gpu1", MODEL) as run:
        run.wait_for_step("rollout 1")
        processes, ports = run.footprint()
        during = used()
        assert len(held_by(processes, ports)) >= 3
        assert during > before + 4 * GIB
        run.process.kill()
        eventually(lambda: not alive(processes), "the run's processes to end", 60)
    print(f"{len(processes)} processes; bytes used: {before}, then {during}, then {used()}")
    assert used() < before + GIB // 4
    scratch = {e["env"]["TMPDIR"] for e in run.events("process") if e["name"].endswith("-0")}
    assert [Path(folder).exists() for folder in scratch] == [False]
    assert shared_memory() <= files
    with Guardian() as guardian, guardian.lease(len(visible_devices()), timeout=0) as lease:
        assert lease.gpus
