"""``pd_conformance`` on real SGLang: what it tells of a failure, and what it lets pass."""

import importlib.util
import shlex
import shutil
from pathlib import Path

import planted
import pytest
from driving import finished
from planted_bugs import plant

from splitrig.conformance._known import KNOWN
from splitrig.conformance._trees.git import git

pytestmark = pytest.mark.e2e

INSTALLED = Path(spec.origin).parent if (spec := importlib.util.find_spec("sglang")) else None
FLOW = ("run", "pd_conformance", "--configuration=both_caches")


def tree(folder, additions):
    """A copy of the installed SGLang, with text added to some of its files."""
    copy = shutil.copytree(INSTALLED, folder / "sglang")
    for name, text in additions.items():
        with (copy / "srt" / name).open("a") as file:
            file.write(text)
    return copy


def red(run):
    assert run.result["error"] is None, run.stderr
    return {c["name"]: c["evidence"] for c in run.result["checks"] if c["ok"] is False}


def test_failures_are_shrunk_compared_with_one_engine_and_replayed(tmp_path):
    env = plant(
        tmp_path / "plugin",
        "lone_page_of_a_later_chunk_is_another",
        "min_p_ignored",
        "hang_up_leaks_a_page",
    )
    run = finished(
        tmp_path, *FLOW, "--only=lengths,options,hang_ups,updates", "--shrink=30", env=env
    )
    found = {name: evidence["failures"][0] for name, evidence in red(run).items()}
    assert found["lengths"]["smallest"].startswith("1 of")
    assert found["lengths"]["unsplit"].startswith("Without the split, this request is answered")
    assert found["hang_ups"]["kind"] == "died"
    assert any(event["text"] == "updates in both_caches" for event in run.events("step"))
    assert "Logprob gap" in (run.dir / "report.html").read_text()
    replay = shlex.split(found["lengths"]["replay"])[1:]
    assert list(red(finished(tmp_path / "again", *replay, env=env))) == ["lengths"]
    assert finished(tmp_path / "mended", *replay).process.returncode == 0
    unchunked = finished(
        tmp_path / "unprovoked", *replay, "--prefill-arg=--chunked-prefill-size -1"
    )
    assert unchunked.process.returncode == 3
    assert "not shown: chunked prompt" in unchunked.result["error"]["message"]


def test_against_a_baseline_only_what_is_new_fails(tmp_path):
    fork = tree(tmp_path / "fork", {"disaggregation/prefill.py": planted.WRONG_PAGE})
    env = plant(tmp_path / "plugin", "first_token_counted_twice")  # both trees have this one
    flags = ["--only=lengths,openai", "--shrink=0", "--sglang-src", fork, "--against", INSTALLED]
    run = finished(tmp_path, *FLOW, *flags, env=env)
    kinds = {
        failure["kind"]
        for evidence in red(run).values()
        for failure in evidence.get("failures", ())
    }
    assert "logprob" in kinds
    assert "usage" not in kinds
    assert any("usage" in outcome["in_baseline"] for outcome in run.seen("outcomes"))
    assert red(run)["lengths"]["failures"][0]["new"].startswith("yes")
    assert (run.dir / "logs/baseline/both_caches/decode-0.log").exists()


def test_a_fork_is_gated_bisected_and_reported(tmp_path):
    package = tree(tmp_path / "fork" / "python", {})
    commit = ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--quiet", "-m"]
    git(package.parents[1], "init", "--quiet")
    (package / ".gitignore").write_text("__pycache__\n")
    for subject, text in (("base", ""), ("bug", planted.WRONG_PAGE), ("later", "LATER = 1")):
        with (package / "srt/disaggregation/prefill.py").open("a") as file:
            file.write(text)
        git(package, "add", ".")
        git(package, *commit, subject)
    flags = [*FLOW, "--only=lengths", "--sglang-src", package, "--against"]
    run = finished(tmp_path / "red", *flags, "HEAD~2", "--fail-fast")
    assert list(red(run)) == ["lengths", "compared"]
    found = finished(tmp_path / "red", "bisect", run.dir, "--good=HEAD~2", "--json")
    assert git(package, "rev-parse", "HEAD~1") in found.stdout
    finished(tmp_path / "red", "repro", run.dir, "--out", tmp_path / "repro")
    assert "BUG: request 0: token" in (tmp_path / "repro" / "report.md").read_text()
    flags = [*FLOW, "--only=lengths", "--against", package]
    assert "fixed: lengths in both_caches" in finished(tmp_path / "mended", *flags).stdout


DIES_ON_ONE_LENGTH = """

def _die_on_one_length(self, request, *args, _usual=Scheduler.handle_generate_request, **options):
    if self.disaggregation_mode.value == "prefill" and len(request.input_ids) == 127:
        raise IndexError("a length that both trees die of")
    return _usual(self, request, *args, **options)


Scheduler.handle_generate_request = _die_on_one_length
"""


def test_a_death_that_the_baseline_shares_excuses_no_other_request(tmp_path):
    dies = {"managers/scheduler.py": DIES_ON_ONE_LENGTH}
    old = tree(tmp_path / "old", dies)
    fork = tree(tmp_path / "fork", dies | {"disaggregation/prefill.py": planted.WRONG_PAGE})
    flags = [*FLOW, "--only=lengths", "--shrink=0", "--against", old, "--sglang-src"]
    wrong = red(finished(tmp_path / "wrong", *flags, fork))["lengths"]
    assert {failure["kind"] for failure in wrong["failures"]} == {"logprob"}
    same = finished(tmp_path / "same", *flags, old)
    assert (same.result["verdict"], same.result["left_out"]) == ("pass", ["part of lengths"])
    (outcome,) = same.seen("outcomes")
    assert (outcome["in_baseline"], len(outcome["sound"])) == (["died"], outcome["requests"] - 1)


def test_every_known_fault_is_still_there_and_fails_a_strict_run(tmp_path):
    flags = ["--only=known_faults", "--thorough", "--strict"]
    run = finished(tmp_path, "run", "pd_conformance", *flags)
    assert list(red(run)) == ["known_faults"]
    assert "failures" not in red(run)["known_faults"]
    races = {known.name for known in KNOWN if not known.configuration}
    assert {state for name, state in run.seen("listed").items() if name not in races} == {"known"}
