"""The checks that do not take the trainer's word, each on the fault that it exists for."""

import math
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from flow_support import write_checkpoint
from safetensors.numpy import save_file

from splitrig.flows import Adam, Sample, Training
from splitrig.flows._builtin._weight_checks import Trained, engines_at_version
from splitrig.flows._training.checks import Move, Moved
from splitrig.flows._training.experts import trained_experts
from splitrig.flows._training.learning.splitrig_task import reward
from splitrig.flows._training.moves import moves
from splitrig.flows.checks import (
    Rewards,
    agreement_of,
    learns,
    matrices_updated,
    steps_bounded,
    trainer_agrees,
)
from splitrig.weightsync._siblings import read_checkpoint

ADAM = Adam(1e-6, (0.9, 0.98), 0.1)
NORMS = [f"model.layers.1.self_attn.{name}_norm.weight" for name in "qk"]


def adam_moves(gradients, betas):
    (first, second), mean, square, moved = betas, 0, 0, 0
    for step, gradient in enumerate(gradients, 1):
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient**2
        moved += mean / (1 - first**step) / math.sqrt(square / (1 - second**step))
    return abs(moved)


@pytest.mark.parametrize("betas", [(0.9, 0.98), (0.9, 0.999), (0, 0.5), (0.95, 0.9)])
@pytest.mark.parametrize("steps", [1, 3, 40])
def test_no_gradients_carry_adam_past_its_reach_and_some_come_close(betas, steps):
    rng, (reach, _) = random.Random(0), Adam(1, betas, 0).reach(steps)
    rising = [[rate**step for step in range(steps)] for rate in np.linspace(0.9, 1.5, 25)]
    wild = [[rng.lognormvariate(0, 2) for _ in range(steps)] for _ in range(200)]
    furthest = max(adam_moves(gradients, betas) for gradients in rising + wild)
    assert 0.6 * reach < furthest <= reach * (1 + 1e-9)


def words(folder, name):
    path, offset, size = read_checkpoint(folder).tensors[name]
    return np.memmap(path, "<u2", "r+", offset, size // 2)


@pytest.fixture
def versions(tmp_path):
    base = write_checkpoint(tmp_path / "base")
    return base, shutil.copytree(base, tmp_path / "new")


def judged(base, new):
    reach, decay = ADAM.reach(1)
    return steps_bounded(Moved([Move(**moves(base, new, "bfloat16", decay), reach=reach)]))


EXPERT = "model.layers.0.mlp.experts.{}.{}_proj.weight"
NAMES = ["a.weight", "b.weight", *(EXPERT.format(n, kind) for n in "01" for kind in ("up", "down"))]


def stepped(folder, kept, scale=0.02, names=NAMES, shift=1e-6, **options):
    """Judges a step on float16 tensors that moves all but the kept ones."""
    rng = np.random.default_rng(0)
    base = {name: rng.normal(0, scale, (64, 64)) for name in names}
    new = {name: values + shift * (name not in kept) for name, values in base.items()}
    for label, tensors in (("base", base), ("new", new)):
        (folder / label).mkdir()
        halves = {name: values.astype("float16") for name, values in tensors.items()}
        save_file(halves, folder / label / "model.safetensors")
    found = moves(folder / "base", folder / "new", "float16", 0, lr=1e-6, trained=names, **options)
    return Moved([Move(**found, reach=1e-6)])


@pytest.mark.parametrize("dropped", [NAMES[0], NAMES[2]])
def test_a_tensor_whose_updates_are_dropped_is_named(tmp_path, dropped):
    finding = matrices_updated(stepped(tmp_path, [dropped]))
    assert (finding.ok, finding.details) == (False, {"unmoved": [dropped]})


def test_an_expert_that_no_token_chose_need_not_change(tmp_path):
    finding = matrices_updated(stepped(tmp_path, NAMES[2:4]))
    left_out = ["the updates of 1 experts that few tokens chose, or none"]
    assert (finding.ok, finding.details) == (
        True,
        {"changed": 4, "hidden": 0, "left_out": left_out},
    )


@pytest.mark.parametrize(("rewards", "trained"), [([0, 0, 0], {0, 1}), ([0, 1, 1], {0})])
def test_an_expert_is_trained_by_many_reply_tokens_that_have_a_gradient(rewards, trained):
    # Token N goes to expert N // 100. Expert 2 has only the prompt, and expert 3 few tokens.
    model = SimpleNamespace(chosen_experts=lambda ids: np.array(ids)[:, None, None] // 100)
    replies = range(12), [300, 301] * 6, range(100, 112)
    samples = [
        Sample(question, "", reward, [], [*range(200, 220), *reply], 12, [], [])
        for question, reward, reply in zip("aab", rewards, replies, strict=True)
    ]
    found = trained_experts([samples], model)
    assert found == {(0, expert) for expert in trained}


def test_steps_that_rounding_hides_are_no_pass(tmp_path):
    assert not matrices_updated(stepped(tmp_path, NAMES, scale=1000)).ran


@pytest.mark.parametrize(
    ("name", "rate", "ok"),
    [
        ("gate.e_score_correction_bias", 1e-3, True),
        ("gate.e_score_correction_bias", 1e-4, False),
        ("gate.weight", 1e-3, False),
    ],
)
def test_only_a_routers_bias_may_move_at_its_own_rate(tmp_path, name, rate, ok):
    assert steps_bounded(stepped(tmp_path, [], names=[name], shift=1e-3, bias=rate)).ok is ok


def test_rounding_is_no_move(versions):
    for name in NORMS:
        words(versions[1], name)[:] += 1
    assert judged(*versions).ok


def test_swapped_norms_are_named(versions):
    for name, other in (NORMS, NORMS[::-1]):
        words(versions[1], name)[:] = words(versions[0], other)
    finding = judged(*versions)
    assert not finding.ok
    assert finding.summary.count("model.layers") == sum(n in finding.summary for n in NORMS) == 2


@pytest.mark.parametrize("change", [4, 0x4040], ids=["four last places", "no number"])
def test_one_wrong_value_is_too_far(versions, change):
    words(versions[1], NORMS[0])[7] = 0x7FC0 if change > 9 else words(versions[0], NORMS[0])[7] + 4
    assert not judged(*versions).ok


def test_another_optimizer_is_not_judged():
    assert not steps_bounded(Moved([Move(3, {"a": 9.0}, [], None)])).ran
    assert not matrices_updated(Moved([Move(3, {}, [], None, changed=2, hidden=1)])).ran


def agreement(gaps, noise=0.01, dtype="bfloat16"):
    def sample(gap):
        own = [-1.0 + each for each in gap]
        return Sample("", "", 0, ["1"], [1] * (len(gap) + 1), len(gap), [-1.0] * len(gap), own)

    model = SimpleNamespace(noise=lambda *_: np.array([0, 0, 0, 4 * noise]), unsplit=None)
    training = Training([[sample(step)] for step in gaps], 1.0, dtype, ADAM)
    return trainer_agrees(agreement_of(training, model, "float32"))


@pytest.mark.parametrize(
    ("second", "fault"),
    [
        ([0.02] * 400, None),
        ([0.05] * 400, "at step 2 the trainer's logprobs are 0.05"),
        ([0.0] * 399 + [0.2], "0.2 at worst"),
        ([0.0, math.nan], "inf at worst"),
        ([], "no logprobs at step 2"),
    ],
)
def test_each_step_is_held_to_the_calibrated_limits(second, fault):
    finding = agreement([[0.01] * 400, second])
    assert finding.ok is (fault is None)
    assert (fault or "at all 2 steps") in finding.summary


def test_float32_on_both_sides_gets_no_slack_and_no_rollout_is_no_pass():
    assert not agreement([[0.02] * 400], dtype="float32").ok
    assert not agreement([]).ok


def test_chance_does_not_pass_for_learning():
    rng = random.Random(0)

    def earned(share):
        return [float(rng.random() < share) for _ in range(128)]

    assert not any(learns(Rewards(earned(p), earned(p))).ok for p in [0, 0.05, 0.5] * 300)
    assert all(learns(Rewards(earned(0.05), earned(0.7))).ok for _ in range(100))
    assert not learns(Rewards(earned(0.7), earned(0.05))).ok


def test_a_short_reply_cannot_earn_the_whole_reward():
    assert [reward(text) for text in ("A" * 20, "ABcd", "ÄÖ")] == [1, 2 / 16, 0]


@pytest.mark.parametrize(
    ("carried", "fault"),
    [
        ([["default"], ["1"], ["1"]], "rollout 3 carried version 1, not 2"),
        ([["default"], ["1", "default"], ["2"]], "rollout 2 carried version 1+default, not 1"),
        ([["default"], ["1"]], "rollout 3 carried version nothing"),
    ],
)
def test_a_rollout_from_the_wrong_version_is_named(carried, fault):
    engines = {"decode-0": SimpleNamespace(weight_version="3")}
    finding = engines_at_version(SimpleNamespace(engines=engines), Trained(engines, [], carried, 3))
    assert not finding.ok
    assert fault in finding.summary
