"""One tensor to one zstd frame and back, a chunk at a time.

``xor``: the new bytes XOR the old. ``overwrite``: a count, that many byte offsets (all u32 LE),
then that many new bytes. numpy, zstandard and the hashes release the GIL, so threads run these
side by side.
"""

import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import zstandard
from numpy.typing import NDArray

from splitrig.weightsync._checksums import digest, new_hasher
from splitrig.weightsync._errors import DeltaError
from splitrig.weightsync._io import CHUNK, Span

MAX_WINDOW = 32 << 20  # level 1 uses 512 KiB, and level 19 uses 8 MiB
_IN_MEMORY = 8 << 20
_BATCH = 1 << 16  # offsets scattered at a time


def _array(data: bytes | memoryview) -> NDArray[np.uint8]:
    return np.frombuffer(data, np.uint8)


def spool(directory: Path) -> IO[bytes]:
    """A buffer that moves to a nameless file when it grows large."""
    return tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=directory)


def differs(old: Span, new: Span) -> bool:
    pairs = zip(old.chunks(), new.chunks(), strict=True)
    return not all(np.array_equal(_array(before), _array(after)) for before, after in pairs)


def encode(encoding: str, checksum: str, old: Span, new: Span, out: IO[bytes], tmp: Path) -> str:
    """Write the frame to ``out``, and return the digest of the new bytes."""
    hasher = new_hasher(checksum)
    compressor = zstandard.ZstdCompressor(level=1)

    def pairs() -> Iterator[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
        for before, after in zip(old.chunks(), new.chunks(), strict=True):
            hasher.update(after)
            yield _array(before), _array(after)

    if encoding == "xor":
        frame = compressor.compressobj(size=new.size)
        for before, after in pairs():
            before ^= after
            out.write(frame.compress(before.data))
    else:
        with spool(tmp) as offsets, spool(tmp) as values:
            for number, (before, after) in enumerate(pairs()):
                where = np.flatnonzero(before != after)
                values.write(after.take(where).data)
                offsets.write((where + number * CHUNK).astype("<u4").data)
            count = values.tell()
            frame = compressor.compressobj(size=4 + 5 * count)
            out.write(frame.compress(count.to_bytes(4, "little")))
            for part in (offsets, values):
                part.seek(0)
                while data := part.read(CHUNK):
                    out.write(frame.compress(data))
    out.write(frame.flush())
    return hasher.hexdigest()


class _Payload:
    """The decompressed bytes of a frame. Nothing is ever allocated on the frame's word."""

    def __init__(self, file: IO[bytes], frame: Span) -> None:
        self._descriptor = file.fileno()
        self._position = frame.offset
        self._end = frame.offset + frame.size
        self.claimed = zstandard.frame_content_size(self.read(18))  # -1 when it is not stated
        self._position = frame.offset
        decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW)
        self._stream = decompressor.stream_reader(self)  # type: ignore[arg-type]

    def read(self, size: int) -> bytes:
        """Feed the decompressor."""
        data = os.pread(self._descriptor, min(size, self._end - self._position), self._position)
        self._position += len(data)
        return data

    def expect(self, size: int) -> None:
        if self.claimed not in (-1, size):
            raise DeltaError(f"its frame claims {self.claimed:,} bytes, not {size:,}")

    def fill(self, buffer: memoryview) -> memoryview:
        done = 0
        while done < len(buffer):
            if not (count := self._stream.readinto(buffer[done:])):
                raise DeltaError("its frame ends early")
            done += count
        return buffer

    def take(self, size: int) -> memoryview:
        return self.fill(memoryview(bytearray(size)))

    def skip(self, size: int) -> None:
        self._stream.seek(size, os.SEEK_CUR)

    def finish(self) -> None:
        if self._stream.read(1):
            raise DeltaError("its frame holds more than the tensor takes")

    def close(self) -> None:
        """Drop the stream, which refers back to this object, so that its buffers go at once."""
        del self._stream


@contextmanager
def _payload(frame: Span) -> Iterator[_Payload]:
    with frame.path.open("rb") as file:
        try:
            payload = _Payload(file, frame)
            try:
                yield payload
            finally:
                payload.close()
        except zstandard.ZstdError as error:
            raise DeltaError(f"its frame cannot be read ({error})") from None


def apply_xor(frame: Span, tensor: Span, checksum: str) -> str:
    """Patch the tensor and return its digest. A second call undoes the first, even a failed one."""
    hasher = new_hasher(checksum)
    buffer = memoryview(bytearray(min(CHUNK, tensor.size)))
    with _payload(frame) as payload, tensor.path.open("r+b") as file:
        payload.expect(tensor.size)
        file.seek(tensor.offset)
        for chunk in tensor.chunks():
            patched = _array(chunk)
            patched ^= _array(payload.fill(buffer[: len(chunk)]))
            hasher.update(chunk)
            file.write(chunk)
        payload.finish()
    return hasher.hexdigest()


def apply_overwrite(frame: Span, tensor: Span, checksum: str, journal: int, at: int) -> str:
    """Patch the tensor and return its digest. The bytes that it replaces go to the journal."""
    region = _map(tensor)
    for offsets, values in _batches(frame, tensor.size):
        replaced = region.take(offsets)
        if os.pwrite(journal, replaced.data, at) != len(replaced):
            raise DeltaError("the disk has no room for the bytes that it replaces")
        region[offsets] = values
        at += len(offsets)
    return digest(tensor, checksum)


def undo_overwrite(frame: Span, tensor: Span, journal: int, at: int) -> None:
    """Put back what ``apply_overwrite`` replaced. A bad frame stops this where it stopped that."""
    region = _map(tensor)
    for offsets, _ in _batches(frame, tensor.size):
        replaced = _array(os.pread(journal, len(offsets), at))
        region[offsets[: len(replaced)]] = replaced
        at += len(offsets)


def _map(tensor: Span) -> NDArray[np.uint8]:
    """The tensor's bytes in its file, mapped for as long as the array lives."""
    if not tensor.size:
        return np.empty(0, np.uint8)
    slack = tensor.offset % mmap.ALLOCATIONGRANULARITY
    with tensor.path.open("r+b") as file:
        mapped = mmap.mmap(file.fileno(), slack + tensor.size, offset=tensor.offset - slack)
    return np.frombuffer(mapped, np.uint8, offset=slack)


def _batches(frame: Span, size: int) -> Iterator[tuple[NDArray[np.intp], NDArray[np.uint8]]]:
    with _payload(frame) as payload, _payload(frame) as again:
        count = int.from_bytes(payload.take(4), "little")
        if count > size:
            raise DeltaError(f"it changes {count:,} bytes of a tensor that has {size:,}")
        payload.expect(4 + 5 * count)
        # The values follow all the offsets. Too many offsets to hold are decompressed twice.
        held = payload.take(4 * count) if 4 * count <= _IN_MEMORY else None
        if held is None:
            payload.skip(4 * count)
            again.skip(4)
        for done in range(0, count, _BATCH):
            length = min(_BATCH, count - done)
            raw = again.take(4 * length) if held is None else held[4 * done : 4 * (done + length)]
            offsets = np.frombuffer(raw, "<u4").astype(np.intp)
            if offsets.max() >= size:
                raise DeltaError(f"it changes byte {offsets.max():,} of a tensor that has {size:,}")
            yield offsets, _array(payload.take(length))
        payload.finish()
