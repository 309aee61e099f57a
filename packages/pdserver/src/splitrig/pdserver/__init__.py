"""Plan, start, break and grow SGLang prefill/decode fleets."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from splitrig.pdserver._fleet.client import Client, Generation, RequestError
    from splitrig.pdserver._fleet.fleet import Fleet
    from splitrig.pdserver._fleet.member import Member
    from splitrig.pdserver._fleet.rig import Rig, start_fleet
    from splitrig.pdserver._fleet.spec import FleetSpec
    from splitrig.pdserver._fleet.watch import FleetError, MemberDied

__all__ = [
    "Client",
    "Fleet",
    "FleetError",
    "FleetSpec",
    "Generation",
    "Member",
    "MemberDied",
    "RequestError",
    "Rig",
    "start_fleet",
]

# Loaded on first use: every SGLang and pytest in this environment imports this package for its
# plugins, and so does each simulated server.
_MODULES = ("_fleet.spec", "_fleet.client", "_fleet.watch", "_fleet.fleet", "_fleet.rig")


def __getattr__(name: str) -> object:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
