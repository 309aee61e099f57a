"""``--name`` labels a run in every view."""

import html
import json
from pathlib import Path

import pytest
from flow_support import enter_project, splitrig
from junitparser import JUnitXml
from report_support import HOSTILE, USERS_FLOW


@pytest.fixture
def views(tmp_path, monkeypatch):
    enter_project(tmp_path, monkeypatch)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("flows.py").write_text(USERS_FLOW)

    def views(*args):
        done, run = splitrig("run", "flows.py:mine", "--profile=cpu", *args), Path("runs/latest")
        (suite,) = JUnitXml.fromfile(str(run / "junit.xml"))
        return {
            "first": done.stderr.splitlines()[0],
            "last": done.stdout.splitlines()[-1],
            "junit": {suite.name, *(case.classname for case in suite)},
            "summary": Path("summary.md").read_text().splitlines()[0],
            "page": (run / "report.html").read_text(),
            "result": json.loads((run / "result.json").read_text()),
        }

    return views


def test_every_view_has_the_name_as_text_on_one_line(views):
    name = f"[red]`a` | {HOSTILE}"
    shown = views("--name", name.replace(" | ", "\n| "))
    assert shown["first"] == f"mine [{name}], profile cpu (as named)"
    assert shown["last"].startswith(f"PASS  mine [{name}] (profile cpu, ")
    assert shown["junit"] == {f"mine.cpu.{name}"}
    assert html.unescape(shown["summary"]) == f"### PASS: `mine` [{name}] (cpu)"
    assert not set("<[|`") & set(shown["summary"].removeprefix("### PASS: `mine`"))
    assert html.unescape(shown["page"]).count(f"mine [{name}]") == 2
    assert HOSTILE not in shown["page"]
    assert shown["result"]["name"] == name


@pytest.mark.parametrize("args", [(), ("--name=",)])
def test_without_a_name_no_view_has_a_place_for_one(views, args):
    shown = views(*args)
    assert shown["last"].startswith("PASS  mine (profile cpu, ")
    assert (shown["junit"], shown["summary"]) == ({"mine.cpu"}, "### PASS: `mine` (cpu)")
    assert "<title>PASS mine · " in shown["page"]
    assert "name" not in shown["result"]
