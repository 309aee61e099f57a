"""This host: devices, leases of GPUs and ports, and a guardian that leaves no process behind."""

import importlib
from typing import TYPE_CHECKING

from splitrig.envhelpers._errors import InputError, UnfitError

if TYPE_CHECKING:
    from splitrig.envhelpers._address import host_address, pinned_address
    from splitrig.envhelpers._devices import (
        Device,
        device_environment,
        split_devices,
        visible_devices,
    )
    from splitrig.envhelpers._gpus import holders
    from splitrig.envhelpers._guardian import Guardian
    from splitrig.envhelpers._lease import Lease, Released
    from splitrig.envhelpers._link import GuardianLost
    from splitrig.envhelpers._memory import MemoryMonitor, wait_for_memory
    from splitrig.envhelpers._net import join_host_port, split_host_port
    from splitrig.envhelpers._process import Process, Template, describe_exit
    from splitrig.envhelpers._sweep import sweep
else:
    # Each name loads on first use: pytest imports this package for its plugin in every run.
    _MODULES = {
        "_address": ("host_address", "pinned_address"),
        "_devices": ("Device", "device_environment", "split_devices", "visible_devices"),
        "_gpus": ("holders",),
        "_guardian": ("Guardian",),
        "_lease": ("Lease", "Released"),
        "_link": ("GuardianLost",),
        "_memory": ("MemoryMonitor", "wait_for_memory"),
        "_net": ("join_host_port", "split_host_port"),
        "_process": ("Process", "Template", "describe_exit"),
        "_sweep": ("sweep",),
    }

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "Device",
    "Guardian",
    "GuardianLost",
    "InputError",
    "Lease",
    "MemoryMonitor",
    "Process",
    "Released",
    "Template",
    "UnfitError",
    "describe_exit",
    "device_environment",
    "holders",
    "host_address",
    "join_host_port",
    "pinned_address",
    "split_devices",
    "split_host_port",
    "sweep",
    "visible_devices",
    "wait_for_memory",
]
