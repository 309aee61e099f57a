import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from guardian_support import (
    CLEAN,
    FAMILY,
    eventually,
    identities,
    living,
    logged,
    own_environ,
    python,
    state,
)

from splitrig.envhelpers import (
    Guardian,
    GuardianLost,
    InputError,
    UnfitError,
    describe_exit,
    sweep,
)
from splitrig.envhelpers._guard import procs
from splitrig.envhelpers._leases.lockdir import LockDir

OWNER = f"""
import json, pathlib, sys, time
from splitrig.envhelpers import Guardian
with Guardian(grace=0.1) as guardian, guardian.lease(ports=1, label="doomed") as lease:
    process = lease.spawn("family", {FAMILY!r}, log=sys.argv[1])
    while not process.log.read_text() or len(process.pids()) != 5:
        time.sleep(0.01)
    print(json.dumps([guardian.pid, process.pids(), str(lease.scratch())]), flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def environ(tmp_path):
    return own_environ(tmp_path)


@pytest.fixture
def guardian(environ):
    with Guardian(0.1, environ) as guardian:
        yield guardian


@pytest.fixture
def lease(guardian):
    return guardian.lease()


def start_family(lease, log):
    process = lease.spawn("family", FAMILY, log=log)
    logged(process, "up")
    eventually(lambda: len(process.pids()) == 5)
    return process, identities(process.pids())


def parent(pid):
    return procs.parent_and_start(pid)[0]


def records(environ):
    return list(Path(environ["SPLITRIG_LOCK_DIR"]).glob("lease-*"))


def test_a_command_gets_its_environment_directory_and_logs(tmp_path):
    out, err = tmp_path / "logs" / "out", tmp_path / "err"
    err.write_text("earlier\n")
    script = 'echo "$A|${B-unset}|${#BIG}|$(pwd)"; echo oops >&2; exit 7'
    env = {"B": None, "BIG": "x" * 100_000}
    with Guardian(environ=own_environ(tmp_path, A="a b", B="b")) as guardian:
        process = guardian.lease().spawn(
            "sh", ["sh", "-c", script], env, out, tmp_path, stderr_log=err
        )
        assert process.wait(30) == process.poll() == 7
    assert out.read_text() == f"a b|unset|100000|{tmp_path}\n"
    assert err.read_text() == "earlier\noops\n"


def test_a_command_inherits_no_descriptor_and_no_ignored_signal(guardian, tmp_path):
    script = "grep -E 'Sig(Blk|Ign)' /proc/self/status; exec ls /proc/self/fd"
    process = guardian.lease(ports=1).spawn("sh", ["sh", "-c", script], log=tmp_path / "log")
    process.wait(30)
    _, blocked, _, ignored, *fds = process.log.read_text().split()
    assert fds == ["0", "1", "2", "3"]  # the last is the listing itself
    assert int(blocked, 16) == 0
    assert not int(ignored, 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGTERM - 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"argv": ["no-such-program"]}, "no-such-program: No such file"),
        ({"argv": ["/etc/passwd"]}, "Permission denied"),
        ({"argv": ["echo", "a\0b"]}, "null"),
        ({"argv": "echo hi"}, "must be a list"),
        ({"argv": ["true"], "cwd": "/no/such"}, "/no/such: No such file"),
        ({"argv": ["true"], "env": {"A=B": "c"}}, "malformed"),
        ({"argv": ["true"], "log": "/"}, "Is a directory"),
    ],
)
def test_a_command_that_cannot_start_names_the_cause(lease, arguments, cause):
    with pytest.raises(InputError, match=f"cannot start it: .*{cause}"):
        lease.spawn("it", **arguments)
    assert lease.spawn("next", ["true"]).wait(30) == 0


def test_stop_ends_the_whole_tree_and_spares_an_identical_neighbour(lease, tmp_path):
    process, family = start_family(lease, tmp_path / "a")
    _, neighbours = start_family(lease, tmp_path / "b")
    with pytest.raises(TimeoutError, match="family"):
        process.wait(0)
    process.stop()
    assert process.poll() == -signal.SIGTERM
    assert living(family) == process.pids() == []
    assert living(neighbours) == neighbours


@pytest.mark.parametrize("detach", ["pass", "os.setsid()"])
def test_an_orphaned_listener_is_gone_and_its_port_free_after_release(guardian, tmp_path, detach):
    code = f"""
import os, socket, time
if not os.fork():
    {detach}
    server = socket.create_server(("127.0.0.1", int(os.environ["SPLITRIG_PORTS"])))
    print("up", flush=True)
    time.sleep(300)
"""
    lease = guardian.lease(ports=1)
    process = lease.spawn("x", [sys.executable, "-c", code], lease.environment, tmp_path / "log")
    assert process.wait(30) == 0
    logged(process, "up")
    [orphan] = process.pids()
    released = lease.release()
    assert orphan in dict(released.pids)
    assert released.remains() == CLEAN
    with socket.create_server(("127.0.0.1", lease.ports[0])):
        assert released.remains()["ports"] == list(lease.ports)
    assert lease.release() is released
    with pytest.raises(InputError, match="released"):
        lease.spawn("late", ["true"])


def test_remains_sees_a_live_process_and_a_held_lease(guardian, lease):
    process = lease.spawn("sleep", ["sleep", "300"])
    released = guardian.lease().release()
    claim = type(released)(tuple(identities([process.pid])), (), (), (), (), lease._path)
    assert claim.remains() == {
        "processes": [process.pid],
        "ports": [],
        "leases": [str(lease._path)],
    }


def test_a_frozen_tree_still_gets_its_chance_to_handle_term(lease, tmp_path):
    script = "trap 'exit 5' TERM; (echo up; exec sleep 300) & wait"
    process = lease.spawn("sh", ["sh", "-c", script], log=tmp_path / "log")
    logged(process, "up")
    process.send_signal(signal.SIGSTOP)
    eventually(lambda: [state(pid) for pid in process.pids()] == ["T", "T"])
    process.stop(grace=30)
    assert process.poll() == 5


def test_a_tree_that_keeps_forking_is_ended(lease, tmp_path):
    script = "trap '' TERM; echo up; while :; do (sleep 300 &); sleep 0.01; done"
    logged(lease.spawn("sh", ["sh", "-c", script], log=tmp_path / "log"), "up")
    assert lease.release().remains() == CLEAN


def test_a_process_outlives_the_thread_that_started_it(environ):
    with ThreadPoolExecutor(4) as pool:
        guardian = pool.submit(Guardian, 0.1, environ).result()
        started = list(pool.map(lambda _: guardian.lease().spawn("s", ["sleep", "300"]), range(8)))
    with guardian:
        assert [process.pids() for process in started] == [[process.pid] for process in started]
    assert [process.wait(30) for process in started] == [-signal.SIGTERM] * 8


def test_an_exit_callback_may_call_the_guardian(lease):
    first, second = (lease.spawn(name, ["sleep", "300"]) for name in "ab")
    first.exited.add_done_callback(lambda _: second.stop())
    first.send_signal(signal.SIGKILL)
    assert second.wait(30) == -signal.SIGTERM


def test_a_guardian_leaves_no_descriptor_record_or_scratch(environ):
    before = len(list(Path("/proc/self/fd").iterdir()))
    with Guardian(environ=environ) as guardian, guardian.lease(ports=2) as lease:
        scratch = lease.scratch()
        assert scratch.stat().st_mode & 0o777 == 0o700
        assert lease.spawn("touch", ["touch", scratch / "file"]).wait(30) == 0
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
    assert (scratch.exists(), records(environ), procs.identify(guardian.pid)) == (False, [], None)


@pytest.mark.parametrize("victims", [["owner"], ["owner", "guardian"]], ids="+".join)
def test_killing_the_owner_leaves_no_process(environ, tmp_path, victims):
    with python(OWNER, environ, tmp_path / "log") as owner:
        guardian, pids, scratch = json.loads(owner.stdout.readline())
        everyone = identities([guardian, parent(pids[0]), *pids])
        doomed = identities({"owner": owner.pid, "guardian": guardian}[name] for name in victims)
        procs.send(doomed, signal.SIGSTOP)
        procs.send(doomed, signal.SIGKILL)
    eventually(lambda: not living(everyone))
    assert bool(sweep(environ=environ)) == ("guardian" in victims)
    assert (Path(scratch).exists(), records(environ)) == (False, [])


def test_a_fork_of_the_owner_neither_ends_nor_prolongs_a_lease(environ, tmp_path):
    forks = """if not os.fork():
        sys.exit()
    os.wait()
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
    print(json"""
    with python(
        "import os" + OWNER.replace("print(json", forks), environ, tmp_path / "log"
    ) as owner:
        guardian, pids, _ = json.loads(owner.stdout.readline())
        everyone = identities([guardian, *pids])
        assert len(everyone) == 6
        owner.kill()
        eventually(lambda: not living(everyone))
        assert records(environ) == []


def test_the_owners_process_group_holds_nobody_else(environ, tmp_path):
    with python(OWNER, environ, tmp_path / "log") as owner:
        guardian, pids, _ = json.loads(owner.stdout.readline())
        assert owner.pid not in {os.getsid(pid) for pid in [guardian, parent(pids[0]), *pids]}


def test_the_next_run_sweeps_when_nobody_was_left_to_clean_up(environ, tmp_path):
    with python(OWNER, environ, tmp_path / "log") as owner:
        guardian, pids, scratch = json.loads(owner.stdout.readline())
        family, doomed = identities(pids), identities([owner.pid, guardian, parent(pids[0])])
        assert sweep(environ=environ) == []
        procs.send(doomed, signal.SIGSTOP)
        procs.send(doomed, signal.SIGKILL)
    lines = eventually(lambda: not living(doomed) and sweep(dry_run=True, environ=environ))
    assert {int(line.split()[1]) for line in lines if line.startswith("process")} == set(pids)
    assert living(family) == family
    with Guardian(environ=environ):
        assert (living(family), Path(scratch).exists(), records(environ)) == ([], False, [])


@pytest.mark.parametrize("victim", ["guardian", "watched"])
def test_losing_the_guardian_fails_futures_and_calls_and_ends_all(environ, tmp_path, victim):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as watched,
        Guardian(0.1, environ, also_watch=watched.pid) as guardian,
    ):
        lease = guardian.lease(ports=1)
        process, family = start_family(lease, tmp_path / "log")
        os.kill(guardian.pid if victim == "guardian" else watched.pid, signal.SIGKILL)
        for call in (lambda: process.wait(30), process.pids, guardian.lease, lease.add_ports):
            with pytest.raises(GuardianLost, match=r"killed|ended"):
                call()
        eventually(lambda: not living(family))
        assert lease.release().remains() == CLEAN
    assert records(environ) == []


def test_a_killed_keeper_takes_only_its_own_tree_along(lease, tmp_path):
    process, family = start_family(lease, tmp_path / "a")
    _, neighbours = start_family(lease, tmp_path / "b")
    os.kill(parent(process.pid), signal.SIGKILL)
    assert process.wait(30) == -signal.SIGKILL
    assert (living(family), living(neighbours)) == ([], neighbours)


def test_a_guardian_within_a_lease_is_part_of_its_tree(lease, tmp_path):
    code = OWNER.replace("sys.stdin.read()", "time.sleep(300)")
    outer = lease.spawn(
        "owner", [sys.executable, "-c", code, tmp_path / "in"], log=tmp_path / "out"
    )
    logged(outer, "\n")
    guardian, pids, scratch = json.loads(outer.log.read_text())
    inner = identities([guardian, *pids])
    assert {guardian, *pids} < set(outer.pids())
    outer.stop(grace=30)
    assert (living(inner), Path(scratch).exists()) == ([], False)


@pytest.mark.parametrize(
    "flaw",
    [None, "reused pid", "writable by others", "link", "hard link", "other user", "other boot"],
)
def test_only_a_sound_record_of_ours_gets_a_process_killed(environ, tmp_path, flaw):
    if flaw == "other user" and os.geteuid():
        pytest.skip("only root can give a file away")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander, LockDir(environ) as folder:
        [(pid, start)] = identities([bystander.pid])
        name, fd = folder.create_record("a dead run", [], 0)
        entry = {"processes": [[pid, start - (flaw == "reused pid")]]}
        os.write(fd, b'7\n{"gpus": 1}\n\xff\n' + json.dumps(entry).encode() + b'\n{"proc')
        os.close(fd)
        path = folder.path / name
        if flaw == "writable by others":
            path.chmod(0o666)
        elif flaw == "link":
            path.symlink_to(path.rename(tmp_path / "elsewhere"))
        elif flaw == "hard link":
            (tmp_path / "elsewhere").hardlink_to(path)
        elif flaw == "other user":
            os.chown(path, 65534, 65534)
        elif flaw == "other boot":
            path.write_bytes(path.read_bytes().replace(b'"pid_space": "', b'"pid_space": "x'))
        sweep(environ=environ)
        assert procs.alive((pid, start)) == (flaw is not None)


@pytest.fixture
def segments():
    paths = [Path("/dev/shm", f"splitrig-test-{os.urandom(8).hex()}") for _ in range(2)]
    yield paths
    for path in paths:
        path.unlink(missing_ok=True)


def map_segment(lease, path, log):
    code = """
import mmap, os, sys, time
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
os.ftruncate(fd, 8192)
segment = mmap.mmap(fd, 0)
print("up", flush=True)
time.sleep(300)
"""
    process = lease.spawn("mapper", [sys.executable, "-c", code, path], log=log)
    logged(process, "up")
    return process


def test_our_abandoned_segment_is_removed_and_a_neighbours_is_not(lease, segments, tmp_path):
    ours, theirs = segments
    theirs.write_bytes(b"a neighbour's")
    map_segment(lease, ours, tmp_path / "log").send_signal(signal.SIGKILL)
    released = lease.release()
    assert (released.removed, released.leaks) == ((f"shared memory {ours} (8192 bytes)",), ())
    assert (ours.exists(), theirs.exists()) == (False, True)


def test_a_segment_that_is_older_or_still_mapped_stays(guardian, segments, tmp_path):
    older, shared = segments
    older.touch()
    lease = guardian.lease()
    map_segment(guardian.lease(), shared, tmp_path / "neighbour")
    for path in segments:
        map_segment(lease, path, tmp_path / path.name)
    assert lease.release().removed == ()
    assert (older.exists(), shared.exists()) == (True, True)


def test_a_killed_guardians_segment_is_swept(guardian, lease, segments, tmp_path):
    map_segment(lease, segments[0], tmp_path / "log").pids()
    os.kill(guardian.pid, signal.SIGKILL)
    assert lease.release().leaks == ()
    assert not segments[0].exists()


def test_a_kept_segment_is_reported_and_goes_only_on_request(environ, segments, tmp_path):
    ours = segments[0]
    with Guardian(0.1, environ, keep_segments=True) as guardian, guardian.lease() as lease:
        map_segment(lease, ours, tmp_path / "log")
    [leak] = lease.release().leaks
    assert f"{ours} (8192 bytes)" in leak
    assert lease.release().remains() == CLEAN
    Guardian(environ=environ).close()
    assert str(ours) in sweep(dry_run=True, environ=environ)[0]
    assert ours.exists()
    sweep(environ=environ)
    assert (ours.exists(), records(environ)) == (False, [])


def test_exit_statuses_in_words():
    assert describe_exit(3) == "exited with status 3"
    assert describe_exit(-9) == "was killed by SIGKILL"
    assert describe_exit(-40) == "was killed by signal 40"
    assert "/dev/shm is full" in describe_exit(-7)


def test_bad_arguments_are_refused(guardian, environ):
    for wrong in ({"gpus": -1}, {"ports": 10**6}, {"timeout": float("nan")}):
        with pytest.raises(InputError, match="must be"):
            guardian.lease(**wrong)
    with pytest.raises(InputError, match="grace"):
        Guardian(-1, environ)
    with pytest.raises(UnfitError, match="SPLITRIG_LOCK_DIR"):
        Guardian(environ={"SPLITRIG_LOCK_DIR": os.devnull})
