"""NVIDIA GPUs and MIG slices, through NVML, which creates no CUDA context."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pynvml

from splitrig.envhelpers._errors import UnfitError
from splitrig.envhelpers._vendors.base import Device, Selection
from splitrig.envhelpers._vendors.masks import select_cuda

CONTROL_NODE = Path("/dev/nvidiactl")

_NO_ANSWER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)


def connect(environ: Mapping[str, str]) -> "Nvidia | None":
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise _broken(f"NVML does not start: {error}") from error
        _refuse_half_a_driver(environ)
        return None
    try:
        return Nvidia()
    except BaseException:
        pynvml.nvmlShutdown()
        raise


def _broken(cause: str) -> UnfitError:
    return UnfitError(
        f"this runner is broken: it has an NVIDIA driver, but {cause}. Restart the container or "
        "reload the driver, until nvidia-smi works"
    )


def _refuse_half_a_driver(environ: Mapping[str, str]) -> None:
    """No NVML library means no NVIDIA GPUs, unless other parts of the driver are here."""
    tool = shutil.which("nvidia-smi", path=environ.get("PATH", os.defpath))
    if tool:
        try:
            done = subprocess.run(
                [tool, "-L"], capture_output=True, text=True, errors="replace", timeout=20
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _broken(f"nvidia-smi does not answer: {error}") from error
        if done.returncode:
            said = " ".join((done.stdout + done.stderr).split())[:300]
            raise _broken(f"nvidia-smi exits with {done.returncode}: {said}")
    if tool or CONTROL_NODE.exists():
        raise UnfitError(
            f"this host has {tool or CONTROL_NODE}, but libnvidia-ml.so.1 cannot be loaded. Put "
            "its directory in LD_LIBRARY_PATH; a container needs the driver capability 'utility'"
        )


def _ask(query: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The driver's answer, or None when this device or driver has none to give."""
    try:
        answer = query(*args, **options)
    except pynvml.NVMLError as error:
        if error.value in _NO_ANSWER:
            return None
        raise _broken(f"NVML fails: {error}") from error
    return _text(answer)


def _text(answer: Any) -> Any:
    return answer.decode() if isinstance(answer, bytes) else answer


def _memory(handle: Any) -> tuple[int | None, int | None]:
    """Total and used. Version 1 of the query counts the driver's own reservation as used."""
    info = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, version=pynvml.nvmlMemory_v2)
    if info is None:
        info = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return (info.total, info.used) if info is not None and info.total else (None, None)


def _bus_id(card: Any) -> str | None:
    """In the form of sysfs, whose domain has four digits where NVML's has eight."""
    info = _ask(pynvml.nvmlDeviceGetPciInfo, card)
    if info is None:
        return None
    domain, _, rest = _text(info.busId).lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}" if rest else None


def _slices(card: Any) -> list[Any] | None:
    """The card's MIG slices; None when MIG is off."""
    mode = _ask(pynvml.nvmlDeviceGetMigMode, card)
    if mode is None or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    places = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    handles = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place) for place in places)
    return [handle for handle in handles if handle is not None]


def _cards() -> Iterator[Any]:
    """The cards that this process may open. CUDA skips the others too when it numbers them."""
    count = _ask(pynvml.nvmlDeviceGetCount) or 0
    cards = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    if cards and all(card is None for card in cards):
        raise _broken(f"none of its {count} GPUs may be opened")
    return (card for card in cards if card is not None)


class Nvidia:
    def __init__(self) -> None:
        self._handles: dict[str, Any] = {}
        self._places: dict[str, tuple[int, str | None]] = {}
        self._aliases: dict[str, str] = {}
        for index, card in enumerate(_cards()):
            card_uuid = _ask(pynvml.nvmlDeviceGetUUID, card)
            slices = _slices(card)
            for handle in [card] if slices is None else slices:
                uuid = _ask(pynvml.nvmlDeviceGetUUID, handle)
                if uuid is None:
                    raise _broken(f"GPU {index} gives no UUID")
                self._handles[uuid] = handle
                self._places[uuid] = (index, _bus_id(card))
                if slices is not None:
                    instance = _ask(pynvml.nvmlDeviceGetGpuInstanceId, handle)
                    compute = _ask(pynvml.nvmlDeviceGetComputeInstanceId, handle)
                    self._aliases[f"MIG-{card_uuid}/{instance}/{compute}"] = uuid
                    self._aliases.setdefault(card_uuid, uuid)

    def devices(self) -> list[Device]:
        found = []
        for uuid, handle in self._handles.items():
            index, bus_id = self._places[uuid]
            name = _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
            found.append(Device(index, uuid, name, "nvidia", *_memory(handle), bus_id))
        return found

    def select(self, environ: Mapping[str, str]) -> Selection:
        devices = {device.uuid: device for device in self.devices()}
        aliases = {alias: devices[uuid] for alias, uuid in self._aliases.items()}
        return select_cuda(list(devices.values()), environ, aliases)

    def memory_used(self, uuid: str) -> int | None:
        return _memory(self._handles[uuid])[1] if uuid in self._handles else None

    def processes(self, uuid: str) -> dict[int, int | None]:
        if uuid not in self._handles:
            return {}
        queries = (
            pynvml.nvmlDeviceGetGraphicsRunningProcesses,
            pynvml.nvmlDeviceGetComputeRunningProcesses,
        )
        return {
            process.pid: process.usedGpuMemory
            for query in queries
            for process in _ask(query, self._handles[uuid]) or ()
        }

    def close(self) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
