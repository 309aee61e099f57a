"""Turns a record into a result. Nothing here looks at the host."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from splitrig.flows._core.flow import Check, Finding, Seen
from splitrig.flows._record.store import FORMAT, Event, plain

Result = dict[str, Any]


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


def of_kind(events: Sequence[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def judge(events: Sequence[Event], checks: Mapping[str, Check]) -> Result:
    start, last = events[0], events[-1]
    seen = _Seen({event["key"]: event["value"] for event in of_kind(events, "seen")})
    shared = {e["check"]: SHARED_CHECKS[e["check"]] for e in of_kind(events, "expect")}
    errors = [_without_clock(event) for event in of_kind(events, "error")]
    if last["event"] != "end":
        errors.append({"kind": "killed", "message": "the record stops short: the run was killed"})
    unfit = bool(errors) and errors[0]["kind"] == "unfit"
    wanted = {} if unfit else {**checks, **shared, "nothing_left": nothing_left}
    judged = [_judge_one(name, check, seen) for name, check in wanted.items()]
    failed = bool(errors) or any(check["ok"] is False for check in judged)
    simulated = sorted({event["part"] for event in of_kind(events, "simulated")})
    return {
        "format": FORMAT,
        "id": start["id"],
        "flow": start["flow"],
        "profile": start["profile"],
        "verdict": "unfit" if unfit else "fail" if failed else "pass",
        "simulated": bool(simulated),
        "simulated_parts": simulated,
        "checks": judged,
        "error": errors[0] if errors else None,
        "timings": _timings(events),
        "notes": {event["topic"]: event["text"] for event in of_kind(events, "note")},
        "hosts": [_without_clock(event) for event in of_kind(events, "host")],
    }


def _without_clock(event: Event) -> dict[str, Any]:
    return {key: value for key, value in event.items() if key not in ("event", "time", "t")}


def _judge_one(name: str, check: Check, seen: Seen) -> dict[str, Any]:
    try:
        finding = check(seen)
        if not isinstance(finding, Finding):
            raise TypeError(f"it returned {finding!r}, not a Finding")
    except _NotSeenError:
        finding = Finding(
            False, "not reached: the run ended before this was seen", {"reached": False}
        )
    except Exception as error:
        finding = Finding(False, f"what was recorded cannot be judged: {error!r}")
    evidence = plain({"summary": finding.summary, **finding.details})
    return {"name": name, "ok": finding.ok if finding.ran else None, "evidence": evidence}


def _timings(events: Sequence[Event]) -> dict[str, float]:
    timings: dict[str, float] = {}
    for step, following in itertools.pairwise([*of_kind(events, "step"), events[-1]]):
        spent = timings.get(step["text"], 0.0) + following["t"] - step["t"]
        timings[step["text"]] = round(spent, 3)
    return {**timings, "total": events[-1]["t"]}


def first_cause(result: Result) -> str | None:
    """One line on why a run is not green."""
    if error := result["error"]:
        return str(error["message"])
    failed = [check for check in result["checks"] if check["ok"] is False]
    return f"{failed[0]['name']}: {failed[0]['evidence']['summary']}" if failed else None
