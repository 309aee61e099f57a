"""Drives the ``splitrig`` command from outside, as a user or a CI job does."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
SPLITRIG = (sys.executable, "-m", "splitrig.flows")
ENGINES = ["sim", pytest.param("sglang", marks=pytest.mark.e2e)]


def shared_data(name):
    if not os.environ.get("SPLITRIG_TEST_DATA"):
        pytest.skip("SPLITRIG_TEST_DATA does not name the folder of real data")
    return Path(os.environ["SPLITRIG_TEST_DATA"], name)


def eventually(probe, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


class Running:
    """One command that writes a run directory. Leaving the block kills it if it still runs."""

    def __init__(self, folder, *args, env=None, command=SPLITRIG):
        folder.mkdir(parents=True, exist_ok=True)
        self.dir = folder / "runs" / "latest"
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [*map(str, command), *map(str, args)],
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def result(self):
        return json.loads((self.dir / "result.json").read_text())

    @property
    def checks(self):
        return {check["name"]: check["ok"] for check in self.result["checks"]}

    def events(self, kind):
        with contextlib.suppress(FileNotFoundError):
            lines = (self.dir / "events.jsonl").read_text().split("\n")[:-1]
            return [event for event in map(json.loads, lines) if event["event"] == kind]
        return []

    def seen(self, field):
        """That field of the last evidence that has it."""
        return [e["value"][field] for e in self.events("seen") if field in e["value"]][-1]

    def wait_for_step(self, text):
        def reached():
            assert self.process.poll() is None, self.stderr
            return any(event["text"].startswith(text) for event in self.events("step"))

        eventually(reached, f"the step {text!r}")

    def footprint(self):
        """Every process below the command, and every port of its plan."""
        ports = [port for event in self.events("process") for port in event.get("ports", ())]
        return psutil.Process(self.process.pid).children(recursive=True), ports


def finished(folder, *args, **options):
    with Running(folder, *args, **options) as run:
        run.process.wait()
    return run


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def held_by(processes, ports):
    """Those of the ports that one of these processes listens on. Others may have leased them."""
    pids = {process.pid for process in processes}
    listening = psutil.net_connections("tcp")
    return [c.laddr.port for c in listening if c.laddr.port in ports and c.pid in pids]


@contextlib.contextmanager
def dead_proxy():
    """Proxy variables that name a loopback port where nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        names = ("http_proxy", "HTTP_PROXY", "all_proxy")
        yield {**dict.fromkeys(names, url), "no_proxy": "localhost"}
