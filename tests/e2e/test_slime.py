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
    return {c["name"]: c["evidence"]["summary"] for c in run.result["checks"] if not c["ok"]}


def test_it_converts_trains_and_learns(tmp_path, command):
    empty = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    run = finished(tmp_path, *command(), "--learn", env=empty)
    assert (red(run), run.checks["learns"]) == ({}, True)
    assert "\x1b[" not in (run.dir / "logs" / "trainer.log").read_text()


def test_a_stale_prefill(tmp_path, command):
    run = finished(tmp_path, *command(), env=planted.stale_weights(tmp_path / "plugin", "prefill"))
    assert (
        "prefill-0 still holds the weights that it started with" in red(run)["serves_new_weights"]
    )


def test_an_export_that_swaps_two_norms_of_one_layer(tmp_path, command):
    said = red(finished(tmp_path, *command(EXPORT, SWAPS_NORMS)))["steps_bounded"]
    assert all(f"layers.1.self_attn.{name}_norm" in said for name in "qk")
    assert said.count("model.layers") == 2


def test_an_export_that_swaps_gate_and_up_with_slimes_limit_lifted(tmp_path, command):
    said = red(finished(tmp_path, *command(EXPORT, SWAPS_MLP), NO_LIMIT))
    assert "at step 2" in said["trainer_agrees"]
    assert "gate_proj" in said["steps_bounded"]


def test_slimes_own_assertion_is_the_cause_and_the_tensors_are_still_named(tmp_path, command):
    run = finished(tmp_path, *command(EXPORT, SWAPS_MLP))
    print(run.stderr, run.stdout)
    assert run.result["error"]["message"].startswith("slime's assertion failed at slime/")
    assert "'train/train_rollout_logprob_abs_diff': " in run.result["error"]["message"]
    assert "FAIL  steps_bounded       version 1 moved" in run.stdout


def test_an_export_that_leaves_one_matrix_out(tmp_path, command):
    said = red(finished(tmp_path, *command(EXPORT, DROPS_ONE), "--learn"))
    assert "the base's model.layers.2.self_attn.v_proj.weight, so" in said["matrices_updated"]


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
