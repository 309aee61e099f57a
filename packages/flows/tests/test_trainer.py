"""The trainer's loop, with the simulated policy, against stub engines that really pull."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections import Counter
from functools import partial

import pytest
from trainer_stubs import serving

from splitrig import weightsync
from splitrig.flows._training.grpo import fleet as calls
from splitrig.flows._training.grpo.__main__ import main
from splitrig.flows._training.grpo.export import export_checkpoint
from splitrig.flows._training.grpo.reward import advantages, boxed_reward
from splitrig.pdserver import RequestError
from splitrig.pdserver._engines.sim.model import write_model

PHASES = ["pull_weights", "pause_generation", "flush_cache", "update_weights_from_disk"]
RESUME = "continue_generation"


class Fleet:
    """Two engines and a router. ``faults[server, route]`` runs first, and may give the reply."""

    def __init__(self, root):
        self.root = root
        self.base = write_model(root / "base")
        self.urls, self.faults, self.calls, self.paused = {}, {}, [], set()
        self.versions = dict.fromkeys(("prefill", "decode"), "default")
        self.over = threading.Event()
        rows = (f'{{"question": "What is {n}?", "label": {n}}}\n' for n in range(1, 7))
        (root / "prompts.jsonl").write_text("".join(rows))

    def reply(self, server, path, data):
        route, body = path[1:], json.loads(data or "null")
        self.calls.append((server, route, body))
        if fault := self.faults.get((server, route), lambda: None)():
            return fault[0], json.dumps(fault[1]).encode(), {}
        reply = {"success": True}
        if route == "pull_weights":
            places = body["source_dir"], body["local_checkpoint_dir"]
            weightsync.pull(self.base, *places, body["target_version"])
        elif route == "pause_generation":
            self.paused.add(server)
        elif route == RESUME:
            self.paused.discard(server)
        elif route == "update_weights_from_disk":
            self.versions[server] = body["weight_version"]
        elif route == "model_info":
            reply = {"weight_version": self.versions[server]}
        elif route == "generate":
            meta = {
                "finish_reason": {"type": "stop"},
                "output_token_logprobs": [[-0.5, 7, None]],
                "weight_version": self.versions["decode"],
            }
            reply = {"text": "\\boxed{3}", "meta_info": meta}
        return 200, json.dumps(reply).encode(), {}

    def argv(self, *extra):
        argv = ["--policy", "sim", "--router", self.urls["router"], "--model", self.base]
        argv += ["--engine", self.urls["prefill"], "--engine", self.urls["decode"]]
        for name in ("delta-dir", "local-checkpoint-dir", "export-dir", "events"):
            argv += [f"--{name}", self.root / name]
        return list(map(str, [*argv, "--prompts", self.root / "prompts.jsonl", *extra]))

    def events(self, kind):
        events = map(json.loads, (self.root / "events").read_text().splitlines())
        return [event for event in events if event["event"] == kind]


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "RETRY_PAUSE", 0)
    fleet = Fleet(tmp_path)
    with contextlib.ExitStack() as stack:
        for name in ("router", "prefill", "decode"):
            fleet.urls[name] = stack.enter_context(serving(partial(fleet.reply, name)))
        yield fleet
        fleet.over.set()


def test_three_rollouts_leave_the_engines_with_the_last_export(fleet, monkeypatch):
    with serving(lambda path, body: (502, b"a proxy was used", {})) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        assert main(fleet.argv()) == 0

    rollouts = fleet.events("rollout")
    assert [each["weight_versions"] for each in rollouts] == [[v] * 16 for v in ("default", *"12")]
    for rollout in rollouts:
        assert list(Counter(row["question"] for row in rollout["samples"]).values()) == [4] * 4
        assert rollout["rewards"] == [row["question"] == "What is 3?" for row in rollout["samples"]]
    assert [event["tensors"] for event in fleet.events("published")] == [3, 3, 3]
    assert [event["version"] for event in fleet.events("updated")] == [1, 2, 3]
    exports = fleet.root / "export-dir"
    assert sorted(path.name for path in exports.iterdir()) == ["v2", "v3"]
    local, last, before = (
        (directory / "model.safetensors").read_bytes()
        for directory in (fleet.root / "local-checkpoint-dir", exports / "v3", exports / "v2")
    )
    assert local == last != before

    update = [route for route in (*PHASES, RESUME) for _ in ("prefill", "decode")]
    step = ["generate"] * 16 + update
    expected = ["pull_weights"] * 2 + step + (["model_info"] * 2 + step) * 2
    assert [route for _, route, _ in fleet.calls] == expected
    assert fleet.calls[0][2]["target_version"] == 0


def test_on_disk_each_version_is_whole_and_the_first_is_untrained(fleet):
    assert main(fleet.argv("--sync", "disk", "--rollouts", 2)) == 0
    assert [each["weight_versions"][0] for each in fleet.events("rollout")] == ["1", "2"]
    loaded = [body["model_path"] for *call, body in fleet.calls if call == ["decode", PHASES[3]]]
    first, *others = map(weightsync.checkpoint_digests, loaded)
    assert first == weightsync.checkpoint_digests(fleet.base) != others[0] != others[1]
    assert "pull_weights" not in [route for _, route, _ in fleet.calls]


def test_an_engine_that_has_restarted_gets_the_weights_before_the_next_rollout(fleet):
    restarts, served = [{"prefill": "default"}], []
    fleet.faults["prefill", RESUME] = lambda: restarts and fleet.versions.update(restarts.pop())
    fleet.faults["router", "generate"] = lambda: served.append(fleet.versions["prefill"])
    assert main(fleet.argv("--rollouts", 2)) == 0
    assert served == ["default"] * 16 + ["1"] * 16


def test_a_rollout_is_sixteen_requests_at_once_in_slimes_form(fleet):
    everyone = threading.Barrier(16, timeout=60)
    fleet.faults["router", "generate"] = lambda: everyone.wait() and None
    assert main(fleet.argv("--rollouts", 1, "--max-new-tokens", 9)) == 0
    body = next(body for _, route, body in fleet.calls if route == "generate")
    assert bytes(body.pop("input_ids")).endswith(b"\\boxed{}.")
    assert body.pop("sampling_params").items() >= {"temperature": 0.8, "max_new_tokens": 9}.items()
    assert body == {"return_logprob": True}


@pytest.mark.parametrize(
    ("route", "reply"),
    [*((route, (400, "no room")) for route in PHASES), (PHASES[3], (200, {"message": "no room"}))],
)
def test_a_failed_update_leaves_no_engine_paused(fleet, capsys, route, reply):
    fleet.faults["decode", route] = lambda: len(fleet.calls) > 2 and reply
    assert main(fleet.argv()) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert f"{fleet.urls['decode']}/{route}" in error
    assert "no room" in error
    assert not fleet.paused
    assert not fleet.events("updated")


def test_an_engine_that_cannot_resume_is_named_and_the_other_resumes(fleet, capsys):
    fleet.faults["prefill", RESUME] = lambda: (500, "broken")
    assert main(fleet.argv()) == 1
    assert f"may still be paused: POST {fleet.urls['prefill']}/" in capsys.readouterr().err
    assert fleet.paused == {"prefill"}


def test_a_call_that_hangs_times_out_and_the_engines_resume(fleet, monkeypatch):
    monkeypatch.setattr(calls.RemoteFleet, "pull", lambda self, version: None)
    urls = [fleet.urls["prefill"], fleet.urls["decode"]]
    for name in ("prefill", "decode"):
        fleet.faults[name, PHASES[3]] = lambda: fleet.over.wait() and None
    with pytest.raises(RequestError, match="from_disk got no answer in 2 s"):
        calls.RemoteFleet("", urls, fleet.root, fleet.root, 2).update(1, fleet.root)
    assert not fleet.paused


@pytest.mark.parametrize(
    ("number", "route"),
    [(signal.SIGTERM, PHASES[1]), (signal.SIGINT, PHASES[3]), (signal.SIGTERM, RESUME)],
)
def test_a_signal_in_mid_update_leaves_no_engine_paused(fleet, number, route):
    handled = threading.Event()

    def interrupt():
        trainer.send_signal(number)
        # A trainer that does not wait for this call ends now, and the call then lands too late.
        with contextlib.suppress(subprocess.TimeoutExpired):
            trainer.wait(0.5)
        del fleet.faults["decode", route]
        handled.set()
        return (503, "the trainer must try again") if route == RESUME else None

    fleet.faults["decode", route] = interrupt
    argv = [sys.executable, "-m", "splitrig.flows._training.grpo", *fleet.argv()]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as trainer:
        assert handled.wait(100)
    assert trainer.returncode == -number
    assert {name for name, called, _ in fleet.calls if called == RESUME} == {"prefill", "decode"}
    assert not fleet.paused


def test_a_busy_router_and_a_busy_cache_are_tried_again(fleet):
    fleet.faults["router", "generate"] = partial(next, iter([(503, "busy")] * 3), None)
    fleet.faults["decode", "flush_cache"] = partial(next, iter([(400, "running")] * 3), None)
    assert main(fleet.argv("--rollouts", 1)) == 0


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, "KV transfer failed"), "gave 500"),
        ((200, {"meta_info": {"finish_reason": {"type": "abort"}}}), "was aborted"),
        ((200, {"text": "no logprobs"}), "no tokens with logprobs"),
    ],
)
def test_one_bad_response_fails_the_rollout(fleet, capsys, reply, message):
    fleet.faults["router", "generate"] = partial(next, iter([reply]), None)
    assert main(fleet.argv()) == 1
    assert message in capsys.readouterr().err
    assert not fleet.events("trained")


def test_a_prompt_beyond_the_context_is_refused_before_any_call(fleet, capsys):
    (fleet.base / "config.json").write_text('{"max_position_embeddings": 100}')
    with (fleet.root / "prompts.jsonl").open("a") as file:
        file.write(json.dumps({"question": "long " * 20, "label": 1}))
    assert main(fleet.argv("--go", fleet.root / "never")) == 2
    assert "prompt 7 ('long long" in capsys.readouterr().err
    assert not fleet.calls


def test_an_earlier_runs_versions_are_neither_used_nor_deleted(fleet, capsys):
    (earlier := fleet.root / "delta-dir" / "weight_v000001").mkdir(parents=True)
    assert main(fleet.argv()) == 2
    assert "left from an earlier run" in capsys.readouterr().err
    assert earlier.is_dir()


def test_a_failed_export_leaves_nothing(tmp_path):
    base = write_model(tmp_path / "base")
    with pytest.raises(ValueError, match="has 1 bytes, but 1024 in the base"):
        export_checkpoint(base, tmp_path / "v1", lambda name, original: original[:1])
    assert list(tmp_path.iterdir()) == [base]


@pytest.mark.parametrize(
    ("response", "label", "reward"),
    [
        ("So \\boxed{72}.", "72", 1),
        ("\\boxed{7} no, \\boxed{72}", "72", 1),
        ("\\boxed{72} no, \\boxed{7}", "72", 0),
        ("72", "72", 0),
        ("\\boxed{72", "72", 0),
        ("\\boxed{}", "", 0),
        ("\\boxed{\\$2,125.00}", "2125", 1),
        ("\\boxed{2125 \\text{ cups}}", "2125", 1),
        ("\\boxed{\\frac{1}{2}}", "0.5", 1),
        ("\\boxed{-3}", "3", 0),
        ("\\boxed{1,2}", "12", 0),
        ("\\boxed{1/0}", "1", 0),
        ("\\boxed{1e999999999}", "1", 0),
        ("\\boxed{\\text{Paris}}", "paris", 1),
        ("\\boxed{72}\n\nQuestion: And 1+1? \\boxed{2}", "72", 1),
        ("I give up.\nQuestion 2: And 70+2? \\boxed{72}", "72", 0),
    ],
)
def test_reward(response, label, reward):
    assert boxed_reward(response, label) == reward


def test_advantages_use_the_sample_deviation():
    # Mean 1/4; squares sum to 3/4, over n - 1 = 3; so the deviation is 1/2.
    assert advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)
    assert advantages([1, 1, 1, 1]) == [0, 0, 0, 0]
