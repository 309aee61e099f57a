"""Replay published deltas, and measure how far each version has moved each tensor from the base.

It is a process of its own, so that a run can stop it. The last version stays in ``--local``.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from splitrig import weightsync

_CHUNK = 2**22  # values
_FURTHEST = 20  # tensors that are reported for a version
_WORDS = {"BF16": "<u2", "F16": "<u2", "F32": "<u4"}
# The gap between neighbouring values, as a share of their size.
SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_LEAST_HALF = 2.0**-24  # float16 rounds by this much, however small the value


def _floats(words: Any, kind: str) -> Any:
    if kind == "BF16":
        return (words.astype("<u4") << 16).view("<f4")
    return words.view("<f2" if kind == "F16" else "<f4").astype("<f4")


def _furthest(old: Any, new: Any, kind: str, share: float) -> float:
    most = 0.0
    for start in range(0, len(old), _CHUNK):
        before, after = old[start : start + _CHUNK], new[start : start + _CHUNK]
        changed = before != after
        before, after = _floats(before[changed], kind), _floats(after[changed], kind)
        with np.errstate(all="ignore"):
            moved = abs(after - before) - share * np.maximum(abs(before), abs(after))
        most = max(most, float(np.nan_to_num(moved, nan=np.inf, posinf=np.inf).max(initial=0)))
    return max(0.0, most - _LEAST_HALF * (kind == "F16"))


def moves(base: Path, other: Path, dtype: str, decay: float) -> dict[str, float]:
    """For each tensor of floats, its largest change beyond what rounding and decay explain."""
    old, new, found = weightsync.read_checkpoint(base), weightsync.read_checkpoint(other), {}
    for name, typed in old.types.items():
        kind = typed.partition("[")[0]
        if kind in _WORDS and old.tensors[name].size:
            pair = (
                np.memmap(path, np.uint8, "r", offset, size).view(_WORDS[kind])
                for path, offset, size in (old.tensors[name], new.tensors[name])
            )
            share = max(SPACING[dtype], SPACING[_NAMES[kind]]) + decay
            found[name] = _furthest(next(pair), next(pair), kind, share)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="splitrig.flows._checks.moves", description=__doc__)
    for name in ("--base", "--source", "--local", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--dtype", choices=SPACING, required=True, help="of the trainer")
    parser.add_argument("--decay", type=float, nargs="+", required=True, help="for each version")
    args = parser.parse_args()
    versions = []
    for version, decay in enumerate(args.decay, 1):
        try:
            weightsync.pull(args.base, args.source, args.local, version)
        except weightsync.DeltaError as error:
            sys.exit(str(error))
        found = moves(args.base, args.local, args.dtype, decay)
        furthest = sorted(found.items(), key=lambda item: -item[1])[:_FURTHEST]
        versions.append({"tensors": len(found), "furthest": dict(furthest)})
    args.out.write_text(json.dumps(versions))


if __name__ == "__main__":
    main()
