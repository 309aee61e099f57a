"""Measure how far each version of the weights has moved each tensor from the base model.

This runs as a process of its own, so that a run can stop it. Deltas are replayed in ``--local``,
where the last version stays.
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from splitrig import weightsync
from splitrig.flows._training.experts import expert_of
from splitrig.weightsync._siblings import Checkpoint, read_checkpoint, read_version, version_dir

_CHUNK = 2**22  # values
_REPORTED = 20  # tensors, for each version
_WORDS = {"BF16": "<u2", "F16": "<u2", "F32": "<u4"}
# The gap between neighbouring values, as a share of their size.
_SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_LEAST_HALF = 2.0**-24  # float16 rounds by this much, however small the value
_ROUTER_BIAS = re.compile(r"(e_score_correction|expert)_bias$")
_SURE = 20  # if so many values should have changed, chance spares all once in 500 million times
_TOKENS_USED = 32  # different ones, at least: the other rows of an embedding get no gradient


@dataclass
class _Change:
    """How one tensor differs from the base model's."""

    furthest: float | None = None  # beyond rounding and weight decay; None if no value changed
    fine: int = 0  # its values that are so near zero that a step is not rounded away
    fine_changed: int = 0


def _values(checkpoint: Checkpoint, name: str, start: int) -> Any:
    """Return a chunk of a BF16, F16 or F32 tensor as float32 values."""
    kind, (path, offset, size) = checkpoint.types[name].partition("[")[0], checkpoint.tensors[name]
    words = np.memmap(path, np.uint8, "r", offset, size).view(_WORDS[kind])[start : start + _CHUNK]
    if kind == "BF16":
        return (words.astype("<u4") << 16).view("<f4")
    return words.view("<f2" if kind == "F16" else "<f4").astype("<f4")


def _change(
    old: Checkpoint, new: Checkpoint, name: str, dtype: str, decay: float, lr: float
) -> _Change:
    """Compare one tensor of two checkpoints, of a trainer that computes in ``dtype``."""
    kinds = [each.types[name].partition("[")[0] for each in (old, new)]
    spacing = max(_SPACING[each] for each in (dtype, *map(_NAMES.__getitem__, kinds)))
    least, change = _LEAST_HALF * ("F16" in kinds), _Change()
    for start in range(0, old.tensors[name].size // np.dtype(_WORDS[kinds[0]]).itemsize, _CHUNK):
        before, after = _values(old, name, start), _values(new, name, start)
        changed = before.view("<u4") != after.view("<u4")
        if lr > least:
            fine = abs(before) < lr / spacing
            change.fine += int(np.count_nonzero(fine))
            change.fine_changed += int(np.count_nonzero(fine & changed))
        if changed.any():
            before, after = before[changed], after[changed]
            with np.errstate(all="ignore"):
                moved = abs(after - before) - (spacing + decay) * np.maximum(
                    abs(before), abs(after)
                )
            worst = float(np.nan_to_num(moved, nan=np.inf, posinf=np.inf).max())
            change.furthest = max(change.furthest or 0.0, worst - least)
    return change


def _dropped(changes: Mapping[str, _Change], sparse: Mapping[str, float]) -> list[str]:
    """Return the tensors that did not change, although their steps could not all be rounded away.

    The tensors that did change show what share of fine values a step moves. ``sparse`` gives the
    share of a tensor that has a gradient.
    """
    moved = {name: each for name, each in changes.items() if each.furthest is not None}
    shares = [each.fine_changed / each.fine for each in moved.values() if each.fine >= _SURE]
    share = statistics.median(shares or [0])
    return [
        name
        for name, each in changes.items()
        if name not in moved and each.fine * share * sparse.get(name, 1) >= _SURE
    ]


def moves(
    base: Path,
    other: Path,
    dtype: str,
    decay: float,
    *,
    bias: float = 0.0,
    lr: float = 0.0,
    trained: Collection[str] = (),
) -> dict[str, Any]:
    """Compare a checkpoint with the base, and return the fields of a ``Move``.

    A router's bias may have shifted by ``bias``. Each tensor in ``trained`` must have changed, if
    steps of the size ``lr`` can show in it.
    """
    old, new = read_checkpoint(base), read_checkpoint(other)
    changes = {
        name: _change(old, new, name, dtype, decay, lr)
        for name, span in old.tensors.items()
        if span.size and all(each.types[name].partition("[")[0] in _WORDS for each in (old, new))
    }
    found = {
        name: max(0.0, (each.furthest or 0.0) - bias * bool(_ROUTER_BIAS.search(name)))
        for name, each in changes.items()
    }
    judged = {n: changes[n] for n in trained if n in changes and not _ROUTER_BIAS.search(n)}
    sparse = {
        name: min(1, _TOKENS_USED / json.loads(old.types[name].lstrip("BF1632"))[0])
        for name in judged
        if "embed" in name and any("lm_head" in head for head in trained)
    }
    dropped = _dropped(judged, sparse)
    changed = [name for name, each in judged.items() if each.furthest is not None]
    used = {None, *map(expert_of, changed)}
    return {
        "tensors": len(found),
        "furthest": dict(sorted(found.items(), key=lambda item: -item[1])[:_REPORTED]),
        "unmoved": [name for name in dropped if expert_of(name) in used][:_REPORTED],
        "idle": [name for name in dropped if expert_of(name) not in used],
        "changed": len(changed),
        "hidden": len(judged) - len(changed) - len(dropped),
    }


def main() -> None:
    """Measure each version in turn, and write the measurements of all to ``--out`` as JSON."""
    parser = argparse.ArgumentParser(prog="splitrig.flows._training.moves", description=__doc__)
    for name in ("--base", "--source", "--local", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--versions", type=Path, required=True, help="JSON: options of moves()")
    args = parser.parse_args()
    found, versions = [], json.loads(args.versions.read_text())
    for version, options in enumerate(versions, 1):
        folder = version_dir(args.source, version)
        try:
            if version == len(versions) or not isinstance(
                read_version(args.source, version), Checkpoint
            ):
                weightsync.pull(args.base, args.source, folder := args.local, version)
        except weightsync.DeltaError as error:
            sys.exit(str(error))
        found.append(moves(args.base, folder, **options))
    args.out.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
