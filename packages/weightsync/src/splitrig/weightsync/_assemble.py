"""Makes one whole checkpoint of an earlier one and of files with some new tensors."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from splitrig.weightsync._checkpoint import INDEX, Checkpoint, is_shard, read_shard
from splitrig.weightsync._io import Span, write_object

_COPIED = "copied.safetensors"


def assemble(before: Checkpoint, pieces: Sequence[Path], target: Path) -> dict[str, str]:
    """Make the checkpoint ``target``: ``before``, with the tensors of these safetensors files.

    A later file wins over an earlier one. Files that count whole are linked, and not copied. Return
    the dtype and shape of each tensor that the pieces have.
    """
    shards = [read_shard(piece) for piece in pieces]
    new = {name: kind for shard in shards for name, kind in shard.types.items()}
    spans = before.tensors | {name: at for shard in shards for name, at in shard.tensors.items()}
    by_file = defaultdict(list)
    for name, span in spans.items():
        by_file[span.path].append(name)
    target.mkdir(parents=True)
    for name, path in before.files.items():
        if name != INDEX and not is_shard(name):
            (target / name).symlink_to(path.resolve())
    places = dict.fromkeys(spans, _COPIED)
    for number, (path, names) in enumerate(by_file.items()):
        if len(names) == len(read_shard(path).tensors):
            (target / (link := f"model-{number}.safetensors")).symlink_to(path.resolve())
            places |= dict.fromkeys(names, link)
    if copied := {name: spans[name] for name, place in places.items() if place == _COPIED}:
        _write_shard(target / _COPIED, copied, before.types | new)
    write_object(target / INDEX, {"metadata": {}, "weight_map": places}, durable=False)
    return new


def _write_shard(path: Path, spans: Mapping[str, Span], types: Mapping[str, str]) -> None:
    """Write these tensors' bytes as a safetensors file."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, span in spans.items():
        dtype, bracket, shape = types[name].partition("[")
        offsets = [end, end := end + span.size]
        header[name] = {
            "dtype": dtype,
            "shape": json.loads(bracket + shape),
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for span in spans.values():
            file.writelines(span.chunks())
