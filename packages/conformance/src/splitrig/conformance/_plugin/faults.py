"""Causes faults between live engines, for the one request whose id names one.

A fault is named ``WHAT.HOW``, as in ``kv_write.fails``. It strikes once, on one rank, where SGLang
hands its bytes to Mooncake, NIXL or ZMQ, so all of SGLang's own handling runs. What is late is
*withheld* until the harness releases it. The harness can also move the transfer code's clock on,
so that a timeout of minutes takes a step.
"""

import importlib
import sys
import threading
import time
import types
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from splitrig.conformance._plugin.queues import TRANSFERS, rooms
from splitrig.conformance._plugin.registrations import ENGINE
from splitrig.pdserver import hooks

VARIABLE = "SPLITRIG_FAULTS"
WRITES = ("kv_write", "state_write", "metadata_write")
# Decode tells prefill where the pages are; prefill tells decode its status. Decode tells prefill
# of an abort, which prefill acknowledges once no write is under way.
MESSAGES = ("pages_message", "status_message", "abort_message", "ack_message")
LATE_BATCH = "batch.late"  # the request stays in prefill's waiting queue
LOST_KV, OVERTAKEN = "kv_write.lost", "metadata_write.overtaken"  # both are reported as done
FAULTS = (
    *(f"{write}.{how}" for write in WRITES for how in ("fails", "late")),
    *(f"{message}.{how}" for message in MESSAGES for how in ("lost", "late")),
    *(LATE_BATCH, LOST_KV, OVERTAKEN),
)

_ADMISSION = ("schedule_policy", "scheduler_components.prefill_admission")  # by release
_HEARTBEAT_SECONDS = 0.5  # SGLang's own variable cannot go below 2
_SKIPPED_SECONDS = 3600  # more than any timeout
_POLL_SECONDS = 0.002


@dataclass
class _Strike:
    """A fault that has struck, and what it withholds."""

    how: str
    peer: str = ""  # the session of Mooncake's that was to be written to
    released: threading.Event = field(default_factory=threading.Event)
    deeds: list[Callable[[], object]] = field(default_factory=list)  # writes to make at the release

    @property
    def withholds(self) -> bool:
        return self.how in ("late", "overtaken") and not self.released.is_set()


class _Clock:
    """Stands in for the module ``time`` in SGLang's transfer code, and can run ahead."""

    ahead = 0.0

    def time(self) -> float:
        return time.time() + self.ahead

    def monotonic(self) -> float:
        return time.monotonic() + self.ahead

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)


struck: dict[str, _Strike] = {}  # by request id
_clock = _Clock()
_engine = types.SimpleNamespace(strikes=True, deaf=False, writing=(None, ""))
_thread = threading.local()  # the room, and the write or the message, that a thread is at
_busy: set[int] = set()  # the transfer threads that have a chunk
# By socket, the messages that wait: the late ones, each with its strike, and those behind them.
_unsent: dict[Any, deque[tuple[_Strike | None, Callable[[], object]]]] = {}
_sending = threading.Lock()
_unposted: dict[Any, _Strike] = {}  # NIXL's handles whose write is late or is to fail


def working() -> bool:
    """Tell whether a transfer thread is at work, and not just waiting for a release."""
    return bool(_busy) and not any(strike.withholds for strike in list(struck.values()))


def awaited(scheduler: Any) -> list[str]:
    """Say so if prefill still shuns a live decode, as it does for a while after a write failed."""
    queue = getattr(scheduler, "disagg_prefill_bootstrap_queue", None)
    shunned = getattr(getattr(queue, "kv_manager", None), "failed_sessions", ())
    alive = any(strike.peer in shunned for strike in list(struck.values()))
    return ["it still refuses to write to decode"] if alive else []


def obey(order: str, rid: str) -> None:
    """Carry out an order of the harness's: ``release``, ``skip_time``, ``deafen`` or ``forget``."""
    if order == "release" and rid in struck:
        for deed in struck[rid].deeds:
            deed()
        struck[rid].deeds.clear()
        struck[rid].released.set()
        _send_what_is_due()
    elif order == "skip_time":
        _clock.ahead += _SKIPPED_SECONDS
    elif order in ("deafen", "forget"):
        _engine.deaf = order == "deafen"
    if order == "forget":
        for table in (struck, _unsent, _unposted):
            table.clear()


def _strike(room: int | None, what: str) -> _Strike | None:
    """Return a new strike if this room's request asks for a fault here, and has had none."""
    rid = rooms.get(room or 0, "")
    how = rid.partition(f";fault={what}.")[2].partition(";")[0]
    if not (how and _engine.strikes) or rid in struck:
        return None
    return struck.setdefault(rid, _Strike(how))


def _take_chunk(get: Callable[..., Any], queue: Any) -> Any:
    """Note the room of the chunk that a transfer thread takes. It writes KV first."""
    _busy.discard(threading.get_ident())
    if chunk := get(queue):
        _busy.add(threading.get_ident())
        _thread.writing = _engine.writing = (chunk.room, "kv_write")
    return chunk


def _now_write(what: str, *_args: Any, **_options: Any) -> None:
    """Note what this transfer thread writes next."""
    _thread.writing = _engine.writing = (_writing()[0], what)


def _writing() -> tuple[int | None, str]:
    """Return the room and the kind of this thread's write. A helper thread has the latest."""
    room, what = getattr(_thread, "writing", _engine.writing)
    return room, what


def _write_by_mooncake(write: Callable[..., int], engine: Any, peer: str, *blocks: Any) -> int:
    """Make one of Mooncake's writes, which block, or let a fault strike it."""
    strike = _strike(*_writing())
    if strike and strike.how != "late":
        strike.peer = peer
        strike.deeds += [partial(write, engine, peer, *blocks)] if strike.withholds else []
        return -1 if strike.how == "fails" else 0
    if strike:
        strike.released.wait()
    return write(engine, peer, *blocks)


def _wrap_nixl(*_args: Any, **_options: Any) -> None:
    """Let faults strike NIXL's writes, which are posted and then polled."""
    agent = importlib.import_module("nixl._api").nixl_agent
    post, poll = agent.transfer, agent.check_xfer_state

    def post_or_keep(own: Any, handle: Any, *args: Any, **options: Any) -> Any:
        if not (strike := _strike(*_writing())):
            return post(own, handle, *args, **options)
        _unposted[handle] = strike
        strike.deeds += [partial(post, own, handle)] if strike.how == "overtaken" else []
        return "PROC"

    def poll_or_pretend(own: Any, handle: Any) -> Any:
        if not (strike := _unposted.get(handle)):
            return poll(own, handle)
        if strike.how == "late" and strike.released.wait(_POLL_SECONDS):
            del _unposted[handle]
            return post(own, handle)
        return {"late": "PROC", "fails": "ERR"}.get(strike.how, "DONE")

    agent.transfer, agent.check_xfer_state = post_or_keep, poll_or_pretend


def _saying(what: str, say: Callable[..., Any], owner: Any, *args: Any, **options: Any) -> Any:
    """Note which message a thread sends, and for which room, while it is at that."""
    room = getattr(owner, "bootstrap_room", None) or options.get("bootstrap_room") or args[0]
    _thread.saying = (room, what)
    try:
        return say(owner, *args, **options)
    finally:
        _thread.saying = (None, "")


def _send_what_is_due() -> None:
    """Send each socket's waiting messages in order, up to the first that is still late."""
    with _sending:
        for waiting in _unsent.values():
            while waiting and not (waiting[0][0] and waiting[0][0].withholds):
                waiting[0][1]()
                waiting.popleft()  # only now may other threads use the socket


def _wrap_sockets() -> None:
    """Let faults strike ZMQ's messages. As in TCP, none overtakes a late one on its socket."""
    kind = importlib.import_module("zmq").Socket
    send = kind.send_multipart

    def send_or_keep(socket: Any, *args: Any, **options: Any) -> Any:
        strike = _strike(*getattr(_thread, "saying", (None, "")))
        if strike and strike.how == "lost":
            return None
        if not (strike or _unsent.get(socket)):
            return send(socket, *args, **options)
        with _sending:
            waiting = _unsent.setdefault(socket, deque())
            waiting.append((strike, partial(send, socket, *args, **options)))
        return _send_what_is_due()

    kind.send_multipart = send_or_keep


def _add_unless_late(
    add: Callable[..., Any], batch: Any, request: Any, *args: Any, **options: Any
) -> Any:
    """Have prefill pass over a request whose batch is late. Every rank must do so."""
    late = f";fault={LATE_BATCH};" in request.rid
    if late and struck.setdefault(request.rid, _Strike("late")).withholds:
        return sys.modules[type(batch).__module__].AddReqResult.CONTINUE
    return add(batch, request, *args, **options)


def _prepare(_result: None, manager: Any, *_args: Any, **_options: Any) -> None:
    """Quicken a new transfer manager's heartbeat, give it our clock, and choose the rank to strike.

    That is the last, which the others must learn from. Under MLA only the first may write.
    """
    if hasattr(manager, "heartbeat_interval"):
        manager.heartbeat_interval = _HEARTBEAT_SECONDS
    rank = 0 if manager.is_mla_backend else manager.attn_tp_size - 1
    _engine.strikes = manager.attn_tp_rank == rank and manager.pp_rank == manager.pp_size - 1
    for name, module in list(sys.modules.items()):
        if name.startswith(TRANSFERS) and vars(module).get("time") is time:
            vars(module)["time"] = _clock


def _notice_loss(notice: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Let decode act on missed heartbeats, unless a prefill's absence is to fall between two."""
    if not _engine.deaf:
        notice(*args, **options)


def register() -> None:
    """Register the hooks."""
    common = f"{TRANSFERS}.common.conn"
    hooks.after(_prepare, f"{common}.CommonKVManager.__init__")
    hooks.around(_notice_loss, f"{common}.CommonKVManager._handle_node_failure")
    adders = (f"sglang.srt.managers.{name}.PrefillAdder.add_one_req" for name in _ADMISSION)
    hooks.around(_add_unless_late, *adders)
    hooks.around(_take_chunk, f"{TRANSFERS}.common.utils.FastQueue.get")
    hooks.around(_write_by_mooncake, f"{ENGINE}.batch_transfer_sync")
    hooks.before(_wrap_nixl, f"{TRANSFERS}.nixl.conn.NixlKVManager.__init__")
    for backend in ("mooncake.conn.Mooncake", "nixl.conn.Nixl"):
        manager, receiver = (f"{TRANSFERS}.{backend}KV{part}" for part in ("Manager", "Receiver"))
        hooks.before(partial(_now_write, "state_write"), f"{manager}.maybe_send_extra")
        hooks.before(partial(_now_write, "metadata_write"), f"{manager}.send_aux")
        hooks.after(partial(_now_write, "kv_write"), f"{manager}.send_aux")  # for the next rank
        senders = (
            f"{receiver}.send_metadata",
            f"{manager}.send_kv_status_message",
            f"{receiver}._send_abort_notification",
            f"{manager}._send_abort_ack",
        )
        for message, sender in zip(MESSAGES, senders, strict=True):
            hooks.around(partial(_saying, message), sender)
    _wrap_sockets()
