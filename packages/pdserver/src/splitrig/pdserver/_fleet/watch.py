"""Waits that have a deadline and end at once when a watched process dies."""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from splitrig.envhelpers import Process, describe_exit
from splitrig.pdserver._fleet.client import RequestError

T = TypeVar("T")
Listener = Callable[[dict[str, Any]], None]

_POLL_SECONDS = 0.02
_LOG_POLL_SECONDS = 0.1
_TAIL_LINES = 20
_TAIL_BYTES = 64 * 1024
_LINE_WIDTH = 400
# SGLang's launcher can outlive the worker that logged one of these. A bare "Traceback" is not
# enough: healthy engines log some.
_FATAL = re.compile(
    rb"^.{0,80}?((?:Scheduler|Controller|Manager|Router) hit an exception"
    rb"|Received sigquit from a child|SIGQUIT received)",
    re.MULTILINE,
)
_TRACEBACK_SECONDS = 0.2


class FleetError(RuntimeError):
    """A fleet did not do what was asked of it in time, or one of its processes died."""


class MemberDied(FleetError):
    """A process ended, or logged a fatal error, when nobody had asked it to."""

    def __init__(self, name: str, role: str, status: int | None, log: Path | None) -> None:
        self.name, self.role, self.status, self.log = name, role, status, log
        self.tail = log_tail(log)
        self.cause = f"{name} {'logged a fatal error' if status is None else describe_exit(status)}"
        super().__init__(
            f"{self.cause}. The end of {log}:\n{self.tail}" if self.tail else self.cause
        )


def log_tail(log: Path | None) -> str:
    if log is None or not log.is_file():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = [line for line in file.read().decode(errors="replace").splitlines() if line.strip()]
    return "\n".join(line[:_LINE_WIDTH] for line in lines[-_TAIL_LINES:])


def in_background(function: Callable[[], T]) -> Future[T]:
    """Run on a daemon thread, so that a call which hangs cannot hold up our exit."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


class Watch:
    """The processes that a run depends on. ``listener`` hears of their starts and ends."""

    def __init__(self, listener: Listener | None = None) -> None:
        self._listener = listener
        self._changed = threading.Condition()
        self._watched: dict[Process, str] = {}
        self._failures: dict[Process, FleetError] = {}

    def emit(self, event: str, **fields: Any) -> None:
        if self._listener:
            self._listener({"event": event, **fields})

    def add(
        self,
        process: Process,
        role: str,
        *,
        may_finish: bool = False,
        log_offset: int | None = None,
    ) -> None:
        """From now on the process's death fails every wait; status 0 does not, if it may finish.

        With ``log_offset``, so does a fatal line in its log from that byte on.
        """
        with self._changed:
            self._watched[process] = role

        def ended(exited: Future[int]) -> None:
            if error := exited.exception():
                self._fail(process, FleetError(f"lost {process.name}: {error}"))
                return
            status = exited.result()
            expected = process not in self._watched or (may_finish and status == 0)
            self.emit("exit", name=process.name, status=status, expected=expected)
            if not expected:
                self._fail(process, MemberDied(process.name, role, status, process.log))

        process.exited.add_done_callback(ended)
        if log_offset is not None and (log := process.log):
            in_background(lambda: self._scan(process, role, log, log_offset))

    def excuse(self, process: Process) -> None:
        """Its end, past or to come, is no failure."""
        with self._changed:
            self._watched.pop(process, None)
            self._failures.pop(process, None)

    def check(self) -> None:
        """Raise the first failure, if there has been one."""
        with self._changed:
            for failure in self._failures.values():
                raise failure

    def processes(self) -> list[Process]:
        with self._changed:
            return [process for process in self._watched if not process.exited.done()]

    def done(self, future: Future[Any], timeout: float | None) -> bool:
        """Whether the future is done within ``timeout`` seconds."""
        future.add_done_callback(lambda _: self._wake())
        with self._changed:
            self._changed.wait_for(lambda: future.done() or self._failures, timeout)
        self.check()
        return future.done()

    def wait(self, future: Future[T], timeout: float | None, what: str) -> T:
        if not self.done(future, timeout):
            raise FleetError(f"waited {timeout:g} s for {what}")
        if isinstance(future.exception(), RequestError):
            self.pause(0.5)  # a broken connection arrives before news of the death that broke it
        return future.result()

    def call(self, function: Callable[[], T], timeout: float | None, what: str) -> T:
        """The result of a blocking call, unless a process dies first."""
        return self.wait(in_background(function), timeout, what)

    def pause(self, seconds: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failures, seconds)
        self.check()

    def until(self, probe: Callable[[], T], timeout: float, what: str) -> T:
        """Repeat ``probe`` until it gives a true value; a ``RequestError`` counts as not yet."""
        over = threading.Event()
        last: list[str] = []

        def poll() -> T | None:
            while not over.is_set():
                began = time.monotonic()
                try:
                    if value := probe():
                        return value
                except RequestError as error:
                    last[:] = [f"; last, {error}"]
                # Leave the cores to the servers: rest ten times as long as a quick probe took.
                over.wait(min(0.15, max(_POLL_SECONDS, 10 * (time.monotonic() - began))))
            return None

        future = in_background(poll)
        try:
            if not self.done(future, timeout):
                raise FleetError(f"waited {timeout:.0f} s for {what}{''.join(last)}")
        finally:
            over.set()
        value = future.result()
        assert value is not None
        return value

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _fail(self, process: Process, failure: FleetError) -> None:
        with self._changed:
            if process in self._watched:
                self._failures[process] = failure
                self._changed.notify_all()

    def _scan(self, process: Process, role: str, log: Path, offset: int) -> None:
        ended = threading.Event()
        process.exited.add_done_callback(lambda _: ended.set())
        pending = b""
        while not ended.wait(_LOG_POLL_SECONDS):
            try:
                with log.open("rb") as file:
                    file.seek(offset)
                    text = pending + file.read()
                    offset = file.tell()
            except FileNotFoundError:
                continue
            pending = text.rpartition(b"\n")[2][:_LINE_WIDTH]
            if _FATAL.search(text):
                if not ended.wait(_TRACEBACK_SECONDS):
                    self._fail(process, MemberDied(process.name, role, None, log))
                return
