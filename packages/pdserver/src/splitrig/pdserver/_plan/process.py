"""Plans: values that say what would be started, and start nothing."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splitrig.envhelpers import Device, device_environment
from splitrig.envhelpers._siblings import masked


@dataclass(frozen=True)
class Plugin:
    """A file or a package's folder that engines can import, with its SGLang entry points.

    A part of splitrig keeps its module name, and must decorate its entry point with
    ``hooks.plugin(name)``. Any other is imported as ``name``, as is one that is ``top_level``.
    With no groups it is only carried.
    """

    name: str
    file: Path
    groups: Mapping[str, str]  # entry point group -> function in the file
    top_level: bool = False


@dataclass(frozen=True)
class ProcessPlan:
    """Describes a process to start: its command and environment, and its ports, GPUs and NICs."""

    name: str
    argv: tuple[str, ...]
    env: Mapping[str, str | None] = field(default_factory=dict)  # laid over the caller's
    role: str = ""
    url: str | None = None
    ports: tuple[int, ...] = ()  # the first is the HTTP port
    bootstrap_port: int | None = None
    gpus: tuple[Device, ...] = ()
    nics: tuple[str, ...] = ()
    fatal: bytes | None = None  # a regular expression: a log that matches it counts as a death
    # Put before its name in logs and records, to tell apart two fleets that run side by side.
    prefix: str = ""

    def to_json(self) -> dict[str, Any]:
        """Return the plan as the record and a dry run show it, with its secrets masked."""
        return {
            "name": self.prefix + self.name,
            "argv": masked(self.argv),
            "env": masked({name: value for name, value in self.env.items() if value is not None}),
            "role": self.role or self.name,
            "url": self.url,
            "ports": list(self.ports),
            "bootstrap_port": self.bootstrap_port,
            "gpus": [
                {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name, "bus_id": gpu.bus_id}
                for gpu in self.gpus
            ],
            "nics": list(self.nics),
        }


def is_loopback(address: str) -> bool:
    """Tell whether an address is a loopback IP address or ``localhost``."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def extended(listed: str, *items: str) -> str:
    """Return a comma-separated list with these items added, and with none twice."""
    return ",".join(dict.fromkeys(filter(None, map(str.strip, [*listed.split(","), *items]))))


def child_env(
    gpus: Sequence[Device], scratch: str, environ: Mapping[str, str], peers: Sequence[str]
) -> dict[str, str | None]:
    """Return the variables that every process of a run gets.

    They show it only its own GPUs, give it a scratch folder, and keep proxies away from its peers.
    """
    listed = ",".join(environ.get(name, "") for name in ("no_proxy", "NO_PROXY"))
    no_proxy = extended(listed, "localhost", "127.0.0.1", *peers)
    if "*" in no_proxy.split(","):
        no_proxy = "*"  # clients honour the wildcard only when it stands alone
    return {
        **device_environment(gpus),
        "TMPDIR": scratch,
        "PYTHONUNBUFFERED": "1",
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
    }
