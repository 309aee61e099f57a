"""Saves the tensors that an engine's model is given by a broadcast, since no file has them."""

import functools
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

from splitrig.pdserver import hooks

_MANAGERS = "sglang.srt.managers"
_UPDATERS = (
    f"{_MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager",
    f"{_MANAGERS}.scheduler.Scheduler",
)


def folder_of(journal: Path, version: object) -> Path:
    """Return the folder in which each bucket of a version lies as a safetensors file."""
    return journal / "received" / str(version)


def _save_and_load(journal: Path, update: Any, updater: Any, request: Any) -> Any:
    """Take one bucket of an update, and have the first rank save it before the model loads it."""
    import torch
    from safetensors.torch import save_file

    model = updater.tp_worker.model_runner.model
    load = model.load_weights

    def save_first(tensors: Iterable[tuple[str, Any]], *args: Any, **options: Any) -> Any:
        named = list(tensors)
        with hooks.ours("the copy of a broadcast"):
            (folder := folder_of(journal, request.weight_version)).mkdir(
                parents=True, exist_ok=True
            )
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in named}
            save_file(copies, draft := folder / f"{time.time_ns()}.tmp", {"format": "pt"})
            draft.replace(draft.with_suffix(".safetensors"))
        return load(named, *args, **options)

    if torch.distributed.get_rank() or not str(request.weight_version).isdecimal():
        return update(updater, request)
    with mock.patch.object(model, "load_weights", save_first):
        return update(updater, request)


def register(journal: Path) -> None:
    """Hook the scheduler's handler of ``/update_weights_from_distributed``."""
    targets = (f"{owner}.update_weights_from_distributed" for owner in _UPDATERS)
    hooks.around(functools.partial(_save_and_load, journal), *targets)
