"""Waits that have a deadline and end at once when a watched process dies."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from splitrig.envhelpers._leases.process import Process, describe_exit
from splitrig.envhelpers._secrets import Secrets
from splitrig.envhelpers._waits.logs import LogFollower, LogSearch, log_tail
from splitrig.envhelpers._waits.work import Work, in_background, when_given_up

T = TypeVar("T")

_POLL_SECONDS = 0.02
_LOG_POLL_SECONDS = 0.1
_TRACEBACK_SECONDS = 0.2
_SLICE_SECONDS = 0.5
_NEWS_SECONDS = 0.5  # a broken connection arrives before news of the death that broke it


class WaitError(RuntimeError):
    """A wait passed its deadline, was given up, or lost a process that it depended on."""


class ProcessDied(WaitError):
    """A watched process ended, or logged a fatal error, when nobody had asked it to stop."""

    def __init__(self, name: str, role: str, status: int | None, log: Path | None) -> None:
        self.name, self.role, self.status, self.log = name, role, status, log
        self.tail = log_tail(log)
        self.cause = f"{name} {'logged a fatal error' if status is None else describe_exit(status)}"
        super().__init__(
            f"{self.cause}. The end of {log}:\n{self.tail}" if self.tail else self.cause
        )


class Watch:
    """Watches processes, and offers waits that end at once when one of those processes dies.

    Each wait has a timeout, and takes a description of what is awaited for its error message.
    However a wait ends, it gives up the background work that it was waiting for. ``listener``
    receives every event, such as the exit of a process.
    """

    # A subclass may raise errors of its own, and name those that mean "a server is not there".
    wait_error: ClassVar[type[WaitError]] = WaitError
    death_error: ClassVar[type[ProcessDied]] = ProcessDied
    request_errors: ClassVar[tuple[type[Exception], ...]] = ()

    def __init__(self, listener: Callable[[dict[str, Any]], None] | None = None) -> None:
        self.secrets = Secrets()  # to keep out of logs, and of messages that quote a server
        self._listener = listener
        self._searches: dict[Process, LogSearch] = {}  # for a fatal error
        self._changed = threading.Condition()
        self._watched: dict[Process, str] = {}
        self._may_finish: set[Process] = set()
        self._failures: dict[Process | None, RuntimeError] = {}
        self._causes: list[RuntimeError] = []  # the failures that followed from no other
        self._answers: list[Callable[[], None]] = []
        self._branches: list[Self] = []
        self._read_at, self._waited = time.monotonic(), 0.0

    def emit(self, event: str, **fields: Any) -> None:
        """Send an event to the listener, if there is one."""
        if self._listener:
            self._listener({"event": event, **fields})

    def add(
        self,
        process: Process,
        role: str,
        *,
        may_finish: bool = False,
        fatal: bytes | None = None,
        log_offset: int = 0,
    ) -> None:
        """Watch a process, so that its death fails every wait from now on.

        With ``may_finish``, an exit with status 0 is no death. A match of the regular expression
        ``fatal`` in the log, from ``log_offset`` on, counts as a death.
        """
        with self._changed:
            self._watched[process] = role
            if may_finish:
                self._may_finish.add(process)

        def ended(exited: Future[int]) -> None:
            if error := exited.exception():
                self.fail(process, self.wait_error(f"lost {process.name}: {error}"))
                return
            status = exited.result()
            expected = process not in self._watched or (may_finish and status == 0)
            self.emit("exit", name=process.name, status=status, expected=expected)
            if not expected:
                self.fail(process, self.death_error(process.name, role, status, process.log))

        process.exited.add_done_callback(ended)
        if fatal and (log := process.log):
            search = self._searches[process] = LogSearch(fatal, LogFollower(log, log_offset))
            in_background(lambda: self._scan(process, search))

    def excuse(self, process: Process) -> None:
        """Stop watching a process, and forget its death if it has died already."""
        with self._changed:
            self._watched.pop(process, None)
            self._searches.pop(process, None)
            self._failures.pop(process, None)

    def death(self, *, after_error: bool = False) -> RuntimeError | None:
        """Return the error for the first death so far, or None.

        With ``after_error``, wait half a second for one: a broken connection is often noticed
        before the death that broke it.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._failures, _NEWS_SECONDS if after_error else 0)
            return next(iter(self._failures.values()), None)

    def failures(self) -> list[RuntimeError]:
        """Return every failure so far that has not been excused, oldest first."""
        with self._changed:
            return list(self._failures.values())

    def check(self) -> None:
        """Raise the first death, if there has been one."""
        if death := self.death():
            raise death

    def check_missed(self) -> None:
        """Raise a death that has never been raised, even if it has been excused since."""
        self.read_logs()
        for death in self._causes:
            if death.__traceback__ is None:
                raise death

    def processes(self) -> list[Process]:
        """Return the watched processes that are still running, with those of each branch."""
        with self._changed:
            own = [process for process in self._watched if not process.exited.done()]
        return own + [process for branch in list(self._branches) for process in branch.processes()]

    @contextlib.contextmanager
    def branch(self) -> Iterator[Self]:
        """Yield a watch that fails when this one does, and whose own deaths do not reach this."""
        branch = type(self)(self._listener)
        branch.secrets = self.secrets

        def pass_on() -> None:
            if death := self.death():
                branch.fail(None, death)

        self._branches.append(branch)
        try:
            with self.on_death(pass_on):
                yield branch
        finally:
            self._branches.remove(branch)

    def done(self, future: Future[Any], timeout: float) -> bool:
        """Tell whether a future finishes within ``timeout`` seconds. Its work is not given up."""
        future.add_done_callback(self._wake)
        self._sleep(future.done, timeout)
        return future.done()

    def pause(self, seconds: float) -> None:
        """Sleep, but raise at once if a watched process dies."""
        self._sleep(lambda: False, seconds)

    def wait(self, future: Future[T], timeout: float, what: str) -> T:
        """Return the result of a future, waiting at most ``timeout`` seconds."""
        return self._all([future], timeout, lambda: what)[0]

    def call(self, function: Callable[[], T], timeout: float, what: str) -> T:
        """Call a blocking function on another thread, and return its result within ``timeout``."""
        return self.wait(in_background(function), timeout, what)

    def gather(self, functions: Sequence[Callable[[], T]], timeout: float, what: str) -> list[T]:
        """Call the functions at once and return their results. The first error stops the rest."""
        return self._all([in_background(f) for f in functions], timeout, lambda: what)

    def until(self, probe: Callable[[], T], timeout: float, what: str) -> T:
        """Call ``probe`` until it returns a true value. One of ``request_errors`` means not yet."""
        last = ""

        def poll() -> T:
            nonlocal last
            while True:
                began = time.monotonic()
                try:
                    if value := probe():
                        return value
                except self.request_errors as error:
                    last = f"; last, {error}"
                # Leave the cores to the servers: rest ten times as long as a quick probe took.
                self.pause(min(0.15, max(_POLL_SECONDS, 10 * (time.monotonic() - began))))

        return self._all([in_background(poll)], timeout, lambda: what + last)[0]

    def _all(
        self, futures: Sequence[Future[T]], timeout: float, what: Callable[[], str]
    ) -> list[T]:
        """Return the results of all futures, or raise the first error, death or timeout."""

        def errors() -> list[BaseException]:
            return [error for f in futures if f.done() and (error := f.exception())]

        try:
            for future in futures:
                future.add_done_callback(self._wake)
            self._sleep(lambda: errors() or all(f.done() for f in futures), timeout)
            if raised := errors():
                refused = isinstance(raised[0], self.request_errors)
                raise self.death(after_error=refused) or raised[0]
            if not all(future.done() for future in futures):
                raise self.wait_error(f"waited {round(timeout, 1):g} s for {what()}")
            return [future.result() for future in futures]
        finally:
            for future in futures:
                if isinstance(future, Work):
                    future.give_up()

    def _sleep(self, reached: Callable[[], object], timeout: float) -> None:
        """Block until ``reached()`` or the timeout. Raise on a death, or if we are given up."""
        given_up = threading.Event()

        def stop() -> None:
            given_up.set()
            self._wake()

        def over() -> object:
            return reached() or self._failures or given_up.is_set()

        with when_given_up(stop), self._changed:
            deadline = self.clock() + timeout
            while not over() and (left := deadline - self.clock()) > 0:
                self._changed.wait(min(left, _SLICE_SECONDS))
        self.check()
        if given_up.is_set():
            raise self.wait_error("the wait was given up")

    @contextlib.contextmanager
    def on_death(self, answer: Callable[[], None]) -> Iterator[None]:
        """Call ``answer`` on another thread whenever a process dies within the block."""
        self._answers.append(answer)
        try:
            answer()  # for a death just before
            yield
        finally:
            with self._changed:
                self._answers.remove(answer)

    def clock(self) -> float:
        """Return seconds on a clock that stands still while this process is suspended.

        A wait reads the clock every half second, so a much longer gap is not counted.
        """
        with self._changed:
            before, self._read_at = self._read_at, time.monotonic()
            self._waited += min(self._read_at - before, 2 * _SLICE_SECONDS)
            return self._waited

    def _wake(self, *_: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def fail(self, process: Process | None, failure: RuntimeError) -> None:
        """Make every wait raise ``failure``. With None for a process, it cannot be excused."""
        with self._changed:
            if process is None or process in self._watched:
                if not self._failures:
                    self._causes.append(failure)
                self._failures.setdefault(process, failure)
                self._changed.notify_all()
                for answer in self._answers:
                    in_background(answer)

    def _scan(self, process: Process, search: LogSearch) -> None:
        """Keep searching a process's log for a fatal error, until it exits or is excused."""
        while process in self._searches and not wait([process.exited], _LOG_POLL_SECONDS).done:
            if search.found():
                self._fail_on_log(process)
                return

    def read_logs(self) -> None:
        """Search every log for fatal errors now, as the background searches may lag behind."""
        for process, search in list(self._searches.items()):
            process.flush_log()
            if process not in self._failures and search.found():
                self._fail_on_log(process)

    def _fail_on_log(self, process: Process) -> None:
        """Fail the waits for a fatal error in the log, with the status if an exit follows it."""
        ended = wait([process.exited], _TRACEBACK_SECONDS).done and not process.exited.exception()
        status = process.poll() if ended else None
        if status == 0 and process in self._may_finish:
            status = None  # that exit is no fault, so the log is the cause
        role = self._watched.get(process, "")
        self.fail(process, self.death_error(process.name, role, status, process.log))
