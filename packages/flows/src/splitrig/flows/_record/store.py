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

import msgspec

from splitrig.envhelpers import InputError
from splitrig.flows._assets.drafts import drafted
from splitrig.flows._record.events import FORMAT, End, Error, Event, Start, decode
from splitrig.flows._record.result import Result, to_json
from splitrig.pdserver.seams import scrubbed

EVENTS = "events.jsonl"
RESULT = "result.json"
LARGEST_BYTES = 32 * 2**20  # of either file, when read back
_MALFORMED = (msgspec.ValidationError, ValueError, LookupError, TypeError, RecursionError)


def plain(value: Any) -> Any:
    """As strict JSON can hold it: NaN and infinity become null, and paths text."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str | int | float | None):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    return plain(msgspec.to_builtins(value, enc_hook=_builtin))


def _builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)  # numpy's and torch's


def write_whole(path: Path, text: str) -> None:
    with drafted(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_result(directory: Path, result: Result) -> None:
    write_whole(directory / RESULT, json.dumps(to_json(result), indent=1) + "\n")


class Record:
    """A run's directory, made by ``open``. Each event is on disk before ``add`` returns.

    The file of events is locked until the run ends, which tells a live run from a killed one.
    """

    def __init__(self, runs: Path, flow: str, listener: Callable[[Event], None]) -> None:
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{flow}-{secrets.token_hex(2)}"
        self.dir = Path(os.path.expanduser(runs), self.id).absolute()  # noqa: PTH111 (may not raise)
        self.events: list[Event] = []
        self.secrets: set[str] = set()  # of the call; kept out of what the run says in words
        self._listener = listener
        self._lock = threading.RLock()
        self._began = time.monotonic()
        self._open = False
        self._whole = True

    def open(self) -> None:
        runs = self.dir.parent
        try:
            (self.dir / "logs").mkdir(parents=True)
            with drafted(self.dir / EVENTS) as draft:  # locked before any reader can find it
                self._held = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666)
                with contextlib.suppress(OSError):  # a file system without locks
                    fcntl.flock(self._held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with drafted(runs / "latest") as draft:
                draft.symlink_to(self.id)
        except OSError as error:
            raise InputError(f"cannot keep runs in {runs}: {error}; give --runs-dir") from error
        self._open = True

    def add(self, event: Event | Mapping[str, Any]) -> None:
        """A mapping is written whole, with any fields that its class does not name."""
        with self._lock:
            if not self._open:
                return
            now, elapsed = time.time(), round(time.monotonic() - self._began, 3)
            line = plain(event) | {"time": now, "t": elapsed}
            for key in line.keys() & {"text", "message", "tail"}:
                line[key] = scrubbed(line[key], self.secrets)
            if found := line.get("evidence"):
                found["summary"] = scrubbed(found["summary"], self.secrets)
            event = decode(line)
            try:
                with (self.dir / EVENTS).open("a", encoding="utf-8") as file:
                    file.write(json.dumps(line) + "\n")
            except OSError as error:  # a full disk fails the run, and must not stop its supervision
                if self._whole and self.events:
                    self._whole = False
                    message = f"cannot write {self.dir / EVENTS}: {error}"
                    self.events.append(Error(kind="error", message=message, time=now, t=elapsed))
            self.events.append(event)
            if isinstance(event, End):
                self._open = False
                os.close(self._held)
            self._listener(event)


def drop_latest(runs: Path) -> None:
    """For a call that makes no run: an earlier verdict must not be taken for its own."""
    with contextlib.suppress(OSError, RuntimeError):
        if (link := runs.expanduser() / "latest").is_symlink():
            link.unlink()


def is_running(directory: Path) -> bool:
    try:
        with os.fdopen(os.open(directory / EVENTS, os.O_RDONLY | os.O_NONBLOCK)) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read_bounded(path: Path) -> bytes:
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
    lines = _read_bounded(path).rstrip().splitlines()
    events: list[Event] = []
    for number, line in enumerate(lines, 1):
        try:
            data = {**json.loads(line)}
            if not events and data.get("format", FORMAT) != FORMAT:
                raise InputError(
                    f"{directory} has record format {data['format']} and this splitrig reads "
                    f"{FORMAT}; upgrade splitrig"
                )
            if not 0 <= data["t"] < math.inf:
                raise ValueError
            events.append(decode(data))
        except InputError:
            raise
        except _MALFORMED as error:
            if number < len(lines):
                raise InputError(f"line {number} of {path} is no event") from error
    if not events or not isinstance(events[0], Start) or "format" not in json.loads(lines[0]):
        raise InputError(f"{path} does not begin with a run's start")
    return events


def read_result(directory: Path) -> Result:
    data = _read_bounded(path := directory / RESULT)
    with contextlib.suppress(*_MALFORMED):
        if (result := msgspec.convert(json.loads(data), Result)).verdict != "running":
            return result
    raise InputError(f"{path} holds no verdict; move it away, and the record is judged again")
