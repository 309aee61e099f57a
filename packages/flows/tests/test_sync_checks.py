"""The checks of whole syncs, of rollouts that span an update and of restarts, each on its fault."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from flow_support import write_checkpoint
from safetensors.numpy import save_file

from splitrig.flows import Sample, Training
from splitrig.flows._builtin._weight_checks import Trained, engines_at_version
from splitrig.flows._training.by_version import Replayed
from splitrig.flows._training.origins import Resumed, Stretch, resumed_of, trace
from splitrig.flows._training.restart import Restarted
from splitrig.flows._training.schedule import Schedule
from splitrig.flows._training.slime.arguments import still_steps
from splitrig.flows._training.versions import Arrival, Whole, trained_tensors
from splitrig.flows.checks import (
    Origin,
    experts_replayed,
    restart_caught_up,
    resumed_samples,
    versions_whole,
)
from splitrig.pdserver.seams import Answer, Journal


@pytest.mark.parametrize(
    ("schedule", "steps", "due"),
    [
        (Schedule("delta", 3), [1, 2, 3], [0, 1, 2]),
        (Schedule("disk", 3), [0, 1, 2, 3], [1, 2, 3]),
        (Schedule("delta", 4, ahead=True), [1, 2, 3, 4], [0, 0, 1, 2]),
        (Schedule("distributed", 6, 2, ahead=True), [0, 2, 4, 6], [1, 1, 1, 2, 2, 3]),
    ],
)
def test_the_version_that_is_due_for_each_rollout(schedule, steps, due):
    assert schedule.steps == steps
    assert list(map(schedule.due, range(schedule.rollouts))) == due
    labels = "default", "2", "9", "two", None
    assert list(map(schedule.number, labels)) == [0, 2, None, None, None]


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (Arrival(4), "versions 1 to 2 have all 4 tensors"),
        (Arrival(3, 1, ["up"]), "version 2 lacks 1 of the model's tensors (up): no bucket"),
        (Arrival(5, foreign=["odd"]), "version 2 has odd, which the base model lacks"),
        (Arrival(4, repeats=True), "version 2 changes no tensor, although the trainer took a step"),
        (Arrival(error="cut short"), "version 2 is not whole: cut short"),
    ],
)
def test_a_version_must_be_whole(second, said):
    finding = versions_whole(Whole("distributed", [Arrival(4), second]))
    assert (finding.ok, finding.summary[: len(said)]) == (second == Arrival(4), said)


@pytest.mark.parametrize(
    ("flags", "still"),
    [({}, 0), ({"--lr-warmup-iters": [5]}, 1), ({"--entropy-coef": ["0.00"]}, 2)],
)
def test_only_steps_with_no_rate_or_no_gradient_may_change_nothing(flags, still):
    rewards = [0, 0], [1, 1], [0, 1], [0, 0]
    rollouts = [[Sample("", "", r, [], [], 0, [], []) for r in each] for each in rewards]
    assert still_steps({"--entropy-coef": [0.01]} | flags, rollouts) == still
    arrivals = [Arrival(4), Arrival(4, repeats=True), Arrival(4)]
    assert versions_whole(Whole("disk", arrivals, 1 + still)).ok is bool(still)


def test_no_version_is_no_pass():
    assert not versions_whole(Whole("disk", [])).ok


def test_what_a_rollout_of_text_does_not_use_need_not_be_sent(tmp_path):
    unused = ["lm_head.weight", "model.layers.2.eh_proj.weight", "model.visual.a", "mtp.fc.weight"]
    folder = write_checkpoint(tmp_path / "model")
    tensors = {name: np.zeros(2, "float32") for name in ("model.layers.1.a", *unused)}
    save_file(tensors, folder / "model.safetensors")
    config = {"tie_word_embeddings": True, "text_config": {"num_hidden_layers": 2}}
    (folder / "config.json").write_text(json.dumps(config))
    assert trained_tensors(folder) == ["model.layers.1.a"]


def traced(*requests, tokens, logprobs=()):
    """Each request is a prompt, a reply, a budget, and the versions of prefill and decode.

    Every logprob of version N is -N.
    """
    journal = SimpleNamespace(answers={"prefill": [], "decode": []}, digest=Journal.digest)
    for room, (prompt, reply, budget, *versions) in enumerate(requests):
        for role, version in zip(journal.answers, versions, strict=True):
            facts = room, version, Journal.digest(prompt), len(prompt), budget, reply
            journal.answers[role].append(Answer(f"{role}-0", *facts, [-int(version)] * len(reply)))
    sample = Sample("", "", 0, ["2"], tokens, len(tokens) - 2, list(logprobs), [])
    training = Training([[sample]], 1, "bfloat16", None, budget=4)
    return training, trace(training, journal)


@pytest.mark.parametrize(("asked", "ok"), [(1, True), (4, False)])
def test_a_resumed_sample_is_traced_to_both_versions_and_held_to_its_budget(asked, ok):
    sibling = [1, 2], [3, 9, 9], 4, "1", "1"
    parts = ([1, 2], [3, 4, 5], 4, "1", "1"), ([1, 2, 3, 4, 5], [6], asked, "2", "2")
    training, found = traced(sibling, *parts, tokens=[1, 2, 3, 4, 5, 6])
    assert [(s.start, s.tokens, s.origin.version) for s in found[0][0]] == [
        (0, 3, "1"),
        (3, 1, "2"),
    ]
    assert resumed_samples(resumed_of(training, found)).ok is ok


@pytest.mark.parametrize("sibling", [[3, 3], [3, 3, 3]])
def test_a_sibling_that_has_the_same_tokens_is_not_taken_for_the_sample(sibling):
    parts = ([1, 2], [3], 4, "1", "1"), ([1, 2, 3], [3, 3], 3, "2", "2")
    other = [1, 2], sibling, 4, "1", "1"
    _, found = traced(other, *parts, tokens=[1, 2, 3, 3, 3], logprobs=[-1, -2, -2])
    assert [(s.tokens, s.origin.version) for s in found[0][0]] == [(1, "1"), (2, "2")]


def test_tokens_of_a_tool_belong_to_no_request():
    parts = ([1, 2], [3], 4, "1", "1"), ([1, 2, 3, 7, 7], [6], 1, "1", "1")
    assert [s.start for s in traced(*parts, tokens=[1, 2, 3, 7, 7, 6])[1][0][0]] == [0, 3]


def test_partial_rollouts_in_which_nothing_spans_an_update_are_no_pass():
    origin = Origin("prefill-0", "1", "decode-0", "1")
    within = {"sample": [Stretch(0, 2, 4, origin), Stretch(2, 2, 2, origin)]}
    assert not resumed_samples(Resumed(4, within)).ran


def at_version(prefill="1", loaded=("1", "2"), older_allowed=False, carried=("1",)):
    engines = {"decode-0": SimpleNamespace(weight_version="2")}
    origins = [[], [Origin("prefill-0", prefill, "decode-0", "1")]]
    said, given = [["default"], list(carried)], {"prefill-0": list(loaded)}
    seen = Trained(engines, [], said, 2, [0, 1], older_allowed, origins, given)
    return engines_at_version(SimpleNamespace(engines=engines), seen)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"prefill": "default"}, "prefill-0 computed prompts with version default while decode-0"),
        ({"loaded": ["2"]}, "prefill-0 was never given version 1"),
        ({"carried": ["default"]}, "carried version 1+default, not 1"),
        ({"carried": ["default"], "older_allowed": True}, None),
        ({"carried": ["2"], "older_allowed": True}, "carried version 1+2, not 1"),
    ],
)
def test_the_engines_own_notes_count_beside_the_trainers_word(change, fault):
    finding = at_version(**change)
    assert finding.ok is (fault is None)
    assert (fault or "every engine reports 2") in finding.summary
    assert ("left_out" in finding.details) is (finding.ok and "older_allowed" in change)


def test_a_restarted_engine_must_have_caught_up_and_have_been_asked():
    stale = restart_caught_up(Restarted("prefill-0", 1, {"default": 3}, 13))
    assert not stale.ok
    assert "served 3 samples from version default" in stale.summary
    assert restart_caught_up(Restarted("prefill-0", 1, {}, 16)).ok
    assert not restart_caught_up(Restarted("prefill-0", 1, {}, 0)).ran


def test_replayed_experts_pass_only_if_some_were_judged_and_none_is_wrong():
    cases = Replayed(9, []), Replayed(9, ["sample 1"]), Replayed(0, [])
    assert [experts_replayed(case).ok for case in cases] == [True, False, False]
