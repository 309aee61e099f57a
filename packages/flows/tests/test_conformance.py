"""What ``pd_conformance`` does apart from engines. The sessions e2e and planted run it whole."""

import dataclasses
import json
import shlex
from pathlib import Path

import pytest
from flow_support import enter_project, splitrig
from safetensors.numpy import load_file
from test_oracle import Toy

from splitrig.envhelpers import InputError
from splitrig.flows import Profile
from splitrig.flows._assets.tiny import write_tiny
from splitrig.flows._builtin.conformance.configurations import CONFIGURATIONS
from splitrig.flows._builtin.conformance.draw import Draw
from splitrig.flows._builtin.conformance.flow import pd_conformance
from splitrig.flows._builtin.conformance.fuzz import draw_round
from splitrig.flows._builtin.conformance.known import KNOWN, account_for
from splitrig.flows._builtin.conformance.replay import Replay, read_replay, write_replay
from splitrig.flows._builtin.conformance.results import (
    Failure,
    Outcome,
    Results,
    configurations,
    scenario_check,
)
from splitrig.flows._builtin.conformance.scenarios import SCENARIOS
from splitrig.flows._builtin.conformance.shrink import shrink
from splitrig.flows._builtin.conformance.steps import Pause, Send, Wait, sends_in, tags_of
from splitrig.flows._core.job import Job
from splitrig.flows._core.runner import _start_event
from splitrig.flows._record.store import Record
from splitrig.pdserver import FleetSpec

FLEET = CONFIGURATIONS["both_caches"]


def saved(folder, steps):
    replay = Replay(scenario="fuzz", configuration=FLEET.name, steps=steps)
    write_replay(folder / "replay.json", replay, {})
    return folder / "replay.json"


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_seed_decides_a_scenario_and_its_rounds_can_be_replayed(tmp_path, name):
    first, again, other = ([*SCENARIOS[name](Draw(Toy(), seed), FLEET)] for seed in "aab")
    assert first == again != other
    assert any(one.triggers for one in first)
    for one in first:
        assert read_replay(saved(tmp_path, one.steps)).steps == one.steps


def test_any_fuzzed_round_can_be_replayed(tmp_path):
    rounds = [draw_round(Draw(Toy(), str(seed)), FLEET) for seed in range(100)]
    for steps in rounds:
        assert read_replay(saved(tmp_path, steps)).steps == steps
    assert {type(step).__name__ for steps in rounds for step in steps} == {
        "Send",
        "Wait",
        "Update",
        "Pause",
    }


def test_configurations_name_real_scenarios():
    assert {name for one in CONFIGURATIONS.values() for name in one.scenarios or ()} <= {
        *SCENARIOS,
        "known_faults",
    }


@pytest.mark.parametrize("known", KNOWN, ids=lambda known: known.name)
def test_a_known_fault_accounts_for_its_own_request_and_kind_alone(known):
    tags = {"retracted", "status 400", "status 422", "status 500", known.configuration}.union(
        ["retracted while prefill has it"], *map(tags_of, sends_in(known.smallest(Draw(Toy(), ""))))
    )
    assert account_for(known.kind, tags, KNOWN) == known.name
    assert account_for("logprob", tags, KNOWN) is None


@pytest.mark.parametrize("kind", ["hang", "died", "error", "never_idle", "prompt_logprobs_missing"])
def test_nothing_excuses_a_plain_request(kind):
    assert account_for(kind, tags_of(Draw(Toy(), "").send(5)), KNOWN) is None


def test_shrinking_keeps_only_what_the_failure_needs():
    draw = Draw(Toy(), "")
    steps = [draw.send(40, 20, top=2, top_p=0.5, top_k=3 if n == 11 else None) for n in range(30)]
    steps[20:20] = [Wait(), Pause("retract", meanwhile=[draw.send(3)])]

    def fails(steps):
        culprit = any(
            s.body["sampling_params"].get("top_k") and len(s.body["input_ids"]) > 8
            for s in sends_in(steps)
        )
        return culprit and any(isinstance(step, Pause) for step in steps)

    send, pause = shrink(steps, fails, lambda: False)
    assert pause == Pause("retract", update=False)
    assert send.body["sampling_params"] == {
        "max_new_tokens": 2,
        "temperature": 0,
        "ignore_eos": True,
        "top_k": 3,
    }
    assert (len(send.body["input_ids"]), "top_logprobs_num" in send.body) == (10, False)
    assert shrink(steps, fails, lambda: True) == steps


def judged(*outcomes, strict=False, complete=True, attached=False):
    own = [Outcome("stops", "overlap", "two engines", requests=2, **fields) for fields in outcomes]
    return scenario_check("stops")(
        Results(["stops"], strict, own, complete=complete, attached=attached)
    )


def test_on_an_attached_fleet_what_is_out_of_reach_is_listed_and_a_fault_still_fails():
    met, unmet = {"met": {"prefix hit": 1}}, {"met": {"resumption": 0}}
    for outcome in (unmet, {"unplayable": "it needs a resumption"}):
        alone = judged(outcome, attached=True)
        assert (alone.ran, "resumption" in alone.summary) == (False, True)
        beside = judged(met, outcome, attached=True)
        assert (beside.ok, "resumption" in beside.summary) == (True, True)
    wrong = judged(unmet | {"failures": [Failure("stop", "it goes on", "", 1)]}, attached=True)
    assert (wrong.ran, wrong.ok) == (True, False)


def test_a_scenario_passes_only_when_it_met_its_triggers_and_nothing_new_went_wrong():
    sound, failure = (
        {"met": {"resumption": 1}},
        Failure("stop", "it goes on", "/generate", 1, replay="splitrig run"),
    )
    assert judged(sound, {"known": ["old"]}, {"left_out": "deadly"}).ok
    assert not judged(sound, {"known": ["old"]}, strict=True).ok
    assert not judged(sound, complete=False).ok
    unmet = judged(sound, {"met": {"resumption": 0}})
    assert (unmet.ok, unmet.ran, "met no resumption" in unmet.summary) == (False, True, True)
    new = judged({"known": ["old"], "failures": [failure]})
    assert not new.ok
    assert all(
        part in new.summary
        for part in ("it goes on", "overlap (two engines)", "/generate", "splitrig run")
    )
    other = Failure("hang", "no reply came", "", 1)
    assert "other kinds: hang" in judged({"failures": [failure]}, {"failures": [other]}).summary
    assert not judged({"left_out": "deadly"}).ran


def test_a_fleet_that_did_not_start_fails_and_one_that_cannot_is_listed():
    results = Results([], False, [Outcome("stops", "a", "")], {"a": ""}, not_run={"b": "no NIXL"})
    found = configurations(results)
    assert (found.ok, found.summary) == (True, "a; b was not run: no NIXL")
    results.not_started["c"] = "prefill-0 exited"
    assert not configurations(results).ok
    assert not configurations(
        Results([], False, [Outcome("stops", "a", "", left_out="deadly")], {"a": ""})
    ).ok


def test_an_attached_fleet_passes_by_its_scenarios_alone():
    played = [Outcome("stops", "attached", "")]
    assert not configurations(Results([], False, played, {"attached": ""}, attached=True)).ran


def job_with(**named):
    return Job(pd_conformance, Profile(name="mine"), {"model": "m", **named}, {})


def test_more_engines_are_a_configuration_of_their_own():
    def shapes(**named):
        job = job_with(**named)
        specs = {one.name: one.spec(job.spec, Path("m")) for one in job._parts[0].stages()}
        return {name: (spec.prefill, spec.decode) for name, spec in specs.items()}

    assert shapes(decode=3) == shapes() | {"asked": (1, 3)}
    assert set(shapes().values()) == {(1, 1)}


def test_the_seed_that_is_drawn_for_an_attached_fleet_is_the_one_recorded(tmp_path):
    def seeds(**named):
        job = dataclasses.replace(job_with(**named), _found=FleetSpec(model="m"))
        start = _start_event(Record(tmp_path, "f", print), pd_conformance, job.named, job, "")
        return start.seed, job._parts[0].seed

    assert len({*seeds()}) == 1
    assert (seeds() != seeds(), seeds(seed=0)) == (True, (0, 0))


def test_the_replay_command_has_no_secret(tmp_path):
    job = job_with(
        router_arg=["--api-key", "hunter2"],
        decode_arg=["--page-size 4 --hf-token hunter2"],
        decode_env=["MY_PASSWORD=a&hunter2"],
    )
    replay = Replay(scenario="stops", configuration="overlap", steps=[])
    command = write_replay(tmp_path / "replay.json", replay, job._shown)
    assert (command.count("***"), "hunter2" in command) == (3, False)


def test_the_replay_command_keeps_what_was_tested_and_its_words_whole(tmp_path):
    path = tmp_path / "my runs" / "it's.json"
    named = {"sglang_src": "a fork; b", "decode_arg": ["--page-size 4"], "seed": 3}
    command = write_replay(path, Replay(scenario="stops", configuration="overlap", steps=[]), named)
    assert shlex.split(command)[3:] == [
        "--replay",
        str(path),
        "--sglang-src=a fork; b",
        "--decode-arg=--page-size 4",
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "it has format 2"),
        ({"configuration": "mine"}, "must be one of both_caches"),
        ({"steps": []}, "sends no request"),
        ({"steps": [{"step": "sleep"}]}, "sleep"),
        (
            {"steps": [{"step": "send", "body": {"text": "a"}, "abort_in": "limbo"}]},
            "the queue 'limbo'",
        ),
    ],
)
def test_a_replay_that_is_none_is_refused_with_its_cause(tmp_path, change, cause):
    path = saved(tmp_path, [Send({"text": "a"})])
    whole = json.loads(path.read_text())
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(json.dumps(whole, indent=1), encoding, newline="\r\n")
        assert read_replay(path).steps == [Send({"text": "a"})]
    path.write_text(json.dumps(whole | change))
    with pytest.raises(InputError, match=cause):
        read_replay(path)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--only=lengths,stop"], 2, "there is no scenario 'stop'; choose from lengths, "),
        (["--configuration=tp"], 2, "there is no configuration 'tp'"),
        (["--only=stops", "--configuration=tp_1_to_2"], 2, "none of these configurations"),
        (["--decode-env=CUDA_VISIBLE_DEVICES=3"], 2, "only the GPUs leased"),
        (["--replay=gone.json"], 2, "cannot replay gone.json: No such file"),
        (["--replay=gone.json", "--fuzz=1"], 2, "--replay alone"),
        (["--against=."], 2, "holds no SGLang source"),
        (["--engine=sim"], 3, "needs real SGLang"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_starts(
    tmp_path, monkeypatch, flags, status, cause
):
    enter_project(tmp_path, monkeypatch)
    done = splitrig("run", "pd_conformance", *flags)
    assert (done.status, cause in done.stderr) == (status, True), done.stderr


def test_the_tiny_model_is_the_same_each_time(tmp_path):
    one, other = (write_tiny(tmp_path / name) / "model.safetensors" for name in "ab")
    assert one.read_bytes() == other.read_bytes()
    vocabulary = json.loads(one.with_name("tokenizer.json").read_text())["model"]["vocab"]
    assert load_file(one)["lm_head.weight"].shape == (len(vocabulary), 128)
