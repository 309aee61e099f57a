"""The plan of the slime profile, which needs no slime."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import slime_standin
from flow_support import write_checkpoint
from guardian_support import own_environ

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._core.discovery import find_flow
from splitrig.flows._runner import dry_run
from splitrig.flows._training.base import train_flags
from splitrig.flows._training.slime import installation
from splitrig.flows._training.slime.trainer import _has_nvlink

# What slime's test_qwen3_4B_external_pd.py passes, less its paths and addresses.
UPSTREAM = """
--swiglu --num-layers 36 --hidden-size 2560 --ffn-hidden-size 9728 --num-attention-heads 32
--group-query-attention --num-query-groups 8 --use-rotary-position-embeddings --disable-bias-linear
--normalization RMSNorm --norm-epsilon 1e-6 --rotary-base 1000000 --vocab-size 151936
--kv-channels 128 --qk-layernorm --input-key messages --label-key label --apply-chat-template
--rollout-shuffle --rm-type math --num-rollout 3 --rollout-batch-size 4 --n-samples-per-prompt 4
--rollout-max-response-len 1024 --rollout-temperature 0.8 --global-batch-size 16 --optimizer adam
--lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98
--advantage-estimator grpo --use-kl-loss --kl-loss-coef 0.00 --kl-loss-type low_var_kl
--entropy-coef 0.01 --eps-clip 0.2 --eps-clip-high 0.28 --tensor-model-parallel-size 2
--sequence-parallel --pipeline-model-parallel-size 1 --context-parallel-size 1
--expert-model-parallel-size 1 --expert-tensor-parallel-size 1 --use-dynamic-batch-size
--max-tokens-per-gpu 9216 --recompute-granularity full --recompute-method uniform
--recompute-num-layers 1 --update-weight-mode delta --update-weight-transport disk
--update-weight-delta-encoding xor --update-weight-disk-keep-files --ci-test
--attention-dropout 0.0 --hidden-dropout 0.0 --accumulate-allreduce-grads-in-fp32
--attention-softmax-in-fp32 --attention-backend flash --actor-num-nodes 1
--actor-num-gpus-per-node 4
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE"):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", str(tmp_path / "hf"))
    for option, (name, _, entry) in installation._CHECKOUTS.items():
        monkeypatch.setitem(installation._CHECKOUTS, option, (name, tmp_path / option, entry))

    def make(env=None, **options):
        environ = own_environ(tmp_path, SPLITRIG_SIM_GPUS="8")
        environ |= {"WANDB_API_KEY": "", **(env or {})}
        options = {"profile": "slime", "runs_dir": tmp_path / "runs", **options}
        named = {name: value for name, value in options.items() if value is not None}
        found = dry_run(find_flow("external_pd"), named, environ)
        return {process["name"]: process for process in found["processes"]}

    return make


def flags_of(process):
    argv = process["argv"]
    return train_flags(argv[argv.index("--") + 4 :])


def after(process, flag):
    return process["argv"][process["argv"].index(flag) + 1]


def job_env(process):
    return json.loads(after(process, "--runtime-env-json"))["env_vars"]


def test_the_dry_run_holds_every_argument_of_slimes_test(plan, tmp_path):
    processes = plan()
    flags = flags_of(processes["trainer"])
    engines = [processes[name]["url"].removeprefix("http://") for name in ("prefill-0", "decode-0")]
    assert flags.pop("--rollout-external-engine-addrs") == engines
    assert "Qwen3-4B" in flags.pop("--hf-checkpoint")[0]
    assert flags.pop("--prompt-data")[0].endswith("zhuzilin--gsm8k/snapshots/main/train.parquet")
    assert flags.pop("--update-weight-disk-dir") != flags.pop(
        "--update-weight-local-checkpoint-dir"
    )
    del flags["--ref-load"], flags["--sglang-router-port"]
    del flags["--save-debug-rollout-data"], flags["--save-debug-train-data"]
    assert flags.pop("--router-prometheus-host") == ["127.0.0.1"]
    assert flags == train_flags(UPSTREAM.split())
    gpus = {name: process["env"]["CUDA_VISIBLE_DEVICES"] for name, process in processes.items()}
    assert (gpus["ray"], gpus["prefill-0"], gpus["decode-0"]) == ("0,1,2,3", "4", "5")
    assert not (tmp_path / "hf").exists()


def test_slime_cpu_differs_from_slime_in_data_alone(plan):
    large, small = plan(learn=True), plan(profile="slime-cpu", learn=True)
    assert large.keys() == small.keys()
    of_large, of_small = flags_of(large["trainer"]), flags_of(small["trainer"])
    for flag in ("--ref-load", "--sglang-router-port", "--rollout-external-engine-addrs"):
        del of_large[flag], of_small[flag]
    differing = {
        flag: values
        for flag, values in of_small.items()
        if values != of_large.get(flag) and "/runs/" not in "".join(values)
    }
    assert differing == {
        "--actor-num-gpus-per-node": ["2"],
        "--max-tokens-per-gpu": ["512"],
        "--no-gradient-accumulation-fusion": [],
        "--no-rope-fusion": [],
        "--update-weight-buffer-size": ["500000"],
    }
    assert (of_small["--num-layers"], of_small["--vocab-size"]) == (["4"], ["512"])
    assert of_small["--tensor-model-parallel-size"] == [after(small["ray"], "--num-gpus")] == ["2"]
    assert small["ray"]["env"]["CUDA_VISIBLE_DEVICES"] == "1000,1001"
    adapted = ["/slime/cpu:" in job_env(each["trainer"])["PYTHONPATH"] for each in (large, small)]
    assert adapted == [False, True]


def test_the_shape_of_another_qwen3_is_read_from_its_settings(plan, tmp_path):
    config = {"model_type": "qwen3", "hidden_size": 4096, "rope_parameters": {"rope_theta": 5e6}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = flags_of(plan(model=str(tmp_path), steps=5)["trainer"])
    assert (flags["--hidden-size"], flags["--rotary-base"]) == (["4096"], ["5000000"])
    assert (flags["--untie-embeddings-and-output-weights"], flags["--num-rollout"]) == ([], ["5"])


def test_wandb_is_turned_on_by_its_key_which_stays_out_of_the_plan(plan):
    processes = plan({"WANDB_API_KEY": "sesame-42", "GITHUB_COMMIT_NAME": "abc_main"})
    flags = flags_of(processes["trainer"])
    assert flags["--use-wandb"] == flags["--disable-wandb-random-suffix"] == []
    assert flags["--wandb-project"] == ["slime-test_qwen3_4B_external_pd"]
    assert flags["--wandb-group"][0].endswith("_abc_main")
    assert "sesame-42" not in json.dumps(processes)
    assert processes["ray"]["env"]["RAY_AUTH_TOKEN"] == "***"


def test_the_variables_of_slimes_scripts_keep_their_meaning(plan):
    usual = plan()
    moved = plan({"MASTER_ADDR": "127.0.0.2", "MODEL_ARGS_ROTARY_BASE": "5000000"})
    assert after(usual["ray"], "--node-ip-address") == "127.0.0.1"
    assert after(moved["ray"], "--node-ip-address") == "127.0.0.2"
    assert job_env(moved["trainer"])["MASTER_ADDR"] == "127.0.0.2"
    assert "127.0.0.2" in job_env(moved["trainer"])["no_proxy"].split(",")
    assert flags_of(moved["trainer"])["--rotary-base"] == ["5000000"]
    assert flags_of(moved["trainer"])["--ref-load"] != flags_of(usual["trainer"])["--ref-load"]
    external = plan({"SLIME_SCRIPT_EXTERNAL_RAY": "True", "RAY_API_SERVER_ADDRESS": ""})
    assert "ray" not in external
    assert after(external["trainer"], "--address") == "http://127.0.0.1:8265"
    assert "trainer" not in plan({"SLIME_SCRIPT_ENABLE_RAY_SUBMIT": "0"})


@pytest.mark.parametrize(("link", "found"), [("NV18", True), ("PIX", False)])
def test_nvlink_is_read_from_the_topology_and_not_its_legend(tmp_path, link, found):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho 'GPU0 X {link}'\necho 'NV# = a bonded set of NVLinks'\n")
    tool.chmod(0o755)
    assert _has_nvlink([SimpleNamespace(vendor="nvidia")], {"PATH": str(tmp_path)}) is found


def test_arguments_are_added_and_overridden(plan):
    given = ["--lr 2e-6", "--seed=7", "--eval-prompt-data", "aime", "a b.jsonl", "--balance-data"]
    trainer = plan(train_arg=given)["trainer"]
    flags = flags_of(trainer)
    assert (flags["--lr"], flags["--seed"], flags["--balance-data"]) == (["2e-6"], ["7"], [])
    assert flags["--eval-prompt-data"] == ["aime", "a b.jsonl"]
    assert trainer["argv"].count("--lr") == 1
    assert "ci-test" not in str(plan(train_arg=["--no-ci-test"])["trainer"]["argv"])


def test_the_flags_that_slime_would_give_its_engines_reach_ours(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pyproject.toml").write_text(
        "[tool.splitrig.profiles.slime]\n"
        "train_args = ['--sglang-page-size 8', '--sglang-mem-fraction-static 0.7']"
    )
    of_slime = ["--sglang-server-concurrency 8", "--sglang-router-request-timeout-secs 9"]
    given = ["--sglang-page-size=16", "--sglang-enable-hierarchical-cache", *of_slime]
    processes = plan(train_arg=[*given, "--router-policy random"], decode_arg=["--page-size 32"])
    prefill, decode = (train_flags(processes[f"{r}-0"]["argv"][3:]) for r in ("prefill", "decode"))
    assert prefill["--mem-fraction-static"] == decode["--mem-fraction-static"] == ["0.7"]
    assert (prefill["--page-size"], decode["--page-size"]) == (["16"], ["32"])
    assert ["--enable-hierarchical-cache" in flags for flags in (prefill, decode)] == [True, False]
    assert not [flag for flag in prefill if "concurrency" in flag or "router" in flag]
    assert flags_of(processes["trainer"]).keys() > {*train_flags(given), "--router-policy"}


@pytest.mark.parametrize(
    ("sync", "slimes_own", "expected"),
    [
        ("delta", "--update-weight-mode delta", ["delta", "disk"]),
        ("disk", "--update-weight-transport disk", ["full", "disk"]),
        ("distributed", "--update-weight-mode full", ["full", "nccl"]),
    ],
)
def test_sync_and_slimes_own_flags_for_it_mean_the_same(plan, sync, slimes_own, expected):
    for options in ({"sync": sync}, {"train_arg": [slimes_own]}):
        flags = flags_of(plan(**options)["trainer"])
        assert [*flags["--update-weight-mode"], *flags["--update-weight-transport"]] == expected
        assert ("--update-weight-disk-dir" in flags) is (sync != "distributed")


def test_routing_replay_spreads_the_experts_and_has_the_engines_record_them(plan):
    replay = ["--use-rollout-routing-replay"]
    processes = plan(profile="slime-cpu", model="tiny:qwen3-moe", train_arg=replay)
    flags = flags_of(processes["trainer"])
    assert (flags["--num-experts"], flags["--expert-model-parallel-size"]) == (["4"], ["2"])
    for engine in ("prefill-0", "decode-0"):
        assert "--enable-return-routed-experts" in processes[engine]["argv"]


def test_the_asynchronous_loop_is_slimes_other_script(plan):
    trainer = plan(loop="async", train_arg=["--partial-rollout"])["trainer"]
    assert trainer["argv"][trainer["argv"].index("--") + 3].endswith("/train_async.py")
    assert flags_of(trainer)["--over-sampling-batch-size"] == ["8"]


def test_the_advice_on_ranks_works(plan):
    given = ["--pipeline-model-parallel-size 3"]
    with pytest.raises(InputError) as refusal:
        plan(train_arg=given)
    advice = str(refusal.value).partition("--train-arg=")[2].strip("'")
    assert "trainer" in plan(train_arg=[*given, advice])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_arg": ["--wandb-key=sesame"]}, "set WANDB_API_KEY"),
        ({"train_arg": ["--update-weight-disk-dir /home"]}, "slime empties it"),
        ({"train_arg": ["--sglang-host ::"]}, "remove --sglang-host from --train-arg: set SLIME"),
        ({"train_arg": ["--sglang-config a.yaml"]}, "remove --sglang-config"),
        ({"train_arg": ["--rollout-num-gpus-per-engine 2"]}, "--decode-arg='--tp-size N'"),
        ({"train_arg": ["--router-request-timeout-secs 9"]}, "as --sglang-router-request-timeout"),
        ({"train_arg": ["--router-cb-failure-threshold 1"]}, "circuit breaker and health checks"),
        ({"train_arg": ["--prompt-data a"], "prompts": Path("b")}, "not the one of --prompts"),
        ({"profile": "slime-cpu", "datasets_dir": Path("data")}, "all that --datasets-dir keeps"),
        ({"train_arg": ["--num-rollout 5 --wandb-key=a"]}, "give --steps; remove --wandb-key"),
        ({"sync": "disk", "train_arg": ["--update-weight-mode delta"]}, "not fit --sync disk"),
        ({"train_arg": ["--update-weights-interval 2"]}, "give --loop async"),
        ({"loop": "async", "train_arg": ["--update-weights-interval 4"]}, "--steps 4 or more"),
        ({"fault": "restart", "steps": 1}, "no rollout would follow the restart"),
        ({"profile": "cpu", "engine": "sim", "fault": "restart"}, "needs real engines"),
        ({"profile": "cpu", "engine": "sim", "sync": "distributed"}, "takes no broadcast"),
        ({"train_arg": ["lr=1"]}, "must begin with a flag"),
        ({"train_arg": ["--num-rollout 5"]}, "give --steps"),
        ({"learn": True, "model": "Qwen/Qwen3-8B"}, "leave --model out"),
        ({"profile": "cpu", "learn": True, "engine": "sim"}, "simulator cannot learn"),
        ({"learn": True, "train_arg": ["--prompt-data x"]}, "--learn brings its own"),
        ({"label_key": "gold"}, "columns of --prompts"),
        (
            {"train_arg": ["--pipeline-model-parallel-size 3"]},
            "over 6 ranks, and the profile has 4",
        ),
        ({"models_dir": Path(__file__)}, "is a file"),
        ({"profile": None, "slime_python": Path(sys.executable)}, r"--profile slime or slime-cpu"),
        ({"launcher": "direct"}, "only on Ray"),
        ({"slime_dir": Path(__file__).parent}, "no checkout of slime"),
        ({"slime_python": Path(__file__)}, "not a program"),
        ({"profile": "cpu", "slime_python": Path(sys.executable)}, "is for the trainer slime"),
        ({"profile": "cpu", "train_arg": ["--rollouts 9"]}, "built-in trainer takes --lr"),
    ],
)
def test_wrong_calls(plan, options, message):
    with pytest.raises(InputError, match=message):
        plan(**options)


def test_five_gpus_are_too_few(plan):
    with pytest.raises(UnfitError, match="needs 6 GPUs"):
        plan({"SPLITRIG_SIM_GPUS": "5"})


def test_the_profile_is_taken_unasked_only_with_a_checkout(plan, tmp_path):
    assert "flag-check" not in plan(profile=None)
    slime_standin.write(tmp_path)
    (tmp_path / "slime").rename(tmp_path / "slime_dir")
    (tmp_path / "megatron").rename(tmp_path / "megatron_dir")
    assert "flag-check" in plan(profile=None)


def test_engines_come_from_the_first_python_that_has_slime(plan, tmp_path):
    slime_standin.write(tmp_path)
    pythons = [tmp_path / name / "python3" for name in ("harness", "image")]
    for python, path in zip(pythons, ("", tmp_path / "slime"), strict=True):
        python.parent.mkdir()
        python.write_text(f'#!/bin/sh\nPYTHONPATH="{path}" exec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
    env = {"PATH": os.pathsep.join(str(python.parent) for python in pythons)}
    assert {process["argv"][0] for name, process in plan(env).items() if name != "router"} == {
        str(pythons[1])
    }
    named = plan(env, engine_python=pythons[0])
    assert (named["decode-0"]["argv"][0], named["ray"]["argv"][0]) == tuple(map(str, pythons))


def test_the_builtin_trainer_takes_slimes_path_to_ray(plan):
    builtin = plan(profile="gpu", launcher="ray", train_arg=["--lr 1e-5"])
    assert builtin["trainer"]["argv"][1] == plan()["trainer"]["argv"][1]
    assert builtin["trainer"]["argv"][-2:] == ["--lr", "1e-5"]
    assert after(builtin["ray"], "--num-gpus") == "1"


def test_routing_replay_needs_a_model_with_experts(plan, tmp_path):
    model = write_checkpoint(tmp_path / "dense")
    with pytest.raises(InputError, match="give a --model that has experts"):
        plan(model=str(model), train_arg=["--use-rollout-routing-replay"])
