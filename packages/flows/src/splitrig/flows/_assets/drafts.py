"""Files and directories that appear whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yield a hidden path to create, which becomes ``target`` if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as folder:
        yield Path(folder, target.name)
        Path(folder, target.name).replace(target)
