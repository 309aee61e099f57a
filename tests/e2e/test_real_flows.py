"""``pd_smoke`` and ``external_pd`` on real SGLang: green when it is right, red when it is not."""

import importlib.util
import shutil
from pathlib import Path

import planted
import psutil
import pytest
from driving import Running, finished, shared_data

pytestmark = pytest.mark.e2e


def run_flow(folder, flow, *args, env=None):
    return finished(folder, "run", flow, "--profile=cpu", *args, env=env)


def failed(run):
    assert run.result["error"] is None, run.stderr
    assert run.result["simulated"] is False
    return [name for name, ok in run.checks.items() if ok is False]


def on_loopback_alone(folder, *args):
    """Runs ``external_pd``, and watches where its processes listen."""
    with Running(folder, "run", "external_pd", "--profile=cpu", *args) as run:
        run.wait_for_step("rollout 1")
        pids = {process.pid for process in run.footprint()[0]}
        listening = (c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
        hosts = {c.laddr.ip.removeprefix("::ffff:") for c in listening if c.pid in pids}
        run.process.wait()
    assert hosts == {"127.0.0.1"}
    return run


def test_external_pd_over_mooncake(tmp_path):
    assert failed(on_loopback_alone(tmp_path, "--transfer=mooncake")) == []


def test_external_pd_over_nixl_on_gsm8k_by_stock_launch(tmp_path):
    prompts = shared_data("gsm8k/train_300.jsonl")
    run = on_loopback_alone(tmp_path, "--transfer=nixl", "--launch=stock", "--prompts", prompts)
    assert failed(run) == []


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_an_engine_that_keeps_its_old_weights(tmp_path, role):
    run = run_flow(tmp_path, "external_pd", env=planted.stale_weights(tmp_path / "plugin", role))
    assert failed(run) == ["serves_new_weights", "trainer_agrees"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--sync=disk"],
        ["--sync=distributed"],
        ["--sync=disk", "--model=tiny:qwen3-moe", "--fault=restart"],
        ["--sync=delta", "--model=tiny:deepseek-v3", "--fault=restart"],
        ["--sync=distributed", "--model=tiny:qwen3-next", "--fault=restart"],
        ["--sync=distributed", "--learn", "--decode-arg=--tp-size 2", "--launcher=ray"],
    ],
    ids=" ".join,
)
def test_the_builtin_trainer_in_each_mode(tmp_path, flags):
    run = on_loopback_alone(tmp_path, *flags)
    assert (failed(run), run.process.returncode) == ([], 0)


@pytest.mark.parametrize("sync", ["disk", "distributed"])
def test_a_prefill_that_drops_whole_versions(tmp_path, sync):
    stale = planted.stale_weights(tmp_path / "plugin", "prefill")
    run = run_flow(tmp_path, "external_pd", f"--sync={sync}", "--model=tiny:qwen3", env=stale)
    assert "FAIL  serves_new_weights  prefill-0 still holds the weights" in run.stdout


def test_an_engine_that_refuses_a_broadcast_ends_the_run_with_the_reason(tmp_path):
    refusing = planted.stale_weights(tmp_path / "plugin", "prefill", refuses=True)
    run = run_flow(
        tmp_path, "external_pd", "--sync=distributed", "--model=tiny:qwen3", env=refusing
    )
    said = "prefill-0 refused /update_weights_from_distributed with status 400"
    assert said in run.result["error"]["message"]


def test_the_engines_learn_what_the_builtin_trainer_does(tmp_path):
    run = run_flow(tmp_path, "external_pd", "--learn")
    assert (failed(run), run.checks["learns"]) == ([], True)


def test_engines_that_keep_their_old_weights_learn_nothing(tmp_path):
    stale = planted.stale_weights(tmp_path / "plugin", "prefill decode")
    assert "learns" in failed(run_flow(tmp_path, "external_pd", "--learn", env=stale))


def test_fast_and_stock_launch_give_the_same_tokens(tmp_path):
    tokens = {}
    for launch in ("fast", "stock"):
        run = run_flow(tmp_path / launch, "pd_smoke", f"--launch={launch}")
        assert failed(run) == []
        forked = {e["forked"] for e in run.events("process") if e["name"].endswith("-0")}
        assert forked == {launch == "fast"}
        tokens[launch] = [p["output_ids"] for p in run.seen("probes") if p["temperature"] == 0]
    assert tokens["fast"] == tokens["stock"] != []


def test_a_bug_in_the_users_kv_transfer_turns_pd_smoke_red(tmp_path):
    installed = Path(importlib.util.find_spec("sglang").origin).parent
    copy = shutil.copytree(installed, tmp_path / "fork" / "python" / "sglang")
    sender = copy / "srt" / "disaggregation" / "prefill.py"
    sender.write_text(sender.read_text() + planted.WRONG_PAGE)
    run = run_flow(tmp_path, "pd_smoke", "--launch=fast", "--sglang-src", tmp_path / "fork")
    assert failed(run) == ["kv_transfer"]
    assert run.result["hosts"][0]["sglang"]["path"] == str(copy)
