"""Finds the requests in a scheduler's queues, and reads the orders that a request's id carries."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
TRANSFERS = "sglang.srt.disaggregation"
SENDING, LAST_CHUNK = "prefill.sending", "prefill.running"
RELEASING = "decode.releasing"  # it has been answered, and keeps its pages while a write may land

_QUEUES = {  # each by the names that it has had in SGLang's releases
    "prefill": {
        "grammar": "grammar_manager.grammar_queue",
        "bootstrap": "disagg_prefill_bootstrap_queue.queue",
        "waiting": "waiting_queue",
        "chunked": "chunked_req",
        "running": "last_batch.reqs",
        "sending": "disagg_prefill_inflight_queue disagg_prefill_transfer_queue",
    },
    "decode": {
        "grammar": "grammar_manager.grammar_queue",
        "prealloc": "disagg_decode_prealloc_queue.queue",
        "transfer": "disagg_decode_transfer_queue.queue",
        "waiting": "waiting_queue",
        "running": "running_batch.reqs",
        "retracted": "disagg_decode_prealloc_queue.retracted_queue",
        "held": "disagg_decode_prealloc_queue.held_rebootstrap_reqs",
        "releasing": "disagg_decode_transfer_queue._deferred_releases",
    },
}
QUEUES = tuple(
    f"{role}.{name}"
    for role, own in _QUEUES.items()
    for name in own
    if name not in ("held", "releasing")
)

rooms: dict[int, str] = {}  # by bootstrap room, the id of the round's latest request for it


def request_id(name: str, abort_in: str | None, slow_in: Sequence[str], fault: str | None) -> str:
    """Return a request id that says where to abort or slow the request, and what fault to cause.

    No such id is the prefix of another, as SGLang aborts by prefix.
    """
    orders = [("abort", abort_in), ("fault", fault), *(("slow", queue) for queue in slow_in)]
    return "".join([f"{name};", *(f"{verb}={what};" for verb, what in orders if what)])


def is_ours(rid: str) -> bool:
    """Tell whether ``request_id`` may have made this id."""
    return rid.endswith(";")


def role_of(scheduler: Any) -> str:
    """Return a scheduler's role. An unsplit engine counts as decode."""
    return "prefill" if scheduler.disaggregation_mode.value == "prefill" else "decode"


def held(scheduler: Any) -> Iterator[tuple[str, Any]]:
    """Yield each request that a scheduler holds, with the name of its queue."""
    role = role_of(scheduler)
    for name, paths in _QUEUES[role].items():
        found: Any = []
        for path in paths.split():
            with contextlib.suppress(AttributeError):
                found = operator.attrgetter(path)(scheduler) or []
        for entry in found if hasattr(found, "__iter__") else [found]:
            first = entry[0] if isinstance(entry, tuple) else entry
            queue, request = f"{role}.{name}", getattr(first, "req", first)
            if queue != LAST_CHUNK or _in_last_chunk(scheduler, request):
                yield queue, request


def _in_last_chunk(scheduler: Any, request: Any) -> bool:
    """Tell whether a request's last chunk has been launched, and its result not yet read.

    Only the overlap scheduler takes in messages at such a moment.
    """
    done = request.output_ids or request.finished() or request is scheduler.chunked_req
    unread = (getattr(scheduler, name, None) for name in ("result_queue", "inflight_steps"))
    return any(unread) and not done
