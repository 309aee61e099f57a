"""AMD GPUs, through amdsmi."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from splitrig.envhelpers._errors import UnfitError
from splitrig.envhelpers._vendors.base import MIB, Device, Selection
from splitrig.envhelpers._vendors.masks import at_position, read_mask, with_prefix

CONTROL_NODE = Path("/dev/kfd")


def connect(environ: Mapping[str, str]) -> "Amd | None":
    if not CONTROL_NODE.exists():
        return None
    try:
        # Without ROCm's library the import prints its complaint and raises KeyError.
        with contextlib.redirect_stdout(sys.stderr):
            import amdsmi
    except (ImportError, OSError, KeyError, AttributeError) as error:
        rocm = Path(environ.get("ROCM_PATH") or "/opt/rocm")
        if not rocm.exists():
            return None  # Any laptop with AMD graphics has the node.
        raise UnfitError(
            f"this host has ROCm in {rocm}, but amdsmi cannot be imported ({error!r}). Install "
            "the amdsmi that matches it: the extra 'amd', or the copy in ROCm's share/amd_smi"
        ) from error
    try:
        amdsmi.amdsmi_init()
        return Amd(amdsmi)
    except amdsmi.AmdSmiException as error:
        raise _broken(error) from error


def _broken(error: Exception) -> UnfitError:
    return UnfitError(
        f"this runner is broken: it has an AMD driver, but amdsmi fails: {error}. Check that "
        "amd-smi works, and that this user may open /dev/kfd and /dev/dri"
    )


class Amd:
    def __init__(self, amdsmi: Any) -> None:
        self._smi = amdsmi
        # HIP's order need not be the handles'. Releases before ROCm 6.4 cannot tell it.
        query = getattr(amdsmi, "amdsmi_get_gpu_enumeration_info", None)
        found = [
            (handle, (query and self._ask(query, handle)) or {})
            for handle in amdsmi.amdsmi_get_processor_handles()
        ]
        if all(isinstance(info.get("hip_id"), int) for _, info in found):
            found.sort(key=lambda pair: pair[1]["hip_id"])
        self._handles: dict[str, Any] = {}
        self._rocr_names: dict[str, str] = {}
        for index, (handle, info) in enumerate(found):
            uuid = amdsmi.amdsmi_get_gpu_device_uuid(handle)
            if uuid in self._handles:  # The partitions of one card can share its UUID.
                uuid = f"{uuid}-{index}"
            self._handles[uuid] = handle
            self._rocr_names[uuid] = info.get("hip_uuid", "")

    def _ask(self, query: Callable[[Any], Any], handle: Any) -> Any:
        """The driver's answer, or None when this device has none to give."""
        try:
            return query(handle)
        except self._smi.AmdSmiLibraryException as error:
            codes = self._smi.amdsmi_wrapper
            if error.get_error_code() in (
                codes.AMDSMI_STATUS_NOT_SUPPORTED,
                codes.AMDSMI_STATUS_NO_PERM,
            ):
                return None
            raise _broken(error) from error

    def _memory(self, handle: Any) -> tuple[int | None, int | None]:
        usage = self._ask(self._smi.amdsmi_get_gpu_vram_usage, handle) or {}
        total, used = usage.get("vram_total"), usage.get("vram_used")
        if isinstance(total, int) and isinstance(used, int) and total:
            return total * MIB, used * MIB
        return None, None

    def devices(self) -> list[Device]:
        found = []
        for index, (uuid, handle) in enumerate(self._handles.items()):
            asic = self._ask(self._smi.amdsmi_get_gpu_asic_info, handle) or {}
            bus_id = self._ask(self._smi.amdsmi_get_gpu_device_bdf, handle)
            name = asic.get("market_name") or "AMD GPU"
            found.append(Device(index, uuid, name, "amd", *self._memory(handle), bus_id))
        return found

    def select(self, environ: Mapping[str, str]) -> Selection:
        """ROCr's mask comes first, and HIP's counts within what that leaves."""
        hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
        selection = Selection(self.devices())
        applied: list[str] = []
        for variable in ("ROCR_VISIBLE_DEVICES", hip, "GPU_DEVICE_ORDINAL"):
            if variable not in environ:
                continue
            setting = f"{variable}={environ[variable]!r}"
            devices, warnings = self._narrow(selection.devices, variable, environ[variable])
            if applied and selection.devices and warnings and not devices:
                raise UnfitError(
                    f"{setting} leaves no device, because it counts from 0 within the "
                    f"{len(selection.devices)} left by {' and '.join(applied)}. Set just one"
                )
            selection = Selection(devices, selection.warnings + warnings)
            applied.append(setting)
        return selection

    def _narrow(self, devices: list[Device], variable: str, value: str) -> Selection:
        names = {self._rocr_names[device.uuid]: device for device in devices}
        return read_mask(
            variable, value, lambda item: at_position(item, devices) or with_prefix(item, names)
        )

    def memory_used(self, uuid: str) -> int | None:
        return self._memory(self._handles[uuid])[1] if uuid in self._handles else None

    def processes(self, uuid: str) -> dict[int, int | None]:
        if uuid not in self._handles:
            return {}
        found = self._ask(self._smi.amdsmi_get_gpu_process_list, self._handles[uuid]) or ()
        return {process["pid"]: process["memory_usage"]["vram_mem"] for process in found}

    def close(self) -> None:
        with contextlib.suppress(self._smi.AmdSmiException):
            self._smi.amdsmi_shut_down()
