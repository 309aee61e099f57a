"""What this very process holds on a GPU. Nothing here loads CUDA or torch, or initialises them."""

import ctypes
import gc
import os
import sys
import uuid
from typing import Any


def cuda_devices() -> dict[str, bool]:
    """Once CUDA has started here: its devices' bare UUIDs in order, and whether each has a context.

    From then on no change of CUDA_VISIBLE_DEVICES reaches this process.
    """
    try:
        cuda = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return {}
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if cuda.cuDeviceGetCount(ctypes.byref(count)):
        return {}
    found = {}
    for ordinal in range(count.value):
        raw = ctypes.create_string_buffer(16)
        if cuda.cuDeviceGetUuid_v2(raw, ordinal) or cuda.cuDevicePrimaryCtxGetState(
            ordinal, ctypes.byref(flags), ctypes.byref(active)
        ):
            return {}
        found[str(uuid.UUID(bytes=raw.raw))] = bool(active.value)
    return found


def torch_device_module() -> Any:
    """``torch.cuda`` or ``torch.npu``, if this process uses it already; else None."""
    for name in ("cuda", "npu"):
        module = getattr(sys.modules.get("torch"), name, None)
        if module is not None and module.is_initialized():
            return module
    return None


def drop_caches() -> None:
    """Give back the device memory that only garbage and torch's allocator hold."""
    gc.collect()
    if (module := torch_device_module()) is not None:
        module.empty_cache()
