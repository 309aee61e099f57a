"""The hosts of a run, and which process had which GPU and NIC."""

from collections.abc import Sequence
from typing import Any

from splitrig.flows._core.judge import of_kind
from splitrig.flows._record.store import Event

_NOT_FACTS = ("event", "time", "t", "host", "gpus", "rdma", "notes", "warnings")


def _hosts(events: Sequence[Event]) -> dict[str, Event]:
    """By name. A host that does not name itself is the one that the run began on."""
    return {e.get("host") or events[0]["host"]: e for e in of_kind(events, "host")}


def _placed(events: Sequence[Event], host: str) -> list[Event]:
    return [e for e in of_kind(events, "process") if (e.get("host") or events[0]["host"]) == host]


def hosts(events: Sequence[Event]) -> list[dict[str, Any]]:
    found = []
    for name, event in _hosts(events).items():
        facts = {key: value for key, value in event.items() if key not in _NOT_FACTS}
        sglang = facts.pop("sglang", None)
        if sglang and facts["engine"] != "sim":  # the simulator only imitates a release
            commit = f" at {sglang['commit'][:12]}" if sglang["commit"] else ""
            facts["engine"] = f"SGLang {sglang['version']}{commit} in {sglang['path']}"
            facts["python"] = sglang["python"]
        facts |= event.get("notes", {})
        if facts.get("transfer") == facts.get("backend"):
            facts.pop("backend", None)
        facts["processes"] = list(dict.fromkeys(e["name"] for e in _placed(events, name)))
        found.append({"name": name, "facts": facts})
    return found


def layout(events: Sequence[Event]) -> list[dict[str, Any]]:
    """For each host that used a GPU or has RDMA NICs: its GPUs, and its fabric."""
    described = _hosts(events)
    found = []
    for name in dict.fromkeys([events[0]["host"], *described]):
        leased = described.get(name, {}).get("gpus", ())
        gpus = {gpu["uuid"]: {**gpu, "users": {}, "nics": {}} for gpu in leased}
        for process in _placed(events, name):
            for gpu in process.get("gpus", ()):
                row = gpus.setdefault(gpu["uuid"], {**gpu, "users": {}, "nics": {}})
                row["users"][process["name"]] = None
                row["nics"] |= dict.fromkeys(process.get("nics", ()))
        fabric = described.get(name, {}).get("rdma")
        if gpus or fabric:
            rows = sorted(gpus.values(), key=lambda gpu: gpu["index"])
            found.append({"name": name, "gpus": rows, "fabric": fabric})
    return found
