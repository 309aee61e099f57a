"""One tensor to one zstd frame and back, a chunk at a time.

``xor``: the new bytes XOR the old. ``overwrite``: a count, that many byte offsets (all u32 LE),
then that many new bytes. numpy, zstandard and the hashes release the GIL, so threads run these
side by side.
"""

import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import zstandard
from numpy.typing import NDArray

from splitrig.weightsync._checksums import new_hasher
from splitrig.weightsync._errors import DeltaError
from splitrig.weightsync._io import CHUNK, Span

Bytes = NDArray[np.uint8]

MAX_WINDOW = 32 << 20  # zstd's levels up to 19 use 8 MiB at most
# A delta has no distant repeats to find, and a short window is faster on sparse ones.
_LEVEL_1 = zstandard.ZstdCompressionParameters.from_level(1, window_log=17)
_IN_MEMORY = 8 << 20
_BATCH = 1 << 16  # offsets read at a time


def _array(data: bytes | memoryview) -> Bytes:
    return np.frombuffer(data, np.uint8)


def spool(directory: Path) -> IO[bytes]:
    """A buffer that moves to a nameless file when it grows large."""
    return tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(directory))


def _head(span: Span) -> bytes:
    with span.path.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), min(span.size, 4096), span.offset)


def differs(old: Span, new: Span) -> bool:
    if old.size != new.size or _head(old) != _head(new):  # settles nearly every trained tensor
        return True
    pairs = zip(old.chunks(), new.chunks(), strict=True)
    return not all(np.array_equal(_array(before), _array(after)) for before, after in pairs)


def encode(encoding: str, checksum: str, old: Span, new: Span, out: IO[bytes], tmp: Path) -> str:
    """Write the frame to ``out``, and return the digest of the new bytes."""
    hasher = new_hasher(checksum)
    compressor = zstandard.ZstdCompressor(compression_params=_LEVEL_1)

    def pairs() -> Iterator[tuple[Bytes, Bytes]]:
        for before, after in zip(old.chunks(), new.chunks(), strict=True):
            hasher.update(after)
            yield _array(before), _array(after)

    if encoding == "xor":
        frame = compressor.compressobj(size=new.size)
        buffer = np.empty(min(CHUNK, new.size), np.uint8)
        for before, after in pairs():
            out.write(frame.compress(np.bitwise_xor(before, after, buffer[: len(after)]).data))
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
            with closing(_Payload(file, frame)) as payload:
                yield payload
        except zstandard.ZstdError as error:
            raise DeltaError(f"its frame cannot be read ({error})") from None


def _rewrite(tensor: Span, checksum: str, edit: Callable[[Bytes], None]) -> str:
    """Let ``edit`` change each chunk in place, and return the digest of the result."""
    hasher = new_hasher(checksum)
    for chunk in tensor.chunks(writable=True):
        edit(_array(chunk))
        hasher.update(chunk)
    return hasher.hexdigest()


def apply_xor(frame: Span, tensor: Span, checksum: str) -> str:
    """Patch the tensor and return its digest. A second call undoes the first, even a failed one."""
    buffer = memoryview(bytearray(min(CHUNK, tensor.size)))

    def edit(chunk: Bytes) -> None:
        chunk ^= _array(payload.fill(buffer[: len(chunk)]))

    with _payload(frame) as payload:
        payload.expect(tensor.size)
        found = _rewrite(tensor, checksum, edit)
        payload.finish()
    return found


def apply_overwrite(
    frame: Span, tensor: Span, checksum: str, journal: int, at: int, *, undo: bool
) -> str:
    """Patch the tensor and return its digest.

    The replaced bytes go to the ``journal`` descriptor from ``at`` on, and ``undo`` puts them
    back. A bad frame stops the undo where it stopped the patch.
    """

    def edit(chunk: Bytes) -> None:
        nonlocal at
        offsets, values = changes.within(len(chunk))
        if undo:
            values = _array(os.pread(journal, len(offsets), at))
        elif os.pwrite(journal, chunk.take(offsets).data, at) != len(offsets):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        chunk[offsets] = values
        at += len(offsets)

    with _payload(frame) as payload, _payload(frame) as again:
        changes = _Changes(payload, again, tensor.size)
        found = _rewrite(tensor, checksum, edit)
        payload.finish()
    return found


class _Changes:
    """An ``overwrite`` payload, handed out chunk by chunk."""

    def __init__(self, payload: _Payload, again: _Payload, size: int) -> None:
        if payload.claimed > 4 + 5 * size:
            raise DeltaError(
                f"its frame claims {payload.claimed:,} bytes, for a tensor of {size:,}"
            )
        self._left = count = int.from_bytes(payload.take(4), "little")
        if count > size:
            raise DeltaError(f"it changes {count:,} bytes of a tensor that has {size:,}")
        payload.expect(4 + 5 * count)
        self._payload, self._again, self._size = payload, again, size
        self._start = 0
        self._offsets: NDArray[np.uint32] = np.empty(0, "<u4")
        # The values follow all the offsets. Too many offsets to hold are decompressed twice.
        if 4 * count <= _IN_MEMORY:
            self._read_offsets(payload, count)
        else:
            payload.skip(4 * count)
            again.skip(4)

    def within(self, length: int) -> tuple[NDArray[np.intp], Bytes]:
        """The changes to the next ``length`` bytes, counted from their start."""
        start, self._start = self._start, self._start + length
        last = np.uint32(min(self._start, 1 << 32) - 1)
        while self._left and (not len(self._offsets) or self._offsets[-1] <= last):
            self._read_offsets(self._again, min(self._left, _BATCH))
        cut = int(self._offsets.searchsorted(last, "right"))
        offsets, self._offsets = self._offsets[:cut], self._offsets[cut:]
        return np.subtract(offsets, start, dtype=np.intp), _array(self._payload.take(cut))

    def _read_offsets(self, source: _Payload, count: int) -> None:
        offsets = np.frombuffer(source.take(4 * count), "<u4")
        if len(self._offsets):
            offsets = np.concatenate([self._offsets, offsets])
        if count and (int(offsets[-1]) >= self._size or (offsets[1:] <= offsets[:-1]).any()):
            raise DeltaError(f"its offsets do not ascend within the tensor's {self._size:,} bytes")
        self._offsets = offsets
        self._left -= count
