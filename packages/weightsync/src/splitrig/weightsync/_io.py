"""Bounded reads of files, and the thread pool that works through them."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from splitrig.weightsync._errors import DeltaError

StrPath = str | os.PathLike[str]
T = TypeVar("T")

CHUNK = 1 << 19  # two of these stay in a core's cache from read to checksum
MAX_THREADS = 16
MAX_JSON_BYTES = 32 << 20
MAX_JSON_CONTAINERS = 1_000_000


class Span(NamedTuple):
    """A run of bytes in a file."""

    path: Path
    offset: int
    size: int

    def chunks(self) -> Iterator[memoryview]:
        """Yield its bytes in one writable buffer, which each step overwrites."""
        buffer = memoryview(bytearray(min(CHUNK, self.size)))
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for done in range(0, self.size, CHUNK):
                chunk = buffer[: self.size - done]
                if file.readinto(chunk) != len(chunk):
                    raise DeltaError(f"{self.path} shrank while it was being read")
                yield chunk


def in_parallel(work: Callable[[str], T], spans: Mapping[str, Span]) -> dict[str, T]:
    """Call ``work`` with each name, largest span first so that the threads finish together."""
    names = sorted(spans, key=lambda name: -spans[name].size)
    pool = ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0))))
    try:
        results = dict(zip(names, pool.map(work, names), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    return {name: results[name] for name in spans}


def files_in(directory: Path) -> dict[str, Path]:
    """The top-level files, links followed."""
    if not directory.is_dir():
        raise DeltaError(f"{directory} is not a directory")
    files = {}
    for path in sorted(directory.iterdir()):
        if path.is_file():
            files[path.name] = path
        elif not path.exists() and path.is_symlink():
            raise DeltaError(
                f"{path} links to {path.readlink()}, which is missing; "
                "fetch it again, or copy the directory with `cp -rL`"
            )
    return files


def parse_object(data: bytes, what: object) -> dict[str, Any]:
    """Parse a JSON object in UTF-8, -16 or -32, with or without a byte order mark."""
    if data.count(b"[") + data.count(b"{") > MAX_JSON_CONTAINERS:
        raise DeltaError(f"{what} is past the limit of {MAX_JSON_CONTAINERS:,} lists and objects")
    try:
        value = json.loads(data)
    except RecursionError:
        raise DeltaError(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise DeltaError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DeltaError(f"{what} is not a JSON object")
    return value


def read_object(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    if path.stat().st_size > limit:
        raise DeltaError(f"{path} is past the limit of {limit >> 20} MiB")
    return parse_object(path.read_bytes(), path)


def write_object(path: Path, value: Mapping[str, object], *, durable: bool = True) -> None:
    """Replace the file in one step."""
    temporary = path.with_name(f"{path.name}.tmp")
    temporary.unlink(missing_ok=True)
    with temporary.open("xb") as file:
        file.write(json.dumps(value).encode())
        if durable:
            file.flush()
            os.fsync(file.fileno())
    temporary.replace(path)
