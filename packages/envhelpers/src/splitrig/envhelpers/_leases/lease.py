"""A lease: GPUs, ports, and the processes that use them, given back together."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splitrig.envhelpers._errors import InputError, UnfitError
from splitrig.envhelpers._gpu.devices import Device, device_environment
from splitrig.envhelpers._guard import locks, procs, shm, wire
from splitrig.envhelpers._leases import free_ports
from splitrig.envhelpers._leases.gpu_queue import ENCLOSING_LEASE, Grant, memory_leaks
from splitrig.envhelpers._leases.link import BOOT, PATIENCE, GuardianLost, Link
from splitrig.envhelpers._leases.lockdir import SCRATCH_PREFIX, LockDir, Record, network, open_lock
from splitrig.envhelpers._leases.process import Process, Template, seconds
from splitrig.envhelpers._leases.sweep import with_descendants
from splitrig.envhelpers._leases.undo import Undo
from splitrig.envhelpers._secrets import masked

StrPath = str | os.PathLike[str]

_IMPORT_SECONDS = 900.0
# A Unix socket's path has room for 107 bytes, and Ray's take 72 below ours. Odd characters would
# trip the programs that put it into lists of paths, URLs or shell commands.
_HANDY_TMPDIR = re.compile(r"/[\w./-]{0,18}", re.ASCII)
_TMP = "/tmp"


@dataclass(frozen=True)
class Released:
    """A report on a lease that has ended: what it had, and what it left behind.

    ``pids`` holds the pid and start time of every process seen in it. ``leaks`` has a line for each
    thing that stays, and ``removed`` for each shared-memory file that was deleted.
    """

    pids: tuple[tuple[int, int], ...]
    ports: tuple[int, ...]
    gpus: tuple[Device, ...]
    leaks: tuple[str, ...]
    removed: tuple[str, ...]
    _record: Path = field(repr=False)

    def remains(self) -> dict[str, list[Any]]:
        """Inspect the host, and return the lease's processes, ports and locks that are still there.

        It does not rely on the guardian's report. A port counts if the lease's processes listen on
        it, or the caller does.
        """
        with LockDir({"SPLITRIG_LOCK_DIR": str(self._record.parent)}) as folder:
            with folder.record(self._record.name) as record:
                held = bool(record and record.live)
            ours = [os.getpid(), *(pid for pid, _ in with_descendants(self.pids))]
            busy = free_ports.listening(ours).intersection(self.ports)
            table = open_lock(free_ports.LOCK_FILE, os.O_RDWR, folder.fd)
            # A port that is locked again, after our lease has gone, is a later lease's.
            ports = [port for port in sorted(busy) if held or not locks.byte_is_locked(table, port)]
            os.close(table)
        return {
            "processes": [process[0] for process in self.pids if procs.alive(process)],
            "ports": ports,
            "leases": [str(self._record)] if held else [],
        }


class Lease(contextlib.AbstractContextManager["Lease", None]):
    """Holds GPUs and ports, and runs commands that end when it is released.

    ``Guardian.lease`` makes it. Its methods may be called from any thread.
    """

    def __init__(
        self,
        link: Link,
        folder: LockDir,
        environ: Mapping[str, str],
        grace: float,
        record: tuple[str, int],
        learn_secrets: Callable[[Sequence[str], Mapping[str, str]], None],
    ) -> None:
        self._learn_secrets = learn_secrets
        self._link = link
        self._environ = environ
        self._grace = grace
        self._name, locked = record
        self._path = folder.path / self._name
        self._mutex = threading.RLock()
        self._grant = Grant()
        self._scratch: Path | None = None
        self._ending = False
        self._released: Released | None = None
        self.ports: tuple[int, ...] = ()
        with contextlib.ExitStack() as undo:
            undo.callback(folder.remove, self._name)
            try:
                self._record = os.open(f"/proc/self/fd/{locked}", os.O_RDONLY)
                undo.callback(os.close, self._record)
                self._port_locks = open_lock(free_ports.LOCK_FILE, os.O_RDWR, folder.fd)
                undo.callback(os.close, self._port_locks)
                self._network = os.open(free_ports.NETWORK, os.O_RDONLY)
                undo.callback(os.close, self._network)
                link.call("open", [locked, self._port_locks], lease=self._name)
            finally:
                os.close(locked)
            undo.pop_all()

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def gpus(self) -> tuple[Device, ...]:
        return tuple(self._grant.devices)

    @property
    def environment(self) -> dict[str, str | None]:
        """Return the variables that give a command this lease's GPUs, and its ports so far."""
        ports = ",".join(map(str, self.ports))
        return {**device_environment(self.gpus), **self._enclosure(), "SPLITRIG_PORTS": ports}

    def _enclosure(self) -> dict[str, str]:
        """Return the variable that makes a nested run take its GPUs from this lease."""
        return {ENCLOSING_LEASE: self._name} if self.gpus else {}

    @contextlib.contextmanager
    def _open(self) -> Iterator[None]:
        """Hold the lease's mutex for a block. Raise if the lease or its guardian has ended."""
        with self._mutex:
            self._link.check()
            if self._ending:
                raise InputError("this lease has been released: take another")
            yield

    def _hold(self, grant: Grant) -> None:
        """Hand the granted GPUs' locks to the guardian, which keeps them until the release."""
        try:
            with self._open():
                self._link.call(
                    "hold",
                    grant.fds,
                    lease=self._name,
                    gpus=[device.uuid for device in grant.devices],
                    memory_check=grant.memory_check() if grant.limits else None,
                )
                self._grant = grant
        finally:
            wire.close_all(grant.fds)

    def add_ports(
        self, offsets: Sequence[int] = (0,), host: str = "127.0.0.1", highest: int = 65535
    ) -> int:
        """Lease a base port plus each offset, all free on ``host``, and return the base.

        The base is at most ``highest``.
        """
        if not offsets or not all(isinstance(offset, int) and offset >= 0 for offset in offsets):
            raise InputError(f"port offsets must be whole numbers from 0 up, not {offsets!r}")
        return self._add_blocks([sorted(set(offsets))], host, highest)[0]

    def _add_blocks(self, blocks: list[list[int]], host: str, highest: int) -> list[int]:
        """Lease a base port plus its offsets for each block of offsets, and return the bases."""
        with self._open():
            fds = self._port_locks, self._network
            bases = free_ports.take(fds, self.ports, blocks, host, highest)
            for base, offsets in zip(bases, blocks, strict=True):
                self.ports += tuple(base + offset for offset in offsets)
        return bases

    def scratch(self) -> Path:
        """Return a private directory that is removed when the lease ends.

        A TMPDIR with unusual characters, or too long for Unix sockets, is used only if /tmp cannot
        be.
        """
        with self._open():
            self._scratch = self._scratch or self._make_scratch()
            return self._scratch

    def _make_scratch(self) -> Path:
        """Have the guardian create the scratch directory, under TMPDIR or /tmp."""
        chosen, errors = self._environ.get("TMPDIR") or _TMP, []
        order = (chosen, _TMP) if _HANDY_TMPDIR.fullmatch(chosen) else (_TMP, chosen)
        for parent in dict.fromkeys(order):
            path = Path(parent, SCRATCH_PREFIX + os.urandom(6).hex()).absolute()
            reply = self._link.call("scratch", lease=self._name, path=str(path))
            if "error" not in reply:
                return path
            errors.append(f"{parent}: {reply['error']}")
        raise UnfitError(
            f"cannot create a directory in {' or '.join(errors)}. Set TMPDIR to a writable place"
        )

    def spawn(
        self,
        name: str,
        argv: Sequence[StrPath],
        env: Mapping[str, str | None] | None = None,
        log: StrPath | None = None,
        cwd: StrPath | None = None,
        template: Template | None = None,
        *,
        stderr_log: StrPath | None = None,
    ) -> Process:
        """Start a command in a session of its own.

        ``env`` is laid over the guardian's environment, and None removes a variable. Output is
        appended to ``log`` with its secrets masked; without a log the command shares our stdin,
        stdout and stderr. With a ``template``, ``argv`` must be ``[python, "-m", module, ...]``,
        and is run by a fork of it.
        """
        if template is not None and (len(argv) < 3 or argv[1] != "-m"):
            raise InputError(f"cannot fork {name}: a template runs only `python -m MODULE`")
        source = self._await(template, name)
        return self._start(self._link.new_id(), name, argv, env, (log, stderr_log), cwd, source)

    def _await(self, template: Template | None, name: str) -> int | None:
        """Wait until ``name`` can fork from a template, and return the guardian's key for that."""
        if template is None:
            return None
        if template.process._link is not self._link:
            raise InputError(f"cannot fork {name}: the template is another guardian's")
        try:
            template.ready.result(_IMPORT_SECONDS)
        except TimeoutError:
            template.process.stop()
            raise UnfitError(
                f"cannot fork {name}: {template.process.name} was still importing after "
                f"{_IMPORT_SECONDS:g} s, and was stopped"
            ) from None
        return template.process._key

    def preload(
        self,
        name: str,
        python: StrPath,
        modules: Sequence[str],
        env: Mapping[str, str | None] | None = None,
        log: StrPath | None = None,
        template: Template | None = None,
    ) -> Template:
        """Start an interpreter that imports ``modules``, to fork commands from. Returns at once.

        What the modules read from the environment while they load, they read from this ``env``.
        One that is given as ``MODULE:FUNCTION`` has that function called. With a ``template``, this
        waits until that is ready and forks from it, with any new folders of PYTHONPATH first.
        """
        source, key = self._await(template, name), self._link.new_id()
        ready = self._link.expect("template", key)
        argv = [python, BOOT, "template", *modules]
        return Template(self._start(key, name, argv, env, (log, None), None, source, True), ready)

    def _command(
        self, name: str, argv: Sequence[StrPath], env: Mapping[str, str | None] | None
    ) -> tuple[list[str], dict[str, str]]:
        """Check a command, and return its words and all its variables."""
        if isinstance(argv, str) or not argv:
            raise InputError(f"cannot start {name}: its command must be a list, and not empty")
        layers = {**self._environ, **self._enclosure(), **(env or {})}
        variables = {k: os.fspath(v) for k, v in layers.items() if v is not None}
        if bad := [k for k, v in variables.items() if not k or "=" in k or "\0" in k + v]:
            raise InputError(f"cannot start {name}: the variable {bad[0]!r} is malformed")
        return [os.fspath(word) for word in argv], variables

    def _start(
        self,
        key: int,
        name: str,
        argv: Sequence[StrPath],
        env: Mapping[str, str | None] | None,
        logs: tuple[StrPath | None, StrPath | None],
        cwd: StrPath | None = None,
        template: int | None = None,
        is_template: bool = False,
    ) -> Process:
        """Ask the guardian to start a command, and return a handle on its processes."""
        words, variables = self._command(name, argv, env)
        try:
            folder = Path(cwd or "").absolute()
        except FileNotFoundError:
            raise InputError(f"cannot start {name}: the current directory was removed") from None
        with self._open(), _streams(name, *logs) as streams:
            logged = _logged_streams(*logs)
            if logged:
                self._learn_secrets(words, variables)
            exited = self._link.expect("process", key)
            reply = self._link.call(
                "spawn",
                streams,
                id=key,
                lease=self._name,
                argv=words,
                logs=logged,
                env=variables,
                cwd=str(folder),
                template=template,
                is_template=is_template,
            )
        if "error" in reply:
            raise InputError(f"cannot start {name}: {reply['error']}")
        log = None if logs[0] is None else Path(logs[0])
        return Process(self._link, key, self._grace, name, reply["pid"], log, exited)

    def undo_at_end(
        self,
        what: str,
        argv: Sequence[StrPath],
        env: Mapping[str, str | None] | None = None,
        timeout: float = 60.0,
    ) -> Undo:
        """Have a command run when the lease ends, however it ends, unless that is cancelled.

        Call it before you make the change that ``what`` names. Until the command has succeeded,
        ``sweep`` runs it too, with its caller's variables. All users can read ``what`` and
        ``argv``, so secrets belong in ``env``, which is laid over the guardian's and never stored.
        """
        words, variables = self._command(f"the undoing of {what}", argv, env)
        if masked(words) != words:
            raise InputError(f"all users could read the secret in {masked(words)}; put it in env")
        key = self._link.new_id()
        entry = {"undo": key, "what": what, "argv": words, "network": network()}
        with self._open():
            self._link.call(
                "undo",
                lease=self._name,
                entry={**entry, "timeout": seconds("timeout", timeout)},
                env=variables,
            )
        return Undo(self._link, self._path, key)

    def release(self, *, wait_for_memory: bool = True) -> Released:
        """Stop every process, wait for the GPUs' memory, and free everything. Safe to repeat."""
        with self._mutex:
            if self._released is None:
                self._ending = True
                leaks = self._end(wait_for_memory)
                record = Record(self._name).read(self._record)
                leaks += [
                    f"{shm.describe(path, size)} was left; `splitrig clean` removes it"
                    for (path, _), size in shm.abandoned(record.segments).items()
                ]
                leaks += [
                    f"{owed.what} could not be undone; `splitrig clean` tries again"
                    for owed in record.owed.values()
                ]
                if self._scratch and os.path.lexists(self._scratch):
                    leaks.append(f"directory {self._scratch} could not be removed")
                self._released = Released(
                    tuple(record.processes),
                    self.ports,
                    self.gpus,
                    tuple(leaks),
                    tuple(record.removed),
                    self._path,
                )
                free_ports.give_back(self._network)  # a fork of ours may have a copy
                wire.close_all([self._record, self._port_locks, self._network])
            return self._released

    def _end(self, wait_for_memory: bool) -> list[str]:
        """Have the guardian stop the processes and free the lease. Return a line for each leak."""
        leaks, grant = [], self._grant
        undoing = sum(owed.timeout for owed in Record(self._name).read(self._record).owed.values())
        try:
            self._link.call("empty", lease=self._name, extra_time=self._grace)
            if wait_for_memory and grant.limits:
                leaks = memory_leaks(grant.limits, grant.memory_timeout, self._environ)
            self._link.call("free", lease=self._name, extra_time=undoing)
        except GuardianLost:
            self._link.join(self._grace + grant.memory_timeout + undoing + PATIENCE)
        except TimeoutError as error:  # the guardian keeps the locks for as long as it takes
            leaks.append(str(error))
        return leaks


def _logged_streams(log: StrPath | None, stderr_log: StrPath | None) -> list[list[int]]:
    """Return, for each log, the numbers of the standard streams that go to it."""
    if stderr_log is None:
        return [] if log is None else [[1, 2]]
    return [[2]] if log is None else [[1], [2]]


@contextlib.contextmanager
def _streams(name: str, log: StrPath | None, stderr_log: StrPath | None) -> Iterator[list[int]]:
    """Yield the descriptors for a command's stdin, stdout and stderr: its logs, or else ours."""
    with contextlib.ExitStack() as opened:

        def attach(path: StrPath, flags: int = os.O_WRONLY | os.O_APPEND | os.O_CREAT) -> int:
            """Open a file until the block ends, creating its directory if need be."""
            try:
                if not Path(path).parent.exists():
                    Path(path).parent.mkdir(parents=True, exist_ok=True)
                fd = os.open(path, flags, 0o666)
            except OSError as error:
                raise InputError(f"cannot start {name}: {path}: {error.strerror}") from None
            opened.callback(os.close, fd)
            return fd

        if log is None:
            # A stream that was closed when Python started has since become some other file.
            own = enumerate((sys.__stdin__, sys.__stdout__, sys.__stderr__))
            streams = [fd if stream else attach(os.devnull, os.O_RDWR) for fd, stream in own]
        else:
            streams = [attach(os.devnull, os.O_RDONLY), *[attach(log)] * 2]
        if stderr_log is not None:
            streams[2] = attach(stderr_log)
        yield streams
