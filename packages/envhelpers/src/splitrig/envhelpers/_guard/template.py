"""An interpreter that imports modules once, then forks a command whenever the guardian asks."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import io
import os
import runpy
import socket
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from . import keeper, wire

_CHANNEL = 3


def main(*modules: str) -> None:
    """Import the modules, and then fork a command for each request from the guardian."""
    _serve(modules, set(os.environ))


def _serve(modules: Sequence[str], before: set[str]) -> None:
    """Be a template, in a process that was started with the variables named in ``before``."""
    os.set_inheritable(_CHANNEL, False)
    channel = socket.socket(fileno=_CHANNEL)
    gc.disable()
    if reason := _import(modules) or _fork_hazard():
        wire.send(channel, {"failed": reason})
        sys.exit(1)
    # SGLang's import says in variables where its kernels are cached. A fork must have them too.
    added = {name: value for name, value in os.environ.items() if name not in before}
    gc.freeze()  # so that a fork's collector does not copy every page that it shares
    gc.enable()
    wire.send(channel, {"ready": True})
    while True:
        spec, fds = wire.receive(channel)
        if not spec:
            return
        sys.stdout.flush()
        sys.stderr.flush()
        if pid := os.fork():
            wire.close_all(fds)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
            continue
        if os.fork():  # the second fork is orphaned, which makes it the guardian's child
            os._exit(0)
        channel.close()
        locks = 5 if spec["is_template"] else 4  # a template gets its channel as a fourth stream
        os.close(keeper.split(socket.socket(fileno=fds[0]), spec, fds[1:locks], fds[locks:]))
        _adopt(added | spec["env"])
        if spec["is_template"]:
            folders = spec["env"].get("PYTHONPATH", "").split(os.pathsep)
            at = int(sys.path[0] == "")
            sys.path[at:at] = [folder for folder in folders if folder and folder not in sys.path]
            _serve(spec["argv"][3:], set(spec["env"]))
        else:
            _run(spec)
        return


def _adopt(variables: dict[str, str]) -> None:
    """Give this process these variables, as if it had been started with them."""
    os.environ.clear()
    os.environ.update(variables)
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None
    importlib.invalidate_caches()


def _import(modules: Sequence[str]) -> str | None:
    """Import each ``MODULE``, or call each ``MODULE:FUNCTION``. Return why one failed, or None."""
    for module in modules:
        try:
            name, _, function = module.partition(":")
            imported = importlib.import_module(name)
            if function:
                getattr(imported, function)()
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            return f"importing {module} failed: {type(error).__name__}: {error}"
    return None


def _fork_hazard() -> str | None:
    """Return why this process is unsafe to fork (CUDA, ROCm or a second thread), or None."""
    # NVIDIA's device files tell nothing: NVML opens them too.
    with contextlib.suppress(OSError):  # it is not loaded
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            return "the imports started CUDA, which does not survive a fork"
    threads = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
    if len(threads) > 1:
        named = ", ".join(sorted(set(threads)))
        return f"the imports left {len(threads)} threads ({named}), and a fork would have only one"
    for fd in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            if str(fd.readlink()) == "/dev/kfd":
                return "the imports opened /dev/kfd, and a GPU driver does not survive a fork"
    return None


def _run(spec: wire.Message) -> None:
    """Run a module here as ``python -m MODULE ARGS`` would."""
    _, _, module, *arguments = spec["argv"]
    if sys.path[0] == "":
        sys.path[0] = spec["cwd"]
    if os.environ.get("PYTHONUNBUFFERED") and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if not hasattr(sys.modules.get(module), "__path__"):
        sys.modules.pop(module, None)
    sys.argv = [module, *arguments]
    sys.orig_argv = spec["argv"]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
