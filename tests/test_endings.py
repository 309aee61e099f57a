"""However a run ends, it leaves nothing. On the simulator here; on real SGLang in ``e2e``."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import httpx
import psutil
import pytest
from driving import ENGINES, ROOT, SPLITRIG, Running, alive, eventually, finished, held_by
from flow_support import splitrig

SLOW = {"sim": ["--decode-arg=--sim-fault token-delay=0.2"], "sglang": []}
# Stands where nox does: it names itself as the owner, and waits for the command.
OWNER = """
import os, subprocess, sys
subprocess.run(sys.argv[1:], env={**os.environ, "SPLITRIG_OWNER_PID": str(os.getpid())})
"""
# Once the fleet serves, the record takes only half a line more, and decode is killed.
FULL_ONCE_SERVING = """
import errno, os, signal
from splitrig.flows._cli import main, up

def fill(ready, write=os.pwrite):
    def full(fd, data, at):
        write(fd, data[:9], at)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.pwrite = full
    os.kill(ready["servers"][-1]["pid"], signal.SIGKILL)

up.print_json = fill
main()
"""
SUSPENDED = """
import os, time
from dataclasses import dataclass
from splitrig.flows import Finding, flow

@dataclass
class Took:
    seconds: float

@flow()
def mine(run, *, timed: bool = False):
    began = time.monotonic()
    run.step("waiting")
    run.watch.until(lambda: os.path.exists("go"), 5, "the file")
    run.see(Took(time.monotonic() - began if timed else 0))

@mine.check
def quick(took: Took):
    return Finding(took.seconds < 5, f"{took.seconds} s")
"""


def training(engine):
    return ("external_pd", "--profile=cpu", f"--engine={engine}", *SLOW[engine])


def mid_rollout(run):
    run.wait_for_step("rollout 1")
    processes, ports = run.footprint()
    assert len(held_by(processes, ports)) >= 3
    return processes, ports


def assert_all_gone(processes, ports):
    eventually(lambda: not alive(processes), "the run's processes to end", 30)
    assert held_by(processes, ports) == []


@pytest.mark.parametrize("engine", ENGINES)
def test_sigkill_of_splitrig(tmp_path, engine):
    with Running(tmp_path, "run", *training(engine)) as run:
        footprint = mid_rollout(run)
        run.process.kill()
        assert_all_gone(*footprint)


def test_sigkill_of_the_owner_ends_the_run_with_a_record(tmp_path):
    command = (sys.executable, "-c", OWNER, *SPLITRIG)
    with Running(tmp_path, "run", *training("sim"), command=command) as run:
        footprint = mid_rollout(run)
        run.process.kill()
        assert_all_gone(*footprint)
    assert (run.result["verdict"], run.result["error"]["kind"]) == ("fail", "interrupted")


@pytest.mark.e2e
def test_sigkill_of_nox(tmp_path):
    args = ("-s", "external_pd", "--", "--profile=cpu")
    with Running(tmp_path, *args, command=[ROOT / "ci" / "nox"]) as run:
        footprint = mid_rollout(run)
        run.process.kill()
        assert_all_gone(*footprint)


@pytest.mark.parametrize("engine", ENGINES)
def test_ctrl_c_stops_it_and_writes_the_record(tmp_path, engine):
    with Running(tmp_path, "run", *training(engine)) as run:
        processes, _ = mid_rollout(run)
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.process.wait(30) == 1
    assert alive(processes) == []
    assert run.result["error"]["kind"] == "interrupted"
    assert run.checks["nothing_left"] is True
    assert run.checks["serves_new_weights"] is False
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize("engine", ENGINES)
def test_a_killed_engine_ends_the_run_and_is_named(tmp_path, engine):
    with Running(tmp_path, "run", *training(engine)) as run:
        processes, _ = mid_rollout(run)
        (decode,) = (event for event in run.events("process") if event["name"] == "decode-0")
        os.kill(decode["pid"], signal.SIGKILL)
        assert run.process.wait(30) == 1
    assert alive(processes) == []
    assert run.result["error"]["process"] == "decode-0"
    assert "decode-0 was killed by SIGKILL" in run.stderr
    assert "logs/decode-0.log" in run.stderr
    assert run.checks["nothing_left"] is True
    assert (run.dir / "work").is_dir()


@pytest.mark.parametrize(("ending", "status"), [("interrupt", 0), ("death", 1)])
def test_up_serves_until_interrupted_or_a_member_dies(tmp_path, ending, status):
    with Running(tmp_path, "up", "--engine=sim", "--profile=cpu", "--decode=2") as run:
        ready = json.loads(eventually(lambda: run.stdout, "the ready line", 60))
        servers = {server["name"]: server for server in ready["servers"]}
        assert [s["role"] for s in servers.values()] == ["router", "prefill", "decode", "decode"]
        reply = httpx.post(f"{ready['url']}/generate", json={"text": "Hi"}, trust_env=False)
        assert reply.json()["text"]
        processes, _ = run.footprint()
        if ending == "interrupt":
            run.process.send_signal(signal.SIGINT)
        else:
            os.kill(servers["decode-1"]["pid"], signal.SIGTERM)
        assert run.process.wait(30) == status
    assert alive(processes) == []
    assert ("decode-1" in run.stderr) == (ending == "death")


def test_keep_holds_a_failed_fleet_until_ctrl_c(tmp_path):
    wrong = "--decode-arg=--sim-fault other-weights"
    with Running(tmp_path, "run", "pd_smoke", "--engine=sim", "--keep", wrong) as run:
        run.wait_for_step("holding the fleet")
        notes = {note["topic"]: note["text"] for note in run.events("note")}
        assert notes["failed"].startswith("kv_transfer")
        processes, _ = run.footprint()
        assert any(f"pid {process.pid}," in notes["decode-0"] for process in processes)
        *_, url, _, body = shlex.split(notes["try"])
        assert httpx.post(url, json=json.loads(body), trust_env=False).json()["text"]
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait(30) == 1
    assert alive(processes) == []
    assert run.result["error"] is None
    assert run.checks == {"kv_transfer": False, "nothing_left": True}


def test_keep_holds_the_survivors_of_a_death(tmp_path):
    crash = "--decode-arg=--sim-fault crash-on=3"
    with Running(tmp_path, "run", "pd_smoke", "--engine=sim", "--keep", crash) as run:
        run.wait_for_step("holding the fleet")
        notes = {note["topic"]: note["text"] for note in run.events("note")}
        assert ("ended" in notes["decode-0"], "pid" in notes["prefill-0"]) == (True, True)


def test_a_full_disk_does_not_hide_a_death(tmp_path):
    command = [sys.executable, "-c", FULL_ONCE_SERVING]
    with Running(tmp_path, "up", "--engine=sim", "--profile=cpu", command=command) as run:
        assert run.process.wait(60) == 1
    assert "warning: cannot write" in run.stderr
    assert re.search("splitrig: decode-0 was killed.*No space left", run.stderr)
    assert splitrig("report", run.dir).stdout.startswith("FAIL")


def test_a_run_whose_owner_has_gone_is_cancelled_and_not_unfit(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as owner:
        pass
    args = ("run", "pd_smoke", "--engine=sim", "--profile=cpu")
    run = finished(tmp_path, *args, env={"SPLITRIG_OWNER_PID": str(owner.pid)})
    assert (run.process.returncode, run.result["error"]["kind"]) == (1, "interrupted")


@pytest.mark.slow
def test_sigterm_of_every_process_of_a_job_blames_no_server(tmp_path):
    with Running(tmp_path, "run", *training("sim")) as run:
        processes, _ = mid_rollout(run)
        for process in [run.process, *processes]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        assert run.process.wait(60) == 1
    assert run.result["error"]["message"] == "interrupted by SIGTERM"


@pytest.mark.slow
@pytest.mark.parametrize(("timed", "status"), [(False, 0), (True, 1)])
def test_a_suspended_run_does_not_blame_its_fleet(tmp_path, timed, status):
    (tmp_path / "mine.py").write_text(SUSPENDED)
    with Running(tmp_path, "run", "mine.py:mine", *["--timed"] * timed) as run:
        run.wait_for_step("waiting")
        time.sleep(0.2)
        run.process.send_signal(signal.SIGSTOP)
        time.sleep(6)
        run.process.send_signal(signal.SIGCONT)
        time.sleep(0.2)
        (tmp_path / "go").touch()
        assert run.process.wait(60) == status, run.stderr
    assert "warning: splitrig itself was suspended for" in run.stderr
    assert not timed or run.result["error"]["message"].startswith("splitrig itself was suspended")


@pytest.mark.e2e
def test_sigint_of_nox_alone_ends_the_run(tmp_path):
    args = ("-s", "external_pd", "--", "--profile=cpu")
    with Running(tmp_path, *args, command=[ROOT / "ci" / "nox"]) as run:
        footprint = mid_rollout(run)
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait(120) != 0
        assert_all_gone(*footprint)
    assert run.result["error"]["kind"] == "interrupted"


def test_a_closed_pipe_does_not_cost_the_record(tmp_path):
    argv = [*SPLITRIG, "run", "pd_smoke", "--profile=cpu", "--engine=sim"]
    with subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert json.loads((tmp_path / "runs/latest/result.json").read_text())["verdict"] == "pass"
