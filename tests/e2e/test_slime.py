"""Real slime and Megatron-LM on a CPU: green when they are right, and red by the cause when not."""

import os
import shutil
from pathlib import Path

import planted
import pytest
from driving import Running, alive, eventually, finished, held_by

pytestmark = pytest.mark.slime

EXPORT = "slime/backends/megatron_utils/megatron_to_hf/__init__.py"
SYNC = "slime/backends/megatron_utils/update_weight/update_weight_from_disk_delta.py"
BROADCAST = "slime/backends/megatron_utils/update_weight/update_weight_from_distributed.py"
ROLLOUT = "slime/rollout/sglang_rollout.py"
SYNCS = ["--sync=delta", "--sync=disk", "--sync=distributed"]
MIXTURE, REPLAY = "--model=tiny:qwen3-moe", "--train-arg=--use-rollout-routing-replay"
SPANNING = "--loop=async", "--train-arg=--partial-rollout"
NO_LIMIT = "--train-arg=--ci-train-rollout-logprob-abs-diff-threshold 100"
# Each is appended to a file of a copy of slime.
SWAPS = """
_right = _convert_to_hf_core

def _convert_to_hf_core(*args):
    def swapped(name, one={!r}, other={!r}):
        return name.replace(one, other) if one in name else name.replace(other, one)

    return [(swapped(name), tensor) for name, tensor in _right(*args)]
"""
SWAPS_NORMS = SWAPS.format("layers.1.self_attn.q_norm", "layers.1.self_attn.k_norm")
SWAPS_MLP = SWAPS.format("gate_proj", "up_proj")
SWAPS_EXPERTS = SWAPS.format("layers.1.mlp.experts.0.", "layers.1.mlp.experts.3.")
SKIPS_A_BUCKET = """
_right = UpdateWeightFromDistributed._update_bucket_weights_from_distributed

def _skipping(self, tensors, **options):
    if self.weight_version != 3 or not any("layers.2.mlp.down" in name for name, _ in tensors):
        _right(self, tensors, **options)

UpdateWeightFromDistributed._update_bucket_weights_from_distributed = _skipping
"""
RESUMES_WITH_A_WHOLE_BUDGET = """
_right = generate

async def generate(args, sample, sampling_params):
    sampling_params["max_new_tokens"] += sample.response_length
    return await _right(args, sample, sampling_params)
"""
SHIFTS_THE_PROMPTS_EXPERTS = """
_right = generate

async def generate(args, sample, sampling_params):
    sample = await _right(args, sample, sampling_params)
    experts, prompt = sample.rollout_routed_experts.clone(), -sample.response_length
    experts[:prompt] = (experts[:prompt] + 1) % args.num_experts
    sample.rollout_routed_experts = experts
    return sample
"""
KEEPS_AS_IT_WAS = """
_right = _convert_to_hf_core

def _convert_to_hf_core(args, *more):
    from safetensors.torch import load_file

    old = load_file(args.hf_checkpoint + "/model.safetensors")
    return [(key, old[key] if {!r} in key else tensor) for key, tensor in _right(args, *more)]
"""
FREEZES_AFTER_A_STEP = """
_right, _sent = _convert_to_hf_core, {}

def _convert_to_hf_core(args, model, name, tensor):
    _sent.setdefault(name, []).append(tensor.detach().clone())
    return _right(args, model, name, _sent[name][:2][-1])
"""
DROPS_ONE = """
_right = _convert_to_hf_core

def _convert_to_hf_core(*args):
    return [pair for pair in _right(*args) if "layers.2.self_attn.v_proj" not in pair[0]]
"""
SKIPS_RELOADS = """
_right = UpdateWeightFromDiskDelta._reload_engines
UpdateWeightFromDiskDelta._reload_engines = lambda self: self.weight_version in {} or _right(self)
"""


@pytest.fixture
def checkouts():
    """Whatever a test does, it leaves them as they were."""
    names = ("SPLITRIG_TEST_SLIME", "SPLITRIG_TEST_MEGATRON")
    if not all(map(os.environ.get, names)):
        pytest.skip(f"{' and '.join(names)} do not name the checkouts")
    folders = [Path(os.environ[name]).absolute() for name in names]

    def state():
        paths = (path for folder in folders for path in (folder, *folder.rglob("*")))
        return {path: path.lstat().st_mtime_ns for path in paths}

    before = state()
    yield folders
    assert state() == before


@pytest.fixture
def command(checkouts, tmp_path):
    def make(file=None, bug=None):
        slime, megatron = checkouts
        if file:
            slime = shutil.copytree(
                slime, tmp_path / "slime", ignore=shutil.ignore_patterns(".git")
            )
            (slime / file).write_text((slime / file).read_text() + bug)
        folders = f"--slime-dir={slime}", f"--megatron-dir={megatron}"
        return "run", "external_pd", "--profile=slime-cpu", *folders

    return make


def red(run):
    assert run.result["error"] is None, run.stderr
    assert run.result["simulated"] is False
    print(run.stdout)
    return {c["name"]: c["evidence"]["summary"] for c in run.result["checks"] if c["ok"] is False}


def test_it_converts_trains_and_learns(tmp_path, command):
    empty = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    run = finished(tmp_path, *command(), "--learn", env=empty)
    assert (red(run), run.checks["learns"]) == ({}, True)
    assert "\x1b[" not in (run.dir / "logs" / "trainer.log").read_text()


@pytest.mark.parametrize(
    "flags",
    [
        ["--sync=disk"],
        ["--sync=disk", "--train-arg=--lr-warmup-iters 1"],
        ["--sync=delta", "--train-arg=--lr-warmup-iters 1"],
        ["--train-arg=--update-weight-mode full --update-weight-transport nccl"],
        [MIXTURE, REPLAY, "--sync=distributed"],
        ["--model=tiny:deepseek-v3", REPLAY, "--train-arg=--moe-router-bias-update-rate 0.001"],
        ["--model=tiny:qwen3-next", "--sync=disk"],
        [*SPANNING, "--sync=distributed", "--learn"],
        [*SPANNING, "--train-arg=--update-weights-interval 2", "--steps=6"],
    ],
    ids=" ".join,
)
def test_it_passes(tmp_path, command, flags):
    run = finished(tmp_path, *command(), *flags)
    assert (red(run), run.process.returncode) == ({}, 0)


@pytest.mark.parametrize("sync", SYNCS)
def test_a_stale_prefill(tmp_path, command, sync):
    stale = planted.stale_weights(tmp_path / "plugin", "prefill")
    said = red(finished(tmp_path, *command(), sync, env=stale))["serves_new_weights"]
    assert "prefill-0 still holds the weights that it started with" in said


@pytest.mark.parametrize("sync", SYNCS)
def test_an_export_that_swaps_two_norms_of_one_layer(tmp_path, command, sync):
    said = red(finished(tmp_path, *command(EXPORT, SWAPS_NORMS), sync))["steps_bounded"]
    assert all(f"layers.1.self_attn.{name}_norm" in said for name in "qk")
    assert said.count("model.layers") == 2


def test_an_export_that_swaps_two_experts(tmp_path, command):
    bug = command(EXPORT, SWAPS_EXPERTS)
    said = red(finished(tmp_path, *bug, MIXTURE, "--sync=distributed", NO_LIMIT))
    assert "layers.1.mlp.experts." in said["steps_bounded"]


def test_a_bucket_that_is_never_sent(tmp_path, command):
    said = red(finished(tmp_path, *command(BROADCAST, SKIPS_A_BUCKET), "--sync=distributed"))
    assert said["versions_whole"].startswith("version 3 lacks")


def test_an_update_that_the_engine_refuses_ends_the_run_with_the_reason(tmp_path, command):
    run = finished(tmp_path, *command(), "--sync=distributed", "--no-bridges")
    said = run.result["error"]["message"]
    assert "refused /update_weights_from_distributed with status 400" in said
    assert "begin_weight_update" in said


def test_a_resumed_sample_that_outruns_its_budget(tmp_path, command):
    said = red(finished(tmp_path, *command(ROLLOUT, RESUMES_WITH_A_WHOLE_BUDGET), *SPANNING))
    assert "with a request for 16 more" in said["resumed_samples"]


def test_other_experts_than_the_engines_are_named_and_megatron_does_replay_them(tmp_path, command):
    bug = command(ROLLOUT, SHIFTS_THE_PROMPTS_EXPERTS)
    said = red(finished(tmp_path, *bug, MIXTURE, REPLAY, NO_LIMIT))
    assert said.keys() == {"experts_replayed", "trainer_agrees"}


def test_older_tokens_are_held_to_the_version_that_served_them(tmp_path, command):
    stale = planted.stale_weights(tmp_path / "plugin", "decode")
    flags = "--loop=async", "--learn", "--steps=4"
    assert "at step 3" in red(finished(tmp_path, *command(), *flags, env=stale))["trainer_agrees"]


@pytest.mark.parametrize("sync", ["--sync=delta", "--sync=distributed"])
def test_slime_takes_samples_from_an_engine_that_has_restarted(tmp_path, command, sync):
    run = finished(tmp_path, *command(), sync, "--fault=restart")
    print(run.stderr, run.stdout)
    assert "served 16 samples from version default before it had caught up" in run.stdout
    assert run.process.returncode == 1


def test_functions_of_the_users_are_found_as_without_splitrig(tmp_path, command):
    (tmp_path / "here.py").write_text("async def length(args, sample): return len(sample.response)")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/there.py").write_text("from slime.rollout.sglang_rollout import *")
    own = "--custom-rm-path here.length --rollout-function-path there.generate_rollout"
    run = finished(tmp_path, *command(), f"--train-arg={own}", env={"PYTHONPATH": "lib"})
    assert red(run) == {}
    assert "with a spread in 4 of 4 groups" in run.stderr
    assert "nothing could be learnt" not in run.stderr


def test_a_dry_run_names_every_wrong_flag_at_once(tmp_path, command):
    wrong = "--entropy-coeff 1 --lr fast --optimizer best --num-rollout 2 --custom-rm-path no.such"
    wrong += " --seed"
    run = finished(tmp_path, *command(), f"--train-arg={wrong}", "--dry-run")
    assert run.process.returncode == 2
    assert all(flag in run.stderr for flag in wrong.split()[::2]), run.stderr


def test_a_parser_that_gives_up_early_makes_no_other_flag_unknown(tmp_path, command):
    run = finished(tmp_path, *command(), "--train-arg=--router-retry-max 3", "--dry-run")
    assert "ambiguous option: --router-retry-max" in run.stderr
    assert "--swiglu" not in run.stderr


def test_an_export_that_swaps_gate_and_up_with_slimes_limit_lifted(tmp_path, command):
    said = red(finished(tmp_path, *command(EXPORT, SWAPS_MLP), NO_LIMIT))
    assert "at step 2" in said["trainer_agrees"]
    assert "gate_proj" in said["steps_bounded"]


def test_slimes_own_assertion_is_the_cause_and_the_tensors_are_still_named(tmp_path, command):
    run = finished(tmp_path, *command(EXPORT, SWAPS_MLP))
    print(run.stderr, run.stdout)
    assert run.result["error"]["message"].startswith("slime's assertion failed at slime/")
    assert "'train/train_rollout_logprob_abs_diff': " in run.result["error"]["message"]
    assert "FAIL steps_bounded version 1 moved" in " ".join(run.stdout.split())


@pytest.mark.parametrize(
    ("bug", "sync"),
    [(DROPS_ONE, SYNCS[0]), (KEEPS_AS_IT_WAS.format("layers.2.self_attn.v_proj"), SYNCS[1])],
    ids=["left out", "stale"],
)
def test_an_export_that_drops_the_updates_of_one_matrix(tmp_path, command, bug, sync):
    said = red(finished(tmp_path, *command(EXPORT, bug), sync))
    assert "the base's model.layers.2.self_attn.v_proj.weight, so" in said["matrices_updated"]


def test_an_export_that_drops_the_updates_of_one_expert(tmp_path, command):
    bug = command(EXPORT, KEEPS_AS_IT_WAS.format(".experts.3."))
    assert ".experts.3." in red(finished(tmp_path, *bug, MIXTURE, SYNCS[2]))["matrices_updated"]


def test_an_export_that_stops_following_the_trainer(tmp_path, command):
    said = red(finished(tmp_path, *command(EXPORT, FREEZES_AFTER_A_STEP), SYNCS[1]))
    assert said["versions_whole"].startswith("version 3 changes no tensor")


def test_the_dumps_of_an_earlier_run_are_not_judged(tmp_path, command):
    dumps = f"--train-arg=--dump-details {tmp_path}/dumps"
    assert red(finished(tmp_path, *command(), dumps)) == {}
    said = red(finished(tmp_path, *command(SYNC, SKIPS_RELOADS.format([2])), dumps))
    assert "rollout 3 carried version 1, not 2" in said["engines_at_version"]


def test_two_updates_for_each_rollout_are_within_the_bound(tmp_path, command):
    assert (
        red(finished(tmp_path, *command(), "--train-arg=--global-batch-size 8 --no-ci-test")) == {}
    )


def test_a_skipped_reload(tmp_path, command):
    said = red(finished(tmp_path, *command(SYNC, SKIPS_RELOADS.format([2]))))
    assert "rollout 3 carried version 1, not 2" in said["engines_at_version"]


def test_engines_that_keep_their_old_weights_learn_nothing(tmp_path, command):
    stale = planted.stale_weights(tmp_path / "plugin", "prefill decode")
    assert "learns" in red(finished(tmp_path, *command(), "--learn", NO_LIMIT, env=stale))


def test_sigkill_midway_leaves_nothing(tmp_path, command):
    with Running(tmp_path, *command()) as run:
        run.wait_for_step("training step 2")
        processes, ports = run.footprint()
        names = " ".join(" ".join(process.cmdline()) for process in alive(processes))
    assert all(name in names for name in ("raylet", "MegatronTrainRayActor"))
    engines = {event["pid"] for event in run.events("process") if event["name"].endswith("-0")}
    assert len(engines & {process.pid for process in processes}) == 2
    eventually(lambda: not alive(processes), "every process to end", 60)
    assert held_by(processes, ports) == []
