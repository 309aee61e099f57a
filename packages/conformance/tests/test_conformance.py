"""What ``pd_conformance`` does apart from engines. The sessions e2e and planted run it whole."""

import base64
import json
import shlex
from pathlib import Path

import pytest
from flow_support import enter_project, splitrig
from test_oracle import Toy

from splitrig.conformance._fleets.flight import joined_experts
from splitrig.conformance._fleets.table import CONFIGURATIONS
from splitrig.conformance._flow import pd_conformance
from splitrig.conformance._requests.draw import Draw
from splitrig.conformance._requests.fuzz import draw_round
from splitrig.conformance._requests.limits import Limits
from splitrig.conformance._requests.replay import Replay, read_replay, replay_command, write_replay
from splitrig.conformance._requests.steps import Pause, Send, Wait, sends_in
from splitrig.conformance._scenarios import SCENARIOS
from splitrig.conformance._verdicts.shrink import shrink
from splitrig.envhelpers import InputError, Secrets
from splitrig.flows import Profile
from splitrig.flows._core.attach import AttachedJob
from splitrig.flows._core.flow_job import FlowJob
from splitrig.flows._record.store import Record
from splitrig.flows._runner import _start_event
from splitrig.pdserver import FleetSpec
from splitrig.pdserver._plan.flags import flag_value

FLEET = CONFIGURATIONS["both_caches"]


def saved(folder, steps):
    replay = Replay(scenario="fuzz", configuration=FLEET.name, steps=steps)
    write_replay(folder / "replay.json", replay)
    return folder / "replay.json"


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_seed_decides_a_scenario_and_its_rounds_can_be_replayed(tmp_path, name):
    first, again, other = ([*SCENARIOS[name](Draw(Toy(), seed), FLEET)] for seed in "aab")
    assert first == again != other
    assert any(one.triggers for one in first)
    for one in first:
        assert read_replay(saved(tmp_path, one.steps), CONFIGURATIONS).steps == one.steps


def test_any_fuzzed_round_can_be_replayed(tmp_path):
    rounds = [draw_round(Draw(Toy(), str(seed)), FLEET) for seed in range(100)]
    for steps in rounds:
        assert read_replay(saved(tmp_path, steps), CONFIGURATIONS).steps == steps
    assert {type(step).__name__ for steps in rounds for step in steps} == {
        "Send",
        "Wait",
        "Update",
        "Pause",
        "Kill",
    }


def test_configurations_name_real_scenarios():
    assert {name for one in CONFIGURATIONS.values() for name in one.scenarios or ()} <= {
        *SCENARIOS,
        "known_faults",
    }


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


def job_with(**named):
    return FlowJob(Profile(name="mine"), {"model": "m", **named}, {}, flow=pd_conformance)


def test_more_engines_are_a_configuration_of_their_own():
    def shapes(**named):
        job = job_with(**named)
        specs = {one.name: one.spec(job.spec, Path("m")) for one in job.parts[0].stages()}
        return {name: (spec.prefill, spec.decode) for name, spec in specs.items()}

    assert shapes(decode=3) == shapes() | {"asked": (1, 3)}
    assert set(shapes().values()) == {(1, 1)}


def test_the_seed_that_is_drawn_for_an_attached_fleet_is_the_one_recorded(tmp_path):
    def seeds(**named):
        own, found = job_with(**named), FleetSpec(model="m")
        job = AttachedJob(own.profile, own.named, own.environ, flow=own.flow, found=found)
        start = _start_event(Record(tmp_path, "f", print), pd_conformance, job.named, job, "")
        return start.seed, job.parts[0].seed

    assert len({*seeds()}) == 1
    assert (seeds() != seeds(), seeds(seed=0)) == (True, (0, 0))


def test_a_replay_file_has_no_secret(tmp_path):
    replay = Replay(scenario="stops", configuration="overlap", steps=[Send({"text": "a hunter2"})])
    write_replay(tmp_path / "replay.json", replay, Secrets({"hunter2"}))
    assert read_replay(tmp_path / "replay.json", CONFIGURATIONS).steps == [Send({"text": "a ***"})]


def test_the_replay_command_has_no_secret(tmp_path):
    job = job_with(
        router_arg=["--api-key", "hunter2"],
        decode_arg=["--page-size 4 --hf-token hunter2"],
        decode_env=["MY_PASSWORD=a&hunter2"],
    )
    command = replay_command(tmp_path / "replay.json", job.masked)
    assert (command.count("***"), "hunter2" in command) == (3, False)


def test_the_replay_command_keeps_what_was_tested_and_its_words_whole(tmp_path):
    path = tmp_path / "my runs" / "it's.json"
    named = {"sglang_src": "a fork; b", "decode_arg": ["--page-size 4"], "seed": 3}
    command = replay_command(path, named)
    assert shlex.split(command)[3:] == [
        "--replay",
        str(path),
        "--sglang-src=a fork; b",
        "--decode-arg=--page-size 4",
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 3}, "it has format 3"),
        ({"steps": [{"step": "send", "body": {"text": "a"}}] * 4097}, "over the limit of 4096"),
        ({"configuration": "mine"}, "must be one of both_caches"),
        ({"steps": []}, "sends no request"),
        ({"steps": [{"step": "send", "body": {"text": "a"}, "fault": "x"}]}, "the fault 'x'"),
        ({"steps": [{"step": "send", "body": {}, "direct": {"alone": True}}]}, "name that side"),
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
        assert read_replay(path, CONFIGURATIONS).steps == [Send({"text": "a"})]
    path.write_text(json.dumps(whole | change))
    with pytest.raises(InputError, match=cause):
        read_replay(path, CONFIGURATIONS)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--only=lengths,stop"], 2, "there is no scenario 'stop'; choose from lengths, "),
        (["--configuration=tp"], 2, "there is no configuration 'tp'"),
        (["--only=stops", "--configuration=tp_1_to_2"], 2, "none of these configurations"),
        (["--decode-env=CUDA_VISIBLE_DEVICES=3"], 2, "only the GPUs leased"),
        (["--replay=gone.json"], 2, "cannot replay gone.json: No such file"),
        (["--replay=replay.json", "--fuzz=1"], 2, "leave out --fuzz"),
        (["--replay=replay.json", "--thorough"], 2, "leave out --thorough"),
        (["--replay=replay.json"], 2, "1000000000 completions, over the limit"),
        (["--against=no/such"], 2, "is no folder, interpreter or version"),
        (["--require-reach=50"], 2, "needs --against"),
        (["--against=."], 2, "holds no SGLang source"),
        (["--engine=sim"], 3, "needs real SGLang"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_starts(
    tmp_path, monkeypatch, flags, status, cause
):
    enter_project(tmp_path, monkeypatch)
    saved(Path(), [Send({"text": "a", "sampling_params": {"n": 10**9}})])
    done = splitrig("run", "pd_conformance", *flags)
    assert (done.status, cause in done.stderr) == (status, True), done.stderr


def planned(*flags):
    done = splitrig("run", "pd_conformance", "--profile=cpu", "--dry-run", "--json", *flags)
    plan = json.loads(done.stdout)
    return {(p.get("fleet"), p["name"]): p["argv"] for p in plan["processes"]}, plan["warnings"]


def test_a_dry_run_prints_each_configuration_and_names_those_left_out(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    commands, warnings = planned("--configuration=decode_cache,tp_1_to_2,mla", "--model=tiny:qwen3")
    assert {fleet for fleet, _ in commands} == {"decode_cache", "tp_1_to_2", None}
    assert flag_value(commands["decode_cache", "decode-0"], "--page-size") == "4"
    assert flag_value(commands["tp_1_to_2", "decode-0"], "--tp-size") == "2"
    assert any(warning.startswith("mla would be left out") for warning in warnings)


@pytest.mark.parametrize(
    ("model", "own"),
    [
        ("tiny:llama", set()),
        ("tiny:qwen3-vl", {"vision", "vision_encoder"}),
        ("tiny:deepseek-v3", {"experts", "dp_attention"}),
        ("tiny:qwen3-next-mtp", {"experts", "mtp", "mtp_decode", "mtp_dp_attention"}),
    ],
)
def test_a_named_model_gets_the_configurations_for_its_traits(tmp_path, monkeypatch, model, own):
    enter_project(tmp_path, monkeypatch)
    commands, warnings = planned(f"--model={model}")
    assert {fleet for fleet, _ in commands if fleet and CONFIGURATIONS[fleet].model} == own
    assert len({flag_value(argv, "--model-path") for argv in commands.values()} - {None}) == 1
    assert not [warning for warning in warnings if "left out" in warning and "model" in warning]


def test_a_named_scenario_brings_the_configuration_that_has_its_feature(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    commands, _ = planned("--only=adapters")
    assert {fleet for fleet, _ in commands} == {"lora", None}
    assert flag_value(commands["lora", "decode-0"], "--lora-backend") == "torch_native"


OWN_TABLE = """
[tool.splitrig.configurations.ours]
extends = "mtp"
scenarios = ["lengths"]
fleet = { decode_tp = 2, decode_args = ["--page-size 64"], decode_env = { A = "b" } }
"""


def test_a_user_adds_a_configuration(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    Path("pyproject.toml").write_text(OWN_TABLE)
    commands, _ = planned("--only=lengths")
    prefill, decode = (commands["ours", f"{role}-0"] for role in ("prefill", "decode"))
    flags = ("--page-size", "--tp-size", "--speculative-algorithm")
    assert [flag_value(prefill, flag) for flag in flags] == ["64", "1", "EAGLE"]
    assert [flag_value(decode, flag) for flag in flags] == ["64", "2", "EAGLE"]
    Path("pyproject.toml").write_text(f"{OWN_TABLE}thorough = true")
    assert ("ours", "decode-0") not in planned("--only=lengths")[0]


def test_a_users_configuration_for_another_model_is_named_as_left_out(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    Path("pyproject.toml").write_text("[tool.splitrig.configurations.ours]\nmodel = 'tiny:gpt-oss'")
    assert ("ours", "decode-0") in planned("--only=lengths", "--model=tiny:gpt-oss")[0]
    _, warnings = planned("--only=lengths", "--model=tiny:qwen3")
    assert any(warning.startswith("ours would be left out") for warning in warnings)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (".ours]", ".mla]", "a new name"),
        (".ours]", '."../x"]', "a new name"),
        ('"mtp"', '"ours"', "extends has 'ours'; choose from both_caches"),
        ('["lengths"]', '["length"]', "scenarios has 'length'; choose from lengths"),
        ('["lengths"]', "[]", "length >= 1"),
        ("scenarios", "scenario", "unknown field `scenario`"),
        ("decode_tp = 2", 'device = "cuda"', "fleet has 'device'"),
        ("decode_tp = 2", 'decode_tp = "2"', "fleet.decode_tp"),
        ("decode_tp = 2", "decode_tp = 0", "decode_tp is 0"),
        ("--page-size 64", "--mine", "--assume-harmless=--mine"),
        ('extends = "mtp"', 'model = "tiny:nothing"', "no tiny model"),
    ],
)
def test_a_wrong_configuration_is_refused_at_once(tmp_path, monkeypatch, old, new, cause):
    enter_project(tmp_path, monkeypatch)
    Path("pyproject.toml").write_text(OWN_TABLE.replace(old, new))
    done = splitrig("run", "pd_conformance", "--profile=cpu")
    assert (done.status, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("page", [1, 64, 256])
def test_the_chunks_and_pools_suit_a_page_size_of_the_users(page):
    spec = FLEET.spec(FleetSpec(model="m", decode_args=["--page-size", str(page)]), Path("m"))
    chunk, pool = (
        int(flag_value(spec.decode_args, flag))
        for flag in ("--chunked-prefill-size", "--max-total-tokens")
    )
    assert flag_value(spec.prefill_args, "--page-size") == str(page)
    assert (chunk % page, pool > 5 * chunk) == (0, True)


def test_requests_are_drawn_for_the_limits_that_the_engines_report():
    info = {"page_size": 64, "chunked_prefill_size": 128, "max_total_num_tokens": 1280}
    limits = Limits(info | {"max_req_input_len": 100}, info | {"disable_radix_cache": True})
    seen = limits.applied_to(FLEET)
    assert (seen.page, seen.chunk, seen.decode_pool, seen.decode_cache) == (64, 128, 1280, False)
    draw = Draw(Toy(), "")
    assert limits.obstacle("lengths", [draw.send(90, 5)]) == ""
    assert "request of 104 tokens" in limits.obstacle("lengths", [draw.send(99, 5)])
    unchunked = Limits(info | {"chunked_prefill_size": -1}, info | {"page_size": 256})
    assert unchunked.applied_to(FLEET).chunk == 512
    large = Limits(info, info | {"max_total_num_tokens": 10**6})
    assert "KV pool" in large.obstacle("retraction", [])


def test_a_replay_of_format_1_opens(tmp_path):
    steps = [{"step": "send", "body": {"text": "a"}}, {"step": "pause", "mode": "retract"}]
    old = {"format": 1, "scenario": "pauses", "configuration": "overlap", "steps": steps}
    (path := tmp_path / "old.json").write_text(json.dumps(old))
    replay = read_replay(path, CONFIGURATIONS)
    assert (replay.steps, replay.triggers) == ([Send({"text": "a"}), Pause("retract")], None)


@pytest.mark.parametrize(
    ("decodes", "joined"), [(b"....ccdd", b"aabbccdd"), (b"ccdd", b"aabbccdd"), (b"cc", b"aabb")]
)
def test_the_experts_of_both_sides_are_joined_as_either_release_sends_them(decodes, joined):
    prefill = {"routed_experts": base64.b64encode(b"aabb"), "prompt_tokens": 2}
    decode = {"routed_experts": base64.b64encode(decodes), "completion_tokens": 3}
    assert base64.b64decode(joined_experts(prefill, decode, 0)) == joined
