"""Looks for what a right engine never does: lose a thread, or keep things of finished requests.

Each finding is a kind, a text, and the id of the request that it is about, if there is one.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from splitrig.conformance._plugin import registrations
from splitrig.conformance._plugin.queues import TRANSFERS, role_of, rooms
from splitrig.pdserver import hooks

Finding = tuple[str, str, str]
DEAD_THREAD, LOGGED_ERROR, LEFTOVER = "dead_thread", "logged_error", "leftover"

_TABLES = (dict, set, list, deque)
_PARTS = ("kv_manager", "_staging_ctx", "staging_handler", "staging_allocator")
_LONGEST, _MOST = 300, 20

_happened: list[Finding] = []
_managers: list[tuple[Any, set[threading.Thread]]] = []  # Mooncake's, each with its threads


class _Errors(logging.Handler):
    """Keeps the errors that SGLang's transfer code logs, and those of tasks that have died."""

    def emit(self, record: logging.LogRecord) -> None:
        if "disaggregation" in record.name + record.getMessage():
            _note(LOGGED_ERROR, f"it logged the error: {record.getMessage()}")


def _note(kind: str, text: str) -> None:
    """Keep a finding until the round ends, unless there are many of its kind."""
    if sum(own == kind for own, _, _ in _happened) < _MOST:
        _happened.append((kind, text[:_LONGEST], ""))


def happened() -> list[Finding]:
    """Return the threads that have died in this process, and the errors that it has logged."""
    return list(_happened)


def forget() -> None:
    """Drop what has happened, as it has been reported."""
    _happened.clear()


def leftovers(scheduler: Any) -> Iterator[Finding]:
    """Yield what an idle scheduler still has of the round's requests.

    Every table of its transfer queues and managers is searched, so a fork's new one is too.
    """
    if scheduler.disaggregation_mode.value == "null":
        return
    ids: dict[object, str] = {key: rid for room, rid in rooms.items() for key in (room, rid)}
    for name, table in _tables_of(scheduler):
        for rid in {ids[key] for key in _keys(table, depth=2) if key in ids}:
            yield LEFTOVER, f"it is idle, and {name} still has this request", rid
    yield from _of_earlier_roles()
    for manager, _ in _managers[-1:]:
        yield from (("registration", text, "") for text in registrations.mistakes(manager.kv_args))
    slots = scheduler.req_to_metadata_buffer_idx_allocator
    if lost := slots.size - slots.available_size():
        yield "leak", f"it is idle, and has lost {lost} of its metadata slots", ""
    if role_of(scheduler) == "decode":  # it takes a slot that names a room for one that is written
        for room in scheduler.disagg_metadata_buffers.bootstrap_room[:, 0].tolist():
            if room in rooms:
                yield LEFTOVER, "a free metadata slot still names its room", rooms[room]


def _note_manager(
    initialise: Callable[..., None], manager: Any, *args: Any, **options: Any
) -> None:
    """Set up a transfer manager, and note which threads are its own."""
    before = set(threading.enumerate())
    initialise(manager, *args, **options)
    _managers.append((manager, set(threading.enumerate()) - before))


def _of_earlier_roles() -> Iterator[Finding]:
    """Yield the threads and sockets that are left of the managers before a switch of roles."""
    for manager, threads in _managers[:-1]:
        left = [thread.name for thread in threads if thread.is_alive()]
        left += [name for name, own in vars(manager).items() if not getattr(own, "closed", True)]
        if left:
            yield LEFTOVER, f"it has switched roles, and still has {', '.join(sorted(left))}", ""


def _tables_of(scheduler: Any) -> Iterator[tuple[str, Any]]:
    """Yield the tables in which a scheduler's transfer code keeps things, each with its name."""
    own = {name: value for name, value in vars(scheduler).items() if name.startswith("disagg")}
    owners = [value for name, value in own.items() if name.endswith("_queue")]
    owners = [owner for owner in owners if not hasattr(owner, "__iter__")]  # no mere list
    for owner in owners:  # which grows
        own |= getattr(owner, "__dict__", {})
        owners += filter(None, (getattr(owner, part, None) for part in _PARTS))
    return ((name, value) for name, value in own.items() if isinstance(value, _TABLES))


def _keys(table: Iterable[Any], depth: int) -> Iterator[int | str]:
    """Yield the rooms and ids in a table: its keys, its entries, and those of tables within it."""
    for entry in [*table, *(table.values() if isinstance(table, dict) else ())]:
        if isinstance(entry, int | str):
            yield entry
        elif isinstance(entry, (*_TABLES, tuple)):
            yield from _keys(entry, depth - 1) if depth else ()
        elif isinstance(rid := getattr(getattr(entry, "req", entry), "rid", None), str):
            yield rid


def register() -> None:
    """Listen for threads that die, for errors in the log, and for new managers."""
    usual = threading.excepthook

    def note_death(death: Any) -> None:
        _note(DEAD_THREAD, f"its thread {death.thread.name} died of {death.exc_value!r}")
        usual(death)

    threading.excepthook = note_death
    for name in (TRANSFERS, "asyncio"):
        logging.getLogger(name).addHandler(_Errors(logging.ERROR))
    registrations.register()
    hooks.around(_note_manager, f"{TRANSFERS}.mooncake.conn.MooncakeKVManager.__init__")
