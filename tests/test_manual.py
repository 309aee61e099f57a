"""The manual's commands run, and its links lead somewhere.

A flow that would need real engines or GPUs is run as a dry run on simulated GPUs. A command that
names the reader's own files, serves until interrupted or downloads is given to the real parser
only. ``pip install`` has its own session.
"""

import ast
import os
import re
import shlex
import subprocess

import pytest
import typer
from driving import ROOT, SPLITRIG

from splitrig.flows._cli import build_app
from splitrig.flows._core.flow import flow_names
from splitrig.flows._core.parameters import Options
from splitrig.flows._core.runner import execute

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
READERS_OWN = re.compile(r"~|\b[A-Z]{3,}\b|\.(csv|jsonl?|parquet)\b|^runs/|--(\S+-dir|ray-address)")
ONLY_PARSED = {"up", "prepare-models", "delta", "probe", "report"}


def blocks(page, languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in fenced if language in languages]


def commands():
    for page in PAGES:
        for block in blocks(page, ("", "sh", "console")):
            for line in block.replace("\\\n", " ").splitlines():
                line = line.removeprefix("$ ")
                usage = re.search(r"\[--", line)
                if (
                    re.match(r"(\w+=('[^']*'|\S+) )*(splitrig|ci/nox|ci/invoke) ", line)
                    and not usage
                ):
                    yield line


def functions(file):
    tree = ast.parse((ROOT / file).read_text())
    return {node.name for node in tree.body if getattr(node, "decorator_list", None)}


def parse(args):
    command = typer.main.get_command(build_app())
    while hasattr(command, "commands"):
        command, args = command.commands[args[0]], args[1:]
    command.make_context("splitrig", list(args))


@pytest.mark.parametrize("line", sorted(set(commands())))
def test_a_command_of_the_manual(line, tmp_path):
    words = shlex.split(line, comments=True)
    env = {"SPLITRIG_SIM_GPUS": "8", "SPLITRIG_LOCK_DIR": str(tmp_path / "locks")}
    while "=" in words[0]:
        env.update([words.pop(0).split("=", 1)])
    program, *args = words
    if program == "ci/invoke":
        assert args[0].replace("-", "_") in functions("tasks.py")
    elif program == "ci/nox" and args[0] == "-s" and args[1] in flow_names():
        args = ["run", args[1], *args[3:]]
    elif program == "ci/nox":
        sessions = [] if args == ["-l"] else args[1 : args.index("--") if "--" in args else None]
        assert set(sessions) <= functions("noxfile.py")
        return

    parse(args)
    if args[0] in ONLY_PARSED or (args[0] != "exec" and any(map(READERS_OWN.search, args))):
        return
    simulated = "sim" in args or "--engine=sim" in args
    if args[0] == "run" and not simulated:
        args = [*args, "--dry-run"]
    if "elastic_ep" in args and simulated:
        args += ["--shape=4-6", "--questions=40"]  # the three whole shapes have their own test
    done = subprocess.run(
        [*SPLITRIG, *args], cwd=tmp_path, env={**os.environ, **env}, capture_output=True, text=True
    )
    expected = {1} if "--sim-fault" in line else {0, 3} if "--require-rdma" in args else {0}
    assert done.returncode in expected, done.stdout + done.stderr


def test_the_example_flow_runs(tmp_path):
    (code,) = blocks(ROOT / "docs" / "writing-a-flow.md", ["python"])
    module = {}
    exec(code, module)
    options = Options(profile="cpu", engine="sim", runs_dir=tmp_path)
    result, _ = execute(module["FLOW"], options, os.environ, lambda event: None)
    assert [(c.name, c.ok) for c in result.checks] == [
        ("same_tokens", True),
        ("nothing_left", True),
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []
