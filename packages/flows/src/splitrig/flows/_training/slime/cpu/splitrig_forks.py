"""Lets Ray's workers fork from one process that has imported slime, Megatron and SGLang.

Each of slime's actors would import them again, and one only after another. A new worker instead
hands its command line, environment and log files to that process, and waits while a fork of it does
the work. Ray knows a worker by the token on its command line, so it takes the fork for its own.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from pathlib import Path

VARIABLE = "SPLITRIG_SLIME_FORKS"

_WORKER = "default_worker.py"
_STREAMS = [0, 1, 2]
_ACTORS = (
    "slime.backends.megatron_utils.actor",
    "slime.backends.sglang_utils.sglang_engine",
    "slime.ray.rollout",
    "slime.rollout.sglang_rollout",
    "slime.rollout.data_source",
)


def hand_over() -> None:
    """If this process is a worker of Ray's and can be forked instead, do so and never return."""
    address, command = os.environ.get(VARIABLE), sys.orig_argv[1:]
    while command and command[0].startswith("-"):
        del command[0]
    if not (address and command and command[0].endswith(_WORKER) and Path(address).exists()):
        return
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b"."], _STREAMS)
        line.sendall(json.dumps([command, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        line.recv(1)  # until the fork has ended
    os._exit(0)


def serve(address: str) -> None:
    """Start the process that workers fork from, as a fork of this one. It ends when this does."""
    listener = socket.create_server(address, family=socket.AF_UNIX)
    parent = os.getpid()
    if os.fork():
        listener.close()
        return
    for module in _ACTORS:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while os.getppid() == parent:
        if select.select([listener], [], [], 1)[0]:
            with listener.accept()[0] as line:
                if not os.fork():
                    listener.close()
                    _become_the_worker(line)
    os._exit(0)


def _become_the_worker(line: socket.socket) -> None:
    """Take on the command line, environment and streams of the worker at the other end, and run."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for theirs, ours in zip(socket.recv_fds(line, 1, len(_STREAMS))[1], _STREAMS, strict=True):
        os.dup2(theirs, ours)
        os.close(theirs)
    sys.argv, environ, folder = json.loads(line.makefile().readline())
    os.environ.clear()
    os.environ.update(environ)
    os.chdir(folder)
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()
