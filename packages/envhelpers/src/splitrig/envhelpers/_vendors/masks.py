"""Visibility variables, read as the drivers read them."""

import re
from collections.abc import Callable, Mapping, Sequence

from splitrig.envhelpers._vendors.base import Device, Selection

MASK_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ASCEND_RT_VISIBLE_DEVICES",
)

_LEADING_NUMBER = re.compile(r"\s*([+-]?)0*(\d{1,18})", re.ASCII)
_HIDE_THE_REST = ("", "-1", "NoDevFiles")


def leading_number(item: str) -> int | None:
    """What C's ``strtol`` makes of it: ``" +1gpu"`` is 1."""
    match = _LEADING_NUMBER.match(item)
    return int(match[1] + match[2]) if match else None


def at_position(item: str, devices: Sequence[Device]) -> Device | None:
    position = leading_number(item)
    return devices[position] if position is not None and 0 <= position < len(devices) else None


def with_index(item: str, devices: Sequence[Device]) -> Device | None:
    index = leading_number(item)
    return next((device for device in devices if device.index == index), None)


def with_prefix(item: str, names: Mapping[str, Device]) -> Device | None:
    """The one device that has a name starting so. Only the hex digits may differ in case."""
    prefix = item[:4] + item[4:].rstrip().lower()
    found = {device.uuid: device for name, device in names.items() if name.startswith(prefix)}
    return next(iter(found.values())) if len(prefix) > 4 and len(found) == 1 else None


def read_mask(variable: str, value: str, find: Callable[[str], Device | None]) -> Selection:
    """The list ends at the first item that names no device, and a repeated one voids it."""
    chosen: list[Device] = []
    for item in value.split(","):
        device = find(item)
        if device is None:
            if item.strip() in _HIDE_THE_REST:
                break
            return Selection(
                chosen, (f"{variable}={value!r} ends at {item!r}, which names no device here",)
            )
        if device in chosen:
            return Selection(
                [], (f"{variable}={value!r} names a device twice, so the driver shows none",)
            )
        chosen.append(device)
    return Selection(chosen)


def select_cuda(
    devices: list[Device], environ: Mapping[str, str], aliases: Mapping[str, Device]
) -> Selection:
    """Apply CUDA_VISIBLE_DEVICES, whose first item decides between indices and UUIDs."""
    value = environ.get("CUDA_VISIBLE_DEVICES")
    if value is None or not devices:
        return Selection(devices)
    if value.startswith(("GPU-", "MIG-")):
        names = {**aliases, **{device.uuid: device for device in devices}}
        return read_mask("CUDA_VISIBLE_DEVICES", value, lambda item: with_prefix(item, names))

    chosen, warnings = read_mask(
        "CUDA_VISIBLE_DEVICES", value, lambda item: with_index(item, devices)
    )
    mixed = len({device.name for device in devices if not device.is_mig}) > 1
    if chosen and mixed and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        warnings += (
            f"CUDA_VISIBLE_DEVICES={value!r} is ambiguous: this host has different cards, and CUDA "
            "numbers the fastest first. It is read in PCI order, as nvidia-smi numbers them. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs",
        )
    return Selection(chosen, warnings)
