"""A stand-in for the kernel with which both sides take the checksum of a request's KV."""

import ctypes
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from splitrig.pdserver import hooks
from splitrig.pdserver._engines.sglang.cpu.kernels.replacing import replace


class _AsOnAGpu(torch.Tensor):  # type: ignore[misc]
    """Indices that pass SGLang's assertion of where they are."""

    is_cuda = True


def adler32(data_ptrs: Sequence[int], strides: Sequence[int], indices: Sequence[Any]) -> int:
    """Return the Adler-32 of the items at these indices, in one buffer after another."""
    checksum = zlib.adler32(b"")
    for base, size, own in zip(data_ptrs, strides, indices, strict=True):
        for index in own.tolist():
            checksum = zlib.adler32(ctypes.string_at(base + index * size, size), checksum)
    return checksum


def _disguise(computer: Any, *indices: Any) -> Any:
    """Hand ``compute`` its indices as if they were on a GPU."""
    return (computer, *(i if i is None else i.as_subclass(_AsOnAGpu) for i in indices)), {}


def register() -> None:
    """Register the stand-in."""
    replace("memory.adler32.adler32_strided_checksum", adler32)
    hooks.before(_disguise, "sglang.srt.disaggregation.checksum.KvChecksumComputer.compute")
