"""The run directory. ``events.jsonl`` is the record; every other file is a view of it."""

import json
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError

FORMAT = 1
EVENTS = "events.jsonl"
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
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    draft.replace(path)


class Record:
    """A run's directory, made by ``open``. Each event is on disk before ``add`` returns."""

    def __init__(self, runs: Path, flow: str, listener: Callable[[Event], None]) -> None:
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{flow}-{secrets.token_hex(2)}"
        self.dir = runs.expanduser().absolute() / self.id
        self.events: list[Event] = []
        self._listener = listener
        self._lock = threading.RLock()
        self._began = time.monotonic()
        self._open = False

    def open(self) -> None:
        runs = self.dir.parent
        try:
            (self.dir / "logs").mkdir(parents=True)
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
            with (self.dir / EVENTS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(event) + "\n")
            self.events.append(event)
            self._open = event["event"] != "end"
            self._listener(event)


def read_events(directory: Path) -> list[Event]:
    """A run's events. A killed run's last line may be cut short, and is left out."""
    try:
        lines = (directory / EVENTS).read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"{directory} is no run directory: {error}") from error
    events = []
    for number, line in enumerate(lines, 1):
        try:
            event = json.loads(line)
            events.append({**event, "event": str(event["event"]), "t": float(event["t"])})
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            if number < len(lines):
                raise InputError(f"line {number} of {directory / EVENTS} is no event") from error
    if not events or events[0]["event"] != "start":
        raise InputError(f"{directory / EVENTS} does not begin with a run's start")
    if events[0].get("format") != FORMAT:
        raise InputError(
            f"{directory} has record format {events[0].get('format')} and this splitrig reads "
            f"{FORMAT}; upgrade splitrig"
        )
    return events
