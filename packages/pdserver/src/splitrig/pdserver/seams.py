"""The layer under a fleet: the engine that serves, the place where it runs, and the plans."""

from splitrig.pdserver._engines.base import Engine
from splitrig.pdserver._engines.choice import engine_of
from splitrig.pdserver._engines.sglang.argv import portable_settings
from splitrig.pdserver._engines.sglang.install import find_install
from splitrig.pdserver._engines.sglang.sync.journal import Answer, Journal
from splitrig.pdserver._fleet.place import placement_of
from splitrig.pdserver._placement.base import FleetPlan, Placement
from splitrig.pdserver._placement.watch import Watch
from splitrig.pdserver._plan.host import Install
from splitrig.pdserver._plan.process import Plugin, ProcessPlan
from splitrig.pdserver._plan.releases import Release, nearest_release

__all__ = [
    "Answer",
    "Engine",
    "FleetPlan",
    "Install",
    "Journal",
    "Placement",
    "Plugin",
    "ProcessPlan",
    "Release",
    "Watch",
    "engine_of",
    "find_install",
    "nearest_release",
    "placement_of",
    "portable_settings",
]
