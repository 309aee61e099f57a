"""Checks that an engine registers its memory with Mooncake as RDMA needs, and TCP does not."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from splitrig.pdserver import hooks

_MODULE = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine"
ENGINE = f"{_MODULE}.MooncakeTransferEngine"

_regions: dict[int, int] = {}  # the length of each that is registered, by its address
_twice: set[int] = set()


def _note_registered(_engine: Any, ptrs: Sequence[int], lengths: Sequence[int]) -> None:
    """Note regions as they are registered."""
    _twice.update(_regions.keys() & ptrs)
    _regions.update(zip(ptrs, lengths, strict=False))


def _note_deregistered(_engine: Any, ptrs: Sequence[int]) -> None:
    """Forget regions as they are deregistered."""
    for address in ptrs:
        _regions.pop(address, None)


def mistakes(buffers: Any) -> Iterator[str]:
    """Say what is wrong with the registrations, given a transfer manager's ``kv_args``."""
    kinds = {
        "KV": zip(buffers.kv_data_ptrs, buffers.kv_item_lens, strict=False),
        "metadata": zip(buffers.aux_data_ptrs, buffers.aux_item_lens, strict=False),
        "state": zip(
            chain(*buffers.state_data_ptrs), chain(*buffers.state_item_lens), strict=False
        ),
    }
    for kind, own in kinds.items():
        used = [address for address, item in own if address and item]
        if not all(any(0 <= at - start < n for start, n in _regions.items()) for at in used):
            yield f"a buffer of its {kind} is not registered with Mooncake"
    if _twice:
        yield "it has registered memory with Mooncake that was registered already"


def register() -> None:
    """Register the hooks."""
    hooks.before(_note_registered, f"{ENGINE}.batch_register")
    hooks.before(_note_deregistered, f"{ENGINE}.batch_deregister")
