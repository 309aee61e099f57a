"""The flows through the command line, on the simulator. Their real runs are in ``e2e``."""

import json

import pytest
from driving import ENGINES, Running, dead_proxy, finished
from junitparser import JUnitXml

SIM = ("--profile=cpu", "--engine=sim")
CHECKS = [
    "kv_transfer",
    "deltas_published",
    "engines_at_version",
    "checkpoint_exact",
    "serves_new_weights",
    "trainer_agrees",
    "steps_bounded",
    "matrices_updated",
    "nothing_left",
]


def red_cases(run):
    (suite,) = JUnitXml.fromfile(str(run.dir / "junit.xml"))
    return [case.name for case in suite if not case.is_passed]


def test_external_pd_passes_and_keeps_only_its_evidence(tmp_path):
    summary = tmp_path / "summary.md"
    env = {"GITHUB_STEP_SUMMARY": str(summary)}
    run = finished(tmp_path, "run", "external_pd", *SIM, "--json", env=env)
    assert run.process.returncode == 0, run.stderr
    assert json.loads(run.stdout) == run.result
    assert run.checks == dict.fromkeys(CHECKS, True)
    assert run.result["simulated"] is True
    # The run hears of them every 0.1 s, so a simulated rollout may seem to take no time.
    rollouts = [step for step in run.result["timings"] if step.startswith("rollout")]
    assert rollouts == ["rollout 1/3", "rollout 2/3", "rollout 3/3"]
    assert (run.dir / "logs" / "trainer.log").stat().st_size
    assert not (run.dir / "work").exists()
    assert red_cases(run) == []
    assert "Trainer&#39;s gap" in (run.dir / "report.html").read_text()
    assert all(name in summary.read_text() for name in CHECKS)


@pytest.mark.parametrize(
    ("role", "dtype", "more"),
    [("prefill", "float32", []), ("decode", "bfloat16", ["--keep-weights", "--steps=2"])],
)
def test_a_stale_engine_fails_the_checks_of_what_it_computes(tmp_path, role, dtype, more):
    args = (f"--{role}-arg=--sim-fault stale-weights", f"--{role}-arg=--dtype={dtype}", *more)
    run, red = finished(tmp_path, "run", "external_pd", *SIM, *args), CHECKS[4:6]
    assert run.process.returncode == 1
    assert run.checks == {name: name not in red for name in CHECKS}
    assert "FAIL  serves_new_weights" in run.stdout
    assert "at step 2 the trainer's logprobs" in run.stdout
    assert "simulated engines" in run.stdout.splitlines()[-1]
    assert red_cases(run) == red
    work = run.dir / "work"
    kept = {shard.relative_to(work).parts[0] for shard in work.rglob("*.safetensors")}
    assert kept == {"model", "deltas", *(("exports", "local", "replay") if more else ())}
    assert len(list((work / "deltas").glob("weight_v*"))) == (2 if more else 3)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_runs_at_once_behind_a_dead_proxy(tmp_path, engine):
    args = ("run", "pd_smoke", "--profile=cpu", f"--engine={engine}")
    if engine == "sglang":
        assert finished(tmp_path, "prepare-models", "--profile=cpu").process.returncode == 0
    with dead_proxy() as proxy:
        env = {**proxy, "HF_HUB_OFFLINE": "1"}
        with (
            Running(tmp_path / "a", *args, env=env) as a,
            Running(tmp_path / "b", *args, env=env) as b,
        ):
            assert (a.process.wait(), b.process.wait()) == (0, 0), a.stderr + b.stderr
    ports = [p for run in (a, b) for e in run.events("process") for p in e.get("ports", ())]
    assert len(ports) == len(set(ports)) > 0


def test_an_engine_that_cannot_start_is_named_with_its_log(tmp_path):
    run = finished(tmp_path, "run", "pd_smoke", *SIM, "--decode-arg=--sim-fault=fatal-hang")
    assert run.process.returncode == 1
    assert "decode-0 logged a fatal error" in run.stderr
    assert "Scheduler hit an exception" in run.stderr
    assert run.checks == {"kv_transfer": False, "nothing_left": True}


def test_pd_smoke_compares_every_engine(tmp_path):
    run = finished(tmp_path, "run", "pd_smoke", *SIM, "--decode=4")
    assert run.checks["kv_transfer"] is True
    assert len(run.seen("probes")) == 3 + 4 + 1
    assert finished(tmp_path, "run", "pd_smoke", *SIM, "--prompts=x").process.returncode == 2
    assert not run.dir.exists()  # the wrong call has no verdict, least of all that one


def test_a_broken_topology_file_is_a_wrong_input(tmp_path):
    (tmp_path / "bad.xml").write_text("<sys")
    run = finished(tmp_path, "run", "pd_smoke", *SIM, env={"NCCL_TOPO_FILE": "bad.xml"})
    assert (run.process.returncode, "Traceback" in run.stderr) == (2, False)


def test_a_bad_prompts_file_exits_2_before_anything_starts(tmp_path):
    prompts = tmp_path / "p.jsonl"
    prompts.write_text('{"question": "One?", "answer": "1"}\n{"question": \n')
    run = finished(tmp_path, "run", "external_pd", "--profile=cpu", "--prompts", prompts)
    assert run.process.returncode == 2
    assert "line 2" in run.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["nonsense"], "choose from elastic_ep"),
        (["pd_smoke", "--prompts=x"], "pd_smoke does not take --prompts"),
        (["pd_smoke", "--prefill-arg=--port=1"], "ports are leased"),
        (["pd_smoke", "--decode=0"], "give a number from 1"),
        (["pd_smoke", "--engine-python=/no/python"], "is not a program"),
        (["pd_smoke", "--sglang-src=."], "holds no SGLang source"),
        (["pd_smoke", "--runs-dir=stdout"], "give --runs-dir"),
    ],
)
def test_a_wrong_call_exits_2_with_the_way_out(tmp_path, args, said):
    run = finished(tmp_path, "run", *args, *SIM)
    assert (run.process.returncode, run.stdout) == (2, "")
    assert said in run.stderr


def test_an_unfit_host_exits_3_with_a_red_record(tmp_path):
    env = {"SPLITRIG_SIM_GPUS": "2"}
    run = finished(tmp_path, "run", "external_pd", "--profile=gpu", "--engine=sim", env=env)
    assert run.process.returncode == 3
    assert run.result["verdict"] == "unfit"
    assert "needs 3 GPUs" in run.stderr
    assert red_cases(run) == ["run"]


@pytest.mark.slow
def test_a_gpu_profile_gives_each_role_its_own_leased_card(tmp_path):
    env = {"SPLITRIG_SIM_GPUS": "4", "SPLITRIG_LOCK_DIR": str(tmp_path / "locks")}
    env["CUDA_VISIBLE_DEVICES"] = "1,2,3"
    run = finished(tmp_path, "run", "external_pd", "--engine=sim", env=env)
    assert run.process.returncode == 0, run.stderr
    cards = {e["name"]: e["env"]["CUDA_VISIBLE_DEVICES"] for e in run.events("process")}
    assert cards == {"trainer": "1", "prefill-0": "2", "decode-0": "3", "router": "", "replay": ""}
    assert run.result["profile"] == "gpu"
    assert "GPUs" in run.result["simulated_parts"]


def test_a_dry_run_starts_nothing_and_shows_no_secret(tmp_path):
    args = ("--profile=cpu", "--dry-run", "--json", "--decode-arg=--hf-token hunter2")
    env = {"HF_TOKEN": "hunter2", "http_proxy": "http://me:hunter2@127.0.0.1:9"}
    run = finished(tmp_path, "run", "external_pd", *args, env=env)
    names = [process["name"] for process in json.loads(run.stdout)["processes"]]
    assert names == ["router", "prefill-0", "decode-0", "trainer", "reference"]
    assert "hunter2" not in run.stdout + run.stderr
    assert not (tmp_path / "runs").exists()
