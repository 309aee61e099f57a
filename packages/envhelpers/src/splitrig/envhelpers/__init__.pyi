from ._address import host_address, pinned_address
from ._devices import (
    Device,
    device_environment,
    device_masks,
    device_processes,
    split_devices,
    visible_devices,
)
from ._errors import InputError, UnfitError
from ._gpus import holders
from ._guardian import Guardian
from ._holder import memory_holder_command
from ._lease import Lease, Released
from ._link import GuardianLost
from ._memory import MemoryMonitor, format_size, memory_used, wait_for_memory
from ._net import join_host_port, split_host_port
from ._process import Process, Template, describe_exit
from ._sweep import sweep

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
    "device_masks",
    "device_processes",
    "format_size",
    "holders",
    "host_address",
    "join_host_port",
    "memory_holder_command",
    "memory_used",
    "pinned_address",
    "split_devices",
    "split_host_port",
    "sweep",
    "visible_devices",
    "wait_for_memory",
]
