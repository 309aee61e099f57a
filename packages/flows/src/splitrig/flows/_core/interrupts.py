"""Turns a signal to stop into an exception, only where the work may be broken off."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """A signal to stop interrupts the work once, and never the cleaning up or the record."""

    def __init__(self) -> None:
        self._allowed = False
        self.received: str | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    self._before[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _frame: object) -> None:
        self.received = signal.Signals(number).name
        if self._allowed:
            self._allowed = False
            raise KeyboardInterrupt(self.received)

    @contextlib.contextmanager
    def allowed(self, *, anew: bool = False) -> Iterator[None]:
        """With ``anew``, only a further signal interrupts."""
        if self.received and not anew:
            raise KeyboardInterrupt(self.received)
        self._allowed = True
        try:
            yield
        finally:
            self._allowed = False
