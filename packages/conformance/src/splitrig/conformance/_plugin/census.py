"""An SGLang plugin that reports a *census*: what each scheduler holds, has met and has left behind.

The harness asks for one at ``ROUTE``, and can give an order with the question.
"""

import importlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from splitrig.conformance._plugin import audit, faults, kv_events, timing, triggers
from splitrig.conformance._plugin.queues import RELEASING, SCHEDULER, held, rooms
from splitrig.pdserver import hooks

VARIABLE = "SPLITRIG_CENSUS"
ROUTE = "/splitrig_census"

_POOLS = ("full_kv_pool", "swa_kv_pool")  # within the pool of a model with two kinds of layer


def _erase_kv(flushed: bool, scheduler: Any, *_args: Any, **_options: Any) -> None:
    """Zero the KV and the recurrent states, so that old values cannot hide a lost transfer."""
    if not flushed:
        return
    whole = scheduler.token_to_kv_pool_allocator.get_kvcache()
    for pool in [getattr(whole, name) for name in _POOLS if hasattr(whole, name)] or [whole]:
        buffers = pool.kv_buffer if hasattr(pool, "kv_buffer") else pool.k_buffer + pool.v_buffer
        for buffer in buffers:
            buffer.zero_()
    if states := getattr(scheduler.req_to_token_pool, "mamba_pool", None):
        for buffer in (*states.mamba_cache.conv, states.mamba_cache.temporal):
            buffer.zero_()


def _obey(order: str, rid: str) -> None:
    """Carry out an order. ``forget`` ends a round, and the others are for ``faults``."""
    faults.obey(order, rid)
    if order == "forget":
        audit.forget()
        kv_events.forget()
        for table in (rooms, timing.aborted, triggers.reused):
            table.clear()


def _of_this_rank(scheduler: Any) -> dict[str, Any]:
    """Return the part of a census in which the ranks of an engine may differ."""
    idle = scheduler.is_fully_idle() and all(queue != RELEASING for queue, _ in held(scheduler))
    awaited = ["it holds a request"]
    if idle:
        awaited = faults.awaited(scheduler) + kv_events.differences(scheduler, triggers.met)
    return {
        "awaited": awaited,
        "working": faults.working(),
        "struck": list(faults.struck),
        "findings": [*audit.happened(), *(audit.leftovers(scheduler) if idle else ())],
    }


def _of_all_ranks(scheduler: Any) -> list[dict[str, Any]]:
    """Return this rank's part, and on the first rank also the latest of each other one's.

    Most ranks cannot answer, and pipeline stages cannot wait for each other. So they leave their
    parts in torch's store.
    """
    ranks, own = importlib.import_module("torch.distributed"), _of_this_rank(scheduler)
    store = ranks.distributed_c10d._get_default_store()
    keys = [f"{ROUTE}/{rank}" for rank in range(ranks.get_world_size())]
    if ranks.get_rank():
        store.set(keys[ranks.get_rank()], json.dumps(own))
        return [own]
    return [own, *(json.loads(store.get(key)) for key in keys[1:] if store.check([key]))]


def _answer(usual: Callable[..., Any], scheduler: Any, message: Any) -> Any:
    """Answer a query for the scheduler's state with a census, if the query is ours."""
    if not (message.rid or "").startswith(ROUTE):
        return usual(scheduler, message)
    _obey(*message.rid.split(" ", 2)[1:])
    census = {
        "ranks": _of_all_ranks(scheduler),
        "met": dict(triggers.met),
        "aborted": dict(timing.aborted),
        "reused": dict(triggers.reused),
        "held": [(queue, r.rid, len(r.output_ids)) for queue, r in held(scheduler)],
        "longest_prompt": scheduler.max_req_input_len,
    }
    return sys.modules[timing.MESSAGES].GetInternalStateReqOutput(internal_state=census)


def _add_route(*_args: Any, **_options: Any) -> None:
    """Add the census's route to SGLang's HTTP server.

    It asks the schedulers as ``/server_info`` does, so it follows any pause, at less cost.
    """
    server = sys.modules["sglang.srt.entrypoints.http_server"]

    async def ask(order: str = "", rid: str = "") -> Any:
        with hooks.ours(f"the route {ROUTE}"):
            manager = server._global_state.tokenizer_manager
            manager.auto_create_handle_loop()
            message = sys.modules[timing.MESSAGES].GetInternalStateReq(rid=f"{ROUTE} {order} {rid}")
            asked = manager.get_internal_state_communicator(message)
            with hooks.theirs():
                replies = [reply.internal_state for reply in await asked]
            if order == "forget":
                audit.forget()
            replies[0]["ranks"][0]["findings"] += audit.happened()  # in this process
            return replies

    server.app.add_api_route(ROUTE, ask)


@hooks.plugin("splitrig_census")
def register() -> None:
    """Register the hooks. This is the ``sglang.srt.plugins`` entry point."""
    if not os.environ.get(VARIABLE):
        return
    for part in (audit, timing, triggers):
        part.register()
    if os.environ.get(faults.VARIABLE):  # these two are for engines that serve nobody else
        faults.register()
        kv_events.register()
    hooks.after(_erase_kv, f"{SCHEDULER}.flush_cache")
    hooks.around(_answer, f"{SCHEDULER}.get_internal_state")
    hooks.before(_add_route, "sglang.srt.entrypoints.http_server.launch_server")
    hooks.before(_add_route, "sglang.srt.entrypoints.http_server.init_multi_tokenizer")
