"""Stand-ins for NVML, amdsmi and npu-smi, so that our own driver code runs without the hardware."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from splitrig.envhelpers._gpu import devices
from splitrig.envhelpers._vendors import amd, nvidia
from splitrig.envhelpers._vendors.masks import MASK_VARIABLES

MIB = 1 << 20
GIB = 1 << 30


def smi_file(name):
    if not os.environ.get("SPLITRIG_TEST_DATA"):
        pytest.skip("SPLITRIG_TEST_DATA does not name the folder of captured tool output")
    return Path(os.environ["SPLITRIG_TEST_DATA"], "smi", name)


def bare_environ(**variables):
    """These, and what a child needs to import splitrig."""
    return {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), **variables}


def fail(code):
    raise pynvml.NVMLError(code)


@dataclass
class Card:
    """``used`` may be a list of successive answers, whose last one stays; None is unsupported."""

    uuid: str
    name: str = "NVIDIA H100"
    total: int = 80 * GIB
    used: object = 0
    reserved: int = 615 * MIB
    bus_id: str = "00000000:1B:00.0"
    processes: dict = field(default_factory=dict)
    slices: list | None = None
    instance: int = 0
    error: int | None = None
    polls: int = 0
    minor: int | None = None
    dead: bool = False  # it gives no handle, or on AMD no UUID

    def memory(self, version=None):
        if self.error:
            fail(self.error)
        used = self.used
        if isinstance(used, list):
            used = used[min(self.polls, len(used) - 1)]
        self.polls += 1
        if used is None:
            fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(total=self.total, used=used + (0 if version else self.reserved))


def cards(count, **fields):
    return [Card(f"GPU-{n}abcdef0-1111-2222-3333-444455556666", **fields) for n in range(count)]


def forget_host(monkeypatch):
    for variable in (*MASK_VARIABLES, "CUDA_DEVICE_ORDER", "SPLITRIG_SIM_GPUS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    monkeypatch.setattr(nvidia, "CONTROL_NODE", Path("/nonexistent"))
    monkeypatch.setattr(nvidia, "BOUND_CARDS", Path("/nonexistent"), raising=False)
    monkeypatch.setattr(amd, "CONTROL_NODE", Path("/nonexistent"))
    devices._warn_once.cache_clear()


def no_driver(monkeypatch, tools):
    """Returns an environment whose PATH is just the directory ``tools``."""
    forget_host(monkeypatch)
    return {"PATH": str(tools), "ROCM_PATH": str(tools / "rocm")}


def write_tool(path, script):
    path.write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
    path.chmod(0o755)


def fake_nvml(monkeypatch, found):
    """Returns the list of open sessions."""
    forget_host(monkeypatch)
    sessions = []

    def mig_slice(card, place):
        return card.slices[place] if place < len(card.slices) else fail(pynvml.NVML_ERROR_NOT_FOUND)

    def handle(place):
        card = found[place] or fail(pynvml.NVML_ERROR_NO_PERMISSION)
        return fail(pynvml.NVML_ERROR_UNKNOWN) if card.dead else card

    answers = {
        "Init": lambda: sessions.append(1),
        "Shutdown": sessions.pop,
        "DeviceGetCount": lambda: len(found),
        "DeviceGetHandleByIndex": handle,
        "DeviceGetMinorNumber": lambda card: card.minor,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetPciInfo": lambda card: SimpleNamespace(busId=card.bus_id),
        "DeviceGetMemoryInfo": Card.memory,
        "DeviceGetMigMode": lambda card: (
            fail(pynvml.NVML_ERROR_NOT_SUPPORTED) if card.slices is None else [1, 1]
        ),
        "DeviceGetMaxMigDeviceCount": lambda card: 7,
        "DeviceGetMigDeviceHandleByIndex": mig_slice,
        "DeviceGetGpuInstanceId": lambda card: card.instance,
        "DeviceGetComputeInstanceId": lambda card: 0,
        "DeviceGetGraphicsRunningProcesses": lambda card: [],
        "DeviceGetComputeRunningProcesses": lambda card: [
            SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in card.processes.items()
        ],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    return sessions


class AmdError(Exception):
    def get_error_code(self):
        return self.args[0]


def fake_amdsmi(monkeypatch, found, hip_ids=None):
    forget_host(monkeypatch)

    def vram(card):
        if card.error:
            raise AmdError(card.error)
        return {"vram_total": card.total // MIB, "vram_used": card.used // MIB}

    def unless_dead(answer):
        def query(card):
            if card.dead:
                raise AmdError(12)
            return answer(card)

        return query

    module = SimpleNamespace(
        AmdSmiException=AmdError,
        AmdSmiLibraryException=AmdError,
        amdsmi_wrapper=SimpleNamespace(AMDSMI_STATUS_NOT_SUPPORTED=2, AMDSMI_STATUS_NO_PERM=10),
        amdsmi_init=lambda: None,
        amdsmi_shut_down=lambda: None,
        amdsmi_get_processor_handles=lambda: found,
        amdsmi_get_gpu_device_uuid=unless_dead(lambda card: card.uuid[4:]),
        amdsmi_get_gpu_device_bdf=lambda card: card.bus_id.lower(),
        amdsmi_get_gpu_asic_info=lambda card: {"market_name": card.name},
        amdsmi_get_gpu_vram_usage=vram,
        amdsmi_get_gpu_process_list=lambda card: [
            {"pid": pid, "memory_usage": {"vram_mem": size}} for pid, size in card.processes.items()
        ],
        amdsmi_get_gpu_enumeration_info=unless_dead(
            lambda card: {
                "hip_id": (hip_ids or range(len(found)))[found.index(card)],
                "hip_uuid": card.uuid[:12],
            }
        ),
    )
    monkeypatch.setitem(sys.modules, "amdsmi", module)
    monkeypatch.setattr(amd, "CONTROL_NODE", Path(os.devnull))
    return {"PATH": "/nonexistent"}


def cuda_masks(uuid):
    """Values of CUDA_VISIBLE_DEVICES, and whether driver 580 shows a one-GPU host's GPU."""
    shown = ["0", " 0", "0,", "+0", "00", "0gpu", "0,1", "0,-1", f"0,{uuid}"]
    shown += [uuid, uuid[:10], uuid.upper()]
    hidden = ["", "-1", "1,0", "all", "NoDevFiles", uuid.lower(), "0,0", f"{uuid},{uuid}"]
    shown += [f"{uuid}x", f"MIG-{uuid[4:]}", f"GPU-{uuid[4:].replace('-', '')}", str(2**32), "-0"]
    shown += ["GPU--"]
    hidden += [f"{uuid[:10]} ", f" {uuid}", uuid[:4], "0,00", ",0"]
    return dict.fromkeys(shown, True) | dict.fromkeys(hidden, False)
