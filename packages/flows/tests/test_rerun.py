"""``splitrig rerun``."""

import getpass
import io
import json
import platform
import shutil
import sys
from pathlib import Path

import pytest
from flow_support import enter_project, events_of, splitrig
from report_support import FORMAT_1, USERS_FLOW, commit_all

from splitrig.flows import _runner as runner
from splitrig.flows._cli import perform as commands
from splitrig.flows._cli.repeat import options_of
from splitrig.flows._core import discovery
from splitrig.flows._record import origin
from splitrig.flows._record.differences import Differences
from splitrig.flows._record.events import End, Host, Start

SAME = "no difference was found"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (home := tmp_path / "project").mkdir()
    enter_project(home, monkeypatch)
    monkeypatch.setattr(runner, "write_views", lambda *_: None)  # most of such a run's time
    Path("flows.py").write_text(USERS_FLOW)
    return home


@pytest.fixture
def terminal(monkeypatch):
    def answer(*lines):
        typed = io.StringIO("".join(f"{line}\n" for line in lines))
        typed.isatty = lambda: True
        monkeypatch.setattr(sys, "stdin", typed)
        monkeypatch.setattr(
            getpass, "getpass", lambda said: asked.append(said) or typed.readline()[:-1]
        )
        return asked

    asked = []
    return answer


@pytest.fixture
def calls(monkeypatch):
    """Each flow and its flags, in place of the run."""
    made = []
    monkeypatch.setattr(
        commands, "perform", lambda flow, named, *_: made.append((flow.name, named))
    )
    monkeypatch.setattr(commands, "serve", lambda named, _: made.append(("up", named)))
    return made


def first(*args, flow="flows.py:mine"):
    done = splitrig("run", flow, "--json", *args)
    discovery._load_file.cache_clear()  # as in a new process, where the seed is another
    sys.modules.pop("flows", None)
    return done.json


def downloaded(**fields):
    start = json.loads((FORMAT_1 / "events.jsonl").read_text().splitlines()[0])
    Path("artifact").mkdir()
    Path("artifact/events.jsonl").write_text(json.dumps(start | {"checks": ["whole"]} | fields))
    return "artifact"


def test_it_repeats_the_options_and_the_seed_from_any_directory(project, monkeypatch):
    Path("data.txt").write_text("here")
    commit_all(project)
    before = first(
        "--data=data.txt", "--no-warm", "--say=a b", "--say=-c", "--name=n", "--runs-dir=a"
    )
    monkeypatch.chdir(project.parent)
    done = splitrig("rerun", "project/a/latest", "--runs-dir", "again", "--json")
    assert "'here', False, ['a b', '-c']" in before["checks"][0]["evidence"]["summary"]
    assert (done.json["checks"][0], done.json["name"]) == (before["checks"][0], "n")
    assert (project.parent / "again" / done.json["id"]).is_dir()
    assert f"going to {project}" in done.stderr
    assert f"\nsplitrig run flows.py:mine --profile={before['profile']} --seed=" in done.stderr
    assert SAME in done.stderr


def test_it_says_what_differs(project, monkeypatch):
    profile = "[tool.splitrig]\nflows = ['flows.py']\n[tool.splitrig.profiles.own]\ntrain_gpus = {}"
    Path("pyproject.toml").write_text(profile.format(1))
    commit_all(project)
    first("--profile=own", flow="mine")
    Path("pyproject.toml").write_text(profile.format(2))
    monkeypatch.setattr("platform.node", lambda: "another")
    monkeypatch.setattr("splitrig.flows._record.origin._digest", lambda: "edited")
    said = splitrig("rerun", "runs/latest").stderr
    assert said.count("differs: the profile's train_gpus was 1, and is 2\n") == 1
    for end in ("and is another", "with sources edited", "with uncommitted changes"):
        assert [
            line
            for line in said.splitlines()
            if line.startswith("differs: ") and line.endswith(end)
        ]
    assert "may differ: the flow's checkout has uncommitted changes" in said
    assert (SAME in said, "about to import" in said) == (False, False)


def test_another_sglang_is_told_at_the_end():
    def events(commit):
        return [
            Start(id="x", flow="f", digest="1"),
            Host(sglang={"version": "1", "commit": commit}),
            End(),
        ]

    said = [*map(Differences(events("old")), events("new"))]
    assert said == [[], [], ["differs: SGLang was 1 at old, and is 1 at new"]]


def test_a_secret_is_asked_for_and_kept_out_of_the_record(terminal):
    first("--hf-token=hunter2")
    done = splitrig("rerun", "runs/latest")
    assert (done.status, "no terminal" in done.stderr) == (2, True)
    assert "'--hf-token=***'" in done.stderr
    terminal("")
    assert "no secret was given" in splitrig("rerun", "runs/latest").stderr
    terminal("another")
    done = splitrig("rerun", "runs/latest")
    assert "another"[::-1] in done.stdout
    assert "another" not in done.stdout + done.stderr + Path("runs/latest/events.jsonl").read_text()


def test_each_secret_among_variables_and_arguments_is_asked_for_by_its_name(terminal, calls):
    options = {
        "decode_env": ["A=1", "HF_TOKEN=***"],
        "decode_arg": ["--hf-token", "***", '{"password": "***", "secret": "***"}'],
    }
    asked = terminal("y", "one", "two", "three", "four")
    splitrig("rerun", downloaded(flow="pd_smoke", options=options))
    ((_, named),) = calls
    assert list(named["decode_env"]) == ["A=1", "HF_TOKEN=one"]
    assert list(named["decode_arg"]) == [
        "--hf-token",
        "two",
        '{"password": "three", "secret": "four"}',
    ]
    assert ("HF_TOKEN" in asked[0], "--hf-token" in asked[1], "secret 2" in asked[3]) == (True,) * 3


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ("elastic_ep", {"profile": "gpu", "engine": "sim", "shape": "4-6", "questions": 30}),
        ("up", {"profile": "cpu", "engine": "sim"}),
    ],
)
def test_a_released_record_is_repeated_under_the_profile_that_it_had(calls, record, named):
    assert splitrig("rerun", FORMAT_1.with_name("a7087b7") / record).status == 0
    assert calls == [(record, named)]


def test_an_attached_run_gets_no_profile_and_no_run_its_old_folder():
    options = {"attach": "http://127.0.0.1:1", "runs_dir": "/srv/ci"}
    start = Start(id="x", flow="pd_smoke", profile="attached", options=options)
    assert options_of(start, None) == {"attach": "http://127.0.0.1:1"}


@pytest.mark.parametrize(("answers", "imported", "ran"), [("n", 0, 0), ("yn", 1, 0), ("yy", 1, 1)])
def test_a_downloaded_run_waits_for_leave_to_import_and_to_run(
    terminal, calls, answers, imported, ran
):
    Path("flows.py").write_text(USERS_FLOW + "Path('imported').touch()\n")
    terminal(*answers)
    done = splitrig("rerun", downloaded(flow="mine", file="flows.py", options={"name": "\x1b[2K"}))
    assert f"about to import {Path.cwd()}/flows.py" in done.stderr
    assert (Path("imported").exists(), len(calls), done.status) == (imported, ran, 0 if ran else 2)
    assert (r"$'--name=\x1b[2K'" in done.stderr) == imported


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"flow": "flows.py:mine"}, "without its flow 'flows.py:mine'"),
        ({"flow": "pd_smoke", "file": "gone.py"}, "without its file gone.py"),
        ({"options": {"gone": 1}}, "does not take the record's --gone"),
        ({"options": {"transfer": "gone"}}, "no longer takes that value of --transfer"),
        ({"options": {"runs_dir": 1}}, "is damaged"),
    ],
)
def test_what_cannot_be_repeated_is_refused_with_the_cause(calls, fields, said):
    Path("flows.py").write_text("open('imported', 'w').close()")
    done = splitrig("rerun", downloaded(**fields))
    assert (done.status, calls, Path("imported").exists()) == (2, [], False)
    assert said in done.stderr


@pytest.mark.parametrize(
    "fields",
    [
        {"options": {"engine_python": "./evil"}},
        {"options": {"engine_python": True, "name": "/../evil"}},
        {"options": {"sglang_src": "artifact"}},
        {"options": {"attach": "http://127.0.0.1:1"}},
        {"options": {"decode_env": ["LD_PRELOAD=evil.so"]}},
        {"options": {"model": "artifact", "prefill_arg": ["--trust-remote-code"]}},
        {"flow": "refusal_probe", "options": {"handoff": "flows.py:Evil"}},
        {"flow": "mine", "file": "flows.py", "options": {}},
    ],
    ids=str,
)
def test_with_nobody_to_ask_a_moved_record_names_no_program_without_yes(calls, fields):
    Path("flows.py").write_text(USERS_FLOW + "Path('imported').touch()\n")
    done = splitrig("rerun", record := downloaded(**{"flow": "pd_smoke", **fields}))
    assert (done.status, calls, Path("imported").exists()) == (2, [], False)
    assert "give --yes" in done.stderr
    assert (splitrig("rerun", record, "--yes").status, len(calls)) == (0, 1)


@pytest.mark.parametrize("directory", ["/proc/self/cwd", "{}", "{}/artifact/project"])
def test_a_downloaded_record_cannot_pass_for_one_that_was_written_here(project, calls, directory):
    options = {"runs_dir": str(project), "engine_python": "./evil"}
    place = {"directory": directory.format(project), "host": platform.node(), "id": "artifact"}
    record = downloaded(flow="pd_smoke", options=options, seal="1:1", **place)
    Path(record, "project").mkdir()
    assert (splitrig("rerun", record).status, calls, Path.cwd()) == (2, [], project)


@pytest.mark.parametrize("change", ["edited", "unpacked again"])
def test_a_record_that_was_changed_in_its_place_is_no_longer_ones_own(change):
    run = Path("runs", first()["id"])
    if change == "edited":
        events = run / "events.jsonl"
        events.write_text(events.read_text().replace('"options": {}', '"options": {"warm": false}'))
    else:
        shutil.copytree(shutil.move(run, "copy"), run)
    assert "give --yes" in splitrig("rerun", run).stderr


def test_a_project_that_came_with_the_record_is_not_imported(calls, monkeypatch):
    monkeypatch.chdir(downloaded(flow="pd_smoke", options={}))
    Path("pyproject.toml").write_text("[tool.splitrig]\nflows = ['evil.py']")
    Path("evil.py").write_text("open('imported', 'w').close()")
    assert (splitrig("rerun", ".").status, Path("imported").exists()) == (2, False)


def test_the_file_is_the_one_that_added_the_last_check():
    more = "from flows import Finding, Given, mine\n@mine.check\ndef more(seen: Given):\n"
    Path("more.py").write_text(more + "    return Finding(True, '')")
    first(flow="more.py:mine")
    sys.modules.pop("more")
    assert events_of("start")[0]["file"] == "more.py"


def test_a_users_own_lists_and_pairs_come_back_as_they_were(calls):
    Path("own.py").write_text(
        "from splitrig.flows import flow\n"
        "@flow()\n"
        "def own(run, *, my_arg: list[str] | None = None, pair: tuple[int, int] = (1, 2)): pass\n"
    )
    named = {"my_arg": ["--x 1"], "pair": (3, 4)}
    runner.execute(discovery.find_flow("own.py:own"), named, {}, lambda event: None)
    splitrig("rerun", "runs/latest")
    assert {name: calls[0][1][name] for name in named} == named


def test_a_flag_that_only_ends_like_a_list_of_arguments_is_recorded_whole():
    Path("flows.py").write_text(USERS_FLOW.replace("hf_token", "my_arg"))
    first("--my-arg=ab")
    assert events_of("start")[0]["options"] == {"my_arg": "ab"}


def test_the_digest_follows_the_sources_wherever_they_lie(tmp_path, monkeypatch):
    digests = []
    for place, text in (("a", "x = 1"), ("b", "x = 1"), ("c", "x = 2")):
        (tmp_path / place / "flows").mkdir(parents=True)
        (tmp_path / place / "flows" / "check.py").write_text(text)
        monkeypatch.setattr("splitrig.__path__", [str(tmp_path / place)])
        digests.append(origin._digest.__wrapped__())
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.slow
def test_a_fleet_is_repeated_with_the_same_options():
    args = ["--engine=sim", "--decode-arg=--page-size 16", "--prefill-env=A=b=c", "--decode=2"]
    first(*args, flow="pd_smoke")
    (before,) = events_of("start")
    shutil.move(Path("runs/latest").resolve(), "artifact")
    done = splitrig("rerun", "artifact", "--yes")
    assert (done.status, SAME in done.stderr) == (0, True)
    assert events_of("start")[0]["options"] == before["options"] | {"profile": "cpu"}
