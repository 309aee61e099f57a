"""A stand-in for ``cuda.bindings.driver``, held to the real one by test_driver_contract.py.

Streams are threads and device memory is ordinary memory. Work that reaches a region after it was
unregistered is recorded in ``faults``, where a GPU would have crashed.
"""

import collections
import ctypes
import enum
import itertools
import threading
import time
from pathlib import Path

PAGE = 4096
CONTEXT = 0xC0


class CUpointer_attribute(enum.IntEnum):
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 0
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 1
    CU_POINTER_ATTRIBUTE_BUFFER_ID = 2


class Stream:
    def __init__(self):
        self.work = collections.deque()
        self.changed = threading.Condition()
        self.capturing = False

    def put(self, operation):
        with self.changed:
            self.work.append(operation)
            if len(self.work) == 1:
                threading.Thread(target=self.run, daemon=True).start()
        return (0,)

    def run(self):
        while True:
            self.work[0]()
            with self.changed:
                self.work.popleft()
                if not self.work:
                    self.changed.notify_all()
                    return

    def synchronize(self):
        with self.changed:
            self.changed.wait_for(lambda: not self.work)


def mapped(address, size):
    """The permissions of the mapping that holds all of the range, or an empty string."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= address and address + size <= end:
            return permissions
    return ""


class StandIn:
    CUpointer_attribute = CUpointer_attribute

    def __init__(self):
        self.faults = []
        self.initialised = False
        self.host = {}  # address -> (address, size, buffer id)
        self.allocated = {}  # address -> what keeps the memory alive
        self.streams = {}
        self.ids = itertools.count(16)
        self.local = threading.local()

    @property
    def contexts(self):
        return vars(self.local).setdefault("contexts", [0])

    def find(self, address):
        for each in list(self.host.values()):
            if each[0] <= address < each[0] + each[1]:
                return each
        return None

    def cuInit(self, flags):
        self.initialised = True
        return (0,)

    def cuDeviceGetCount(self):
        return 0, 1

    def cuDeviceGet(self, ordinal):
        return 0, ordinal

    def cuDeviceGetName(self, size, device):
        return 0, b"stand-in".ljust(size, b"\0")

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, CONTEXT

    def cuDevicePrimaryCtxRelease(self, device):
        return (0,)

    def cuDevicePrimaryCtxGetState(self, device):
        return 0, 0, 1

    def cuCtxGetCurrent(self):
        return (0, self.contexts[-1]) if self.initialised else (3, None)

    def cuCtxSetCurrent(self, context):
        self.contexts[-1] = context
        return (0,)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuGetProcAddress(self, name, version, flags):
        return 0, int(hasattr(self, name.decode())), 0

    def cuMemAlloc(self, size):
        memory = ctypes.create_string_buffer(size)
        self.allocated[ctypes.addressof(memory)] = memory
        return 0, ctypes.addressof(memory)

    def cuMemFree(self, address):
        del self.allocated[address]
        self.host.pop(address, None)
        return (0,)

    cuMemFreeHost = cuMemFree

    def cuMemHostAlloc(self, size, flags):
        _, address = self.cuMemAlloc(size)
        self.host[address] = (address, size, next(self.ids))
        return 0, address

    def cuMemHostRegister(self, address, size, flags):
        if not self.contexts[-1]:
            return (201,)
        if not size or flags > 0xF:
            return (1,)
        for start, length, _ in list(self.host.values()):
            if start < address + size and address < start + length:
                return (1,) if start in self.allocated else (712,)
        if flags & 4 or "w" not in mapped(address, size):
            return (1,)
        self.host[address] = (address, size, next(self.ids))
        return (0,)

    def cuMemHostUnregister(self, address):
        if not self.contexts[-1]:
            return (201,)
        if self.host.pop(address, None):
            return (0,)
        return (1,) if self.find(address) else (713,)

    def cuMemHostGetDevicePointer(self, address, flags):
        return (0, address) if self.find(address) else (1, None)

    def cuPointerGetAttribute(self, attribute, address):
        return (0, each[attribute]) if (each := self.find(address)) else (1, None)

    def cuStreamCreate(self, flags):
        handle = next(self.ids)
        self.streams[handle] = Stream()
        return 0, handle

    def cuStreamDestroy(self, stream):
        del self.streams[stream]
        return (0,)

    def cuStreamGetCtx(self, stream):
        return (0, CONTEXT) if stream in self.streams else (201, None)

    def cuStreamBeginCapture(self, stream, mode):
        self.streams[stream].capturing = True
        return (0,)

    def cuStreamEndCapture(self, stream):
        self.streams[stream].capturing = False
        return 0, None

    def cuStreamIsCapturing(self, stream):
        return 0, int(self.streams[stream].capturing)

    def cuStreamQuery(self, stream):
        return (600 if self.streams[stream].work else 0,)

    def cuStreamSynchronize(self, stream):
        self.streams[stream].synchronize()
        return (0,)

    def reachable(self, address):
        if not self.find(address):
            self.faults.append(f"a stream reached {address:#x} after it was unregistered")
            return False
        return True

    def copy(self, target, source, size, stream, host):
        if not target or not source:
            return (1,)
        if self.find(host):
            return self.streams[stream].put(
                lambda: self.reachable(host) and ctypes.memmove(target, source, size)
            )
        self.streams[stream].synchronize()
        ctypes.memmove(target, source, size)
        return (0,)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        return self.copy(target, source, size, stream, host=target)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        return self.copy(target, source, size, stream, host=source)

    def cuStreamWriteValue32(self, stream, address, value, flags):
        def write():
            if self.reachable(address):
                ctypes.c_uint32.from_address(address).value = value

        return self.streams[stream].put(write)

    def cuStreamWaitValue32(self, stream, address, value, flags):
        def wait():
            word = ctypes.c_uint32.from_address(address)
            while self.reachable(address) and ctypes.c_int32(word.value - value).value < 0:
                time.sleep(0.0005)

        return self.streams[stream].put(wait)
