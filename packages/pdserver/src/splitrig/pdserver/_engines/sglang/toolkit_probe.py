"""Prints what a host has for SGLang on CUDA, as JSON, without importing torch or starting CUDA.

It is run by path in the engine's interpreter (Python 3.10 or later), so it imports nothing of ours.
"""

import ctypes
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _driver_cuda() -> str | None:
    """The newest CUDA that it runs. A forward-compatible libcuda counts, unlike with NVML."""
    if not _loads("libcuda.so.1"):
        return None
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _driver() -> str | None:
    if not _loads("libnvidia-ml.so.1"):
        return None
    nvml, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
    nvml.nvmlInit_v2()
    nvml.nvmlSystemGetDriverVersion(text, len(text))
    return text.value.decode() or None


def _nvcc() -> str:
    """The one that FlashInfer and SGLang take, which is never one that pip installed."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return str(Path(home, "bin", "nvcc"))
    return shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"


def _release(nvcc: str) -> str | None:
    try:
        said = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    return next(iter(re.findall(r"release (\d+\.\d+)", said)), None)


def _links(nvcc: str, compiler: str | None) -> bool:
    """They link against the directory two above nvcc's name, even if that names a wrapper."""
    if any(Path(nvcc).parent.parent.glob("lib*/libcudart.so")) or compiler is None:
        return True
    asked = [compiler, "-print-file-name=libcudart.so"]
    return Path(subprocess.run(asked, capture_output=True, text=True).stdout).is_absolute()


def _torch_cuda() -> str | None:
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return None
    text = Path(spec.origin).with_name("version.py").read_text()
    return next(iter(re.findall(r"(?m)^cuda\b.*= ['\"](\d+\.\d+)", text)), None)


def main() -> None:
    nvcc, compiler = _nvcc(), shutil.which(os.environ.get("CXX", "c++"))
    facts = {
        "driver": _driver(),
        "driver_cuda": _driver_cuda(),
        "torch_cuda": _torch_cuda(),
        "nvcc": nvcc,
        "nvcc_cuda": _release(nvcc),
        "links": _links(nvcc, compiler),
        "compiler": compiler,
        "headers": Path(sysconfig.get_path("include"), "Python.h").exists(),
        "unloadable": [library for library in sys.argv[1:] if not _loads(library)],
    }
    print("\n" + json.dumps(facts))


if __name__ == "__main__":
    main()
