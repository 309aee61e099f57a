"""The run directory. ``events.jsonl`` is the record; every other file is a view of it."""

import contextlib
import fcntl
import json
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError

FORMAT = 1
EVENTS = "events.jsonl"
RESULT = "result.json"
LARGEST_BYTES = 32 * 2**20  # of either file, when read back
Event = dict[str, Any]


def plain(value: Any) -> Any:
    """As strict JSON can hold it: NaN and infinity become null, and paths text."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_result(directory: Path, result: Mapping[str, Any]) -> None:
    write_whole(directory / RESULT, json.dumps(result, indent=1) + "\n")


class Record:
    """A run's directory, made by ``open``. Each event is on disk before ``add`` returns.

    The file of events is locked until the run ends, which tells a live run from a killed one.
    """

    def __init__(self, runs: Path, flow: str, listener: Callable[[Event], None]) -> None:
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{flow}-{secrets.token_hex(2)}"
        self.dir = Path(os.path.expanduser(runs), self.id).absolute()  # noqa: PTH111 (may not raise)
        self.events: list[Event] = []
        self._listener = listener
        self._lock = threading.RLock()
        self._began = time.monotonic()
        self._open = False
        self._whole = True

    def drop_latest(self) -> None:
        """For a call that makes no run: an earlier verdict must not be taken for its own."""
        with contextlib.suppress(OSError):
            if (link := self.dir.parent / "latest").is_symlink():
                link.unlink()

    def open(self) -> None:
        runs = self.dir.parent
        try:
            (self.dir / "logs").mkdir(parents=True)
            self._held = os.open(self.dir / EVENTS, os.O_WRONLY | os.O_CREAT, 0o666)
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(self._held, fcntl.LOCK_EX)
            link = runs / f".latest-{self.id}"
            link.symlink_to(self.id)
            try:
                link.replace(runs / "latest")
            finally:
                link.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot keep runs in {runs}: {error}; give --runs-dir") from error
        self._open = True

    def add(self, event: Event) -> None:
        with self._lock:
            if not self._open:
                return
            elapsed = round(time.monotonic() - self._began, 3)
            event = plain({**event, "time": time.time(), "t": elapsed})
            try:
                with (self.dir / EVENTS).open("a", encoding="utf-8") as file:
                    file.write(json.dumps(event) + "\n")
            except OSError as error:  # a full disk fails the run, and must not stop its supervision
                if self._whole and self.events:
                    self._whole = False
                    message = f"cannot write {self.dir / EVENTS}: {error}"
                    self.events.append(
                        {
                            "time": event["time"],
                            "t": elapsed,
                            "event": "error",
                            "kind": "error",
                            "message": message,
                        }
                    )
            self.events.append(event)
            if event["event"] == "end":
                self._open = False
                os.close(self._held)
            self._listener(event)


def is_running(directory: Path) -> bool:
    try:
        with os.fdopen(os.open(directory / EVENTS, os.O_RDONLY | os.O_NONBLOCK)) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_bounded(path: Path) -> bytes:
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise InputError(f"{path} is larger than the limit of {LARGEST_BYTES >> 20} MiB")
        if not path.is_file():
            raise InputError(f"{path} is no regular file")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_events(directory: Path) -> list[Event]:
    """A run's events. A killed run's last line may be cut short, and is left out."""
    path = directory / EVENTS
    if not os.path.lexists(path):
        raise InputError(f"{directory} has no {EVENTS}; name a run's directory, as in runs/latest")
    lines = read_bounded(path).rstrip().splitlines()
    events: list[Event] = []
    for number, line in enumerate(lines, 1):
        try:
            event = json.loads(line)
            if not events and event.get("format", FORMAT) != FORMAT:
                raise InputError(
                    f"{directory} has record format {event['format']} and this splitrig reads "
                    f"{FORMAT}; upgrade splitrig"
                )
            if not isinstance(event["event"], str) or not 0 <= event["t"] < math.inf:
                raise TypeError
            events.append(event)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            if number < len(lines):
                raise InputError(f"line {number} of {path} is no event") from error
    if not events or events[0]["event"] != "start" or "format" not in events[0]:
        raise InputError(f"{path} does not begin with a run's start")
    return events
