"""Write new weights in the base checkpoint's own files, order and dtypes.

A delta holds bytes and no dtypes or shapes, so an export must differ from the base in values only.
"""

import mmap
import shutil
from collections.abc import Callable
from pathlib import Path

from splitrig.flows._models_layout import Tensor, read_layout

# Given a tensor's name and its bytes in the base: its new bytes, or None to keep those.
NewBytes = Callable[[str, memoryview], memoryview | None]

_OTHER_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx"}


def export_checkpoint(base: Path, target: Path, new_bytes: NewBytes) -> None:
    """Create ``target``, which appears whole or not at all."""
    draft = target.with_name(f".{target.name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        for name, tensors in read_layout(base).items():
            _write_shard(base / name, draft / name, tensors, new_bytes)
        for path in base.iterdir():
            if path.is_file() and path.suffix not in _OTHER_WEIGHTS:
                shutil.copyfile(path, draft / path.name)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_shard(source: Path, target: Path, tensors: list[Tensor], new_bytes: NewBytes) -> None:
    with source.open("rb") as file:
        # Mapped, so that the base's bytes are read only for the tensors that need them.
        base = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    with target.open("wb") as file:
        file.write(base[: tensors[0].start] if tensors else base)
        for tensor in tensors:
            original = base[tensor.start : tensor.start + tensor.size]
            new = new_bytes(tensor.name, original)
            if new is not None and new.nbytes != tensor.size:
                raise ValueError(f"{tensor.name} has {new.nbytes} bytes, the base's {tensor.size}")
            file.write(original if new is None else new)
