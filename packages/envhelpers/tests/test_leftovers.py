"""What cannot be cleaned is named, and what is a stranger's is neither blamed nor touched."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from guardian_support import CLEAN, identities, living, logged, own_environ, python

from splitrig.envhelpers import Guardian, InputError, UnfitError, holders, sweep, visible_devices
from splitrig.envhelpers._guard import locks, procs, shm
from splitrig.envhelpers._leases import lease as lease_module
from splitrig.envhelpers._leases import lockdir
from splitrig.envhelpers._leases.lockdir import LockDir

SWEEP = sys.modules[sweep.__module__]
OPEN = "import mmap, os, sys; fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT); os.write(fd, b'1')"
MAP = f"{OPEN}; segment = mmap.mmap(fd, 0)"
LISTEN = "import socket, sys; s = socket.create_server(('127.0.0.1', int(sys.argv[1])))"
STAY = "; print('up', flush=True); "


@pytest.fixture
def environ(tmp_path):
    return own_environ(tmp_path, SPLITRIG_SIM_GPUS="1")


@pytest.fixture
def guardian(environ):
    with Guardian(0.1, environ) as guardian:
        yield guardian


@pytest.fixture
def segment():
    path = Path("/dev/shm", f"splitrig-test-{os.urandom(8).hex()}")
    yield path
    path.unlink(missing_ok=True)


@contextlib.contextmanager
def stranger(code, *args):
    with python(f"{code}{STAY}sys.stdin.read()", {}, *args) as process:
        assert process.stdout.readline() == "up\n"
        yield process


def start(lease, code, argument):
    argv = [sys.executable, "-c", f"{code}{STAY}__import__('time').sleep(300)", str(argument)]
    process = lease.spawn("ours", argv, log=lease.scratch() / "log")
    logged(process, "up")
    process.pids()  # makes the guardian look
    return process


def dead_run(environ, *, elsewhere=False, **entry):
    with LockDir(environ) as folder:
        name, fd = folder.create_record("a dead run", [], 0)
        locks.append(fd, entry)
        os.close(fd)
    path = folder.path / name
    if elsewhere:
        path.write_text(path.read_text().replace("pid:[", "pid:[9"))
    return path


@pytest.mark.parametrize("host", [True, False])
def test_a_killed_containers_leftovers_go_or_are_named(environ, segment, monkeypatch, host):
    monkeypatch.setattr(SWEEP, "_HOST", "pid:" if host else "another", raising=False)
    segment.write_bytes(b"1")
    segments = [[str(segment), segment.stat().st_ino]]
    record = dead_run(environ, elsewhere=True, processes=[[7, 1]], segments=segments)
    removed, last = sweep(environ=environ)
    assert removed == f"shared memory {segment} (1 bytes) of a dead run"
    assert last.startswith(f"record {record}" if host else f"cannot remove record {record}")
    assert (segment.exists(), record.exists()) == (False, not host)


def test_a_process_in_another_container_is_named_and_keeps_its_card(guardian, environ):
    argv = ["unshare", "-Urpf", "--kill-child", "sh", "-c", "echo; read _; true"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, **pipes, start_new_session=True) as box:  # as a run's all are
        if not box.stdout.readline():
            pytest.skip("this host allows no user namespace")
        [(pid, born)] = inside = procs.descendants(box.pid, procs.scan())
        gpus = [visible_devices(environ)[0].uuid]
        dead_run(environ, elsewhere=True, processes=[[1, born]], gpus=gpus)
        assert sweep(environ=environ) == [
            f"cannot remove process {pid} of a dead run: end its container"
        ]
        with pytest.raises(UnfitError, match=f"held by pid {pid}, left by"):
            guardian.lease(1, timeout=0)
        assert living(inside) == inside


def test_anothers_orphan_is_named_and_keeps_its_card_until_it_ends(guardian, environ, segment):
    with stranger(MAP, segment) as orphan:
        dead_run(
            environ,
            processes=identities([orphan.pid]),
            gpus=[visible_devices(environ)[0].uuid],
            segments=[[str(segment), segment.stat().st_ino]],
        ).chmod(0o666)  # then it is no more ours than another user's
        with pytest.raises(UnfitError, match=f"held by pid {orphan.pid}, left by the dead run"):
            guardian.lease(1, timeout=0)
        assert str(orphan.pid) in str(holders(environ))
        assert sweep(environ=environ) == [
            f"cannot remove {it} of a dead run: it is not yours"
            for it in (f"process {orphan.pid}", f"shared memory {segment}")
        ]
    assert (orphan.returncode, segment.exists()) == (0, True)
    guardian.lease(1, timeout=0)


def test_a_process_that_outlasts_the_kill_is_not_called_removed(environ, monkeypatch):
    monkeypatch.setattr(SWEEP, "kill", list)
    with stranger("import sys") as stuck:
        record = dead_run(environ, processes=identities([stuck.pid]))
        [line] = sweep(environ=environ)
    assert line.startswith(f"cannot remove process {stuck.pid}")
    assert record.exists()


def test_scratch_goes_whatever_its_modes_and_no_link_is_followed(environ, tmp_path):
    code = """
import os, sys
from splitrig.envhelpers import Guardian
with Guardian() as guardian, guardian.lease() as lease:
    os.makedirs(deep := lease.scratch() / "a" / "b")
    (deep / "link").symlink_to(sys.argv[1])
    for folder in (deep, deep.parent, lease.scratch()):
        folder.chmod(0o500 if folder == deep else 0)
    scratch = lease.scratch()
print(scratch.exists(), lease.release().leaks)
"""
    (outside := tmp_path / "outside").mkdir(0o500)
    obedient = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    argv = [*obedient, sys.executable, "-c", code, outside]
    assert subprocess.check_output(argv, env=environ, text=True) == "False ()\n"
    assert outside.stat().st_mode & 0o777 == 0o500


def test_scratch_that_stays_is_a_leak_and_is_tried_again(guardian, environ):
    lease = guardian.lease()
    scratch = lease.scratch()
    scratch.rmdir()
    scratch.touch()  # which no removal of a tree takes
    try:
        assert lease.release().leaks == (f"directory {scratch} could not be removed",)
        assert sweep(environ=environ)[0].startswith(f"cannot remove directory {scratch}")
    finally:
        scratch.unlink()
    assert [line.split()[0] for line in sweep(environ=environ)] == ["record"]


@pytest.mark.parametrize("name", ["x" * 30, "a 'b\":c", os.fsdecode(b"\xff")])
def test_a_long_or_odd_tmpdir_serves_when_tmp_cannot(tmp_path, monkeypatch, name):
    (chosen := tmp_path / name).mkdir()
    environ = own_environ(chosen, TMPDIR=str(chosen))
    with Guardian(environ=environ) as guardian:
        assert guardian.lease().scratch().parent == Path("/tmp")
        monkeypatch.setattr(lease_module, "_TMP", "/proc", raising=False)
        assert guardian.lease().scratch().parent == chosen
    dead_run(environ)
    json.dumps(sweep(environ=environ), ensure_ascii=False).encode()


def test_a_short_tmpdir_comes_first_and_a_missing_one_stops_nothing(tmp_path, monkeypatch):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,
        Guardian(environ=own_environ(tmp_path, TMPDIR=short)) as guardian,
    ):
        assert guardian.lease().scratch().parent == Path(short)
    with Guardian(environ=own_environ(tmp_path, TMPDIR=short)) as guardian:
        assert guardian.lease().scratch().parent == Path("/tmp")
        monkeypatch.setattr(lease_module, "_TMP", "/proc")
        with pytest.raises(UnfitError, match=f"{short}: No such file.* or /proc: .*Set TMPDIR"):
            guardian.lease().scratch()


def test_locks_have_a_place_without_dev_shm_that_no_umask_closes(tmp_path, monkeypatch):
    monkeypatch.setattr(shm, "FOLDER", str(tmp_path / "absent"))
    monkeypatch.setattr(lockdir, "_SECOND_HOME", str(tmp_path / "new"), raising=False)
    umask = os.umask(0o077)
    try:
        with LockDir({}) as folder:
            assert folder.path == tmp_path / "new" / "splitrig"
    finally:
        os.umask(umask)
    assert [p.stat().st_mode & 0o777 for p in (folder.path.parent, folder.path)] == [0o755, 0o777]


def test_a_removed_working_directory_is_named(guardian, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    with pytest.raises(InputError, match="current directory was removed"):
        guardian.lease().spawn("it", ["true"])


def test_a_stranger_on_our_port_is_no_leak_but_our_own_listener_is(guardian):
    lease = guardian.lease(ports=3)
    early, late, ours = lease.ports
    with stranger(LISTEN, early):
        released = lease.release()
        with stranger(LISTEN, late), socket.socket() as client:
            client.bind(("127.0.0.1", ours))
            client.connect(("127.0.0.1", late))
            assert released.remains() == CLEAN
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1" + bytes(7))
    with stranger(LISTEN, ours) as survivor:
        claim = dataclasses.replace(released, pids=tuple(identities([survivor.pid])))
        assert claim.remains()["ports"] == [ours]


@pytest.mark.parametrize("use", [OPEN, MAP], ids=["open", "map"])
@pytest.mark.parametrize("when", ["first", "last"])
def test_a_file_that_a_stranger_shares_is_not_our_leak(guardian, segment, use, when):
    lease = guardian.lease()
    with contextlib.ExitStack() as later:
        if when == "first":
            with stranger(use, segment):
                start(lease, MAP, segment)
        else:
            start(lease, MAP, segment)
            later.enter_context(stranger(use, segment))
        released = lease.release()
    assert (released.leaks, released.removed, segment.exists()) == ((), (), True)
