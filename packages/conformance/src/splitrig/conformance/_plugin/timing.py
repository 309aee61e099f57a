"""Takes the luck out of timing: aborts a request in a chosen queue, or slows its scheduler there.

The request's id says which. Real clients can cause both.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from splitrig.conformance._plugin.queues import SCHEDULER, SENDING, TRANSFERS, held
from splitrig.conformance._plugin.triggers import met
from splitrig.pdserver import hooks

MESSAGES = "sglang.srt.managers.io_struct"

_SLOW_SECONDS = 0.04  # a step
_SLOW_STEPS = 3  # for a request that waits; one at work is slow until a pause
_LATE_POLLS = 25  # of a slow send, by which prefill learns that decode has the KV
_AT_WORK = ("prefill.chunked", "decode.running")
_TOKENS_BEFORE_ABORT = 3

aborted: dict[str, int] = {}  # with the tokens that each had
_resumed: set[str] = set()  # after a pause; these are no longer slow
_slowed: Counter[tuple[str, str]] = Counter()
_unpolled: Counter[str] = Counter()


def _abort_those_in(scheduler: Any, only: str | None) -> None:
    """Abort each request that is in the queue which its id names, or ``only`` in that one."""
    for queue, request in list(held(scheduler)):
        due = queue != "decode.running" or len(request.output_ids) >= _TOKENS_BEFORE_ABORT
        asked = f";abort={queue};" in request.rid and request.rid not in aborted
        if asked and due and only in (None, queue) and not request.finished():
            aborted[request.rid] = len(request.output_ids)
            met[f"abort in {queue}"] += 1
            message = sys.modules[MESSAGES].AbortReq(rid=request.rid)
            with hooks.theirs():  # what an abort raises must end the engine as it would
                scheduler.abort_request(message)


def _after_intake(_result: Any, scheduler: Any, *_args: Any, **_options: Any) -> None:
    """Carry out the aborts and delays that ids ask for, each time requests are taken in."""
    _abort_those_in(scheduler, None)
    slow = {(queue, r.rid) for queue, r in held(scheduler) if f";slow={queue};" in r.rid}
    _slowed.update(entry for entry in slow if entry[0] not in _AT_WORK)
    if any(rid not in _resumed and _slowed[queue, rid] <= _SLOW_STEPS for queue, rid in slow):
        time.sleep(_SLOW_SECONDS)


def _poll_sends(usual: Callable[..., Any], scheduler: Any, *args: Any, **options: Any) -> Any:
    """Keep prefill from noticing for a while that a slow request's KV has been sent."""
    # Over loopback, a transfer may be done before the next intake.
    _abort_those_in(scheduler, SENDING)
    slow = [r.rid for at, r in held(scheduler) if at == SENDING and f";slow={at};" in r.rid]
    _unpolled.update(slow)
    if all(_unpolled[rid] > _LATE_POLLS for rid in slow):
        return usual(scheduler, *args, **options)
    time.sleep(_SLOW_SECONDS)
    return []


def _before_transfers_are_polled(queue: Any, *_args: Any, **_options: Any) -> None:
    """Carry out the aborts in decode's transfer queue. On a busy host, KV may beat the intake."""
    _abort_those_in(queue.scheduler, "decode.transfer")


def _before_kv_is_asked_for_again(_manager: Any, _receiver: Any, _url: str, body: Any) -> None:
    """Delay decode's second request for a slow request's KV."""
    if ";slow=decode.transfer;" in body["rid"]:  # so that prefill is done with a slow send first
        time.sleep(2 * _LATE_POLLS * _SLOW_SECONDS)


def _note_resumed(scheduler: Any, *_args: Any, **_options: Any) -> None:
    """Stop slowing down the requests that a pause has caught."""
    _resumed.update(request.rid for _, request in held(scheduler))


def register() -> None:
    """Register the hooks."""
    hooks.after(_after_intake, f"{SCHEDULER}.ingest_requests")
    hooks.around(
        _poll_sends,
        f"{SCHEDULER}.process_disagg_prefill_inflight_queue",
        f"{SCHEDULER}.process_disagg_prefill_transfer_queue",
    )
    if hooks.exists(poll := f"{TRANSFERS}.decode.DecodeTransferQueue.pop_transferred"):
        hooks.before(_before_transfers_are_polled, poll)
    hooks.before(_note_resumed, f"{SCHEDULER}.continue_generation")
    hooks.before(
        _before_kv_is_asked_for_again,
        f"{TRANSFERS}.common.conn.CommonKVManager._run_prefill_recompute",
    )
