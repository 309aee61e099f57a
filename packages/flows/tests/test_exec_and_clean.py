import json
import os
import signal
import subprocess
import sys

import pytest
from guardian_support import eventually, identities, living, own_environ, state

from splitrig.envhelpers import Guardian
from splitrig.envhelpers._leases.lockdir import LockDir

SPLITRIG = [sys.executable, "-m", "splitrig.flows"]


@pytest.fixture
def environ(tmp_path):
    return own_environ(tmp_path, SPLITRIG_SIM_GPUS="4")


def run(environ, *arguments, **options):
    argv = [*SPLITRIG, *arguments]
    return subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=60, **options)


def start(environ, *arguments):
    def as_at_a_terminal():
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP):
            signal.signal(number, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    argv = [*SPLITRIG, "exec", *arguments]
    return subprocess.Popen(argv, env=environ, preexec_fn=as_at_a_terminal, **pipes)


def test_streams_variables_and_status_pass_through(environ):
    script = 'cat; echo "$CUDA_VISIBLE_DEVICES $SPLITRIG_PORTS"; echo oops >&2; exit 42'
    done = run(environ, "exec", "--gpus=2", "--ports=3", "--", "sh", "-c", script, input="hi ")
    greeting, gpus, ports = done.stdout.split()
    assert (done.returncode, done.stderr, greeting, gpus) == (42, "oops\n", "hi", "0,1")
    assert len(set(map(int, ports.split(",")))) == 3


def test_an_exec_inside_an_exec_takes_from_its_lease(environ):
    inner = [*SPLITRIG, "exec", "--gpus=1", "--timeout=0", "printenv", "CUDA_VISIBLE_DEVICES"]
    done = run({**environ, "CUDA_VISIBLE_DEVICES": "3,2"}, "exec", "--gpus=2", "--", *inner)
    assert (done.returncode, done.stdout) == (0, "2\n")


def test_a_bus_error_is_explained(environ):
    done = run(environ, "exec", "sh", "-c", "ulimit -c 0; kill -BUS $$")
    assert done.returncode == 128 + signal.SIGBUS
    assert "/dev/shm is full" in done.stderr


@pytest.mark.parametrize(
    ("number", "trap", "status"),
    [
        (signal.SIGINT, "trap 'exit 9' INT", 9),
        (signal.SIGHUP, ":", 129),
        (signal.SIGTERM, "trap '' TERM", 137),
        (signal.SIGKILL, ":", -9),
    ],
)
def test_a_signal_reaches_the_command_and_nothing_is_left(environ, number, trap, status):
    script = f"{trap}; setsid sleep 300 & echo $$ $!; wait"
    with start(environ, "--grace=0.1", "sh", "-c", script) as job:
        family = identities(map(int, job.stdout.readline().split()))
        job.send_signal(number)
        assert job.communicate(timeout=60) == ("", "")
    assert (job.returncode, living(family)) == (status, [])


def test_suspending_exec_suspends_the_command(environ):
    with start(environ, "sh", "-c", "echo $$; exec sleep 300") as job:
        try:
            pid = int(job.stdout.readline())
            job.send_signal(signal.SIGTSTP)
            eventually(lambda: state(pid) == state(job.pid) == "T")
            job.send_signal(signal.SIGCONT)
            eventually(lambda: state(pid) == "S")
        finally:
            job.kill()


def test_a_wait_names_the_holder_and_can_time_out_or_be_interrupted(environ):
    with Guardian(environ=environ) as guardian, guardian.lease(4, label="nightly"):
        done = run(environ, "exec", "--gpus=1", "--timeout=0", "true")
        assert done.returncode == 3
        assert "timed out" in done.stderr
        with start(environ, "--gpus=1", "true") as job:
            assert "GPU 0,1,2,3 held by nightly" in job.stderr.readline()
            job.send_signal(signal.SIGINT)
            assert job.wait(60) == 130


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["no-such-program"], 2, "no such program"),
        (["--grace=nan", "true"], 2, "grace"),
        (["--gpus=5", "true"], 3, "needs 5 GPUs"),
    ],
)
def test_refusals(environ, arguments, status, cause):
    done = run(environ, "exec", *arguments)
    assert done.returncode == status
    assert cause in done.stderr


def test_clean_removes_a_dead_runs_process_but_not_in_a_dry_run(environ):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as orphan, LockDir(environ) as folder:
        _, record = folder.create_record("a dead run", [], 0)
        os.write(record, json.dumps({"processes": identities([orphan.pid])}).encode())
        os.close(record)
        line = f"process {orphan.pid} of a dead run"
        assert line in json.loads(run(environ, "clean", "--dry-run", "--json").stdout)["leftovers"]
        [path] = folder.path.glob("lease-*")
        path.chmod(0o666)  # as good as another user's
        assert run(environ, "clean").stdout.startswith(f"cannot remove {line}")
        path.chmod(0o644)
        assert orphan.poll() is None
        assert f"removed {line}" in run(environ, "clean").stdout
        assert orphan.wait(60) == -signal.SIGKILL
    assert run(environ, "clean").stdout == "nothing to clean\n"
