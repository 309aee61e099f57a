"""What a change is, whether it ran, and the work on git and in lanes. None of it needs SGLang."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from flow_support import enter_project, splitrig

from splitrig.conformance._fleets.table import CONFIGURATIONS
from splitrig.conformance._follow_ups import script
from splitrig.conformance._follow_ups.bisect import RISK, Bisector, plays_to_be_sure
from splitrig.conformance._follow_ups.case import obstacle, symptom
from splitrig.conformance._plugin import probes
from splitrig.conformance._requests.steps import Pause, Send
from splitrig.conformance._scenarios import SCENARIOS
from splitrig.conformance._trees.change import Change, Statement, change_between
from splitrig.conformance._trees.git import Checkout, git
from splitrig.conformance._trees.likely import likelihoods, worth_adding
from splitrig.conformance._verdicts.reach import Reach, change_reached
from splitrig.conformance._verdicts.results import Outcome, Results
from splitrig.conformance._verdicts.shifts import shifts_of
from splitrig.conformance._verdicts.side_by_side import Halt, side_by_side
from splitrig.envhelpers import InputError
from splitrig.flows import Run, flow
from splitrig.flows._runner import execute

BEFORE = """
LIMIT = 1


class Sender:
    def send(self, pages):
        "Sends."
        if pages:
            first = pages[0]
            self.last = first
        return pages


def unused(lora_path):
    return 1
"""


def trees(folder, after):
    for name, text in (("old", BEFORE), ("new", after)):
        (folder / name).mkdir()
        (folder / name / "conn.py").write_text(text)
    return folder / "old", folder / "new"


@pytest.mark.parametrize(
    ("old", "new", "lines", "unmeasured"),
    [
        ("pages[0]", "pages[1]", [9], False),
        ("pages[0]", "pages[\n0]  # the first", [], False),
        ('"Sends."', '"Sends pages."', [], False),
        ("if pages:", "if not pages:", [8], False),
        ("            self.last", "        self.last", [10], False),
        ("            self.last = first\n", "", [], True),
        ("            self.last", "        else:\n            self.last", [11], False),
        ("LIMIT = 1", "LIMIT = 2", [], True),
        (
            "def unused(lora_path):\n    return 1",
            "@jit(a=1)\ndef unused():\n    return 2",
            [],
            True,
        ),
        ("return 1", "return 1 +", [], True),
        ("def unused", "@triton.jit\ndef unused", [], True),
    ],
)
def test_what_counts_as_a_changed_statement(tmp_path, old, new, lines, unmeasured):
    change = change_between(*trees(tmp_path, BEFORE.replace(old, new)))
    assert ([own.line for own in change.statements], bool(change.unmeasured)) == (lines, unmeasured)


def test_a_method_that_becomes_like_its_sibling_is_a_change(tmp_path):
    old, new = trees(tmp_path, "")
    sides = (
        "class A:\n    def c(self):\n        return 1\nclass B:\n    def c(self):\n        return "
    )
    (old / "conn.py").write_text(sides + "2")
    (new / "conn.py").write_text(sides + "1")
    assert [own.line for own in change_between(old, new).statements] == [6]


def test_a_tree_of_links_is_followed_and_a_loop_is_not(tmp_path):
    old, new = trees(tmp_path, BEFORE)
    (old / "deep").mkdir()
    (old / "deep" / "a.py").write_text(BEFORE)
    (new / "deep").symlink_to(old / "deep")
    (new / "loop").symlink_to(new)
    assert change_between(old, new) == Change()


def test_the_probes_tell_executed_statements_from_others(tmp_path):
    old, new = trees(tmp_path, BEFORE.replace("pages[0]", "pages[-1]").replace("n 1", "n 2"))
    change, hits = change_between(old, new), tmp_path / "hits"
    places = [(str(new / own.file), own.line, own.column) for own in change.statements]
    hits.mkdir()
    (hits / "places.json").write_text(json.dumps(places))
    shutil.copy(probes.__file__, hits / "sitecustomize.py")
    (new / "sitecustomize.py").write_text("print('the hidden one ran')")
    env = {probes.PLACES: str(hits / "places.json"), "PYTHONPATH": f"{hits}:{new}"}
    argv = [sys.executable, "-c", "import conn; print(conn.Sender().send([7]))"]
    assert subprocess.check_output(argv, env=env, text=True) == "the hidden one ran\n[7]\n"
    reach = Reach(change, hits)
    findings = {n: change_reached(reach.evidence(n, [], [], True)) for n in (None, 50, 51)}
    assert [finding.ok for finding in findings.values()] == [True, True, False]
    assert findings[None].summary.splitlines() == [
        "1 of 2 changed statements executed",
        "        not reached: conn.py: 15",
    ]


def test_the_words_of_a_change_choose_the_configurations():
    usual = [one for one in CONFIGURATIONS.values() if "cpu" in one.usual_on]
    others = [one for one in CONFIGURATIONS.values() if one not in usual]

    def at(context):
        return [Statement("", 1, 0, context)]

    assert likelihoods(usual, at("srt/disaggregation/prefill.py")) == {"both_caches": 1}
    assert likelihoods(usual, at("nixl/conn.py")) == {"other_backend": 2}
    added = {
        context: [one.name for one in worth_adding(others, usual, at(context))]
        for context in ("srt/lora/layers.py", "nixl/conn.py", "nixl/conn.py if self.is_mla:")
    }
    assert list(added.values()) == [["lora"], [], ["mla_other_backend"]]


def test_shifts_keep_every_scenario_in_its_place():
    for end in range(1, len(SCENARIOS) + 1):
        names = list(SCENARIOS)[:end]
        assert [name for shift in shifts_of(names) for name in shift] == names
    assert len(shifts_of(names)) > 2


def test_results_do_not_depend_on_which_configuration_ends_first():
    states = ({"a": "known", "b": "not run"}, {"a": "fixed", "b": "fixed"})
    for order in (states, states[::-1]):
        whole = Results(False)
        for listed in order:
            whole.add(Results(False, [Outcome("lengths", "c", "")], listed=dict(listed)))
        assert (whole.listed, len(whole.outcomes)) == ({"a": "known", "b": "fixed"}, 2)


def test_a_death_ends_its_own_lane_alone_and_a_halt_ends_all(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    both_up, ends = threading.Barrier(2, timeout=60), {}

    def task(lane):
        name = lane.placement.prefix
        with lane.fleet(lane.plan_for(lane.spec)) as fleet:
            both_up.wait()
            if name == "a/":
                os.kill(fleet["decode-0"].pid, 9)
                with pytest.raises(RuntimeError, match="a/decode-0 was killed"):
                    lane.watch.pause(60)
                fleet.kill("decode-0")
            both_up.wait()
            if name == "b/":
                ends[name] = len(fleet.generate("Hello", max_new_tokens=2).output_ids)
                raise Halt
            with pytest.raises(Halt) as ends[name]:
                lane.watch.pause(60)

    @flow(fleet={"engine": "sim"})
    def lanes(run: Run):
        with pytest.raises(Halt):
            side_by_side(run, 2, {"a": task, "b": task, "never": ends.update})

    result, folder = execute(lanes, {"profile": "cpu"}, os.environ, lambda event: None)
    assert (result.error.kind, sorted(ends), ends["b/"]) == ("unproven", ["a/", "b/"], 2)
    assert sorted(log.parent.name for log in folder.glob("logs/*/decode-0.log")) == ["a", "b"]


@pytest.fixture
def history(tmp_path):
    """A repository of 16 commits, whose file says its number, with work of the user's in it."""
    package = tmp_path / "repository" / "python" / "sglang"
    package.mkdir(parents=True)
    git(package.parents[1], "init", "--quiet")
    for number in range(16):
        (package / "launch_server.py").write_text(f"{number}\n")
        git(package, "add", ".")
        git(package, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", f"-m{number}")
    (package / "launch_server.py").write_text("unsaved work")
    return package


def bisected(tmp_path, history, plays_at):
    """Bisect with ``plays_at(number)`` in place of a fleet's plays."""
    checkout = Checkout(history)
    ends = (checkout.commit("HEAD"), checkout.commit("HEAD~15"))
    asked = SimpleNamespace(checkout=checkout, ends=ends, tested_commit=ends[0])
    lease = SimpleNamespace(scratch=lambda: tmp_path)
    run = SimpleNamespace(use=lambda _: asked, placement=SimpleNamespace(lease=lease))
    run.step = run.note = lambda *_: None

    class Played(Bisector):
        def _judge(self, name, first):
            plays = plays_at(int((self._package / "launch_server.py").read_text()))
            return self._verdict(plays, first) if plays else ("skip", "it cannot start")

    bisector = Played(run)
    bisector.search()
    return [suspect.split()[1] for suspect in bisector.seen.suspects]


@pytest.mark.parametrize("every", [1, 7])
@pytest.mark.parametrize(("broken", "suspects"), [((7, 8), ["11"]), ((9, 10), ["9", "10", "11"])])
def test_bisect_finds_a_rare_fault_and_blames_no_broken_commit(
    tmp_path, history, every, broken, suspects
):
    def plays_at(number):
        plays = (number >= 11 and n % every == 0 for n in range(1, 10**6))
        return None if number in broken else plays

    def state():
        files = (path for path in history.parents[1].rglob("*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}

    before = state()
    assert bisected(tmp_path, history, plays_at) == suspects
    assert state() == before


def test_a_rarer_fault_takes_more_passes():
    assert plays_to_be_sure(3, 3) < 15 < plays_to_be_sure(3, 30)
    assert 0.9 ** plays_to_be_sure(3, 30) < RISK


def test_a_shallow_clone_gives_a_commit_that_is_on_no_branch(tmp_path, history):
    shallow, old = tmp_path / "shallow", Checkout(history).commit("HEAD~9")
    git(tmp_path, "clone", "--depth=1", history.parents[1].as_uri(), shallow)
    git(shallow, "fetch", "--depth=1", "origin", old)
    package = Checkout(shallow / "python" / "sglang").clone(tmp_path / "baseline", old)
    assert (package / "launch_server.py").read_text() == "6\n"


def test_a_partial_clone_is_refused(tmp_path, history):
    git(history, "config", "uploadpack.allowFilter", "true")
    git(tmp_path, "clone", "--filter=blob:none", history.parents[1].as_uri(), "partial")
    checkout = Checkout(tmp_path / "partial" / "python" / "sglang")
    with pytest.raises(InputError, match=r"lacks files|git checkout failed"):
        checkout.clone(tmp_path / "baseline", checkout.commit("HEAD~9"))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (["bisect", "gone", "--good=HEAD"], "gone"),
        (["bisect", "runs/latest", "--good=HEAD"], "is no run of pd_conformance"),
        (["repro", "no_such_fault", "--profile=cpu"], "choose from retraction_corrupts"),
        (["repro", "logit_bias_ignored", "--profile=cpu", "--out=runs"], "exists already"),
    ],
)
def test_a_follow_up_on_no_failure_is_refused(tmp_path, monkeypatch, call, cause):
    enter_project(tmp_path, monkeypatch)
    execute(flow()(lambda run: None), {}, os.environ, lambda event: None)
    done = splitrig(*call)
    assert (done.status, cause in done.stderr) == (2, True), done.stderr
    assert Path("runs/latest").exists()


def test_a_script_looks_only_for_what_differs_from_a_right_engine():
    steps = [Send({"input_ids": [1]})]
    right = {"text": "a", "meta_info": {"id": "1", "completion_tokens": 2, "logprobs": [[-1.0]]}}
    wrong = {"text": "b", "meta_info": {"id": "2", "completion_tokens": 3, "logprobs": [[-2.0]]}}
    case = {**symptom("usage", steps, [wrong], [right]), "steps": [{"body": {}}]}
    assert script.faults(case, "float32", [right]) == []
    assert script.faults(case, "float32", [wrong]) == [
        "request 0: .meta_info.completion_tokens is 3, not 2"
    ]
    assert symptom("leftover", steps, [right], [right]) is None
    fleet = CONFIGURATIONS["both_caches"]
    assert not obstacle(fleet, [*steps, Pause("retract", update=False)])
    assert "inside an engine" in obstacle(fleet, [Send({"text": "a"}, fault="kv_write.fails")])
