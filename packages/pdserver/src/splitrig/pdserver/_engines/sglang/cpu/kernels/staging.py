"""Lets SGLang's staging buffers, which it uses between unequal TP sizes, lie in host memory.

The stand-ins for the kernels that gather and scatter end before they return, so streams and events
have nothing to wait for.
"""

import contextlib
import ctypes
import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import torch

from splitrig.pdserver import hooks

_BUFFER = "sglang.srt.disaggregation.common.staging_buffer"
_HANDLER = "sglang.srt.disaggregation.common.staging_handler"


class _Done:
    """A stream or an event with no work outstanding."""

    def __init__(self, _device: Any) -> None:
        pass

    def query(self, *_others: Any) -> bool:
        return True

    synchronize = record = wait_stream = wait_event = query


class _Kernel:
    """Launches a function as Triton does a kernel, with the first size of its grid."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = hooks.ours(f"the stand-in {function.__name__}")(function)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self._function, grid[0])


def _pool(address: Any, pages: Any, page_size: int, stride: int, like: Any) -> Any:
    """View one layer's keys or values as [pages, tokens, elements], as far as these pages."""
    size = (int(pages.max()) + 1) * page_size * stride * like.element_size()
    memory = (ctypes.c_byte * size).from_address(int(address))
    return torch.frombuffer(memory, dtype=like.dtype).view(-1, page_size, stride)


def gather(count: int, layers: Any, pages: Any, staging: Any, *sizes: int) -> None:
    """Copy some heads of these pages into the staging buffer, one layer after another."""
    _, stride, first, per_layer, width, page_size, *_ = sizes  # the rest is for speed alone
    for layer in range(count):
        pool = _pool(layers[layer], pages, page_size, stride, staging)
        heads = pool[pages, :, first : first + width]
        staging[layer * per_layer : (layer + 1) * per_layer] = heads.flatten()


def scatter(count: int, layers: Any, pages: Any, staging: Any, firsts: Any, *sizes: int) -> None:
    """Copy what each rank of prefill has staged to its heads of these pages."""
    _, stride, per_layer, width, page_size, per_writer, *_ = sizes
    for part in range(count):
        writer, layer = divmod(part, per_writer)
        pool, first = _pool(layers[layer], pages, page_size, stride, staging), int(firsts[writer])
        heads = staging[part * per_layer : (part + 1) * per_layer].view(-1, page_size, width)
        pool[pages.long(), :, first : first + width] = heads


def _drop_index(_result: None, buffer: Any, *_args: Any, **_options: Any) -> None:
    """Name a buffer's device as tensors on a CPU do, which is without an index."""
    buffer.device = buffer.buffer.device


def _lend_index(initialise: Callable[..., None], handler: Any, **options: Any) -> None:
    """Set up decode's handler, which insists that the pool's device has an index."""
    pools = options["kv_buffer_info"]
    indexed = [types.SimpleNamespace(device=torch.device("cpu", 0))]
    initialise(handler, **options | {"kv_buffer_info": pools | {"k_buffers": indexed}})
    handler.kv_buffer_info = pools


def register() -> None:
    """Register the stand-ins."""
    hooks.after(_drop_index, f"{_BUFFER}.StagingBuffer.__init__")
    hooks.around(_lend_index, f"{_HANDLER}.DecodeStagingHandler.__init__")
    for module in (_BUFFER, _HANDLER):
        vars(importlib.import_module(module)).update(
            _STAGING_SUPPORTED_DEVICE_TYPES=("cpu",),
            _fused_gather_to_staging_kernel=_Kernel(gather),
            _fused_scatter_from_staging_kernel=_Kernel(scatter),
            create_device_stream=_Done,
            create_device_event=_Done,
            device_stream_context=contextlib.nullcontext,
        )
