"""Snapshots: all that a choice depends on, in a file that can go into a public bug report."""

import json
import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from splitrig.rdma._fabric import Fabric, choose_fabric, relevant
from splitrig.rdma._gids import IPV4, IPV6, LINK_LOCAL, scope
from splitrig.rdma._inventory import Inventory, Nic, Port, RdmaError
from splitrig.rdma._overrides import split_names
from splitrig.rdma._text import read_text

FORMAT = "splitrig-rdma-snapshot"
VERSION = 2
LIMIT_MIB = 8
MAX_PORTS = 1024
MAX_GPUS = 256
MAX_PATH = 128

_SINCE: dict[tuple[type, str], int] = {(Nic, "nvswitch"): 2}  # the fields that older versions lack

# A GID holds an IP or MAC address. The choice needs only its scope.
_STAND_INS = {
    IPV4: "0000:0000:0000:0000:0000:ffff:c000:0201",
    IPV6: "2001:0db8:0000:0000:0000:0000:0000:0001",
    LINK_LOCAL: "fe80:0000:0000:0000:0000:0000:0000:0001",
}


@dataclass(frozen=True)
class _Snapshot:
    inventory: Inventory
    environment: dict[str, str]
    include: tuple[str, ...]
    exclude: tuple[str, ...]


def make_snapshot(
    inventory: Inventory,
    environ: Mapping[str, str] | None = None,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
) -> str:
    """The arguments of ``choose_fabric`` as JSON, without addresses or unrelated variables."""

    def masked(port: Port) -> Port:
        gids = port.gids and tuple(replace(g, address=_STAND_INS[scope(g)]) for g in port.gids)
        return replace(port, gids=gids)

    nics = tuple(replace(nic, ports=tuple(map(masked, nic.ports))) for nic in inventory.nics)
    snapshot = _Snapshot(
        replace(inventory, nics=nics, sysfs=None),
        relevant(environ),
        split_names(include),
        split_names(exclude),
    )
    return json.dumps({"format": FORMAT, "version": VERSION, **asdict(snapshot)}, indent=1) + "\n"


def replay_snapshot(
    path: str | os.PathLike[str], include: Iterable[str] = (), exclude: Iterable[str] = ()
) -> Fabric:
    """The choice that the snapshot's machine made. This host and its variables play no part.

    ``include`` replaces the recorded list and ``exclude`` adds to it. Raises RdmaError.
    """
    what = f"the snapshot {path}"
    text = read_text(Path(path), what, LIMIT_MIB)
    if text.startswith("```"):  # Copied out of a bug report, code fence and all.
        text = text.partition("\n")[2].removesuffix("```")
    try:
        data = json.loads(text)
    except RecursionError:
        raise RdmaError(f"{what} is nested far deeper than the format's 8 levels") from None
    except ValueError as error:
        raise RdmaError(f"{what} is not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise RdmaError(f"{path} is not a snapshot: make one with `splitrig rdma --snapshot FILE`")
    if (version := data.get("version")) not in range(1, VERSION + 1):
        raise RdmaError(
            f"{what} has version {reprlib.repr(version)} and this splitrig "
            f"reads up to {VERSION}: replay it with the release that made it"
        )
    try:
        snapshot: _Snapshot = _build(_Snapshot, data, "$", version)
        _check(snapshot.inventory)
    except RdmaError as error:
        raise RdmaError(f"cannot use {what}: {error}") from None
    return choose_fabric(
        replace(snapshot.inventory, sysfs=None),
        snapshot.environment,
        split_names(include) or snapshot.include,
        split_names(exclude) + snapshot.exclude,
    )


def _build(kind: Any, value: Any, where: str, version: Any) -> Any:
    """``value`` from JSON as an instance of the annotation ``kind``."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _build(arguments[0], value, where, version)
    if origin is tuple and type(value) is list:
        return tuple(
            _build(arguments[0], item, f"{where}[{n}]", version) for n, item in enumerate(value)
        )
    if origin is dict and type(value) is dict:
        return {
            key: _build(str, item, f"{where}.{key:.40}", version) for key, item in value.items()
        }
    if isinstance(kind, type) and is_dataclass(kind) and type(value) is dict:
        stored = [f for f in fields(kind) if _SINCE.get((kind, f.name), 1) <= version]
        if missing := [field.name for field in stored if field.name not in value]:
            raise RdmaError(f"{where} lacks {', '.join(missing)}")
        return kind(
            **{f.name: _build(f.type, value[f.name], f"{where}.{f.name}", version) for f in stored}
        )
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < 2**64:
        return kind(value)
    # A stranger's file must not send control sequences to the terminal.
    if kind is str and type(value) is str and "".join(value.split()).isprintable():
        return value
    if kind is bool and type(value) is bool:
        return value
    raise RdmaError(f"{where} cannot be {reprlib.repr(value)}")


def _check(inventory: Inventory) -> None:
    if sum(len(nic.ports) or 1 for nic in inventory.nics) > MAX_PORTS:
        raise RdmaError(f"it has more than the limit of {MAX_PORTS} ports")
    if len(inventory.gpus) > MAX_GPUS:
        raise RdmaError(f"it has more than the limit of {MAX_GPUS} GPUs")
    places = [nic.place for nic in inventory.nics] + [gpu.place for gpu in inventory.gpus]
    places += inventory.topology.places if inventory.topology else ()
    if any(len(place.path) > MAX_PATH for place in places):
        raise RdmaError(f"a PCI path is longer than the limit of {MAX_PATH} parts")
    if len({nic.name for nic in inventory.nics}) < len(inventory.nics):
        raise RdmaError("two devices have one name")
