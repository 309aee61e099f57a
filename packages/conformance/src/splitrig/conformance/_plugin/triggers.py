"""Counts the *triggers* that an engine meets: the situations that scenarios bring about."""

from collections import Counter
from functools import partial
from typing import Any

from splitrig.conformance._plugin import kv_events
from splitrig.conformance._plugin.queues import SCHEDULER, TRANSFERS, is_ours, role_of, rooms
from splitrig.pdserver import hooks

ARRIVALS = "arrival of a request to abort"  # one at each side, unless the router sends it again

# The triggers that are met when a function is called. A release or a fork may lack some.
_CALLS = {
    "optimistic prefill given up": f"{SCHEDULER}.optimistic_release_and_requeue",
    "checksum": f"{TRANSFERS}.checksum.KvChecksumComputer.compute",
}

met: Counter[str] = Counter()
# By id, the tokens of a prompt that prefill has not computed, and those that decode had cached.
reused: dict[str, tuple[int, int]] = {}
_decoded: set[str] = set()


def _note_arrival(_scheduler: Any, request: Any, *_args: Any, **_options: Any) -> None:
    """Note a request's room and prompt, and count it if it is to be aborted."""
    kv_events.note_prompt(request)
    if is_ours(request.rid) and request.bootstrap_room is not None:
        rooms[request.bootstrap_room] = request.rid
    if ";abort=" in request.rid:
        met[ARRIVALS] += 1


def _count_batch(scheduler: Any, batch: Any, *_args: Any, **_options: Any) -> None:
    """Count the triggers that a batch meets, just before it runs."""
    role, requests = role_of(scheduler), batch.reqs
    if not requests:
        return
    options = {(r.sampling_params.temperature, r.return_logprob) for r in requests}
    facts = {
        f"{role} step": True,
        f"{role} batch": len(requests) > 1,
        f"mixed {role} batch": len(options) > 1,
    }
    facts[f"several adapters in a {role} batch"] = len({r.lora_id for r in requests} - {None}) > 1
    facts[f"images in a {role} batch"] = sum(bool(r.multimodal_inputs) for r in requests) > 1
    if role == "prefill":
        facts["prefix hit in the host's pool"] = any(r.host_hit_length for r in requests)
        scored = [r for r in requests if 0 <= r.logprob_start_len < len(r.origin_input_ids) - 1]
        facts["chunked prompt"] = scheduler.chunked_req is not None
        facts["prompt logprobs in one batch"] = len(scored) > 1
        facts["prefix hit on prefill"] = any(r.cached_tokens for r in requests)
        facts["prefix hit on decode"] = any(r.disagg_decode_prefix_len for r in requests)
        facts["prefill ahead of decode"] = any(r.pending_bootstrap for r in requests)
        _count_reuse(batch)
    else:
        new = {r.rid for r in requests} - _decoded
        _decoded.update(new)
        facts["first tokens in one batch"] = len(new) > 1
    met.update(fact for fact, holds in facts.items() if holds)


def _count_reuse(batch: Any) -> None:
    """Take the tokens that a batch of prefill's computes off those that its requests reuse."""
    for request, computed in zip(batch.reqs, batch.extend_lens, strict=True):
        if is_ours(request.rid):
            left, _ = reused.get(request.rid, (len(request.origin_input_ids), 0))
            reused[request.rid] = left - computed, request.disagg_decode_prefix_len


def _count_gaps(*args: Any, **options: Any) -> None:
    """Count the places where a transfer's pages are neighbours on one side and not the other.

    Either backend takes the pages to read, and then those to write, as arrays.
    """
    source, target, *_ = (arg for arg in (*args, *options.values()) if hasattr(arg, "ndim"))
    for a, b, c, d in zip(source, source[1:], target, target[1:], strict=False):
        if (b - a == 1) != (d - c == 1):
            met[f"gap in {'decode' if b - a == 1 else 'prefill'}'s pages alone"] += 1


def _count_call(trigger: str, *_args: Any, **_options: Any) -> None:
    """Count a trigger."""
    met[trigger] += 1


def register() -> None:
    """Register the hooks."""
    hooks.before(_note_arrival, f"{SCHEDULER}.handle_generate_request")
    hooks.before(_count_batch, f"{SCHEDULER}.run_batch")
    hooks.before(_count_gaps, f"{TRANSFERS}.mooncake.conn.MooncakeKVManager.send_kvcache")
    hooks.before(_count_gaps, f"{TRANSFERS}.nixl.conn.NixlKVManager.send_kvcache")
    for trigger, target in _CALLS.items():
        if hooks.exists(target):
            hooks.before(partial(_count_call, trigger), target)
