"""The manual's commands and code run, its tables agree with the code, and its links lead somewhere.

Each page is followed from top to bottom in an empty directory. A flow that would need real engines
or GPUs is run as a dry run on simulated GPUs. A command that names the reader's own files or
cluster, needs a GPU or downloads is given to the real parser only. ``pip install`` has its own
session.
"""

import ast
import dataclasses
import os
import re
import shlex
import subprocess
import sys

import pytest
import typer
from driving import ROOT, SPLITRIG

from splitrig.conformance._known import KNOWN
from splitrig.flows import Run, list_flows
from splitrig.flows._cli import build_app
from splitrig.flows._core.discovery import built_in_flows
from splitrig.flows._core.flags import FLEET
from splitrig.flows._core.profiles import read_project
from splitrig.flows._core.shared_checks import EXPECTABLE
from splitrig.flows._record.events import Event
from splitrig.flows._record.result import Result
from splitrig.pdserver import Fleet, FleetSpec
from splitrig.pdserver._engines.sim.faults import DEFAULTS
from splitrig.pdserver._plan.releases import RELEASES

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples" / "README.md",
    *DOCS,
]
READERS_OWN = re.compile(r"~|^[A-Z]{3,}$|--ray-address")
ONLY_PARSED = {"prepare-models", "probe"}


def blocks(page):
    """The language of each block, the word after that, and its text."""
    return re.findall(r"^```(\w*) ?(\S*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def functions(file):
    tree = ast.parse((ROOT / file).read_text())
    return {node.name for node in tree.body if getattr(node, "decorator_list", None)}


def parse(args):
    command = typer.main.get_command(build_app(args))
    while hasattr(command, "commands"):
        command, args = command.commands[args[0]], args[1:]
    command.make_context("splitrig", list(args))


def call(argv, folder, env=(), statuses=(0,)):
    env = {"SPLITRIG_SIM_GPUS": "8", "SPLITRIG_LOCK_DIR": str(folder / "locks"), **dict(env)}
    done = subprocess.run(argv, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode in statuses, f"{shlex.join(argv)}\n{done.stdout}{done.stderr}"
    return done.stdout


def follow(line, folder):
    words, env = shlex.split(line, comments=True), []
    while "=" in words[0]:
        env.append(words.pop(0).split("=", 1))
    program, *args = words
    if program == "pip":
        return
    if program == "pytest":
        assert "skipped" not in call([sys.executable, "-m", *words], folder, env)
        return
    if program == "ci/invoke":
        assert args[0].replace("-", "_") in functions("tasks.py")
    elif program == "ci/nox" and args[1] in list_flows():
        args = ["run", args[1], *args[3:]]
    elif program == "ci/nox":
        assert args[1] in functions("noxfile.py")
        return
    else:
        assert program == "splitrig"

    if args[0] in ONLY_PARSED or (args[0] != "exec" and any(map(READERS_OWN.search, args))):
        parse(args)
        return
    if args[0] == "run" and not (env or {"sim", "--print-extras"} & set(args)):
        args.append("--dry-run")
    statuses = {1} if "# exits 1" in line else {0, 3} if "--require-rdma" in args else {0}
    printed = call([*SPLITRIG, *args], folder, env, statuses)
    if promised := re.search(r"# prints (.*)", line):
        assert printed.strip() == promised[1]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_reader_can_follow_the_page(page, tmp_path):
    for language, name, text in blocks(page):
        if name in ("needs-gpu", "needs-engine"):
            ast.parse(text)
        elif name:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        elif language == "python":
            call([sys.executable, "-c", text], tmp_path)
        elif language in ("sh", "console"):
            prompt = r"\$ " if language == "console" else ""
            for line in re.findall(rf"^{prompt}(.+)", text, re.MULTILINE):
                follow(line, tmp_path)
        else:
            assert language == "text"


def test_the_manual_prints_the_examples():
    pages = (ROOT / "docs" / page for page in ("pytest.md", "tutorial.md"))
    first = {name: text for page in pages for _, name, text in reversed(blocks(page))}
    assert first["test_fleet.py"] == (ROOT / "examples" / "tests" / "test_fleet.py").read_text()
    assert first["ci/flows.py"] == (ROOT / "examples" / "ci" / "flows.py").read_text()
    assert first["pyproject.toml"] in (ROOT / "examples" / "pyproject.toml").read_text()


def column(page, heading):
    """The cells below a heading, in every table of the page that has it."""
    cells = []
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / page).read_text(), re.MULTILINE):
        head, _, *rows = ([c.strip() for c in row.split("|")] for row in table.splitlines())
        if heading in head:
            cells += [row[head.index(heading)] for row in rows]
    assert cells, f"{page} has no column {heading!r}"
    return cells


def names(page, heading):
    return set(re.findall(r"`([\w-]+)", " ".join(column(page, heading))))


def test_the_references_tables_are_whole():
    page = "docs/reference.md"
    assert names(page, "Command") == set(typer.main.get_command(build_app()).commands)
    assert names(page, "Built in") == set(read_project().built_in)
    fields = {field.name for field in dataclasses.fields(FleetSpec)}
    assert names(page, "Field") == fields
    assert set(re.findall(r"`(\w+)`\*", " ".join(column(page, "Field")))) == fields & FLEET.keys()
    calls = {name for name, value in vars(Fleet).items() if callable(value) and name[0] != "_"}
    assert names(page, "Call") == calls
    assert names(page, "On `Run`") >= {name for name in vars(Run) if name[0] != "_"}
    checks = {c for flow in built_in_flows() if flow.name != "refusal_probe" for c in flow.checks}
    listed = names(page, "Check") | names("docs/conformance.md", "Scenario")
    assert listed == {*checks, *EXPECTABLE, "nothing_left"}
    assert names(page, "Field of `result.json`") == set(Result.__struct_fields__)
    assert names(page, "`event`") == {kind.__struct_config__.tag for kind in Event.__subclasses__()}


def test_the_other_tables_are_whole():
    flows = {flow.name: flow for flow in built_in_flows()}
    assert names("README.md", "Flow") == names("docs/status.md", "Flow") == flows.keys()
    assert names("docs/conformance.md", "Fault") == {known.name for known in KNOWN}
    assert names("docs/probes.md", "Case") == flows["refusal_probe"].checks.keys()
    assert names("docs/simulator.md", "Fault") == DEFAULTS.keys()
    listed = [cell.partition(",")[0] for cell in column("docs/install.md", "SGLang")]
    assert listed == [release.version for release in RELEASES]
    assert names("CONTRIBUTING.md", "Session") == functions("noxfile.py") - {"splitrig", "sglang"}
    text = (ROOT / "docs" / "benchmarks.md").read_text()
    for script in (ROOT / "tests" / "benchmarks").glob("*.py"):
        assert f"`{script.stem.removeprefix('bench_')}`" in text


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
    assert [page.name for page in DOCS if f"docs/{page.name}" not in PAGES[0].read_text()] == []
