"""Turns a record into a result. Nothing here looks at the host."""

from collections.abc import Mapping, Sequence
from typing import Any

from splitrig.flows._core.flow import Check, Finding, Seen
from splitrig.flows._record import events as ev
from splitrig.flows._record.events import Event, Judged, of_kind
from splitrig.flows._record.result import Result, not_reached, summarise
from splitrig.flows._record.store import plain


class _NotSeenError(KeyError):
    pass


class _Seen(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise _NotSeenError(key)


def nothing_left(seen: Seen) -> Finding:
    left = seen["left"]
    nodes = left.get("hosts", {})
    shares = {"": left, **{f" on {name}": share for name, share in nodes.items()}}
    found = [
        f"{kind}{where}: {item}"
        for where, share in shares.items()
        for kind, items in share.get("remains", {}).items()
        for item in items
    ]
    if found:
        return Finding(False, f"left behind {'; '.join(found)}", left)
    if unknown := [share["unknown"] for share in nodes.values() if "unknown" in share]:
        return Finding(False, f"not known: {'; '.join(unknown)}", left)
    counts = "{} processes, {} ports and {} GPUs".format(
        *(sum(share[kind] for share in shares.values()) for kind in ("processes", "ports", "gpus"))
    )
    where = f", here or on {', '.join(nodes)}" if nodes else ""
    return Finding(True, f"none of {counts} is still held{where}", left)


def _rise(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, int | None]:
    return {
        port: None if count is None or before.get(port) is None else count - before[port]
        for port, count in after.items()
    }


def kv_crossed_link(seen: Seen) -> Finding:
    link = seen["link"]
    moved, route = _rise(link["before"], link["after"]), f"{link['from']} to {link['to']}"
    if not moved:
        return Finding.skipped(f"there is no link from {route}, which share a network stack")
    if None in moved.values() or not link["token_bytes"]:
        why = "a counter cannot be read" if link["token_bytes"] else "this model's KV is not sized"
        return Finding.skipped(why, {"bytes": moved})
    total, size = sum(filter(None, moved.values())), link["tokens"] * link["token_bytes"]
    summary = (
        f"{total / 1e6:.2f} MB crossed from {route}, for {size / 1e6:.2f} MB of KV "
        f"({link['tokens']} tokens)"
    )
    return Finding(total >= size, summary, {"bytes": moved, "kv_bytes": size})


def rdma_used(seen: Seen) -> Finding:
    moved = _rise(seen["rdma_before"], seen["rdma_after"])
    busy = [port for port, count in moved.items() if count and count > 0]
    summary = f"counters rose on {', '.join(busy)}" if busy else "no RDMA port's counters moved"
    return Finding(bool(busy), summary, {"bytes": moved})


# Checks that any flow can get, by ``Run.expect``.
SHARED_CHECKS: dict[str, Check] = {"rdma_used": rdma_used, "kv_crossed_link": kv_crossed_link}


def judge(events: Sequence[Event], checks: Mapping[str, Check]) -> Result:
    return summarise(events, findings(events, checks))


def findings(events: Sequence[Event], checks: Mapping[str, Check]) -> list[Judged]:
    seen = _Seen({event.key: event.value for event in of_kind(events, ev.Seen)})
    shared = {event.check: SHARED_CHECKS[event.check] for event in of_kind(events, ev.Expect)}
    wanted = {**checks, **shared, "nothing_left": nothing_left}
    return [_judge_one(name, check, seen) for name, check in wanted.items()]


def _judge_one(name: str, check: Check, seen: Seen) -> Judged:
    try:
        finding = check(seen)
        if not isinstance(finding, Finding):
            raise TypeError(f"it returned {finding!r}, not a Finding")
    except _NotSeenError:
        return not_reached(name)
    except Exception as error:
        finding = Finding(False, f"what was recorded cannot be judged: {error!r}")
    evidence = plain({"summary": finding.summary, **finding.details})
    return Judged(name=name, ok=finding.ok if finding.ran else None, evidence=evidence)
