"""Hooks with which an engine forks its workers, so that they need not import SGLang again.

This file runs inside the engine's interpreter, which may be Python 3.10 without splitrig
installed. So it imports only ``hooks`` and other files that the overlay copies there.
"""

import contextlib
import ctypes
import importlib
import multiprocessing
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

from splitrig.pdserver import hooks

FORK_VARIABLE = "SPLITRIG_FORK_WORKERS"

_GET_TOKENIZER = (
    "sglang.srt.hf_transformers.tokenizer.get_tokenizer",
    "sglang.srt.utils.hf_transformers.tokenizer.get_tokenizer",
)

# Not FlashInfer, which as it is imported reads a variable that SGLang sets.
_LIBRARIES = (
    *("torch", "torch._inductor.compile_fx", "torch._dynamo.repro.after_dynamo", "triton"),
    *("transformers.activations", "torchvision", "scipy.optimize", "tvm_ffi"),
    *("aiohttp", "fastapi", "openai.types.responses"),
)

_tokenizers: dict[str, Any] = {}


def import_libraries() -> None:
    """Import the large libraries that SGLang uses, so that several trees of it can share them."""
    before = set(os.environ)
    for name in _LIBRARIES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for name in os.environ.keys() - before:  # SGLang names the caches' folders, unless they are set
        del os.environ[name]


def _load_once(load: Any, name: str, *args: Any, **options: Any) -> Any:
    """Load each tokenizer once, and reuse it. SGLang's four loads are a third of a forked start."""
    key = repr((name, args, sorted(options.items())))
    if key not in _tokenizers:
        _tokenizers[key] = load(name, *args, **options)
    return _tokenizers[key]


def _cuda_started() -> bool:
    """Tell whether this process has initialised CUDA, after which it cannot fork."""
    with contextlib.suppress(OSError):  # the driver is not loaded
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    return False


def _fork_workers(_result: None, server_args: Any) -> None:
    """Make the engine fork its workers, unless it has a thread or has started CUDA.

    SGLang chooses ``spawn``, under which each worker imports everything again.
    """
    get_tokenizer = pkgutil.resolve_name(hooks.require("fast launch", *_GET_TOKENIZER))
    names = ("tokenizer_mode", "trust_remote_code", "revision", "tokenizer_backend")
    options = {name: getattr(server_args, name) for name in names}
    path = server_args.tokenizer_path or server_args.model_path
    # Loaded now, the workers inherit it. If it does not load, SGLang's own attempt says why.
    with contextlib.suppress(Exception):
        get_tokenizer(path, **options)
    threads = len(list(Path("/proc/self/task").iterdir()))
    if threads > 1 or _cuda_started():
        print("splitrig: workers are spawned, as a thread or CUDA context exists", file=sys.stderr)
    else:
        multiprocessing.set_start_method("fork", force=True)


def _skip_freezing(*_args: Any, **_kwargs: Any) -> None:
    """Skip SGLang's freezing of the garbage collector, which the preloaded process has done.

    Without a warm-up, SGLang would make that call before its server listens.
    """


def register() -> None:
    """Register the hooks of fast launch."""
    hooks.after(_fork_workers, "sglang.srt.entrypoints.engine._set_envs_and_config")
    hooks.around(_load_once, *_GET_TOKENIZER)
    server = "sglang.srt.entrypoints.http_server"
    hooks.replace(_skip_freezing, f"{server}._freeze_gc_after_server_warmup")
