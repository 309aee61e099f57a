"""Write new weights in the base checkpoint's own files, order and dtypes.

A delta holds bytes and no dtypes or shapes, so an export must differ from the base in values only.
"""

import mmap
import shutil
from collections.abc import Callable
from pathlib import Path

from splitrig.weightsync._checkpoint import Shard, read_checkpoint

# Given a tensor's name and its bytes in the base: its new bytes, or None to keep those.
NewBytes = Callable[[str, memoryview], memoryview | None]

_OTHER_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx"}


def export_checkpoint(base: Path, target: Path, new_bytes: NewBytes) -> None:
    """Create ``target``, which appears whole or not at all."""
    draft = target.with_name(f".{target.name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        checkpoint = read_checkpoint(base)
        for name, path in checkpoint.files.items():
            if name in checkpoint.shards:
                _write_shard(checkpoint.shards[name], draft / name, new_bytes)
            elif path.suffix not in _OTHER_WEIGHTS:
                shutil.copyfile(path, draft / name)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_shard(shard: Shard, target: Path, new_bytes: NewBytes) -> None:
    with shard.header.path.open("rb") as source:
        # Mapped, so that the base's bytes are read only for the tensors that need them.
        base = memoryview(mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ))
    with target.open("wb") as file:
        file.write(base[: shard.header.size])
        for name, span in sorted(shard.tensors.items(), key=lambda item: item[1]):
            original = base[span.offset : span.offset + span.size]
            new = new_bytes(name, original)
            if new is not None and new.nbytes != span.size:
                raise ValueError(f"{name} has {new.nbytes} bytes, but {span.size} in the base")
            file.write(original if new is None else new)
