"""Runs a flow in the test's own process, where a fault can be planted."""

import os
from pathlib import Path

from fleet_support import fleet_environ

from splitrig.flows._core.discovery import find_flow
from splitrig.flows._core.profiles import read_project
from splitrig.flows._core.runner import execute
from splitrig.flows._record.result import to_json
from splitrig.flows._record.store import plain

SIM = {"profile": "cpu", "engine": "sim"}
REAL_MODEL = os.environ.get("SPLITRIG_TEST_MODEL", read_project().profiles["cpu"].model)


def run_flow(flow, folder, listener=lambda event: None, environ=None, **flags):
    """Returns the result. The listener gets each event as the record has it."""
    flow = find_flow(flow) if isinstance(flow, str) else flow
    flags, environ = {"runs_dir": folder / "runs", **flags}, environ or fleet_environ(folder)
    return to_json(execute(flow, flags, environ, lambda event: listener(plain(event)))[0])


def failures(result):
    return {c["name"]: c["evidence"]["summary"] for c in result["checks"] if not c["ok"]}


def flows_and_profiles():
    """The pairs that the public surface promises."""
    listed = (Path(__file__).parents[3] / "tests" / "public_surface.txt").read_text()
    rows = (line.split() for line in listed.splitlines() if line.startswith("flow "))
    return {(flow, name) for _, flow, kind, name in rows if kind == "--profile"}
