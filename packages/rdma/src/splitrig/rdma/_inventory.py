"""Facts about one machine. ``None`` always means unknown, never absent or zero.

The fields of these classes are also the snapshot format: changing them needs a new version there.
"""

import re
from dataclasses import dataclass

ACTIVE = 4
BY_SHAPE = "shape"

_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")


class RdmaError(ValueError):
    """A path, file or list that the user gave is wrong."""


@dataclass(frozen=True)
class Place:
    """Where a PCI function sits: host bridge, root port, further bridges, then its own bus id."""

    path: tuple[str, ...] = ()
    numa: int | None = None

    @property
    def bus_id(self) -> str | None:
        return self.path[-1] if self.path else None


@dataclass(frozen=True)
class Gid:
    index: int
    address: str
    type: str | None = None
    netdev: str | None = None


@dataclass(frozen=True)
class Bond:
    name: str
    members: tuple[str, ...] = ()
    gbps: float | None = None


@dataclass(frozen=True)
class Port:
    number: int
    state: int | None = None
    physical_state: str | None = None
    gbps: float | None = None
    link_layer: str | None = None
    gids: tuple[Gid, ...] | None = None
    """The slots in use."""
    netdevs: tuple[str, ...] = ()
    bond: Bond | None = None


@dataclass(frozen=True)
class Nic:
    name: str
    ports: tuple[Port, ...] = ()
    place: Place = Place()
    driver: str | None = None
    node_type: int | None = None
    software: bool = False
    physical_function: str | None = None
    """The parent's bus id, if this is a virtual function."""
    verbs: bool | None = None
    """Whether this process may open the verbs device."""
    nvswitch: str | None = None
    """What shows that it leads only to the NVSwitches: its VPD, board id or, as a guess, shape."""


@dataclass(frozen=True)
class Gpu:
    vendor: str
    place: Place


@dataclass(frozen=True)
class Topology:
    """What an NCCL topology file says, in the terms of sysfs."""

    name: str
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Host:
    """What only the live host can tell."""

    memlock_unlimited: bool
    memlock_bytes: int
    peermem: bool
    dmabuf: bool


@dataclass(frozen=True)
class Inventory:
    """The RDMA devices and GPUs of one machine."""

    nics: tuple[Nic, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    topology: Topology | None = None
    host: Host | None = None
    sysfs: str | None = None


def bus_id(text: str) -> str | None:
    """A PCI address as sysfs spells it (NVML: ``00000000:1A:00.0``), or None if it is not one."""
    match = _BUS_ID.fullmatch(text.strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def natural(name: str) -> list[str]:
    """A sort key that puts ``mlx5_2`` before ``mlx5_10``."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
