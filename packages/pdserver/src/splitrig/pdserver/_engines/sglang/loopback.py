"""Keeps torch's and Mooncake's listeners on loopback, in an engine that serves only there.

Both listen on every interface, ask for no credentials, and have no setting for it. This file runs
inside the engine's interpreter, which may lack splitrig, so it imports nothing of ours.
"""

import contextlib
import ctypes
import functools
import importlib
import ipaddress
import os
import pkgutil
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

VARIABLE = "SPLITRIG_LOOPBACK_ONLY"

_MOONCAKE = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine"
_STORE_PARAMETERS = ("host_name", "port", "world_size", "is_master")
_BIND = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32, use_errno=True
)
# Where the address lies in a sockaddr.
_ADDRESS = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


def _loopback(host: str) -> str | None:
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return host
    return None


def confine_stores() -> None:
    """Give each store that torch serves for a loopback address a socket that is bound there."""
    store = importlib.import_module("torch.distributed").TCPStore
    initialise = store.__init__

    def on_loopback(self: Any, *args: Any, **options: Any) -> None:
        given = {**dict(zip(_STORE_PARAMETERS, args, strict=False)), **options}
        host = _loopback(given.get("host_name", ""))
        if host and given.get("is_master") and given.get("port") and len(args) < 8:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            # A busy port is for torch to judge: it may be that of a store which this one shares.
            with contextlib.suppress(OSError):
                if options.get("master_listen_fd") is None:
                    bound = socket.create_server((host, given["port"]), family=family)
                    options["master_listen_fd"] = bound.detach()
        initialise(self, *args, **options)

    store.__init__ = on_loopback


def _narrowed(address: bytes, host: str) -> bytes:
    """A sockaddr with ``host`` in place of "every interface"."""
    family = socket.AddressFamily(struct.unpack_from("H", address)[0])
    if (place := _ADDRESS.get(family)) is None or any(address[place]):
        return address
    if family == socket.AF_INET:
        host = "127.0.0.1" if ":" in host else host
    elif ":" not in host:
        host = f"::ffff:{host}"
    return address[: place.start] + socket.inet_pton(family, host) + address[place.stop :]


def _slots(function: int, folder: str) -> Iterator[ctypes.c_void_p]:
    """The entries of the offset tables through which a folder's libraries call a function."""
    wanted = struct.pack("P", function)
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, mode, *_, path = line.split(maxsplit=5)
        if mode == "rw-p" and path.startswith(folder + os.sep):
            start, end = (int(bound, 16) for bound in span.split("-"))
            data = ctypes.string_at(start, end - start)
            at = -1
            while (at := data.find(wanted, at + 1)) >= 0:
                yield from [] if at % len(wanted) else [ctypes.c_void_p.from_address(start + at)]


@contextlib.contextmanager
def binding_to(host: str, folder: str) -> Iterator[bool]:
    """In the block, the libraries that are loaded from ``folder`` bind ``host`` for any address.

    Yields whether they could be made to.
    """
    real = ctypes.cast(ctypes.CDLL(None).bind, ctypes.c_void_p).value or 0

    def bind(fd: int, address: int, length: int) -> int:
        return int(_BIND(real)(fd, _narrowed(ctypes.string_at(address, length), host), length))

    ours, slots = _BIND(bind), list(_slots(real, folder))
    for slot in slots:
        slot.value = ctypes.cast(ours, ctypes.c_void_p).value
    try:
        yield bool(slots)
    finally:
        for slot in slots:
            slot.value = real


def _confine_mooncake(host: str, initialise: Any, *args: Any, **options: Any) -> Any:
    library = Path(str(importlib.import_module("mooncake.engine").__file__)).resolve()
    with binding_to(host, str(library.parent)) as confined:
        if not confined:
            print("splitrig: this build of Mooncake listens on every interface", file=sys.stderr)
        return initialise(*args, **options)


def register() -> None:
    """The ``sglang.srt.plugins`` entry point."""
    if os.environ.get(VARIABLE) != "1" or not (host := _loopback(os.getenv("SGLANG_HOST_IP", ""))):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    confine_stores()
    with contextlib.suppress(ImportError, AttributeError):  # a release that has it elsewhere
        pkgutil.resolve_name(target := f"{_MOONCAKE}.MooncakeTransferEngine.initialize")
        HookRegistry.register(target, functools.partial(_confine_mooncake, host), HookType.AROUND)
