"""What a Hugging Face checkpoint directory holds, and whether it is whole."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitrig.envhelpers import InputError

INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_VALUES = 4_000_000


@dataclass(frozen=True)
class Tensor:
    """Where one tensor lies; ``start`` counts from the beginning of its file."""

    name: str
    dtype: str
    start: int
    size: int


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object saved as UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    _require_file(path)
    with path.open("rb") as file:
        return _parse(file.read(MAX_JSON_BYTES + 1), path.name)


def shard_names(index: dict[str, Any]) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{INDEX} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or "/" in name or not name.endswith(".safetensors"):
            raise InputError(f"{INDEX} names {name!r:.80}, which is no shard beside it")
    return sorted(set(weight_map.values()))


def read_layout(directory: Path) -> dict[str, list[Tensor]]:
    """Each shard's tensors in file order. Raises InputError, naming the file, unless whole."""
    index = read_json(directory / INDEX) if _listed(directory / INDEX) else None
    if index is not None:
        names = shard_names(index)
    else:
        names = sorted(path.name for path in directory.glob("[!.]*.safetensors"))
        if not names:
            raise InputError("it has no *.safetensors file (other weight formats are not read)")
        if "model.safetensors" not in names and any("-of-" in name for name in names):
            raise InputError(f"{INDEX} is missing")
    layout = {name: _read_shard(directory / name) for name in names}
    if index is not None:
        held = {(tensor.name, shard) for shard, tensors in layout.items() for tensor in tensors}
        for tensor, shard in index["weight_map"].items():
            if (tensor, shard) not in held:
                raise InputError(f"{shard} lacks {tensor}, which {INDEX} puts there")
    return layout


def _listed(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def _require_file(path: Path) -> None:
    if not path.is_file():
        state = "a dangling link" if path.is_symlink() and not path.exists() else "missing"
        raise InputError(f"{path.name} is {state}")


def _parse(data: bytes, what: str) -> dict[str, Any]:
    if len(data) > MAX_JSON_BYTES or sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise InputError(
            f"{what} is over the limit of {MAX_JSON_BYTES >> 20} MiB or {MAX_JSON_VALUES:,} values"
        )
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise InputError(f"{what} is not a JSON object")
    return value


def _read_shard(path: Path) -> list[Tensor]:
    _require_file(path)
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(8)
        if head == b"version ":
            raise InputError(f"{path.name} is a Git LFS pointer (`git lfs pull` gets the weights)")
        start = 8 + int.from_bytes(head, "little")
        if start > size:
            raise InputError(f"{path.name} is truncated, or is not a safetensors file")
        header = _parse(file.read(min(start - 8, MAX_JSON_BYTES + 1)), f"the header of {path.name}")
    header.pop("__metadata__", None)
    damaged = InputError(f"the header of {path.name} does not describe its data")
    tensors = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "data_offsets": [int(begin), int(end)]} if begin <= end:
                tensors.append(Tensor(name, dtype, start + begin, end - begin))
            case _:
                raise damaged
    tensors.sort(key=lambda tensor: (tensor.start, tensor.size))
    for tensor in tensors:
        if tensor.start != start:
            raise damaged
        start += tensor.size
    if start != size:
        state = "truncated" if size < start else "too long"
        raise InputError(f"{path.name} is {state}: {size:,} bytes instead of {start:,}")
    return tensors
